// Setting, resetting and exporting limits.

import { call } from "./api.js";
import { gist, inWords, showChange } from "./changes.js";
import { LIMITS } from "./choices.js";
import { orNone } from "./format.js";
import { checkbox, everyField, input, lastsField, optionsOf, reasonField, select, timeField, timeOf } from "./forms.js";
import { copyable, note } from "./parts.js";
import { ALL } from "./router.js";

const KEYS = [...Object.keys(LIMITS), "budget"];
const BOUNDS = { "": "Raise or lower", at_least: "Only raise: at least", at_most: "Only lower: at most" };

// A number may be grouped as the page prints it. The daemon judges all other text, such as +20%.
function valueOf(text) {
  if (/^(none|unlimited)$/i.test(text)) return null;
  return /^(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d+)?$/.test(text) ? Number(text.replaceAll(",", "")) : text;
}

// The target's one scope, if it has no pattern.
function scopeOf({ scope = [], host = [], where = [] }) {
  if (scope.length !== 1 || host.length || where.length || /[*?[]/.test(scope[0])) return null;
  return scope[0].includes("/") ? scope[0] : `entries/${scope[0]}`;
}

export function setLimits(target, focused) {
  const one = scopeOf(target);
  const limitField = (seen, key) => {
    const limit = seen.get(`${one} ${key}`);
    const now = `now ${orNone(limit?.limit ?? null)}${limit?.override ? `, by ${limit.override.who}` : ""}`;
    return input(key, key, { hint: one && now, title: LIMITS[key], autofocus: key === focused });
  };
  return {
    title: "Set limits",
    on: inWords(target),
    about:
      "Write a number, a step such as +20% or -5, or none to lift the limit. An empty one stays. No pilot is removed.",
    async prepare() {
      const { limits } = await call("GET /limits", target);
      return new Map(limits.map((each) => [`${each.scope} ${each.key}`, each]));
    },
    fields(seen) {
      const budget = one ? seen.has(`${one} budget`) : [...seen.values()].some((each) => each.key === "budget");
      return [
        KEYS.filter((key) => budget || key !== "budget").map((key) => limitField(seen, key)),
        select("Direction", "bound", BOUNDS),
        lastsField(),
        timeField("Or until", "until"),
        everyField(),
        reasonField(),
      ];
    },
    verb: "Set limits",
    send({ bound, ttl, until, every, reason, ...typed }, { dry_run, seen, preview }) {
      const keys = Object.keys(typed);
      if (!keys.length) throw new Error("give at least one limit");
      const limits = Object.fromEntries(keys.map((key) => [key, valueOf(typed[key])]));
      // As they were when the form opened, so that the daemon refuses if someone has changed one since.
      const seenAt = (scope) =>
        Object.fromEntries(keys.map((key) => [key, seen.get(`${scope} ${key}`)?.limit ?? null]));
      const expected = optionsOf(preview?.scopes ?? (one ? [one] : []), seenAt);
      const body = { ...limits, ...(bound && { [bound]: true }), ttl, until: timeOf(until), every, reason, expected };
      return call("PATCH /limits", { ...target, dry_run }, body);
    },
    gist,
    show: showChange,
  };
}

// `change` is an advice's. It carries the values that the advice was made for.
export const applyLimits = (target, { limits, expected }) => ({
  title: "Set limits as advised",
  on: inWords(target),
  fields: () => [lastsField(), reasonField()],
  verb: "Set limits",
  eager: true,
  send: (values, { dry_run }) => call("PATCH /limits", { ...target, dry_run }, { ...limits, expected, ...values }),
  gist,
  show: showChange,
});

export const resetLimits = (target, { key, every } = {}) => ({
  title: "Reset limits",
  on: inWords(target),
  about: "Lifts overrides, so that the configured values bind again.",
  fields: () => [
    select("Limit", "key", { "": "All", ...optionsOf(KEYS) }, { value: key }),
    input("Only every", "every", { value: every, placeholder: "any", hint: "none: what does not recur" }),
    checkbox("Only overrides that the configuration now repeats", "redundant"),
    reasonField(),
  ],
  verb: "Reset",
  eager: true,
  send(values, { dry_run, preview }) {
    // A query has no room for the limits of hundreds of scopes. There the comparison of previews must do.
    const seen = !dry_run && preview.scopes.length === 1 ? preview.changed : [];
    const expected = seen.map((each) => `${each.scope}:${each.key}=${each.before ?? "none"}`);
    const where = values.redundant && target === ALL ? {} : target; // Then at clients, groups and back ends too.
    return call("DELETE /limits", { ...where, ...values, expected, dry_run });
  },
  gist,
  show: showChange,
});

export const exportLimits = (target) => ({
  title: "Export overrides",
  on: inWords(target),
  about: "The standing overrides, as TOML for an overlay of the configuration.",
  anyone: true,
  prepare: () => call("GET /limits/export", target),
  fields: ({ toml }) => (toml ? copyable("TOML", toml) : note("There is none.")),
});
