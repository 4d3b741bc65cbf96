// Removing, releasing and probing.

import { call } from "./api.js";
import { titled } from "./changes.js";
import { h } from "./dom.js";
import { number, plural, spaced } from "./format.js";
import { checkbox, input, reasonField } from "./forms.js";
import { caution, note } from "./parts.js";
import { go, href, queryOf } from "./router.js";
import { column, countColumn } from "./table.js";

const CHOSEN = [
  column("Entry", (each) => each.entry, { style: "text" }),
  column("State", (each) => spaced(each.state)),
  countColumn("Pilots", (each) => each.count),
];

// The call names the pilots of its preview, so no other is hit, whatever has come to pass the filter since.
function onPilots(route, filter, verb, spared, action) {
  const show = ({ dry_run, matched, chosen, ids, errors, withheld = {} }) => {
    const did = dry_run ? "This would" : Object.keys(errors).length ? "Tried to" : "Asked to";
    const count = `${number(ids.length)} of ${plural(matched, "matching pilot")}`;
    return [
      h("p", {}, matched ? h("b", {}, `${did} ${verb.toLowerCase()} ${count}.`) : "No live pilot matches."),
      ids.length < matched && note(`The others ${spared}.`),
      Object.entries(withheld).map(([reason, count]) => caution(`${number(count)} stay held: ${reason}`)),
      Object.entries(errors).map(([name, error]) =>
        h("p", { class: "notice error" }, `The back end ${name} failed: ${error}`),
      ),
      titled("By entry and state", CHOSEN, chosen),
    ];
  };
  const send = ({ reason, ...switches }, { dry_run, preview }) => {
    const flags = Object.fromEntries(Object.keys(switches).map((name) => [name, true]));
    return call(route, { ...filter, dry_run }, { ...flags, reason, only: preview?.ids });
  };
  const terms = [...queryOf(filter)].map((pair) => pair.join("=")).filter((each) => each !== "scope=*");
  const on = terms.join(", ") || "at every entry";
  return { title: `${verb} pilots`, on, verb, eager: true, gist: () => null, send, show, ...action };
}

export const remove = (filter) =>
  onPilots("POST /remove", filter, "Remove", "may have started, or are not in a queue yet", {
    about: "While a request stands, removed pilots are replaced. To prevent that, pause first.",
    fields: () => [
      checkbox("Running too: also pilots that may have started. Their payloads are lost.", "running"),
      checkbox("Force: drop them from the queue without waiting for the site.", "force"),
      reasonField(),
    ],
    danger: true,
  });

export const release = (filter) =>
  onPilots("POST /release", filter, "Release", "are not held, or stay held", {
    about: "Releases held pilots, as far as pauses and limits allow.",
    fields: reasonField,
  });

export const probe = (entry, clients) => ({
  title: "Probe",
  on: `entries/${entry}`,
  about:
    "Sends one pilot to each sub-entry, even if it is paused, disabled or backed off. Limits and budgets still bind.",
  fields: () => [
    input("Client", "client", { required: true, value: clients[0], list: "clients" }),
    h(
      "datalist",
      { id: "clients" },
      clients.map((value) => h("option", { value })),
    ),
    input("Credentials from", "credentials_from", {
      hint: "Another entry. This site gets the tokens that the client's Frontend has made for that one.",
    }),
  ],
  verb: "Send",
  async send(values) {
    const reply = await call(`POST /entries/${entry}/probe`, {}, values);
    const id = Object.values(reply.pilots);
    if (id.length) go(href(`probes/${entry}`, { id }));
    return reply;
  },
  show: ({ pilots, not_sent }) => [
    h("p", {}, `Sent ${plural(Object.keys(pilots).length, "pilot")}.`),
    Object.entries(not_sent).map(([name, why]) => caution(`${name}: not sent: ${why}`)),
  ],
});
