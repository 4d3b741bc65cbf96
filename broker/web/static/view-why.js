// The reasons of each entry of a selection.

import { call } from "./api.js";
import { h } from "./dom.js";
import { narrowed, rowsOf } from "./entries.js";
import { number } from "./format.js";
import { filterBar, selectionFilters } from "./forms.js";
import { COUNTS, card, headline, link, small } from "./parts.js";
import { reasonList } from "./problems.js";
import { SELECTION, selection } from "./router.js";
import { firstOf } from "./table.js";

const FIRST = 20;

function explained(entry) {
  const counts = small(COUNTS.map((name) => `${number(entry[name])} ${name}`).join(" · "));
  return card(entry.name, [counts, link("Open", `entries/${entry.name}`)], reasonList(entry.findings));
}

export default {
  title: "Reasons",
  reads: [...SELECTION, "entries-all"],
  head: () => [headline("Reasons"), filterBar(selectionFilters())],
  async load() {
    const status = await call("GET /status", selection());
    const names = rowsOf(status)
      .sort((a, b) => b.urgency - a.urgency)
      .map((row) => row.name);
    // Reasons cost the daemon more than counts, so it is asked only for those that are shown.
    const { shown } = firstOf(names, "entries", FIRST);
    const asked = shown.length < names.length ? narrowed(selection(), shown, status.only_clients) : selection();
    const { why } = await call("GET /status", { ...asked, why: true });
    return { status, names, why };
  },
  render({ names, why }) {
    const { shown, more } = firstOf(names, "entries", FIRST);
    return [shown.map((name) => why[name] && explained(why[name])), more && h("div", {}, more)];
  },
};
