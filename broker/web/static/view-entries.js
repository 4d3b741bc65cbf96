// The status of a selection, and changes to all of it.

import { call, recent } from "./api.js";
import { entryCard } from "./entries.js";
import { filterBar, selectionFilters } from "./forms.js";
import { headline, tiles } from "./parts.js";
import { problemCard } from "./problems.js";
import { SELECTION, selection, selectionOrAll, selects } from "./router.js";

export default {
  title: "Entries",
  reads: SELECTION,
  head: () => [headline("Entries"), filterBar(selectionFilters())],
  load: async () => ({ status: await call("GET /status", selection()) }),
  render: ({ status }) => [
    selects() && [problemCard(status.problems, selection()), tiles(status.summary)],
    entryCard(status, { usage: recent("GET /usage").reply, target: selectionOrAll() }),
  ],
};
