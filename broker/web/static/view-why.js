// The reasons of each entry of a selection.

import { call } from "./api.js";
import { h } from "./dom.js";
import { named, number } from "./format.js";
import { filterBar, selectionFilters } from "./forms.js";
import { COUNTS, buttons, card, headline, link, muted, small } from "./parts.js";
import { reasonList } from "./problems.js";
import { SELECTION, here, param, selection } from "./router.js";

const AT_ONCE = 20; // Each takes a call.

export default {
  title: "Reasons",
  reads: [...SELECTION, "before"],
  head: () => [headline("Reasons"), filterBar(selectionFilters())],
  async load() {
    const status = await call("GET /status", selection());
    const from = Math.max(parseInt(param("before")) || 0, 0);
    const explained = async (entry) => ({ ...entry, ...(await call(`GET /entries/${entry.name}/why`)) });
    const all = named(status.entries);
    return {
      status,
      from,
      count: all.length,
      entries: await Promise.all(all.slice(from, from + AT_ONCE).map(explained)),
    };
  },
  render({ from, count, entries }) {
    const turn = (text, before) =>
      h("a", { class: "button", "data-key": text, href: here({ before: before || "" }) }, text);
    const counts = (entry) => small(COUNTS.map((name) => `${number(entry[name])} ${name}`).join(" · "));
    return [
      entries.map((entry) =>
        card(entry.name, [counts(entry), link("Open", `entries/${entry.name}`)], reasonList(entry.findings)),
      ),
      buttons(
        muted(`${number(entries.length && from + 1)} to ${number(from + entries.length)} of ${number(count)}`),
        from > 0 && turn("Previous", Math.max(from - AT_ONCE, 0)),
        from + AT_ONCE < count && turn("Next", from + AT_ONCE),
      ),
    ];
  },
};
