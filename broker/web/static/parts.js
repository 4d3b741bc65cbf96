// Small elements that many views use.

import { h, svg } from "./dom.js";
import { capital, moment, number, orNone } from "./format.js";
import { href, param, set } from "./router.js";

export const COUNTS = ["requested", "idle", "running", "held"];

export const link = (text, path, query) => h("a", { href: href(path, query) }, text);
export const entryLink = (name) => link(name, `entries/${name}`);
export const clientLink = (name) => link(name, `clients/${name}`);
export const pilotLink = (id) => link(String(id), `pilots/${id}`);

// Anything but a scope stays text.
export function scopeLink(scope) {
  const [kind, name, , part] = scope.split("/");
  if (!name) return scope;
  if (kind === "entries") return link(part ? `${name} / ${part}` : name, `entries/${name}`, { at: part && scope });
  if (kind === "clients") return link(scope, scope);
  return ["groups", "backends"].includes(kind) ? link(scope, "entries", { scope }) : scope;
}

export const joined = (items, between = ", ") => items.map((item, at) => [at > 0 && between, item]);
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);
export const muted = (...text) => h("span", { class: "muted" }, text);
export const small = (...text) => h("span", { class: "muted small" }, text);
export const note = (...text) => h("p", { class: "muted" }, text);
export const caution = (...text) => h("p", { class: "notice warning" }, text);
export const list = (...rows) => h("ul", { class: "rows" }, rows);
export const buttons = (...all) => h("div", { class: "buttons" }, all);
export const columns = (wide, narrow) => h("div", { class: "columns" }, h("div", {}, wide), h("div", {}, narrow));

export const headline = (title, ...tools) => h("div", { class: "headline" }, h("h1", { tabindex: -1 }, title), tools);

export const card = (title, tools, ...content) =>
  h(
    "section",
    { class: "card", "data-key": title, "aria-label": title },
    h("header", {}, h("h2", {}, title), tools),
    content,
  );

// Buttons that set one parameter of the address. The first value is the default.
export const choice = (label, name, values) =>
  h(
    "div",
    { class: "choice", role: "group", "aria-label": label },
    values.map((value) =>
      h(
        "button",
        { "aria-pressed": String(value === chosen(name, values)), onclick: () => set({ [name]: value }) },
        capital(value),
      ),
    ),
  );

export const chosen = (name, values) => values.find((value) => value === param(name)) ?? values[0];

export function copyable(label, text) {
  const copy = async ({ target }) => {
    await navigator.clipboard.writeText(text);
    target.textContent = "Copied";
  };
  const button = h("button", { type: "button", "aria-label": `Copy the ${label}`, onclick: copy }, "Copy");
  return h("div", { class: "copyable wide" }, h("pre", {}, text), button);
}

export const tiles = (counts) =>
  h(
    "dl",
    { class: "tiles" },
    COUNTS.map((name) => h("div", { class: name }, h("dt", {}, capital(name)), h("dd", {}, number(counts[name])))),
  );

// Those with a value.
export const facts = (byLabel) =>
  h(
    "dl",
    { class: "facts" },
    Object.entries(byLabel).map(([label, value]) => (value || value === 0) && [h("dt", {}, label), h("dd", {}, value)]),
  );

// SVG, because the page's policy allows no inline style.
export function meter(used, limit) {
  const share = limit === null ? 0 : used >= limit ? 1 : used / limit;
  return svg(
    "svg",
    { class: `meter ${share === 1 ? "full" : ""}`, "aria-hidden": "true" },
    svg("rect", { width: `${(100 * share).toFixed(1)}%`, height: "100%" }),
  );
}

// A closure that recurs has the `until` of one occurrence.
export function signature({ who, every, until, series_until, reason }) {
  const end = (time) => (time ? ` until ${moment(time)}` : "");
  const terms = end(until) + (every ? `, every ${every}${end(series_until)}` : "");
  return `by ${who}${terms}${reason ? `: ${reason}` : ""}`;
}

export function origin(limit) {
  if (!limit.override) return muted(limit.origin);
  return [
    badge("note", "override"),
    ` ${signature(limit.override)} `,
    muted(`(the file has ${orNone(limit.in_file)})`),
  ];
}
