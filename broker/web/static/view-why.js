// The reasons of each entry of a selection.

import { call } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { filterBar, selectionFilters } from "./forms.js";
import { COUNTS, card, headline, link, note, small } from "./parts.js";
import { reasonList } from "./problems.js";
import { SELECTION, selection, selects } from "./router.js";
import { firstOf } from "./table.js";

const FIRST = 20;

function explained(entry) {
  const counts = small(COUNTS.map((name) => `${number(entry[name])} ${name}`).join(" · "));
  return card(entry.name, [counts, link("Open", `entries/${entry.name}`)], reasonList(entry.findings));
}

export default {
  title: "Reasons",
  reads: SELECTION,
  head: () => [headline("Reasons"), filterBar(selectionFilters())],
  load: async () => (selects() ? { status: await call("GET /status", { ...selection(), why: true }) } : {}),
  render({ status }) {
    if (!status) return note("Select some entries.");
    const troubled = (entry) => entry.findings.some((each) => each.problem);
    const entries = Object.values(status.why).sort((a, b) => troubled(b) - troubled(a));
    const { shown, more } = firstOf(entries, "entries", FIRST);
    return [shown.map(explained), more && h("div", {}, more)];
  },
};
