// Efficiency, and waste by cause.

import { h, svg } from "./dom.js";
import { day, number, percent, plural } from "./format.js";
import { card, note, small } from "./parts.js";

const USES = {
  busy: "Busy",
  startup: "Start-up",
  waiting: "Waiting for work",
  draining: "Draining",
  failed: "Failed payloads",
};

export function efficiency(usage) {
  const { efficiency, unmeasured_pilots: pilots, unmeasured_core_hours: hours } = usage;
  const since = small(`since ${day(usage.since)}`);
  const without = pilots ? `; ${plural(pilots, "pilot")} without a report` : "";
  const unknown = (pilots > 0 || hours >= 0.01) && `Not measured: ${number(hours)} core hours${without}.`;
  if (efficiency === null) {
    return card("Efficiency", since, note(unknown ? `Unknown. ${unknown}` : "No pilot has run."));
  }
  const parts = Object.keys(USES).map((use) => ({ use, hours: usage[`${use}_core_hours`] }));
  const measured = parts.reduce((sum, part) => sum + part.hours, 0) || 1;
  let left = 0;
  const block = ({ use, hours }) => {
    const [x, width] = [left, (100 * hours) / measured];
    left += width;
    return svg("rect", { class: `use-${use}`, x: `${x}%`, width: `${width}%`, height: "100%" });
  };
  const row = ({ use, hours }) =>
    h(
      "div",
      { class: `use-${use}` },
      h("dt", {}, USES[use]),
      h("dd", { class: "figure muted" }, `${number(hours)} core h`),
      h("dd", { class: "figure" }, percent(use === "busy" ? efficiency : hours / measured)),
    );
  const payloads = `${plural(usage.payload_jobs, "payload")}, ${number(usage.payload_failed)} failed`;
  return card(
    "Efficiency",
    since,
    h(
      "div",
      { class: "usage" },
      h(
        "div",
        { class: "spread" },
        h("b", {}, percent(efficiency)),
        small(`${payloads} · ${plural(usage.empty_pilots, "empty pilot")}`),
      ),
      svg("svg", { class: "meter", "aria-hidden": "true" }, parts.map(block)),
      h("dl", {}, parts.map(row)),
      unknown && small(unknown),
    ),
  );
}
