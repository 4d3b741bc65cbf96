// One entry: why it is as it is, its counts over time, its limits and its pilots.

import { probe } from "./act-pilots.js";
import { call, recent } from "./api.js";
import { at } from "./changes.js";
import { chart } from "./chart.js";
import { actionButton } from "./dialog.js";
import { h } from "./dom.js";
import { COUNT_COLUMNS, partState, partsOf } from "./entries.js";
import { optionsOf, select } from "./forms.js";
import { badge, card, choice, chosen, clientLink, columns, headline, link, muted, tiles } from "./parts.js";
import { reasonList } from "./problems.js";
import { set } from "./router.js";
import { budgets, closureTable, limitTable, scopeButtons } from "./scopes.js";
import { column, table } from "./table.js";
import { efficiency } from "./usage.js";
import { adviceCard } from "./view-advice.js";
import { pilotTable } from "./view-pilots.js";
import { requestCard } from "./view-requests.js";

const LATEST = 10;
const SPANS = ["hour", "day", "week"];
const FILTERS = { live: {}, held: { state: "held" }, ended: { show: "ended" } };
const PARTS = [
  column(
    "Part",
    (each) => [each.part === "Client" ? [muted("Client "), clientLink(each.name)] : each.name, " ", partState(each)],
    {
      style: "part-name",
    },
  ),
  ...COUNT_COLUMNS,
];

const pilotFilter = (name) => ({ scope: `entries/${name}`, ...FILTERS[chosen("pilots", Object.keys(FILTERS))] });

export default {
  title: "Entry",
  reads: ["span", "pilots"],
  async load(name) {
    const span = chosen("span", SPANS);
    const entry = await call(`GET /entries/${name}`);
    const [status, { findings }, samples, { pilots }] = await Promise.all([
      call("GET /status", at(`entries/${name}`)),
      call(`GET /entries/${name}/why`),
      call(`GET /entries/${name}/samples`, { span }),
      call("GET /pilots", { ...pilotFilter(name), limit: LATEST }),
    ]);
    return { status, entry, findings, samples, span, pilots };
  },
  render({ entry, findings, samples, span, pilots }, name) {
    const own = `entries/${name}`;
    const usage = recent("GET /usage", at(own)).reply;
    const derived = entry.derived_limits.map((each) => ({ ...each, derived: true }));
    const limits = [...entry.all_limits.filter((each) => each.key !== "budget"), ...derived];
    return [
      headline(
        name,
        !entry.enabled && badge("plain", entry.in_file ? "disabled" : "not in the file"),
        entry.closed && badge("note", entry.closed.code),
        link("Audit", "audit", { target: own }),
      ),
      toolbar(entry),
      tiles(entry),
      columns(
        [
          card("Reasons", null, reasonList(findings)),
          entry.closures.length > 0 && card("Closures", null, closureTable(entry.closures)),
          card("Pilots over time", choice("Span", "span", SPANS), chart(samples, span)),
        ],
        [
          adviceCard(at(own)),
          card("Sub-entries and clients", null, table(PARTS, partsOf(entry))),
          usage && efficiency(usage),
          budgets(entry.budgets),
        ],
      ),
      card("Limits", null, limitTable(limits, "No limit binds it.")),
      requestCard(entry.requests, { entry: name }),
      card(
        "Latest pilots",
        [
          link("Find, release or remove", "pilots", pilotFilter(name)),
          choice("Pilots", "pilots", Object.keys(FILTERS)),
        ],
        pilotTable(pilots, { entry: false }),
      ),
    ];
  },
};

// Changes go to the entry, or to any other scope that binds it.
function toolbar(entry) {
  const others = [...partsOf(entry), ...entry.all_limits, ...entry.closures].map((each) => each.scope);
  const scopes = [...new Set([`entries/${entry.name}`, ...others])];
  const scope = chosen("at", scopes);
  return h(
    "div",
    { class: "card toolbar", role: "group", "aria-label": "Change this entry" },
    select("Change", "at", optionsOf(scopes), {
      value: scope,
      onchange: ({ target }) => set({ at: target.value }, { replace: true }),
    }),
    scopeButtons(
      at(scope),
      actionButton("Probe", () => probe(entry.name, Object.keys(entry.clients))),
    ),
  );
}
