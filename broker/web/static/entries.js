// The table of entries, for all of them, a selection, or one client.

import { inWords } from "./changes.js";
import { MOST_SCOPES } from "./choices.js";
import { h } from "./dom.js";
import { capital, entryCount, named, number, percent } from "./format.js";
import { checkbox } from "./forms.js";
import { COUNTS, badge, card, entryLink, muted } from "./parts.js";
import { here, href, param, params, set } from "./router.js";
import { scopeButtons } from "./scopes.js";
import { column, countColumn, searchBox, searched, table } from "./table.js";

const UNKNOWN = -1; // As an efficiency, it sorts below all others.
const WORDS = { backend: "back end", backoff: "back-off", stall: "stalled" };

// How urgent it is, its colour, its word, and why.
function stateOf(entry, problem) {
  if (problem && (entry.enabled || entry.total)) {
    // The rarer cause comes first, so that a hundred entries with one fault do not bury it.
    const urgency = (problem.level === "error" ? 7 : 5) + 1 / problem.entries.length;
    return [urgency, problem.level, WORDS[problem.code] ?? problem.code, problem.text];
  }
  if (!entry.enabled) return [0, "plain", entry.in_file ? "disabled" : "not in the file"];
  if (entry.closed) return [4, "note", entry.closed.code, entry.closed.text];
  if (entry.held_back) return [3, "unmet", entry.held_back.code, entry.held_back.text];
  return entry.requested ? [2, "good", "ok"] : [1, "plain", "no request"];
}

export function rowsOf(status, usage) {
  const faults = status.problems.filter((each) => ["error", "warning"].includes(each.level));
  const worst = new Map(faults.toReversed().flatMap((each) => each.entries.map((name) => [name, each])));
  const only = param("only") && new Set(param("only").split(","));
  return named(status.entries)
    .filter((entry) => !only || only.has(entry.name))
    .map((entry) => {
      const [urgency, tone, word, why] = stateOf(entry, worst.get(entry.name));
      return { ...entry, urgency, tone, word, why, efficiency: usage?.entries[entry.name]?.efficiency ?? UNKNOWN };
    });
}

const textOf = (row) =>
  [
    row.name,
    row.word,
    row.failing.length ? "failing" : "",
    ...Object.keys(row.sub_entries),
    ...Object.keys(row.clients),
  ].join(" ");

export const partsOf = (entry) => [
  ...named(entry.sub_entries).map((each) => ({
    ...each,
    part: "Sub-entry",
    scope: `entries/${entry.name}/sub_entries/${each.name}`,
    fails: entry.failing.includes(each.name),
  })),
  ...named(entry.clients).map((each) => ({
    ...each,
    part: "Client",
    scope: `entries/${entry.name}/clients/${each.name}`,
  })),
];

export const partState = ({ fails, held_back }) =>
  fails ? badge("error", "failing") : held_back && h("span", { title: held_back.text }, badge("unmet", held_back.code));

function state(row) {
  if (row.part) return partState(row);
  const all = Object.keys(row.sub_entries).length;
  const failing =
    all > 1 && row.failing.length > 0 && `${row.failing.length} of ${all} failing: ${row.failing.join(", ")}`;
  return [
    h("span", { title: row.why }, badge(row.tone, row.word)),
    failing && h("div", { class: "small failing" }, failing),
  ];
}

// A sub-entry has no request.
export const COUNT_COLUMNS = COUNTS.map((name) => {
  const counted = countColumn(capital(name), (row) => row[name], { requested: "roomy", held: "held" }[name]);
  return { ...counted, cell: (row) => name in row && counted.cell(row) };
});

const COLUMNS = [
  column("Entry", (row) => (row.part ? [muted(`${row.part} `), row.name] : entryLink(row.name)), {
    sort: (row) => row.name,
    style: "name",
  }),
  column("State", state, { sort: (row) => row.urgency }),
  ...COUNT_COLUMNS,
];
const EFFICIENCY = column(
  "Efficiency",
  (row) => !row.part && (row.efficiency === UNKNOWN ? muted("–") : percent(row.efficiency)),
  {
    sort: (row) => row.efficiency,
    style: "figure roomy",
  },
);

function tickColumn(ticked) {
  const toggle = (name) =>
    set(
      { tick: ticked.includes(name) ? ticked.filter((each) => each !== name) : [...ticked, name] },
      { replace: true },
    );
  const box = ({ name, part }) =>
    !part &&
    h("input", {
      type: "checkbox",
      "aria-label": `Tick ${name}`,
      checked: ticked.includes(name),
      onchange: () => toggle(name),
    });
  return column("", box, { style: "tick" });
}

// Where the status is of some clients alone, so is a change.
export function narrowed(target, names, clients) {
  const scopesAt = (name) => (clients.length ? clients.map((each) => `entries/${name}/clients/${each}`) : name);
  return { ...target, scope: names.flatMap(scopesAt) };
}

// The buttons act on the ticked rows; without any, on the rows that a search leaves; and otherwise on the target.
function toolbar(status, rows, ticked, target) {
  const found = rows.length < Object.keys(status.entries).length && rows.map((row) => row.name);
  const names = ticked.length ? ticked : found;
  if (names && !names.length) return null;
  const acted = names ? narrowed(target, names, status.only_clients) : target;
  const some = ticked.length ? `${number(ticked.length)} ticked` : found && `The ${number(found.length)} found`;
  const widened = names && target.scope.some((each) => /^(groups|backends)\/|\/sub_entries\//.test(each));
  return h(
    "div",
    { class: "toolbar", role: "group", "aria-label": "Change these entries" },
    h("b", {}, some || inWords(target).replace(/^every /, "Every "), widened && ", with all their sub-entries"),
    ticked.length > 0 && h("a", { href: here({ tick: "" }) }, "Untick"),
    acted.scope.length > MOST_SCOPES
      ? muted(`A change can name ${MOST_SCOPES}. To change more, select them with a pattern, a host or an attribute.`)
      : scopeButtons(acted, h("a", { class: "button", href: href("why", acted) }, "Why?")),
  );
}

// With a `target`, the table has ticks and buttons.
export function entryCard(status, { usage, first, target }) {
  const rows = searched(rowsOf(status, usage), textOf);
  const all = Object.keys(status.entries).length;
  const ticked = params("tick").filter((name) => name in status.entries);
  const parts = param("parts");
  return card(
    "Entries",
    [
      muted(rows.length < all ? `${number(rows.length)} of ${entryCount(all)}` : entryCount(all)),
      param("only") && h("a", { href: here({ only: "" }) }, "Show the others too"),
      target &&
        checkbox("Sub-entries and clients", "parts", {
          checked: Boolean(parts),
          onchange: () => set({ parts: !parts }),
        }),
      searchBox("Search entries"),
    ],
    target && toolbar(status, rows, ticked, target),
    table([target && tickColumn(ticked), ...COLUMNS, !status.only_clients.length && EFFICIENCY].filter(Boolean), rows, {
      id: "entries",
      key: (row) => row.name,
      order: "State",
      first,
      below: parts ? partsOf : undefined,
      empty: all ? "No entry matches." : "There is no entry.",
    }),
  );
}
