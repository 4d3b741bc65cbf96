// The frame: the navigation, the token, and loading and refreshing the view that the address names.
//
// A view has a `title`, and `load` and `render`, which get the NAME of the address. It may have:
//   reads    The parameters that `load` depends on. The others only redraw.
//   head     What stands above the data, and stays if that cannot be loaded.
//   private  It is never shown without a token.
//   costly   It is read when it is opened and after a change, and never by a timer.
//   caption  (data) gives the tab's title.

import { ApiError, checkToken, forgetOld, recent, session, signOut } from "./api.js";
import { askForToken, dialogIsOpen } from "./dialog.js";
import { h, update } from "./dom.js";
import { clock, sentence } from "./format.js";
import { badge, card, headline, note } from "./parts.js";
import { href, path, query, selection } from "./router.js";
import advice from "./view-advice.js";
import audit from "./view-audit.js";
import client from "./view-client.js";
import closures from "./view-closures.js";
import daemon from "./view-daemon.js";
import entries from "./view-entries.js";
import entry from "./view-entry.js";
import limits from "./view-limits.js";
import overview from "./view-overview.js";
import pilot from "./view-pilot.js";
import pilots from "./view-pilots.js";
import probe from "./view-probe.js";
import requests from "./view-requests.js";
import tokens from "./view-tokens.js";
import why from "./view-why.js";

const [SHORTEST_PAUSE, LONGEST_PAUSE] = [5000, 30_000];
const PAUSE_PER_READ = 20; // So a tab takes about a twentieth of the daemon's time, at most.
const NAVIGATION = { "": overview, entries, pilots, limits, closures, requests, advice, audit, tokens, daemon };
const VIEWS = new Map(Object.entries({ ...NAVIGATION, why }));
const VIEWS_OF_ONE = new Map(Object.entries({ entries: entry, clients: client, pilots: pilot, probes: probe }));
const NOWHERE = {
  title: "No such page",
  head: () => [headline("No such page"), note("The bar above leads to all that there is.")],
  load: async () => ({}),
  render: () => null,
};

let shown = {}; // The view, its name and address, and the `data` or `error` that was last loaded.
let status; // The latest, for the daemon's name and role.
let timer;
let calls = 0; // An answer to an earlier call may come late.

async function navigate() {
  const [, kind, name] = path().match(/^(\w*)(?:\/([a-z\d][\w.@:+-]*))?\/?$/i) ?? [];
  const view = (name ? VIEWS_OF_ONE : VIEWS).get(kind) ?? NOWHERE;
  const address = href(path(), query(view.reads ?? []));
  if (address === shown.address) return draw();
  const [first, moved] = [!shown.view, view !== shown.view || name !== shown.name];
  // Under a new filter the old rows stay until the new ones come, so that nothing jumps.
  shown = { view, kind, name, address, data: moved ? null : shown.data, loading: true };
  if (moved) forgetOld();
  draw();
  if (moved) scrollTo(0, 0);
  await refresh();
  const busy = dialogIsOpen() || document.querySelector("main").contains(document.activeElement);
  if (moved && !first && !busy) document.querySelector("h1")?.focus({ preventScroll: true });
}

async function load({ view, name }) {
  await checkToken();
  if (view.private && !session.caller) throw new ApiError(401, "this is shown only to a token");
  return view.load(name);
}

// A refused call goes into the audit, so it is not repeated.
const repeats = () => !document.hidden && !shown.view.costly && !shown.error?.refused;

async function refresh() {
  clearTimeout(timer);
  const [mine, began] = [++calls, performance.now()];
  const [data, error] = await load(shown).then(
    (data) => [data],
    (error) => [null, error],
  );
  if (mine !== calls) return;
  if (data) Object.assign(shown, { data, updated: Date.now() });
  else if (shown.loading || error.refused) shown.data = null;
  Object.assign(shown, { error, loading: false });
  const pause = Math.min(Math.max(PAUSE_PER_READ * (performance.now() - began), SHORTEST_PAUSE), LONGEST_PAUSE);
  if (repeats()) timer = setTimeout(refresh, pause);
  draw();
}

function draw() {
  const { view, name, data, error, loading, updated } = shown;
  if (data && !loading) status = data.status ?? recent("GET /status").reply ?? status;
  session.readOnly = status ? readOnly(status) : "";
  const caption = error && data ? "Not current" : (data && view.caption?.(data)) || name || view.title;
  document.title = [caption, status?.name, "pilot-broker"].filter(Boolean).join(" · ");
  const unwell = error && (error.status === 0 || error.status >= 500 || data);
  const since = data ? ` What follows is from ${clock(updated ?? 0)} UTC.` : "";
  update(
    document.querySelector("#page"),
    top(),
    unwell && h("p", { class: "alarm", role: "alert" }, sentence(error.message), since),
    session.readOnly && h("p", { class: "banner", "data-key": "banner" }, session.readOnly),
    h(
      "main",
      { "data-key": path(), class: error && data && "stale", "aria-busy": String(loading) },
      view.head?.(name),
      error?.refused
        ? refusal(error)
        : error && !unwell && h("p", { class: "notice error", role: "alert" }, sentence(error.message)),
      data ? view.render(data, name) : loading && h("p", { class: "muted reading" }, "Reading…"),
    ),
  );
}

function readOnly({ shadow, standby, leader }) {
  if (standby) return `This daemon is a standby. Make changes at the leader, which is ${leader ?? "not known"}.`;
  return shadow ? "This daemon is a shadow: it decides, but changes nothing." : "";
}

const refusal = (error) =>
  card(
    "A token is needed",
    h("button", { class: "primary", onclick: askForToken }, "Give a token"),
    h("p", {}, error.status === 403 ? sentence(error.message) : "The daemon shows this only to a valid token."),
  );

function top() {
  const { caller } = session;
  const leave = () => {
    signOut();
    shown.data = null;
    draw();
    refresh();
  };
  // A selection goes along to each view that takes one.
  const item = ([kind, view]) => {
    const address = href(kind, view.reads?.includes("scope") ? selection() : {});
    return h("a", { href: address, "aria-current": kind === shown.kind && "page" }, view.title);
  };
  return h(
    "header",
    { class: "top" },
    h("button", { class: "skip", onclick: () => document.querySelector("h1")?.focus() }, "Skip to the content"),
    h("b", { class: "brand" }, status?.name),
    h("nav", { "aria-label": "Views" }, Object.entries(NAVIGATION).map(item)),
    h(
      "span",
      { class: "updated muted small", title: "When the figures were read" },
      shown.updated && `${clock(shown.updated)} UTC`,
    ),
    caller && badge("note", caller.name === caller.role ? caller.name : `${caller.name} · ${caller.role}`),
    h("button", { onclick: caller ? leave : askForToken }, caller ? "Sign out" : "Sign in"),
  );
}

addEventListener("hashchange", navigate);
addEventListener("redraw", draw);
addEventListener("refresh", refresh);
document.addEventListener("visibilitychange", () => repeats() && refresh());
addEventListener("keydown", (event) => {
  const search = document.querySelector("#search") ?? document.querySelector(".filters input");
  const typing = event.target.matches("input:not([type=checkbox]), select");
  if (event.key !== "/" || !search || typing || dialogIsOpen()) return;
  event.preventDefault();
  search.select();
});
navigate();
