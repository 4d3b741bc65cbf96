// An entry's counts over time. Positions are in percent, so that text keeps its size at any width.

import { h, redraw, svg } from "./dom.js";
import { capital, clock, day, moment, number } from "./format.js";
import { COUNTS, muted } from "./parts.js";

const TICK_EVERY = { hour: 900, day: 6 * 3600, week: 86400 }; // Seconds.
const MOVES = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

// Round values, from zero to just past the highest.
function levels(highest) {
  const power = 10 ** Math.floor(Math.log10(Math.max(highest / 4, 1)));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((each) => each * 4 >= highest);
  return Array.from({ length: Math.max(Math.ceil(highest / step), 1) + 1 }, (_, at) => at * step);
}

// A gap stays a gap, and a lone sample is a dot.
const path = (values, top) =>
  values
    .map((value, at) => {
      if (value === null) return "";
      const point = `${at} ${(100 - (100 * value) / top).toFixed(2)}`;
      return (values[at - 1] ?? null) === null ? `M${point}h0.001` : `L${point}`;
    })
    .join("");

let cursor = null; // The step that is read out, or null for the last.

function point(step) {
  cursor = step;
  redraw();
}

export function chart(samples, span) {
  const last = samples.idle.length - 1;
  const at = Math.min(cursor ?? last, last);
  const start = Date.parse(samples.start) / 1000;
  const length = last * samples.step;
  const marks = levels(Math.max(...COUNTS.flatMap((name) => samples[name])));
  const top = marks.at(-1);
  const move = (to) => point(Math.max(0, Math.min(last, Math.round(to))));
  const when = moment((start + at * samples.step) * 1000);

  const rules = marks.map((value) => {
    const y = `${100 - (100 * value) / top}%`;
    const text = value.toLocaleString("en", { notation: "compact" });
    return [svg("line", { x2: "100%", y1: y, y2: y }), svg("text", { x: -8, y, dy: 4, "text-anchor": "end" }, text)];
  });
  const ticks = [];
  for (
    let time = Math.ceil(start / TICK_EVERY[span]) * TICK_EVERY[span];
    time <= start + length;
    time += TICK_EVERY[span]
  ) {
    const text = span === "week" ? day(time * 1000).slice(5) : clock(time * 1000).slice(0, 5);
    ticks.push(
      svg("text", { x: `${(100 * (time - start)) / length}%`, y: "100%", dy: 20, "text-anchor": "middle" }, text),
    );
  }
  const lines = svg(
    "svg",
    { viewBox: `0 0 ${last} 100`, preserveAspectRatio: "none" },
    cursor !== null && svg("line", { class: "cursor", x1: at, x2: at, y2: 100 }),
    COUNTS.toReversed().map((name) => svg("path", { class: name, d: path(samples[name], top) })),
  );
  const values = COUNTS.map((name) => (samples[name][at] === null ? "–" : number(samples[name][at])));
  const follow = (event) => {
    const box = event.currentTarget.querySelector("line").getBoundingClientRect();
    move(((event.clientX - box.left) / box.width) * last);
  };
  return [
    h(
      "div",
      {
        class: "chart",
        tabindex: 0,
        role: "slider",
        "aria-label": `Pilots over the last ${span}`,
        "aria-valuemax": last,
        "aria-valuenow": at,
        "aria-valuetext": `${when}: ${COUNTS.map((name, index) => `${values[index]} ${name}`).join(", ")}`,
        onpointermove: follow,
        onpointerdown: follow,
        onpointerleave: (event) => {
          if (event.pointerType === "mouse") point(null);
        },
        onblur: () => (cursor = null),
        onkeydown: (event) => {
          if (!(event.key in MOVES)) return;
          event.preventDefault();
          move(at + MOVES[event.key]);
        },
      },
      svg("svg", { "aria-hidden": "true" }, rules, ticks, lines),
    ),
    h(
      "p",
      { class: "legend" },
      COUNTS.map((name, index) => h("span", { class: name }, `${capital(name)} `, h("b", {}, values[index]))),
      muted(`peak from ${when}`),
    ),
  ];
}
