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
const pairs = (values) =>
  joined(
    values.map(([key, value]) => [muted(`${key} `), spelt(value)]),
    " · ",
  );

function spelt(value) {
  if (value === null) return "none";
  if (Array.isArray(value)) return joined(value.map(spelt));
  if (typeof value === "object") return ["(", pairs(Object.entries(value)), ")"];
  return String(value).replace(/^([\d-]{10})T([\d:]{8})\.\d+Z$/, "$1 $2");
}

const COLUMNS = [
  column("Time (UTC)", (each) => stamp(each.at), { style: "date" }),
  column("Who", (each) => each.who),
  column("Action", (each) => [!each.allowed && [badge("error", "refused"), " "], spaced(each.action)], {
    style: "date",
  }),
  column("Target", (each) => scopeLink(each.target), { style: "name" }),
  column("Detail", (each) => h("div", { class: "capped" }, pairs(Object.entries(each.detail).filter(given))), {
    style: "text",
  }),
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
