// Requests to the server, and its refusals as sentences.

export const OFFLINE = "The server cannot be reached.";
// A request gives up after this long, so that a stalled network cannot hold the page. Stop may have
// to wait for a dead server's lease.
const TIMEOUT_MS = 20_000;
const HANDLED = "This chat was changed somewhere else, so that was not done.";
const REFUSALS = {
  403: "That is not allowed here.",
  404: "This chat was deleted.",
  409: HANDLED,
  413: "That message is too long.",
  429: "Too many messages wait in this chat. This one is sent when there is room.",
  503: "The server is busy or restarting. Try again shortly.",
};

// Resolves to the response. It rejects with an error whose message can be shown to the user,
// and which has the `status` if the server answered.
export async function request(method, path, body) {
  const options = { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`/api${path}`, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch((cause) => {
    throw new Error(OFFLINE, { cause });
  });
  if (response.ok) return response;
  // An approval or a turn that another tab has dealt with is an invalid request to the server.
  const isOutdated = response.status === 400 && /\/(approvals|pending)\//.test(path);
  const message = isOutdated ? HANDLED : (REFUSALS[response.status] ?? "The server could not do that.");
  throw Object.assign(new Error(message), { status: response.status });
}

// Resolves to the JSON of the response, or to null if it has none.
export async function json(method, path, body) {
  const response = await request(method, path, body);
  if (response.status === 204) return null;
  return response.json().catch((cause) => {
    throw new Error(OFFLINE, { cause });
  });
}

// Resumes a turn as a detached one. Every tab reads its events in the same way, by following it.
export async function resumeTurn(path, body) {
  const response = await request("POST", path, { ...body, detach: true });
  await response.body?.cancel();
}
