// Pilots that pass a filter, the newest first.

import { release, remove } from "./act-pilots.js";
import { call } from "./api.js";
import { OUTCOMES, STATES } from "./choices.js";
import { actionButton } from "./dialog.js";
import { number, percent, spaced, stamp } from "./format.js";
import { filter, filterBar, filterChoice, optionsOf, selectionFilters } from "./forms.js";
import { badge, buttons, card, clientLink, entryLink, headline, muted, pilotLink, small } from "./parts.js";
import { SELECTION, param, query, selectionOrAll } from "./router.js";
import { PAGING, column, pager, table } from "./table.js";

const OF_LIVE = [...SELECTION, "client", "state", "matching", "older_than", "id", "job", "batch"];
const READS = [...OF_LIVE, "show", "outcome", ...PAGING];
const SHOW = { "": "As filtered", live: "Live", ended: "Ended", all: "Live and ended" };
const TONES = {
  running: "good",
  completed: "good",
  idle: "note",
  held: "warning",
  failed: "error",
  out_of_memory: "error",
};

export function pilotState({ outcome, state, exit_code }) {
  const word = outcome ?? state;
  return [badge(TONES[word] ?? "plain", spaced(word)), Boolean(exit_code) && small(` exit ${exit_code}`)];
}

export const pilotReason = (pilot) => (pilot.ended ? pilot.message : pilot.reason || pilot.removal);

export const achieved = ({ payload_jobs, payload_failed, efficiency }) => [
  number(payload_jobs),
  payload_failed > 0 && `, ${number(payload_failed)} failed`,
  efficiency !== null && muted(` · ${percent(efficiency)} busy`),
];

export function pilotTable(pilots, { entry = true } = {}) {
  const any = (key) => pilots.some((each) => each[key]);
  const columns = [
    column("Pilot", (each) => pilotLink(each.id), { style: "short" }),
    entry && column("Entry", (each) => entryLink(each.entry), { style: "name" }),
    column("Sub-entry", (each) => each.sub_entry, { style: "roomy" }),
    column("Client", (each) => clientLink(each.client), { style: "roomy" }),
    column("Job", (each) => each.job_id, { style: "short roomy" }),
    column("State", pilotState),
    column("Since (UTC)", (each) => stamp(each.since), { style: "short roomy" }),
    any("node") && column("Node", (each) => each.node, { style: "roomy" }),
    any("work") && column("Payloads", (each) => each.work && achieved(each.work), { style: "roomy" }),
    column("Reason", pilotReason, { style: "text" }),
  ];
  return table(columns.filter(Boolean), pilots, { key: (each) => each.id, empty: "No pilot matches." });
}

function head() {
  const live = () => ({ ...query(OF_LIVE), ...selectionOrAll() });
  // These two filters do not reach a removal, which would then hit pilots that are not listed.
  const ended = (param("outcome") || param("show") === "ended") && {
    disabled: true,
    title: "These pilots have ended.",
  };
  return [
    headline(
      "Pilots",
      buttons(
        actionButton("Release", () => release(live()), ended),
        actionButton("Remove", () => remove(live()), ended),
      ),
    ),
    filterBar(
      selectionFilters(),
      filter("Client", "client"),
      filterChoice("State", "state", { "": "Any", ...optionsOf(STATES, spaced) }),
      filterChoice("Show", "show", SHOW),
      filterChoice("Outcome", "outcome", { "": "Any", ...optionsOf(OUTCOMES, spaced) }),
      filter("Reason contains", "matching"),
      filter("Older than", "older_than", "2h"),
      filter("Pilot ids", "id"),
      filter("Job id", "job"),
      filter("Batch", "batch"),
    ),
  ];
}

export default {
  title: "Pilots",
  reads: READS,
  head,
  load: () => call("GET /pilots", query(READS)),
  render: ({ pilots, next }) => card("Newest first", pager(pilots.length, next), pilotTable(pilots)),
};
