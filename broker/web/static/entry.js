// One entry: why it is as it is, its counts over time, its limits and its pilots.

import { get, token } from "./api.js";
import { chart } from "./chart.js";
import { Controls } from "./controls.js";
import { h } from "./dom.js";
import { badge, budgets, buttons, card, changes, choice, figure, heading, list, meter, moment } from "./parts.js";
import { muted, note, number, origin, sentence, small, table, tiles, tokenField } from "./parts.js";
import { efficiency, percent, usageLoader } from "./usage.js";

const LATEST = 10;
const FILTERS = { live: {}, held: { state: "held" }, ended: { show: "ended" } };
const TONES = { running: "good", completed: "good", held: "warning", failed: "error", out_of_memory: "error" };

export class EntryPage {
  constructor(app, name) {
    Object.assign(this, { app, name, span: "hour", cursor: null, filter: "live", log: null });
    this.controls = new Controls(app, name);
    this.loadUsage = usageLoader({ scope: `entries/${name}` });
  }

  async load() {
    const [scope, path, span] = [`entries/${this.name}`, `entries/${encodeURIComponent(this.name)}`, this.span];
    const entry = await get(path);
    const [status, { findings }, samples, { pilots }, usage] = await Promise.all([
      get("status", { scope }),
      get(`${path}/why`),
      get(`${path}/samples`, { span }),
      get("pilots", { scope, limit: LATEST, ...FILTERS[this.filter] }),
      this.loadUsage(),
    ]);
    return { status, entry, findings, samples, span, pilots, usage };
  }

  title() {
    return this.name;
  }

  render({ entry, findings, samples, span, pilots, usage }) {
    const point = (cursor) => {
      this.cursor = cursor;
      this.app.render();
    };
    const spans = choice("Span", ["hour", "day", "week"], this.span, (span) => this.change({ span, cursor: null }));
    return [
      h("nav", {}, h("a", { href: "#/" }, "← All entries")),
      h(
        "h1",
        { tabindex: -1 },
        entry.name,
        " ",
        !entry.enabled && badge("plain", entry.in_file ? "disabled" : "not in the file"),
      ),
      tiles(entry),
      h(
        "div",
        { class: "columns" },
        h(
          "div",
          {},
          card("Reasons", null, list(findings.toSorted((a, b) => b.problem - a.problem).map(finding))),
          card("Pilots over time", spans, chart(samples, span, this.cursor, point)),
          fill(entry),
        ),
        h(
          "div",
          {},
          efficiency(usage),
          this.controls.render(entry),
          changes(entry.closures, []),
          budgets(entry.budgets),
          requests(entry),
        ),
      ),
      this.pilots(pilots),
      this.log && this.output(this.log),
    ];
  }

  change(changed) {
    Object.assign(this, changed);
    return this.app.refresh();
  }

  pilots(pilots) {
    const row = (pilot) => {
      const state = pilot.outcome || pilot.state;
      const open = h(
        "button",
        { class: "link", "aria-label": `Log of pilot ${pilot.id}`, onclick: () => this.open(pilot.id) },
        "Log",
      );
      return h(
        "tr",
        { "data-key": pilot.id },
        h("th", { scope: "row", class: "short" }, pilot.id),
        h("td", { class: "roomy short" }, pilot.job_id),
        h("td", {}, badge(TONES[state] ?? "plain", state.replaceAll("_", " "))),
        h("td", { class: "roomy short" }, pilot.sub_entry),
        h("td", { class: "roomy short" }, pilot.client),
        h("td", { class: "roomy short" }, pilot.work && achieved(pilot.work)),
        h("td", { class: "text" }, pilot.message || pilot.reason),
        h("td", {}, open),
      );
    };
    const [job, ...place] = ["Job", "Sub-entry", "Client", "Payloads"].map((text) => heading(text, "roomy"));
    const headings = [heading("Pilot"), job, heading("State"), place, heading("Reason"), h("td")];
    return card(
      "Latest pilots",
      choice("Pilots", Object.keys(FILTERS), this.filter, (filter) => this.change({ filter })),
      pilots.length ? table(headings, pilots.map(row)) : note("None."),
    );
  }

  // Read only when asked for: it may take a call to the site.
  async open(id, { secret, opener = document.activeElement } = {}) {
    const log = (this.log = { id, message: "Reading…", opener });
    this.app.render();
    document.querySelector("#close-log").focus();
    try {
      if (secret) await this.app.signIn(secret);
      if (token.get()) Object.assign(log, await get(`pilots/${id}/logs`), { message: null });
      else Object.assign(log, { message: "A pilot's output is shown only to a token.", refused: true });
    } catch (error) {
      Object.assign(log, { message: sentence(error.message), refused: error.refused });
    }
    this.app.render();
    if (log.refused) document.querySelector("#log-token input")?.focus();
  }

  output({ id, message, refused, stdout, stderr, opener }) {
    const enter = (event) => {
      event.preventDefault();
      this.open(id, { secret: event.target.token.value.trim(), opener });
    };
    const show = buttons(h("button", { class: "primary" }, "Show"));
    const form = h("form", { id: "log-token", onsubmit: enter }, tokenField(), show);
    const close = () => {
      this.log = null;
      opener.focus();
      this.app.render();
    };
    const stream = (title, text) => [
      h("h3", {}, title),
      text ? h("pre", { tabindex: 0 }, text) : note("Empty."),
    ];
    return card(
      `Output of pilot ${id}`,
      h("button", { id: "close-log", onclick: close }, "Close"),
      message ? h("p", {}, message) : [stream("Standard output", stdout), stream("Standard error", stderr)],
      refused && form,
    );
  }
}

const achieved = ({ payload_jobs, payload_failed, efficiency }) => [
  number(payload_jobs),
  payload_failed > 0 && `, ${number(payload_failed)} failed`,
  efficiency !== null && muted(` · ${percent(efficiency)} busy`),
];

const finding = ({ code, client, text, problem }) =>
  h(
    "li",
    {},
    badge(problem ? "warning" : code === "met" ? "good" : "plain", code),
    h("div", {}, client && [h("b", {}, client), ": "], text),
  );

// Every scope that binds the entry: its own first, then each sub-entry's and client's, then shared ones.
function fill(entry) {
  const own = `entries/${entry.name}`;
  const all = [...entry.derived_limits, ...entry.all_limits.filter((each) => each.key !== "budget")];
  const limits = Map.groupBy(all, (each) => each.scope);
  const named = (kind, word, parts) =>
    Object.entries(parts).map(([name, counts]) => [`${own}/${kind}/${name}`, [[muted(`${word} `), name], counts]]);
  const scopes = new Map([
    [own, ["The whole entry", entry]],
    ...named("sub_entries", "Sub-entry", entry.sub_entries),
    ...named("clients", "Client", entry.clients),
  ]);
  for (const scope of limits.keys()) if (!scopes.has(scope)) scopes.set(scope, [scope]);
  const block = ([scope, [title, counts]]) =>
    h(
      "li",
      { class: "stack", "data-key": scope },
      h(
        "div",
        { class: "spread" },
        h("b", {}, title),
        counts && small(["idle", "running", "held"].map((name) => `${number(counts[name])} ${name}`).join(" · ")),
      ),
      limits.get(scope)?.map(limitRow),
    );
  return card("Fill against limits", null, h("ul", { class: "rows" }, [...scopes].map(block)));
}

const limitRow = (limit) =>
  h(
    "div",
    { class: "limit" },
    h("code", {}, limit.key),
    meter(limit.used ?? 0, limit.limit ?? Infinity),
    h("span", { class: "figure" }, limit.limit === null ? "lifted" : `${number(limit.used)} of ${number(limit.limit)}`),
    h("span", { class: "small" }, origin(limit)),
  );

function requests(entry) {
  const row = ({ client, source, idle, total, expires }) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, client),
      figure(idle),
      total === null ? h("td", { class: "figure zero" }, "any") : figure(total),
      h("td", { class: "muted small" }, source, expires && `, until ${moment(expires)}`),
    );
  const headings = [heading("Client"), heading("Idle", "figure"), heading("Total", "figure"), heading("Source")];
  return entry.requests.length > 0 && card("Requests", null, table(headings, entry.requests.map(row)));
}
