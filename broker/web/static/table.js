// The one table. Its search, order and length are in the address.

import { h } from "./dom.js";
import { number } from "./format.js";
import { buttons, muted, note } from "./parts.js";
import { param, set } from "./router.js";

const FIRST_ROWS = 100;
const byText = new Intl.Collator("en", { numeric: true }).compare;

// `sort` gives a row's text, which sorts ascending, or its number, which sorts descending.
// The style "roomy" hides a column on a narrow screen.
export const column = (title, cell, { sort, style = "" } = {}) => ({ title, cell, sort, style });

export const countColumn = (title, value, style = "") =>
  column(title, (row) => h("span", { class: value(row) ? style : "zero" }, number(value(row))), {
    sort: value,
    style: `figure ${style === "roomy" ? style : ""}`,
  });

export const buttonColumn = (cell) => column("", cell, { style: "figure" });

// A table with an `id` can be sorted, and shows only its `first` rows until asked. `order` is the title of the column
// that it starts with. `below` gives the rows that belong under a row.
export function table(columns, rows, { id, key, order = "", first = FIRST_ROWS, empty, below = () => [] } = {}) {
  if (!rows.length) return empty && note(empty);
  const asked = (id && param(`${id}-sort`)) || order;
  const reversed = asked.startsWith("-");
  const sorter = columns.find((each) => each.sort && each.title === asked.replace(/^-/, ""));
  const textual = typeof sorter?.sort(rows[0]) === "string";
  if (sorter) {
    const compare = textual ? byText : (a, b) => b - a;
    rows = rows.toSorted((a, b) => compare(sorter.sort(a), sorter.sort(b)) * (reversed ? -1 : 1));
  }
  const heading = (each) => {
    if (!each.title) return h("td");
    const direction = each === sorter && (textual === reversed ? "descending" : "ascending");
    const sort = () => set({ [`${id}-sort`]: (each === sorter && !reversed ? "-" : "") + each.title });
    const title = id && each.sort ? h("button", { onclick: sort }, each.title) : each.title;
    return h("th", { scope: "col", class: each.style, "aria-sort": direction }, title);
  };
  const line = (row, properties) =>
    h(
      "tr",
      properties,
      columns.map((each) => h("td", { class: each.style }, each.cell(row))),
    );
  const { shown, more } = id ? firstOf(rows, id, first) : { shown: rows };
  const lines = shown.map((row) => [
    line(row, { "data-key": key?.(row) }),
    below(row).map((part) => line(part, { class: "part" })),
  ]);
  const head = h("thead", {}, h("tr", {}, columns.map(heading)));
  return [h("div", { class: "scroll" }, h("table", {}, head, h("tbody", { onkeydown: stepRows }, lines))), more];
}

// The first of a long list, and a button for the rest.
export function firstOf(items, id, first) {
  const all = param(`${id}-all`);
  const toggle = () => set({ [`${id}-all`]: all ? "" : "yes" });
  const text = all ? `Show only the first ${first}` : `Show all ${number(items.length)}`;
  return {
    shown: all ? items : items.slice(0, first),
    more: items.length > first && h("button", { class: "more", onclick: toggle }, text),
  };
}

// The arrows go to the same column of the next row that has something to use there.
function stepRows(event) {
  const sibling = { ArrowDown: "nextElementSibling", ArrowUp: "previousElementSibling" }[event.key];
  const cell = event.target.closest("td");
  if (!sibling || !cell) return;
  for (let row = cell.parentNode[sibling]; row; row = row[sibling]) {
    const next = row.cells[cell.cellIndex].querySelector("a, button, input");
    if (!next) continue;
    event.preventDefault();
    return next.focus();
  }
}

// The rows whose text has every word of the search.
export function searched(rows, textOf) {
  const words = param("search").toLowerCase().split(/\s+/).filter(Boolean);
  return words.length ? rows.filter((row) => words.every((word) => textOf(row).toLowerCase().includes(word))) : rows;
}

export const searchBox = (label) =>
  h("input", {
    id: "search",
    type: "search",
    value: param("search"),
    placeholder: "Search  ( / )",
    "aria-label": label,
    oninput: (event) => set({ search: event.target.value }, { replace: true }),
    onkeydown: (event) => {
      const first = event.target.closest("section").querySelector("tbody a");
      if (event.key === "Enter") first?.click();
      if (event.key === "ArrowDown") first?.focus();
    },
  });

export const PAGING = ["before", "limit"];

// For what the daemon gives a page at a time. Back goes to the page before.
export function pager(count, next) {
  const turn = (text, before, possible) =>
    h("button", { "aria-disabled": !possible && "true", onclick: () => possible && set({ before }) }, text);
  return buttons(
    muted(`${number(count)} shown`),
    turn("Newest", "", param("before")),
    turn("Older", next, next !== null),
  );
}
