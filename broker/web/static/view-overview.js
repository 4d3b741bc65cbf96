// The first screen: is anything wrong, and where?

import { call, recent } from "./api.js";
import { h } from "./dom.js";
import { COUNT_COLUMNS, entryCard } from "./entries.js";
import { entryCount, named, number, plural } from "./format.js";
import { card, clientLink, columns, link, list, muted, tiles } from "./parts.js";
import { problemList, verdict } from "./problems.js";
import { budgets } from "./scopes.js";
import { column, table } from "./table.js";
import { efficiency } from "./usage.js";
import { adviceCard } from "./view-advice.js";
import { health } from "./view-daemon.js";

const FIRST_ENTRIES = 20;
const CLIENTS = [
  column("Client", (each) => clientLink(each.name), { sort: (each) => each.name, style: "name" }),
  ...COUNT_COLUMNS,
];

export default {
  title: "Overview",
  load: async () => ({ status: await call("GET /status") }),
  caption: ({ status }) => verdict(status.problems),
  render({ status }) {
    const { problems, summary } = status;
    const usage = recent("GET /usage").reply;
    const size = `${entryCount(summary.entries)}, ${number(summary.enabled)} enabled, ${number(summary.with_requests)} with requests`;
    return [
      h(
        "section",
        { class: `card verdict ${problems[0]?.level ?? "good"}`, "aria-label": "Problems" },
        h("header", {}, h("h1", { tabindex: -1 }, verdict(problems)), muted(size)),
        problemList(problems),
      ),
      tiles(summary),
      columns(entryCard(status, { usage, first: FIRST_ENTRIES }), [
        card(
          "Clients",
          null,
          table(CLIENTS, named(status.clients), {
            id: "clients",
            first: 10,
            key: (each) => each.name,
            empty: "No client has a request or a pilot.",
          }),
        ),
        adviceCard({}),
        usage && efficiency(usage),
        card("Back ends and demand", link("Details", "daemon"), health(status)),
        standing(status),
        budgets(status.budgets),
      ]),
    ];
  },
};

const standing = ({ closures, overrides }) =>
  closures.length + overrides.length > 0 &&
  card(
    "Set by operators",
    null,
    list(
      closures.length > 0 &&
        h(
          "li",
          {},
          link(plural(closures.length, "pause, drain or downtime", "pauses, drains and downtimes"), "closures"),
        ),
      overrides.length > 0 &&
        h("li", {}, link(plural(overrides.length, "override of a limit", "overrides of limits"), "limits")),
    ),
  );
