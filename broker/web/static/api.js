// Calls to the REST API. A token is kept for this tab alone, and never in a cookie or an address.

const TOKEN = "pilot-broker token";
const TIMEOUT = 15_000;

export const token = {
  get: () => sessionStorage.getItem(TOKEN),
  keep: (secret) => sessionStorage.setItem(TOKEN, secret),
  forget: () => sessionStorage.removeItem(TOKEN),
};

export class ApiError extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status; // 0 where nothing answered.
    this.refused = status === 401 || status === 403;
  }
}

export const pathOf = (scope) => scope.split("/").map(encodeURIComponent).join("/");

export async function call(method, path, { query = {}, body, secret = token.get() } = {}) {
  const headers = {};
  if (secret) headers.Authorization = `Bearer ${secret}`;
  if (body) headers["Content-Type"] = "application/json";
  const options = { method, headers, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT) };
  let reply, answer;
  try {
    reply = await fetch(`api/v1/${path}?${new URLSearchParams(query)}`, options);
    answer = await reply.json();
  } catch {
    throw new ApiError(0, "the daemon does not answer");
  }
  if (!reply.ok) throw new ApiError(reply.status, answer.detail);
  return answer;
}

export const get = (path, query) => call("GET", path, { query });
