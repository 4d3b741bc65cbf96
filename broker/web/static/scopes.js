// What operators have set in scopes, and the buttons that change it.

import { downtime, drain, lift, pause, resume } from "./act-closures.js";
import { resetLimits, setLimits } from "./act-limits.js";
import { at, kindOf } from "./changes.js";
import { actionButton, rowButton } from "./dialog.js";
import { h } from "./dom.js";
import { day, moment, number, orNone } from "./format.js";
import { badge, buttons, card, list, meter, muted, origin, scopeLink, signature } from "./parts.js";
import { buttonColumn, column, firstOf, table } from "./table.js";

const FIRST_BUDGETS = 5;

export const scopeButtons = (target, ...more) =>
  buttons(
    actionButton("Set limits", () => setLimits(target)),
    actionButton("Reset limits", () => resetLimits(target)),
    actionButton("Pause", () => pause(target)),
    actionButton("Drain", () => drain(target)),
    actionButton("Downtime", () => downtime(target)),
    actionButton("Resume", () => resume(target)),
    more,
  );

const SCOPE = column("Scope", (each) => scopeLink(each.scope), { sort: (each) => each.scope, style: "name" });
const KEY = column("Limit", (each) => h("code", {}, each.key), { sort: (each) => each.key });
const SET = column("Set", signature, { sort: (each) => each.who, style: "text" });

const CLOSURES = [
  SCOPE,
  column("State", (each) => (each.active ? badge("note", "closed") : badge("plain", "ahead")), {
    sort: (each) => Number(each.active),
  }),
  column("Kind", kindOf, { sort: kindOf }),
  column("From", (each) => moment(each.start), { sort: (each) => each.start, style: "date" }),
  SET,
  buttonColumn((each) =>
    rowButton("Lift", `the ${each.kind} of ${each.scope} from ${moment(each.start)}`, () => lift(each)),
  ),
];

export const closureTable = (closures, empty) =>
  table(CLOSURES, closures, {
    id: "closures",
    key: (each) => `${each.scope} ${each.kind} ${each.start} ${each.every} ${each.who} ${each.reason}`,
    empty,
  });

const OVERRIDES = [
  SCOPE,
  KEY,
  column("Value", (each) => orNone(each.value), { sort: (each) => each.value ?? Number.MAX_VALUE, style: "figure" }),
  SET,
  column("At", (each) => moment(each.at), { sort: (each) => Date.parse(each.at), style: "short roomy" }),
  buttonColumn(({ scope, key, every }) =>
    rowButton("Reset", `${key} of ${scope}`, () => resetLimits(at(scope), { key, every: every ?? "none" })),
  ),
];

export const overrideTable = (overrides, empty) =>
  table(OVERRIDES, overrides, {
    id: "overrides",
    first: 10,
    key: (each) => `${each.scope} ${each.key} ${each.at}`,
    empty,
  });

const schedule = ({ recurring, next }) => [
  recurring.map((each) => h("div", {}, `${orNone(each.value)} ${signature(each)}`)),
  next && h("div", { class: "muted" }, `Becomes ${orNone(next.limit)} at ${moment(next.at)}`),
];

const fullness = ({ used, limit }) => (limit === null ? -1 : used >= limit ? 1 : used / limit);
const LIMITS = [
  SCOPE,
  KEY,
  column("Full", (each) => meter(each.used ?? 0, each.limit), { sort: fullness, style: "bar roomy" }),
  column("Used", (each) => (each.limit === null ? "lifted" : `${number(each.used)} of ${number(each.limit)}`), {
    sort: (each) => each.used ?? 0,
    style: "figure",
  }),
  column("Origin", (each) => [origin(each), schedule(each)], { sort: (each) => each.origin, style: "text small" }),
  buttonColumn(
    ({ scope, key, derived }) => !derived && rowButton("Edit", `${key} of ${scope}`, () => setLimits(at(scope), key)),
  ),
];

export const limitTable = (limits, empty) =>
  table(LIMITS, limits, { id: "limits", key: (each) => `${each.scope} ${each.key}`, empty });

function forecast({ runs_out, renews, used, limit }) {
  const renewal = renews ? `renews on ${day(renews)}` : "never renews";
  if (limit !== null && used >= limit) return `Used up; ${renewal}`;
  if (runs_out && (!renews || runs_out < renews)) return `Runs out on ${day(runs_out)} at this pace; ${renewal}`;
  return renews ? `Lasts until it ${renewal}` : "No end in sight";
}

export function budgets(all) {
  const row = (budget) => {
    const limit = budget.limit === null ? "unlimited" : number(budget.limit);
    const edit = rowButton("Edit", `the budget of ${budget.scope}`, () => setLimits(at(budget.scope), "budget"));
    return h(
      "li",
      { class: "stack", "data-key": budget.scope },
      h(
        "div",
        { class: "spread" },
        h("b", {}, scopeLink(budget.scope)),
        `${number(budget.used)} of ${limit} ${budget.unit}`,
      ),
      meter(budget.used, budget.limit),
      h(
        "div",
        { class: "spread small" },
        h("span", {}, forecast(budget)),
        h("span", {}, origin(budget), muted(" · "), edit),
      ),
    );
  };
  const { shown, more } = firstOf(
    all.toSorted((a, b) => fullness(b) - fullness(a)),
    "budgets",
    FIRST_BUDGETS,
  );
  return all.length > 0 && card("Budgets", null, list(shown.map(row)), more);
}
