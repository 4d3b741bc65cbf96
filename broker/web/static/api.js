// Calls to the REST API. A token is kept for this tab alone, and never in a cookie or an address.

import { redraw } from "./dom.js";
import { queryOf } from "./router.js";

const TOKEN = "pilot-broker token";
const [READ_TIMEOUT, WRITE_TIMEOUT] = [15_000, 60_000];
const [KEPT, OLD] = [30_000, 300_000];

export const session = {
  caller: null, // The token's owner.
  readOnly: "", // Why this daemon takes no change.
};

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status; // 0 where nothing answered.
    this.refused = status === 401 || status === 403;
  }
}

// `route` is a method and a path, such as "GET /status".
export async function call(route, query = {}, body = undefined, secret = sessionStorage.getItem(TOKEN)) {
  const [method, path] = route.split(" ");
  const headers = {};
  if (secret) headers.Authorization = `Bearer ${secret}`;
  if (body) headers["Content-Type"] = "application/json";
  const signal = AbortSignal.timeout(method === "GET" ? READ_TIMEOUT : WRITE_TIMEOUT);
  let reply, answer;
  try {
    reply = await fetch(`api/v1${path}?${queryOf(query)}`, { method, headers, signal, body: JSON.stringify(body) });
    answer = await reply.json();
  } catch {
    throw new ApiError(0, "the daemon does not answer");
  }

  if (!reply.ok) throw new ApiError(reply.status, answer.detail);
  return answer;
}

export async function signIn(secret) {
  const caller = await call("GET /whoami", {}, undefined, secret);
  if (!caller.role) throw new ApiError(401, "the token is unknown, revoked or expired");
  sessionStorage.setItem(TOKEN, secret);
  session.caller = caller;
  kept.clear();
}

// Takes up the tab's token after a reload, and drops one that has been revoked or has expired.
export async function checkToken() {
  const secret = sessionStorage.getItem(TOKEN);
  const caller = secret && (await call("GET /whoami"));
  if (!secret || secret !== sessionStorage.getItem(TOKEN)) return;
  if (caller.role) session.caller = caller;
  else signOut();
}

export function signOut() {
  sessionStorage.removeItem(TOKEN);
  session.caller = null;
  kept.clear();
}

const kept = new Map();

// For a reply that costs the daemon much, and that no view should wait for. Returns the latest `{ reply, error }`
// at once, and redraws the page when there is a newer one. With a `keep` of Infinity, no timer repeats the call.
export function recent(route, query = {}, keep = KEPT) {
  const key = `${route}?${queryOf(query)}`;
  const slot = kept.get(key) ?? kept.set(key, { due: 0 }).get(key);
  if (slot.due <= performance.now()) {
    Object.assign(slot, { due: Infinity, asked: Date.now() });
    call(route, query)
      .then(
        (reply) => Object.assign(slot, { reply, error: null, due: performance.now() + keep }),
        (error) => Object.assign(slot, { error, due: error.refused ? Infinity : performance.now() + keep }),
      )
      .then(redraw);
  }
  return slot;
}

// Each is read again when it is next shown. The slot is a new one, so that an answer on its way cannot fill it.
export function expireRecent() {
  for (const [key, { reply, asked }] of kept) kept.set(key, { reply, asked, due: 0 });
}

export function forgetOld() {
  for (const [key, { asked }] of kept) if (Date.now() - asked > OLD) kept.delete(key);
}
