// What all entries depend on: back ends, sources of demand, credentials and the configuration.

import { call } from "./api.js";
import { titled } from "./changes.js";
import { actionButton } from "./dialog.js";
import { h } from "./dom.js";
import { clock, entryCount, moment, named, number, orNone, plural, stamp } from "./format.js";
import { checkbox, reasonField } from "./forms.js";
import { badge, buttons, card, caution, headline, link, list, scopeLink, signature, small } from "./parts.js";
import { column, countColumn, table } from "./table.js";

const DIFFERENCES = [
  column("Where", ([where]) => where, { style: "name" }),
  column("What", ([, lines]) => lines.map((line) => h("div", {}, line)), { style: "text" }),
];

const reload = () => ({
  title: "Reload the configuration",
  about: "The daemon reads its files again. If it refuses them, the old configuration stays.",
  fields: () => [checkbox("Force: even if a file has been emptied or has gone.", "force"), reasonField()],
  verb: "Reload",
  eager: true,
  send: ({ force, reason }, { dry_run }) => call("POST /reload", { dry_run }, { force: Boolean(force), reason }),
  gist: ({ changes }) => changes,
  show: ({ dry_run, changes, masked }) => [
    h("p", {}, dry_run ? "The files are valid." : "Reloaded.", !Object.keys(changes).length && " Nothing differs."),
    masked.map((each) =>
      caution(`${each.key} of ${each.scope} stays ${orNone(each.value)}, as overridden ${signature(each)}`),
    ),
    titled("Differences", DIFFERENCES, Object.entries(changes)),
  ],
});

const state = ({ ok, error }) =>
  ok ? badge("good", "ok") : error ? badge("error", "failing") : badge("warning", "waiting");
const STATE = column("State", state, { sort: (each) => Number(!each.ok) + Number(each.notices?.length > 0) / 2 });

const BACKENDS = [
  column("Back end", (each) => scopeLink(`backends/${each.name}`), { sort: (each) => each.name, style: "name" }),
  STATE,
  column("Listed (UTC)", (each) => (each.listed_at ? stamp(each.listed_at) : "never"), { style: "date" }),
  column("Cycle", (each) => each.cycle_seconds !== null && `${number(each.cycle_seconds)} s`, {
    style: "figure roomy",
  }),
  countColumn("Cycles", (each) => each.cycles, "roomy"),
  column("Error", (each) => each.error, { style: "text" }),
];

const said = ({ error, notices }) =>
  [error, ...notices.map((each) => each.text)].map((text) => text && h("div", {}, text));
const SOURCES = [
  column("Source", (each) => each.name, { sort: (each) => each.name, style: "name" }),
  STATE,
  column("Error and notices", (each) => h("div", { class: "capped" }, said(each)), { style: "text" }),
];

const credentialState = ({ problem, expires_soon }) =>
  problem ? badge("error", "failing") : expires_soon ? badge("forecast", "overdue") : badge("good", "ok");
const CREDENTIALS = [
  column("File", (each) => each.file, { sort: (each) => each.file, style: "text" }),
  column("State", credentialState, { sort: (each) => (each.problem ? 2 : Number(each.expires_soon)) }),
  column("Kind", (each) => each.kind, { style: "roomy" }),
  column("Expires", (each) => each.expires && moment(each.expires), {
    sort: (each) => each.expires ?? "never",
    style: "date",
  }),
  column("Used at", (each) => link(entryCount(each.entries.length), "entries", { only: each.entries.join(",") }), {
    style: "short roomy",
  }),
  column("Problem", (each) => each.problem?.replace(`${each.file} `, ""), { style: "text" }),
];

// In brief, for the overview.
export function health({ backends, sources }) {
  const row = (part, text) =>
    h("li", {}, state(part), h("div", { class: "spread" }, h("b", {}, part.name), small(text)));
  // Each static request is a source, so there may be hundreds.
  const failing = named(sources).filter((each) => !each.ok);
  const well = Object.keys(sources).length - failing.length;
  return list(
    named(backends).map((each) => row(each, each.listed_at ? `listed at ${clock(each.listed_at)}` : "never listed")),
    failing.map((each) => row(each, "source of demand")),
    well > 0 && row({ ok: true, name: plural(well, "source of demand", "sources of demand") }),
  );
}

export default {
  title: "Daemon",
  head: () => headline("Daemon", buttons(actionButton("Reload the configuration", reload))),
  load: async () => ({ status: await call("GET /status") }),
  render({ status }) {
    const worstFirst = (id, empty) => ({ id, order: "State", first: 10, empty });
    return [
      card("Database", state(status.database), status.database.error && h("p", {}, status.database.error)),
      card("Back ends", null, table(BACKENDS, named(status.backends), worstFirst("backends", "None."))),
      card("Sources of demand", null, table(SOURCES, named(status.sources), worstFirst("sources", "None."))),
      card("Credentials", null, table(CREDENTIALS, status.credentials, worstFirst("credentials", "None is in use."))),
    ];
  },
};
