// The first screen: is anything wrong, and where?

import { get } from "./api.js";
import { h } from "./dom.js";
import { COUNTS, badge, begun, budgets, capital, card, changes, clock, entryLink, figure } from "./parts.js";
import { list, muted, note, number, plural, scopeLink, small, table, tiles } from "./parts.js";
import { efficiency, percent, usageLoader } from "./usage.js";

const FIRST_WARNINGS = 5;
const FIRST_ENTRIES = 4;
const UNKNOWN = -1; // As an efficiency, it sorts below all others.
const WORDS = { backend: "back end", backoff: "back-off", stall: "stalled" };
// Kept while an entry's page is shown.
const view = { search: "", sort: "state", reversed: false, allWarnings: false };

export class Overview {
  constructor(app) {
    Object.assign(this, { app, loadUsage: usageLoader() });
  }

  async load() {
    const status = await get("status");
    return { status, ...(await get("warnings")), usage: await this.loadUsage() };
  }

  title({ warnings }) {
    const counts = [...Map.groupBy(warnings, (each) => each.level)].map(([level, all]) => plural(all.length, level));
    return counts.join(", ") || "Nothing is wrong";
  }

  render(data) {
    const { status, warnings, usage } = data;
    const all = rowsOf(status, warnings, usage);
    const sums = Object.fromEntries(COUNTS.map((name) => [name, all.reduce((sum, row) => sum + row[name], 0)]));
    return [
      this.verdict(this.title(data), warnings, all),
      tiles(sums),
      h(
        "div",
        { class: "columns" },
        h("div", {}, this.entries(all)),
        h(
          "div",
          {},
          efficiency(usage),
          parts(status),
          budgets(status.budgets),
          changes(status.closures, status.overrides),
        ),
      ),
    ];
  }

  change(changed) {
    Object.assign(view, changed);
    this.app.render();
  }

  verdict(title, warnings, all) {
    const hit = all.filter((row) => row.warning).length;
    const shown = view.allWarnings ? warnings : warnings.slice(0, FIRST_WARNINGS);
    const entries = plural(all.length, "entry", "entries");
    return h(
      "section",
      { class: `card verdict ${warnings[0]?.level ?? "good"}`, "aria-label": "Warnings" },
      h("header", {}, h("h1", { tabindex: -1 }, title), muted(hit ? `${number(hit)} of ${entries} affected` : entries)),
      shown.length > 0 && h("ul", { class: "rows" }, shown.map(warningRow)),
      warnings.length > FIRST_WARNINGS &&
        h(
          "button",
          { class: "more", onclick: () => this.change({ allWarnings: !view.allWarnings }) },
          view.allWarnings ? "Show fewer" : `Show all ${number(warnings.length)}`,
        ),
    );
  }

  entries(all) {
    const words = view.search.toLowerCase().split(/\s+/);
    const rows = all.filter((row) => words.every((word) => row.text.includes(word))).sort(order());
    const search = h("input", {
      id: "search",
      type: "search",
      value: view.search,
      placeholder: "Search  ( / )",
      "aria-label": "Search entries",
      oninput: (event) => this.change({ search: event.target.value }),
      onkeydown: (event) => {
        if (event.key === "Enter") document.querySelector(".entries tbody a")?.click();
      },
    });
    const headings = [
      this.sorter("entry", ""),
      this.sorter("state", ""),
      ...COUNTS.map((name) => this.sorter(name, `figure ${name === "requested" ? "roomy" : ""}`)),
      this.sorter("efficiency", "figure roomy"),
    ];
    return card(
      "Entries",
      [view.search && muted(`${number(rows.length)} of ${number(all.length)}`), search],
      h("div", { class: "entries" }, table(headings, rows.map(entryRow))),
      !rows.length && note(all.length ? "No entry matches." : "The file has no entries."),
    );
  }

  sorter(name, style) {
    const chosen = view.sort === name;
    const ascending = (name === "entry") !== view.reversed;
    return h(
      "th",
      { scope: "col", class: style, "aria-sort": chosen && (ascending ? "ascending" : "descending") },
      h("button", { onclick: () => this.change({ sort: name, reversed: chosen && !view.reversed }) }, capital(name)),
    );
  }
}

const byName = new Intl.Collator("en", { numeric: true }).compare;

// Names sort ascending, and all else descending.
function order() {
  const { sort, reversed } = view;
  const compare = (a, b) => (sort === "entry" ? 0 : b[sort] - a[sort]) || byName(a.name, b.name);
  return reversed ? (a, b) => compare(b, a) : compare;
}

function rowsOf(status, warnings, usage) {
  const worst = new Map();
  for (const warning of warnings.filter((each) => each.level !== "forecast").reverse()) {
    for (const name of warning.entries) worst.set(name, warning);
  }
  const closed = new Map(status.closures.filter(begun).map((each) => [each.scope, each.kind]));
  return Object.entries(status.entries).map(([name, entry]) => {
    const warning = worst.get(name);
    const [state, tone, word] = stateOf(entry, warning, closed.get(`entries/${name}`));
    const text = [name, word, ...Object.keys(entry.sub_entries), ...Object.keys(entry.clients)].join(" ");
    const share = usage.entries[name]?.efficiency ?? UNKNOWN;
    return { ...entry, efficiency: share, name, warning, state, tone, word, text: text.toLowerCase() };
  });
}

// How urgent it is, its colour and its word.
function stateOf(entry, warning, closure) {
  if (warning) return [warning.level === "error" ? 6 : 5, warning.level, WORDS[warning.code] ?? warning.code];
  if (closure) return [4, "note", closure === "pause" ? "paused" : closure];
  if (!entry.enabled) return [0, "plain", entry.in_file ? "disabled" : "not in the file"];
  const code = entry.held_back?.code;
  if (code) return [3, code.startsWith("max_") ? "plain" : "note", code];
  return entry.requested ? [2, "good", "ok"] : [1, "plain", "no request"];
}

const entryRow = (row) =>
  h(
    "tr",
    { "data-key": row.name },
    h("th", { scope: "row" }, entryLink(row.name)),
    h("td", { title: row.warning?.text ?? row.held_back?.text }, badge(row.tone, row.word)),
    figure(row.requested, "roomy"),
    figure(row.idle),
    figure(row.running),
    figure(row.held, "held"),
    h("td", { class: "figure roomy" }, row.efficiency === UNKNOWN ? muted("–") : percent(row.efficiency)),
  );

function warningRow({ level, code, where, text, entries }) {
  const elsewhere = where.startsWith("entries/") ? [] : entries;
  const more = elsewhere.length - FIRST_ENTRIES;
  const links = elsewhere.slice(0, FIRST_ENTRIES).map((name, at) => [at ? ", " : " At ", entryLink(name)]);
  return h(
    "li",
    { "data-key": `${code} ${where}` },
    badge(level, level),
    h(
      "div",
      {},
      !text.startsWith(where) && [h("b", {}, scopeLink(where)), ": "],
      text,
      links.length > 0 && h("div", { class: "muted small" }, links, more > 0 && ` and ${number(more)} more`),
    ),
  );
}

function parts({ backends, sources }) {
  const row = (name, part, text) =>
    h(
      "li",
      {},
      part.ok ? badge("good", "ok") : part.error ? badge("error", "failing") : badge("warning", "waiting"),
      h("div", { class: "spread" }, h("b", {}, name), small(text)),
    );
  const listed = ({ listed_at, cycle_seconds }) =>
    listed_at ? `listed at ${clock(listed_at)} in ${number(cycle_seconds)} s` : "never listed";
  // Each static request is a source, so there may be hundreds.
  const failing = Object.entries(sources).filter(([, source]) => !source.ok);
  const well = Object.keys(sources).length - failing.length;
  return card(
    "Back ends and demand",
    null,
    list(
      Object.entries(backends).map(([name, backend]) => row(name, backend, listed(backend))),
      failing.map(([name, source]) => row(name, source, "source of demand")),
      well > 0 && row(plural(well, "source of demand", "sources of demand"), { ok: true }),
    ),
  );
}
