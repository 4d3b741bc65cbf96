// What is wrong: one row for each cause, and the reasons of one entry.

import { h } from "./dom.js";
import { entryCount, plural } from "./format.js";
import { badge, card, entryLink, joined, link, list, muted, scopeLink } from "./parts.js";
import { firstOf } from "./table.js";

const [FIRST_PROBLEMS, FIRST_IN_BRIEF] = [10, 3];
const NAMED_AT_MOST = 2;
const MAY_BE_CUT = 120; // The focus unfolds a text of more characters.

export function verdict(problems) {
  const levels = [...Map.groupBy(problems, (each) => each.level)];
  return (
    levels.map(([level, all]) => plural(all.length, level, level === "unmet" ? level : undefined)).join(", ") ||
    "Nothing is wrong"
  );
}

// As in `status`, each kind gets a place before any kind gets a second.
function mostTelling(problems, count) {
  const kinds = [...Map.groupBy(problems, (each) => `${each.level} ${each.code}`).values()];
  const turn = new Map(kinds.flatMap((kind) => kind.map((each, at) => [each, at])));
  const placed = problems.toSorted((a, b) => turn.get(a) - turn.get(b)).slice(0, count);
  return problems.filter((each) => placed.includes(each));
}

// A link to a problem's entries stays within the selection, so that a change made there is no wider than it.
function row({ level, code, where, text, entries, hosts, clients }, selected) {
  const count = entryCount(entries.length);
  const all = link(count, "entries", { ...selected, only: entries.join(",") });
  const ofHost = hosts.includes(where) && link(where, "entries", { ...selected, host: where });
  const label = where === count ? all : ofHost || scopeLink(where);
  const whose = clients.length === 1 && !where.includes("clients/") && muted(` for ${clients[0]}`);
  const said = where === count || where.startsWith("entries/") || !entries.length;
  return h(
    "li",
    { "data-key": `${code} ${where}` },
    badge(level, level),
    h(
      "div",
      { class: "clamped", title: text, tabindex: text.length > MAY_BE_CUT && 0 },
      h("b", {}, label),
      whose,
      text.startsWith(`${where} `) ? text.slice(where.length) : `: ${text}`,
    ),
    !said && h("span", { class: "hit small" }, entries.length > NAMED_AT_MOST ? all : joined(entries.map(entryLink))),
  );
}

export function problemList(problems, selected = {}, first = FIRST_PROBLEMS) {
  const { shown, more } = firstOf(problems, "problems", first);
  const rows = mostTelling(problems, shown.length).map((each) => row(each, selected));
  return rows.length > 0 && [list(rows), more];
}

export const problemCard = (problems, selected) =>
  problems.length > 0 && card("Problems", null, problemList(problems, selected, FIRST_IN_BRIEF));

const finding = ({ code, client, text, problem }) =>
  h(
    "li",
    {},
    badge(problem ? "warning" : code === "met" ? "good" : "plain", code),
    h("div", {}, client && [h("b", {}, client), ": "], text),
  );

export const reasonList = (findings) => list(findings.toSorted((a, b) => b.problem - a.problem).map(finding));
