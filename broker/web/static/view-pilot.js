// One pilot: what is known of it, its history, and its output.

import { release, remove } from "./act-pilots.js";
import { call, expireRecent, recent, session } from "./api.js";
import { actionButton, askForToken } from "./dialog.js";
import { h } from "./dom.js";
import { number, sentence, spaced, stamp } from "./format.js";
import { buttons, card, clientLink, entryLink, facts, headline, link, note } from "./parts.js";
import { param, set } from "./router.js";
import { column, table } from "./table.js";
import { achieved, pilotState } from "./view-pilots.js";

const SLOT = { cpus: "cpus", memory: "MB of memory", disk: "KB of disk", gpus: "GPUs" };
const HISTORY = [
  column("Time (UTC)", (step) => stamp(step.at), { style: "date" }),
  column("What", (step) => spaced(step.what)),
  column("Detail", (step) => step.detail, { style: "text" }),
];

export default {
  title: "Pilot",
  load: async (id) => ({ pilot: await call(`GET /pilots/${id}`) }),
  caption: ({ pilot }) => `Pilot ${pilot.id}`,
  render({ pilot }) {
    const { id } = pilot;
    return [
      headline(
        `Pilot ${id}`,
        h("span", {}, pilotState(pilot)),
        buttons(
          pilot.state === "held" && actionButton("Release", () => release({ id }), { "data-key": "release" }),
          !pilot.ended && actionButton("Remove", () => remove({ id })),
        ),
      ),
      h(
        "div",
        { class: "columns even" },
        card("Facts", null, factsOf(pilot)),
        card("History", null, table(HISTORY, pilot.history)),
      ),
      outputCard(id),
    ];
  },
};

function factsOf(pilot) {
  const { work } = pilot;
  const sizes = work && Object.keys(SLOT).map((key) => work.slot[key] && `${number(work.slot[key])} ${SLOT[key]}`);
  return facts({
    Entry: entryLink(pilot.entry),
    "Sub-entry": pilot.sub_entry,
    Client: clientLink(pilot.client),
    "Back end": pilot.backend,
    Batch: pilot.batch && link(pilot.batch, "pilots", { batch: pilot.batch }),
    Job: pilot.job_id,
    "Job at the site": pilot.site_job_id,
    Node: pilot.node,
    "The queue's state": pilot.native_state,
    Reason: pilot.reason,
    Removal: pilot.removal,
    "Last message": pilot.message,
    Payloads: work ? [achieved(work), !work.final && ", when it last reported"] : pilot.started && "unknown",
    "CPU time": work?.cpu_seconds != null && `${number(work.cpu_seconds)} s`,
    Slot: work && [...sizes, work.slot.system].filter(Boolean).join(", "),
  });
}

// Read only when asked for: it may take a call to the site.
function outputCard(id) {
  const asked = session.caller && param("output");
  const read = () => {
    expireRecent();
    set({ output: "yes" }, { replace: true });
    if (!session.caller) askForToken();
  };
  const button = h("button", { onclick: read }, asked ? "Read again" : "Read the output");
  if (!asked) return card("Output", button);
  const { reply, error } = recent(`GET /pilots/${id}/logs`, {}, Infinity);
  if (error || !reply) return card("Output", button, note(error ? sentence(error.message) : "Reading…"));
  const stream = (title, text) =>
    text && [h("h3", {}, title), h("pre", { tabindex: 0, role: "group", "aria-label": title }, text)];
  const none = !reply.stdout && !reply.stderr && note("There is no output. It may come back only when the pilot ends.");
  return card("Output", button, stream("Standard output", reply.stdout), stream("Standard error", reply.stderr), none);
}
