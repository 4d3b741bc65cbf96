// Limits in force, the overrides behind them, and budgets.

import { exportLimits, resetLimits, setLimits } from "./act-limits.js";
import { call } from "./api.js";
import { actionButton, open } from "./dialog.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { filterBar, selectionFilters } from "./forms.js";
import { buttons, card, headline, muted } from "./parts.js";
import { SELECTION, selection, selectionOrAll } from "./router.js";
import { budgets, limitTable, overrideTable } from "./scopes.js";
import { searchBox, searched } from "./table.js";

export default {
  title: "Limits",
  reads: SELECTION,
  head: () => [
    headline(
      "Limits",
      buttons(
        actionButton("Set limits", () => setLimits(selectionOrAll())),
        actionButton("Reset limits", () => resetLimits(selectionOrAll())),
        h("button", { onclick: () => open(exportLimits(selection())) }, "Export"),
      ),
    ),
    filterBar(selectionFilters()),
  ],
  async load() {
    const [status, { limits }] = await Promise.all([
      call("GET /status", selection()),
      call("GET /limits", selection()),
    ]);
    return { status, limits: limits.filter((each) => each.key !== "budget") };
  },
  render({ status, limits }) {
    const found = searched(limits, (each) => `${each.scope} ${each.key} ${each.origin}`);
    return [
      card("Overrides", null, overrideTable(status.overrides, "None: the configured limits bind.")),
      budgets(status.budgets),
      card(
        "Limits in force",
        [muted(number(found.length)), searchBox("Search limits")],
        limitTable(found, "No limit is set there."),
      ),
    ];
  },
};
