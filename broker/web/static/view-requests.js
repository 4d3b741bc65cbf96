// The requests in force, from every source.

import { call } from "./api.js";
import { actionButton, rowButton } from "./dialog.js";
import { h } from "./dom.js";
import { moment, number } from "./format.js";
import { filter, filterBar, input, lastsField } from "./forms.js";
import { buttons, card, caution, clientLink, entryLink, headline, muted } from "./parts.js";
import { param, query } from "./router.js";
import { buttonColumn, column, countColumn, searchBox, searched, table } from "./table.js";

const READS = ["client", "entry"];
const REST = "rest"; // The source of the requests that can be changed here.

const setRequest = ({ client, entry, idle, total }) => ({
  title: "Set a request",
  about: "Keeps this many of the client's pilots queued at the entry. It adds to the requests of other sources.",
  fields: () => [
    input("Client", "client", { required: true, value: client }),
    input("Entry", "entry", { required: true, value: entry }),
    input("Idle", "idle", { required: true, type: "number", min: 0, value: idle, hint: "Pilots to keep queued" }),
    input("Total", "total", {
      type: "number",
      min: 0,
      value: total,
      placeholder: "any",
      hint: "The most in any state",
    }),
    lastsField("1h"),
  ],
  verb: "Set the request",
  send: ({ idle, total, ...others }) =>
    call("PUT /requests", {}, { requests: [{ ...others, idle: Number(idle), total: total && Number(total) }] }),
  show: ({ requests: [each] }) => [
    h("p", {}, `${each.client} asks for ${number(each.idle)} idle at ${each.entry}, until ${moment(each.expires)}.`),
    each.not_served && caution(`It gets no pilot yet, as ${each.not_served}.`),
  ],
});

const withdraw = ({ client, entry, idle }) => ({
  title: "Withdraw a request",
  about: `${client} then no longer asks for these ${number(idle)} idle pilots at ${entry}.`,
  verb: "Withdraw",
  danger: true,
  send: () => call(`DELETE /requests/${client}/${entry}`),
  show: ({ requests }) => h("p", {}, requests.length ? "Withdrawn." : "There was no such request."),
});

function rowButtons(request) {
  const about = `the request of ${request.client} at ${request.entry}`;
  return buttons(
    rowButton("Edit", about, () => setRequest(request)),
    rowButton("Withdraw", about, () => withdraw(request)),
  );
}

const COLUMNS = [
  column("Client", (each) => clientLink(each.client), { sort: (each) => each.client }),
  column("Entry", (each) => entryLink(each.entry), { sort: (each) => each.entry, style: "name" }),
  countColumn("Idle", (each) => each.idle),
  column("Total", (each) => (each.total === null ? muted("any") : number(each.total)), { style: "figure" }),
  column("Source", (each) => each.source, { sort: (each) => each.source, style: "roomy" }),
  column("Expires", (each) => each.expires && moment(each.expires), {
    sort: (each) => each.expires ?? "",
    style: "short roomy",
  }),
  buttonColumn((each) => each.source === REST && rowButtons(each)),
];

export const requestCard = (requests, filled, search) =>
  card(
    "Requests",
    [search, actionButton("Set a request", () => setRequest(filled))],
    table(COLUMNS, requests, {
      id: "requests",
      key: (each) => `${each.source} ${each.client} ${each.entry}`,
      empty: "No request.",
    }),
  );

export default {
  title: "Requests",
  reads: READS,
  head: () => [headline("Requests"), filterBar(filter("Client", "client"), filter("Entry", "entry"))],
  load: () => call("GET /requests", query(READS)),
  render: ({ requests }) =>
    requestCard(
      searched(requests, (each) => `${each.client} ${each.entry} ${each.source}`),
      { client: param("client"), entry: param("entry") },
      searchBox("Search requests"),
    ),
};
