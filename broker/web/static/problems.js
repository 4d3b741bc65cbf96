// What is wrong: one row for each cause, and the reasons of one entry.

import { h } from "./dom.js";
import { entryCount, plural } from "./format.js";
import { badge, card, entryLink, joined, link, list, scopeLink } from "./parts.js";
import { firstOf } from "./table.js";

const FIRST_PROBLEMS = 10;
const NAMED_AT_MOST = 2;

export function verdict(problems) {
  const levels = [...Map.groupBy(problems, (each) => each.level)];
  return (
    levels.map(([level, all]) => plural(all.length, level, level === "unmet" ? level : undefined)).join(", ") ||
    "Nothing is wrong"
  );
}

function row({ level, code, where, text, entries, hosts }) {
  const count = entryCount(entries.length);
  const all = link(count, "entries", { only: entries.join(",") });
  const label =
    where === count ? all : hosts.includes(where) ? link(where, "entries", { host: where }) : scopeLink(where);
  const said = where === count || where.startsWith("entries/") || !entries.length;
  return h(
    "li",
    { "data-key": `${code} ${where}` },
    badge(level, level),
    h(
      "div",
      { class: "clamped", title: text },
      h("b", {}, label),
      text.startsWith(`${where} `) ? text.slice(where.length) : `: ${text}`,
    ),
    !said && h("span", { class: "hit small" }, entries.length > NAMED_AT_MOST ? all : joined(entries.map(entryLink))),
  );
}

export function problemList(problems, first = FIRST_PROBLEMS) {
  const { shown, more } = firstOf(problems, "problems", first);
  return shown.length > 0 && [list(shown.map(row)), more];
}

export const problemCard = (problems) => problems.length > 0 && card("Problems", null, problemList(problems, 3));

const finding = ({ code, client, text, problem }) =>
  h(
    "li",
    {},
    badge(problem ? "warning" : code === "met" ? "good" : "plain", code),
    h("div", {}, client && [h("b", {}, client), ": "], text),
  );

export const reasonList = (findings) => list(findings.toSorted((a, b) => b.problem - a.problem).map(finding));
