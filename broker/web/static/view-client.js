// One client alone: what it requests and gets at each entry, and what holds it back.

import { call } from "./api.js";
import { at } from "./changes.js";
import { h } from "./dom.js";
import { entryCard } from "./entries.js";
import { card, headline, link, muted, tiles } from "./parts.js";
import { problemCard } from "./problems.js";
import { budgets, closureTable, limitTable, scopeButtons } from "./scopes.js";

export default {
  title: "Client",
  head: (name) =>
    headline(
      [muted("Client "), name],
      link("Pilots", "pilots", { client: name }),
      link("Requests", "requests", { client: name }),
      link("Audit", "audit", { target: `clients/${name}` }),
    ),
  async load(name) {
    const scope = `clients/${name}`;
    const [status, { limits }] = await Promise.all([
      call("GET /status", { scope }),
      call(`GET /clients/${name}/limits`),
    ]);
    return { status, limits: limits.filter((each) => each.key !== "budget") };
  },
  render({ status, limits }, name) {
    const scope = `clients/${name}`;
    const own = (each) => `/${each.scope}`.endsWith(`/${scope}`);
    const closures = status.closures.filter(own);
    return [
      h(
        "div",
        { class: "card toolbar", role: "group", "aria-label": "Change this client" },
        h("b", {}, "At all entries together"),
        scopeButtons(at(scope)),
      ),
      problemCard(status.problems, at(`entries/*/${scope}`)),
      tiles(status.summary),
      limits.length > 0 && card("Limits", null, limitTable(limits)),
      closures.length > 0 && card("Closures", null, closureTable(closures)),
      budgets(status.budgets.filter(own)),
      entryCard(status, { target: at(`entries/*/${scope}`) }),
    ];
  },
};
