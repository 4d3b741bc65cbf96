// What the history suggests setting, best first.

import { pause } from "./act-closures.js";
import { applyLimits } from "./act-limits.js";
import { call, recent } from "./api.js";
import { at } from "./changes.js";
import { actionButton, open } from "./dialog.js";
import { h, readAgain } from "./dom.js";
import { day, entryCount } from "./format.js";
import { filter, filterBar, selectionFilters } from "./forms.js";
import { buttons, card, copyable, facts, headline, link, list, muted, note, scopeLink } from "./parts.js";
import { SELECTION, query } from "./router.js";
import { firstOf } from "./table.js";

const READS = [...SELECTION, "within"];
const [FIRST, FIRST_IN_BRIEF] = [20, 3];

const summary = (each) => h("div", {}, h("b", {}, scopeLink(each.scope)), ": ", each.summary);

function inFull(each) {
  const { scope, change } = each;
  const apply = () => (change.action === "pause" ? pause(at(scope)) : applyLimits(at(scope), change));
  const button = change && actionButton("Preview and apply", apply, { "aria-label": `Preview and apply at ${scope}` });
  return h(
    "li",
    { class: "stack advice", "data-key": `${each.code} ${scope}` },
    h("div", { class: "spread" }, summary(each), button),
    facts({ Evidence: each.evidence, Effect: each.effect, Command: copyable("command", each.command) }),
  );
}

const asOverlay = (advice) => ({
  title: "Export advice",
  about: "All of it, as TOML for an overlay of the configuration.",
  anyone: true,
  fields: () => copyable("TOML", advice.map((each) => each.setting).join("\n")),
});

// For other views: the best few, if there is any.
export function adviceCard(target) {
  const advice = recent("GET /advice", target, Infinity).reply?.advice ?? [];
  const rows = advice.slice(0, FIRST_IN_BRIEF).map((each) => h("li", {}, summary(each)));
  return (
    rows.length > 0 &&
    card(
      "Advice",
      link(advice.length > FIRST_IN_BRIEF ? `All ${advice.length}` : "Evidence", "advice", target),
      list(rows),
    )
  );
}

export default {
  title: "Advice",
  reads: READS,
  costly: true,
  head: () => [
    headline("Advice", buttons(h("button", { onclick: readAgain }, "Read again"))),
    filterBar(selectionFilters(), filter("History of the last", "within", "7d")),
  ],
  load: () => call("GET /advice", query(READS)),
  render({ since, judged, advice, note: lack, too_little_history: unjudged }) {
    const { shown, more } = firstOf(advice, "advice", FIRST);
    return card(
      "Best first",
      [
        muted(`${entryCount(judged)} judged, on the history since ${day(since)}`),
        advice.length > 0 && h("button", { onclick: () => open(asOverlay(advice)) }, "Export"),
      ],
      lack && h("p", {}, lack, " ", link("List them", "entries", { only: unjudged.join(",") })),
      advice.length
        ? [list(shown.map(inFull)), more]
        : judged > 0 && note("There is nothing to change at the entries that were judged."),
    );
  },
};
