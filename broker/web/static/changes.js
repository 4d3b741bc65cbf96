// What actions on limits and on closures share: their target, and what a change does.

import { h } from "./dom.js";
import { moment, number, orNone, plural, sentence } from "./format.js";
import { caution, note, signature } from "./parts.js";
import { column, countColumn, table } from "./table.js";

const NAMED_AT_MOST = 5;

// A target is a selection as the API takes it.
export const at = (scope) => ({ scope: [scope] });

export function inWords({ scope = [], host = [], where = [] }) {
  const scopes = scope.length > NAMED_AT_MOST ? plural(scope.length, "scope") : scope.join(", ");
  const all = ["", "*"].includes(scopes) ? "every entry" : scopes;
  return [all, host.length && `through ${host.join(" or ")}`, where.length && `with ${where.join(" and ")}`]
    .filter(Boolean)
    .join(" ");
}

// `expected` guards only the limits in force. This also guards those for other hours, and closures.
export const gist = ({ scopes, lifted, replaced, changed }) => [scopes, lifted, replaced, changed];

export const kindOf = ({ kind, drain_ahead, remove_running, retire, deadline }) =>
  kind +
  (drain_ahead ? ", drained ahead" : "") +
  (remove_running ? ", running too" : "") +
  (retire ? `, glideins retire${deadline ? ` before ${moment(deadline)}` : ""}` : "");

const text = (title, cell) => column(title, cell, { style: "text" });

const CHANGED = [
  text("Scope", (each) => each.scope),
  column("Limit", (each) => h("code", {}, each.key)),
  column("Before", (each) => orNone(each.before), { style: "figure" }),
  column("After", (each) => h("b", {}, orNone(each.after)), { style: "figure" }),
  column("", (each) => each.in_force !== each.after && `but for now ${orNone(each.in_force)} binds`),
];
const what = (each) =>
  each.key ? `${each.key} = ${orNone(each.value)}` : [kindOf(each), !each.active && `, from ${moment(each.start)}`];
const CONTROLS = [text("Scope", (each) => each.scope), text("What", what), text("Set", signature)];
const EFFECTS = [
  text("Entry", (each) => each.entry),
  column("Client", (each) => each.client),
  countColumn("Before", (each) => each.before),
  countColumn("After", (each) => each.after),
  text("Because", (each) => each.reason.text),
];

export const titled = (title, columns, rows) =>
  rows.length > 0 &&
  h("div", { class: "titled" }, h("h4", {}, `${title} (${number(rows.length)})`), table(columns, rows));

// One number can raise some limits and lower others, which a long table would hide.
function directions(changed) {
  const size = (limit) => limit ?? Infinity;
  const raised = changed.filter((each) => size(each.after) > size(each.before)).length;
  const lowered = changed.filter((each) => size(each.after) < size(each.before)).length;
  const left = changed.length - raised - lowered;
  const counts = `Limits raised: ${number(raised)}, lowered: ${number(lowered)}, left: ${number(left)}.`;
  return changed.length > 1 && (raised && lowered ? caution(counts) : h("p", {}, counts));
}

export function showChange(reply, { stillClosed = false } = {}) {
  const { dry_run, scopes, set, lifted, replaced, changed, effects, removes, retires, warnings } = reply;
  const touched = new Set([...set, ...lifted].map((each) => each.scope)).size;
  const where =
    touched === scopes.length ? plural(touched, "scope") : `${number(touched)} of ${plural(scopes.length, "scope")}`;
  const terms = set[0]?.key ? `, with overrides ${signature(set[0])}` : ""; // The overrides of one change share them.
  return [
    h(
      "p",
      {},
      touched ? `${dry_run ? "This would change" : "Changed"} ${where}${terms}.` : "There is nothing to change.",
    ),
    directions(changed),
    removes > 0 && caution(`Pilots to be removed: ${number(removes)}.`),
    retires > 0 && caution(`Glideins told to retire: ${number(retires)}.`),
    warnings.map((each) => caution(sentence(each))),
    titled("Limits", CHANGED, changed),
    titled(
      "Set",
      CONTROLS,
      set.filter((each) => each.kind),
    ),
    titled("Replaced", CONTROLS, replaced),
    titled("Lifted", CONTROLS, lifted),
    stillClosed &&
      titled(
        "Still closed",
        CONTROLS,
        reply.closures.filter((each) => each.active),
      ),
    titled("Submissions of the next cycle", EFFECTS, effects),
    dry_run && !effects.length && note("The next cycle would submit the same."),
  ];
}
