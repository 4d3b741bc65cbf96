// Follows the pilots of a probe to their verdicts.

import { remove } from "./act-pilots.js";
import { call } from "./api.js";
import { actionButton } from "./dialog.js";
import { badge, card, entryLink, headline, link, pilotLink } from "./parts.js";
import { query } from "./router.js";
import { buttonColumn, column, table } from "./table.js";
import { pilotReason, pilotState } from "./view-pilots.js";

const verdict = ({ outcome, ended }) =>
  outcome === "completed" ? badge("good", "passed") : ended ? badge("error", "failed") : badge("plain", "unfinished");

const COLUMNS = [
  column("Sub-entry", (pilot) => pilot.sub_entry),
  column("Verdict", verdict),
  column("Pilot", (pilot) => pilotLink(pilot.id)),
  column("State", pilotState),
  column("Node", (pilot) => pilot.node, { style: "roomy" }),
  column("Detail", pilotReason, { style: "text" }),
  buttonColumn((pilot) => link("Output", `pilots/${pilot.id}`, { output: "yes" })),
];

export default {
  title: "Probe",
  reads: ["id"],
  head: (entry) => headline(["Probe of ", entryLink(entry)]),
  load: (entry) => call("GET /pilots", { scope: entry, ...query(["id"]) }),
  render({ pilots }) {
    const id = pilots.filter((pilot) => !pilot.ended).map((pilot) => pilot.id);
    const tools = id.length > 0 && actionButton("Remove the unfinished", () => remove({ id }));
    return card(
      "Verdicts",
      tools,
      table(COLUMNS, pilots.toReversed(), { key: (pilot) => pilot.id, empty: "No pilot matches." }),
    );
  },
};
