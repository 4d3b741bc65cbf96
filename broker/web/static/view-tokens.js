// Creating, listing and revoking tokens.

import { call } from "./api.js";
import { ROLES } from "./choices.js";
import { actionButton, rowButton } from "./dialog.js";
import { h } from "./dom.js";
import { moment } from "./format.js";
import { input, lastsField, optionsOf, select } from "./forms.js";
import { card, copyable, headline, link, muted } from "./parts.js";
import { buttonColumn, column, table } from "./table.js";

const create = () => ({
  title: "Create a token",
  about: "Give each person and each script a token of its own: the audit shows its name.",
  fields: (_, { role }) => [
    input("Name", "name", { required: true }),
    select("Role", "role", optionsOf(ROLES)),
    role === "client" && input("Client", "client", { required: true }),
    lastsField("until revoked"),
  ],
  verb: "Create",
  send: (values) => call("POST /tokens", {}, values),
  show: ({ name, secret }) => [
    h("p", {}, `This is the token ${name}. It is shown only this once.`),
    copyable("token", secret),
  ],
});

const revoke = ({ name }) => ({
  title: "Revoke a token",
  on: name,
  about: `It stops working at once.${name === "admin" ? " The daemon writes a new one to admin.token." : ""}`,
  verb: "Revoke",
  danger: true,
  send: () => call(`DELETE /tokens/${name}`),
  show: () => h("p", {}, `Revoked ${name}.`),
});

const COLUMNS = [
  column("Name", (each) => link(each.name, "audit", { who: each.name }), { sort: (each) => each.name, style: "name" }),
  column("Role", (each) => [each.role, each.client && ` ${each.client}`], { sort: (each) => each.role }),
  column("Created", (each) => `${moment(each.created)} by ${each.created_by}`, {
    sort: (each) => each.created,
    style: "roomy",
  }),
  column("Expires", (each) => (each.expires ? moment(each.expires) : muted("never")), {
    sort: (each) => each.expires ?? "never",
  }),
  buttonColumn((each) => rowButton("Revoke", each.name, () => revoke(each))),
];

export default {
  title: "Tokens",
  private: true,
  head: () => headline("Tokens"),
  load: () => call("GET /tokens"),
  render: ({ tokens }) =>
    card(
      "Issued",
      actionButton("Create a token", create),
      table(COLUMNS, tokens, { id: "tokens", key: (each) => each.name }),
    ),
};
