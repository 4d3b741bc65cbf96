// Fields, and the bar of filters above a view.

import { h } from "./dom.js";
import { buttons, small } from "./parts.js";
import { href, param, params, path, set } from "./router.js";

const field = (label, control, { hint, wide }) =>
  h(
    "label",
    { class: `field ${wide ? "wide" : ""}`, "data-key": label },
    h("span", {}, label),
    control,
    hint && small(hint),
  );

export const input = (label, name, { hint, wide, ...properties } = {}) =>
  field(label, h("input", { name, autocomplete: "off", spellcheck: "false", ...properties }), { hint, wide });

// `options` has the text of each value.
export function select(label, name, options, { value, hint, wide, ...properties } = {}) {
  const option = ([own, text]) => h("option", { value: own, selected: own === value, "data-key": own }, text);
  return field(label, h("select", { name, ...properties }, Object.entries(options).map(option)), { hint, wide });
}

export const checkbox = (label, name, properties) =>
  h("label", { class: "check" }, h("input", { type: "checkbox", name, value: "true", ...properties }), label);

export const optionsOf = (values, text = String) => Object.fromEntries(values.map((value) => [value, text(value)]));

export const reasonField = () =>
  input("Reason", "reason", { maxlength: 500, wide: true, placeholder: "for the audit" });
export const lastsField = (placeholder = "until lifted") => input("Lasts", "ttl", { placeholder, hint: "30m, 2h, 1d" });
export const everyField = () => input("Every", "every", { placeholder: "no repeat", hint: "Mon-Fri 18:00-08:00" });
export const timeField = (label, name, placeholder) =>
  input(label, name, { placeholder, hint: "2031-03-01 08:00 or +2h" });

const SECONDS_IN = { s: 1, m: 60, h: 3600, d: 86400, w: 604800 };

// The API takes only a full time with its zone. Here that is UTC, unless the text has an offset.
export function timeOf(text) {
  if (!text) return undefined;
  if (/^(now|\+( *\d{1,5}(\.\d+)? *[smhdw])+)$/i.test(text)) {
    const parts = [...text.toLowerCase().matchAll(/([\d.]+) *(\w)/g)];
    const seconds = parts.reduce((sum, [, count, unit]) => sum + count * SECONDS_IN[unit], 0);
    return new Date(Date.now() + 1000 * seconds).toISOString();
  }
  const [, day, hour = "0", rest = ":00", zone = "Z"] =
    text.match(/^(\d{4}-\d\d-\d\d)(?:[ T]+(\d\d?)(:\d\d(?::\d\d)?))? *(?:UTC|Z|([+-]\d\d:?\d\d))?$/i) ?? [];
  if (!day) throw new Error(`${text} is not a time: write 2031-03-01 08:00 (in UTC), 2031-03-01 09:00+01:00, or +2h`);
  return `${day}T${hour.padStart(2, "0")}${rest}${zone}`;
}

export const tokenField = (hint) =>
  input("Token", "token", { type: "password", required: true, pattern: " *[!-~]+ *", wide: true, hint });

// What is filled in, by name.
export const valuesOf = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value));

export const words = (text = "") => text.split(/[\s,]+/).filter(Boolean);

// How a field's text becomes several values. An attribute's value may have spaces and commas.
const LISTS = {
  scope: words,
  host: words,
  id: words,
  state: (text) => words(text?.toLowerCase()),
  outcome: (text) => words(text?.toLowerCase()),
  where: (text) => text?.split(/[\s,]+(?=\w+\s*=)/),
};

export const filter = (label, name, placeholder, more) =>
  input(label, name, { value: params(name).join(" "), placeholder, ...more });

// An address may have values that the list lacks, or several.
export function filterChoice(label, name, options) {
  const value = params(name).join(" ");
  return select(label, name, { [value]: value, ...options }, { value, onchange: submit });
}

export const filterSwitch = (label, name) => checkbox(label, name, { checked: Boolean(param(name)), onchange: submit });

const submit = (event) => event.target.form.requestSubmit();

export const selectionFilters = () => [
  filter("Scopes", "scope", "north  CMS_*  groups/eu", { wide: true }),
  filter("Hosts", "host", "ce1  *.example.org"),
  filter("Attributes", "where", "GLIDEIN_Site=Oslo"),
];

export function filterBar(...fields) {
  const apply = (event) => {
    event.preventDefault();
    const values = valuesOf(event.target);
    const names = [...event.target.elements].map((each) => each.name).filter(Boolean);
    const changed = names.map((name) => [name, name in LISTS ? LISTS[name](values[name]) : values[name]]);
    set({ ...Object.fromEntries(changed), before: "", tick: "" });
  };
  const clear = h(
    "a",
    { class: "button", href: href(path()), onclick: (event) => event.target.closest("form").reset() },
    "Clear",
  );
  return h(
    "form",
    { class: "card filters", role: "search", "aria-label": "Filters", onsubmit: apply },
    fields,
    buttons(h("button", {}, "Apply"), clear),
  );
}
