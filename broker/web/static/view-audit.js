// Who changed what, and refused attempts.

import { call } from "./api.js";
import { h } from "./dom.js";
import { spaced, stamp } from "./format.js";
import { filter, filterBar, filterSwitch } from "./forms.js";
import { badge, card, headline, joined, muted, scopeLink } from "./parts.js";
import { query } from "./router.js";
import { PAGING, column, pager, table } from "./table.js";

const READS = ["target", "who", "within", "refused", ...PAGING];

// A limit of null was lifted; any other empty value was not given.
const given = ([key, value]) => value || value === 0 || key.startsWith("max_") || key === "budget";
const spelt = (value) => (value === null ? "none" : typeof value === "string" ? value : JSON.stringify(value));
const pair = ([key, value]) => [muted(`${key} `), spelt(value)];

const COLUMNS = [
  column("Time (UTC)", (each) => stamp(each.at), { style: "date" }),
  column("Who", (each) => each.who),
  column("Action", (each) => [!each.allowed && [badge("error", "refused"), " "], spaced(each.action)], {
    style: "date",
  }),
  column("Target", (each) => scopeLink(each.target), { style: "name" }),
  column(
    "Detail",
    (each) => h("div", { class: "capped" }, joined(Object.entries(each.detail).filter(given).map(pair), " · ")),
    { style: "text" },
  ),
];

export default {
  title: "Audit",
  private: true,
  reads: READS,
  head: () => [
    headline("Audit"),
    filterBar(
      filter("Target contains", "target", "entries/north", { wide: true }),
      filter("Who", "who", "a token's name"),
      filter("Within", "within", "1d"),
      filterSwitch("Only refused", "refused"),
    ),
  ],
  load: () => call("GET /audit", query(READS)),
  render: ({ records, next }) =>
    card(
      "Newest first",
      pager(records.length, next),
      table(COLUMNS, records, { key: (each) => each.id, empty: "No record matches." }),
    ),
};
