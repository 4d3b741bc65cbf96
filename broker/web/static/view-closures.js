// Pauses, drains and downtimes.

import { cancelDowntimes, downtime, drain, pause, resume } from "./act-closures.js";
import { call } from "./api.js";
import { actionButton } from "./dialog.js";
import { filterBar, selectionFilters } from "./forms.js";
import { buttons, card, headline, signature } from "./parts.js";
import { SELECTION, selection, selectionOrAll } from "./router.js";
import { closureTable } from "./scopes.js";
import { searchBox, searched } from "./table.js";

const ACTIONS = { Pause: pause, Drain: drain, Downtime: downtime, Resume: resume, "Cancel downtimes": cancelDowntimes };

export default {
  title: "Closures",
  reads: SELECTION,
  head: () => [
    headline(
      "Closures",
      buttons(Object.entries(ACTIONS).map(([text, make]) => actionButton(text, () => make(selectionOrAll())))),
    ),
    filterBar(selectionFilters()),
  ],
  load: async () => ({ status: await call("GET /status", selection()) }),
  render({ status }) {
    const found = searched(status.closures, (each) => `${each.scope} ${each.kind} ${signature(each)}`);
    return card("Pauses, drains and downtimes", searchBox("Search closures"), closureTable(found, "None."));
  },
};
