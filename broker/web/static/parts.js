// Elements and formats that both pages use.

import { h, svg } from "./dom.js";

export const COUNTS = ["requested", "idle", "running", "held"];

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
export const number = (value) => NUMBERS.format(value);
export const plural = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const sentence = (text) => (/^[a-z]+ /.test(text) ? capital(text) : text) + (/[.?]$/.test(text) ? "" : ".");
// In UTC, like the times in the daemon's own sentences.
export const day = (time) => new Date(time).toISOString().slice(0, 10);
export const clock = (time) => new Date(time).toISOString().slice(11, 19);
export const moment = (time) => `${day(time)} ${clock(time).slice(0, 5)} UTC`;

export const entryLink = (name, text = name) => h("a", { href: `#/entries/${name}` }, text);

export function scopeLink(scope) {
  const [kind, name, , part] = scope.split("/");
  return kind === "entries" ? entryLink(name, part ? `${name} / ${part}` : name) : scope;
}

export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const muted = (...text) => h("span", { class: "muted" }, text);
export const figure = (value, style = "") =>
  h("td", { class: `figure ${style} ${value ? "" : "zero"}` }, number(value));

export const card = (title, tools, ...content) =>
  h(
    "section",
    { class: "card", "data-key": title, "aria-label": title },
    h("header", {}, h("h2", {}, title), tools),
    content,
  );

export const note = (text) => h("p", { class: "muted" }, text);
export const small = (...text) => h("span", { class: "muted small" }, text);
export const list = (...rows) => h("ul", { class: "rows capped" }, rows);
export const buttons = (...all) => h("div", { class: "buttons wide" }, all);

export const table = (headings, rows) =>
  h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows)));

export const heading = (text, style) => h("th", { scope: "col", class: style }, text);

export const choice = (label, values, chosen, choose) =>
  h(
    "div",
    { class: "choice", role: "group", "aria-label": label },
    values.map((value) =>
      h("button", { "aria-pressed": String(value === chosen), onclick: () => choose(value) }, capital(value)),
    ),
  );

export const tiles = (counts) =>
  h(
    "dl",
    { class: "tiles" },
    COUNTS.map((name) => h("div", { class: name }, h("dt", {}, capital(name)), h("dd", {}, number(counts[name])))),
  );

// SVG, because the page's policy allows no inline style.
export function meter(used, limit) {
  const share = used >= limit ? 1 : used / limit;
  return svg(
    "svg",
    { class: `meter ${share === 1 ? "full" : ""}`, "aria-hidden": "true" },
    svg("rect", { width: `${(100 * share).toFixed(1)}%`, height: "100%" }),
  );
}

const signature = (change) =>
  `by ${change.who}${change.until ? ` until ${moment(change.until)}` : ""}${change.reason ? `: ${change.reason}` : ""}`;

export function origin(limit) {
  if (!limit.override) return muted(limit.origin);
  const inFile = limit.in_file === null ? "none" : number(limit.in_file);
  return [badge("note", "override"), ` ${signature(limit.override)} `, muted(`(the file has ${inFile})`)];
}

export const begun = (closure) => new Date(closure.start) <= Date.now();

export function changes(closures, overrides) {
  const row = (change, what, text) =>
    h("li", {}, badge("note", what), h("div", {}, h("b", {}, scopeLink(change.scope)), ": ", text, signature(change)));
  const terms = (closure) =>
    (begun(closure) ? "" : `from ${moment(closure.start)} `) +
    (closure.retire ? `glideins retire${closure.deadline ? ` before ${moment(closure.deadline)}` : ""}, ` : "");
  const rows = [
    ...closures.map((each) => row(each, each.kind, terms(each))),
    ...overrides.map((each) =>
      row(each, "override", `${each.key} ${each.value === null ? "lifted" : `= ${each.value}`} `),
    ),
  ];
  return rows.length > 0 && card("Set by operators", null, list(rows));
}

function forecast({ runs_out, renews, used, limit }) {
  const renewal = renews ? `renews on ${day(renews)}` : "never renews";
  if (limit !== null && used >= limit) return `Used up; ${renewal}`;
  if (runs_out && (!renews || runs_out < renews)) return `Runs out on ${day(runs_out)} at this pace; ${renewal}`;
  return renews ? `Lasts until it ${renewal}` : "No end in sight";
}

export function budgets(all) {
  const row = (budget) => {
    const limit = budget.limit === null ? "unlimited" : number(budget.limit);
    return h(
      "li",
      { class: "stack" },
      h(
        "div",
        { class: "spread" },
        h("b", {}, scopeLink(budget.scope)),
        `${number(budget.used)} of ${limit} ${budget.unit}`,
      ),
      meter(budget.used, budget.limit ?? Infinity),
      h("div", { class: "spread small" }, h("span", {}, forecast(budget)), h("span", {}, origin(budget))),
    );
  };
  return all.length > 0 && card("Budgets", null, list(all.map(row)));
}

export const field = (label, input, style = "") =>
  h("label", { class: `field ${style}`, "data-key": label }, h("span", {}, label), input);

export const tokenField = () =>
  field(
    "Token",
    h("input", { name: "token", type: "password", required: true, autocomplete: "off", pattern: " *[!-~]+ *" }),
    "wide",
  );
