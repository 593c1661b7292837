// Talks to the server. The page keeps nothing but the session's id, which is in its address.

import { clear, clearNotices, draw, element, following, notice } from "./log.js";

const POLL_MS = 1000;
const [composer, text, send, stop, sessions] = ["composer", "text", "send", "stop", "sessions"].map(
  (id) => document.getElementById(id),
);
const linked = new URLSearchParams(location.search).get("session");
const id = linked || crypto.randomUUID();
const address = (session) => `/?session=${encodeURIComponent(session)}`;
const api = `/api/sessions/${encodeURIComponent(id)}`;

// Aborting the request of a running turn cancels it, as closing the tab does.
let request = null;
let poll = null;

function setState(state) {
  document.body.dataset.state = state;
  send.disabled = state !== "idle";
  send.hidden = state === "streaming";
  stop.hidden = !send.hidden;
}

async function call(method, url, body, signal) {
  const headers = { "content-type": "application/json" };
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({ message: `HTTP status ${response.status}` }));
  throw Object.assign(new Error(), failure);
}

// EventSource cannot POST. This server sends each event as one `data:` line.
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

// Streams a turn into the page, or calls `refused` if the server does not start it.
async function run(path, body, refused) {
  let started = false;
  request = new AbortController();
  clearTimeout(poll);
  clearNotices();
  setState("streaming");
  try {
    const response = await call("POST", api + path, body, request.signal);
    started = true;
    listSessions();
    for await (const event of eventsOf(response)) {
      if (event.type === "error") throw new Error(event.message);
      following(() => draw(event, decide));
      if (event.type === "turn_end") {
        return setState(event.outcome === "completed" ? "idle" : "suspended");
      }
    }
    throw new Error("The connection closed before the turn ended.");
  } catch (error) {
    if (!started) refused?.();
    await load(error.name === "AbortError" ? null : error);
  }
}

function decide(approval, allow) {
  run(`/approvals/${encodeURIComponent(approval)}`, { allow });
}

function discard() {
  call("DELETE", `${api}/pending`).then(() => load(), load);
}

// Draws the session as the store has it, and `problem` below it.
async function load(problem) {
  clearTimeout(poll);
  let session = { state: "idle", events: [] };
  try {
    session = await (await call("GET", api)).json();
  } catch (error) {
    if (error.kind !== "session_not_found") {
      setState("offline");
      clearNotices();
      return following(() => notice(error.message, { "Try again": () => load() }, "error"));
    }
  }
  following(() => {
    clear();
    session.events.forEach((event) => draw(event, decide));
    if (problem) notice(problem.message, {}, "error");
    if (session.state === "interrupted") {
      notice("This turn was interrupted.", { Continue: () => run("/pending/resume"), Discard: discard });
    } else if (session.state === "running") {
      notice("A turn is running on this chat.");
      poll = setTimeout(() => load(problem), POLL_MS);
    }
  });
  setState(session.state);
}

async function listSessions() {
  // A failure also shows where the session is loaded.
  const rows = await call("GET", "/api/sessions").then((response) => response.json(), () => []);
  const format = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "short" });
  const links = rows.map(({ session_id, updated_at }) =>
    Object.assign(element("a", "", format.format(new Date(updated_at))), {
      href: address(session_id),
      ariaCurrent: session_id === id ? "page" : null,
    }),
  );
  sessions.replaceChildren(...links);
}

composer.onsubmit = (event) => {
  event.preventDefault();
  const prompt = text.value;
  if (send.disabled || !prompt.trim()) return;
  text.value = "";
  history.replaceState(null, "", address(id));
  const bubble = following(() => draw({ type: "prompt", text: prompt }));
  run("/turns", { text: prompt }, () => {
    bubble.remove();
    text.value = prompt + text.value;
  });
};

text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};

stop.onclick = () => request.abort();

listSessions();
if (linked) load();
else setState("idle");
