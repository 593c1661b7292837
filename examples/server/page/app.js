// Keeps the page in step with one session. The server has all the state: after each action, and each
// second, the page asks what has changed, so a reload or another tab shows the same chat.

import { OFFLINE, json, request, startTurn } from "./api.js";
import { address, listMore, moveToTop, readDraft, saveDraft, showCurrent } from "./chats.js";
import { Turn, notice, scrollToEnd } from "./log.js";
import { rendered } from "./markdown.js";

const POLL_MS = 1000;
// Buttons that appear this soon after an action wait, so that a second click cannot reach them.
const DOUBLE_CLICK_MS = 500;
const WAITING = "Waiting for the model…";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const linkedId = () => new URLSearchParams(location.search).get("session");
const id = linkedId() || crypto.randomUUID();
const session = `/sessions/${encodeURIComponent(id)}`;
const chat = `/page/chats/${encodeURIComponent(id)}`;
const draftKey = () => linkedId() || "";

let view = null;
// The drawn turns that are committed, by their JSON. They never change, so they are drawn once.
let drawn = new Map();
let following = null;
let refreshing = Promise.resolve();
let isActing = false;
let actedAt = -Infinity;
// Why the followed turn failed, for the moment before the server has recorded it.
let lastFailure = null;

// A question has no id if it is someone else's to answer.
const waitsForStaff = () => view.unfinished?.events.some((event) => event.approval_id === "") ?? false;

function updateControls() {
  const state = isActing ? "busy" : (view?.state ?? "loading");
  document.body.dataset.state = state;
  ui.send.disabled = ["busy", "loading", "running"].includes(state) || waitsForStaff();
  ui.stop.hidden = !(view?.state === "running" && view.can_follow);
  const wait = actedAt + DOUBLE_CLICK_MS - performance.now();
  for (const button of ui.log.querySelectorAll(".notice button")) button.disabled = isActing || wait > 0;
  if (wait > 0) setTimeout(updateControls, wait + 1);
}

// Runs one action of the user's, and then draws its outcome. Resolves to whether it succeeded.
async function act(action) {
  if (isActing) return false;
  // The button is about to be disabled or removed. On a phone the text area would open the keyboard.
  if (ui.log.contains(document.activeElement) || document.activeElement === ui.stop) {
    (matchMedia("(pointer: coarse)").matches ? ui.scroller : ui.text).focus({ preventScroll: true });
  }
  isActing = true;
  actedAt = performance.now();
  ui.problem.textContent = "";
  updateControls();
  const failure = await action().then(() => null, (error) => error);
  await refresh({ force: true });
  if (failure) ui.problem.textContent = failure.message;
  isActing = false;
  updateControls();
  return !failure;
}

function refresh({ force = false } = {}) {
  refreshing = refreshing.then(async () => {
    if (following && !force) return;
    try {
      const query = view?.version && !force ? `?version=${view.version}` : "";
      const latest = linkedId() ? await json("GET", chat + query) : { state: "idle", turns: [] };
      if (ui.problem.textContent === OFFLINE) ui.problem.textContent = "";
      if (latest) await show(latest);
    } catch (error) {
      ui.problem.textContent = error.message;
    }
  });
  return refreshing;
}

async function show(latest) {
  const { turns, unfinished, title } = latest;
  const nodes = new Map(
    turns.map((turn) => {
      const isLast = turn === turns.at(-1) && !unfinished;
      const key = JSON.stringify([turn, isLast && turn.notice ? "with retry" : ""]);
      return [key, drawn.get(key) ?? drawCommitted(turn, isLast)];
    }),
  );
  const live = unfinished && drawUnfinished(latest);
  following?.close();
  following = null;
  await rendered();

  [view, drawn] = [latest, nodes];
  const wanted = [...nodes.values(), ...(live ? [live.node] : [])];
  // Nodes that stay are not moved, which keeps the reader's selection.
  const firstChanged = wanted.findIndex((node, index) => node !== ui.log.children[index]);
  const kept = firstChanged < 0 ? wanted.length : firstChanged;
  while (ui.log.children.length > kept) ui.log.lastElementChild.remove();
  ui.log.append(...wanted.slice(kept));

  ui.title.textContent = title ?? "New chat";
  document.title = title ?? "agentkit chat";
  ui.rename.hidden = ui.delete.hidden = !title;
  showCurrent(id, title);
  ui.status.textContent = view.state === "running" ? WAITING : "";
  if (view.can_follow) follow(live, unfinished);
  updateControls();
}

function drawCommitted(turn, isLast) {
  const { node } = new Turn(turn.events);
  const retry = () => act(() => request("POST", `${chat}/regenerate`, { turn_id: turn.id }));
  if (turn.notice) node.append(notice(turn.notice, isLast ? { Retry: retry } : {}));
  return node;
}

// Each action names the turn or the approval that it means, so an outdated tab cannot harm another.
function drawUnfinished({ state, reason, unfinished: { key, events } }) {
  const turn = new Turn(events);
  const question = events.find((event) => event.type === "approval_request");
  if (question?.approval_id === "") {
    turn.node.append(notice(`Waiting for staff to decide on ${question.tool_use.name}.`));
  } else if (question) {
    const path = `${session}/approvals/${encodeURIComponent(question.approval_id)}`;
    const decide = (allow) => () => act(() => startTurn(path, { allow }));
    turn.node.append(notice(`Let the agent run ${question.tool_use.name}?`, { Allow: decide(true), Deny: decide(false) }));
  } else if (state === "suspended") {
    turn.node.append(notice("This answer waits for a tool in another app."));
  } else if (state === "interrupted") {
    const actions = { Retry: () => act(() => startTurn(`${session}/pending/resume?${turnQuery(key)}`)) };
    // What a tool has done must stay visible.
    if (!turn.hasCalls) actions.Discard = () => act(() => settle(key, true));
    const seen = lastFailure?.key === key ? lastFailure.reason : null;
    turn.node.append(notice(reason ?? seen ?? "The answer was interrupted.", actions, "error"));
  }
  return turn;
}

const turnQuery = (key) => new URLSearchParams({ turn: key });
const settle = (turn, discard) => request("POST", `${chat}/settle`, { turn, discard });

// EventSource reconnects by itself, and goes on after the last event that it got.
function follow(turn, { id: turnId, key }) {
  const source = (following = new EventSource(`/api${session}/events`));
  lastFailure = null;
  const leave = () => {
    source.close();
    following = null;
    view.version = null;
  };
  source.onopen = () => {
    if (ui.problem.textContent === OFFLINE) ui.problem.textContent = "";
  };
  source.onerror = () => {
    if (source.readyState === EventSource.CLOSED) leave();
    else ui.problem.textContent = OFFLINE;
  };
  source.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "error") lastFailure = { key, reason: event.reason };
    if (event.type === "turn_end" || event.turn_id !== turnId) {
      leave();
      // Anything else waits for the next poll, so that a stream that keeps failing cannot spin.
      return event.type === "turn_end" && refresh();
    }
    turn.draw(event);
    ui.status.textContent = statusAfter(event);
  };
}

function statusAfter(event) {
  if (event.type === "retry") {
    const why = event.error.kind === "rate_limited" ? "is getting too many requests" : "did not answer";
    return `The model ${why}. Trying again in ${Math.max(1, Math.round(event.delay_ms / 1000))} s…`;
  }
  if (event.type === "text_delta" || event.type === "thinking_delta") return "";
  return event.type === "message_start" ? WAITING : "Working…";
}

ui.composer.onsubmit = async (event) => {
  event.preventDefault();
  const text = ui.text.value;
  if (ui.send.disabled || !text.trim()) return;
  ui.text.value = "";
  if (document.activeElement === ui.send) ui.text.focus();
  saveDraft(draftKey(), "");
  history.replaceState(null, "", address(id));
  scrollToEnd();
  const isSent = await act(async () => {
    if (view.unfinished) await settle(view.unfinished.key, false);
    await startTurn(`${session}/turns`, { text });
  });
  if (isSent) return moveToTop(id);
  ui.text.value = text + ui.text.value;
  saveDraft(draftKey(), ui.text.value);
};

ui.text.oninput = () => saveDraft(draftKey(), ui.text.value);
ui.text.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
};

ui.stop.onclick = ({ detail }) => {
  if (detail > 1) return;
  const path = `${session}/cancel?${turnQuery(view.unfinished.key)}`;
  act(() => request("POST", path)).then(() => {
    // An answer that has just ended by itself needs no complaint.
    if (view.state === "idle") ui.problem.textContent = "";
  });
};

// Opens a dialog, and runs `action` if its first button is pressed.
function confirmWith(dialog, action) {
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue && act(action);
  dialog.showModal();
}

ui.rename.onclick = () => {
  ui.name.value = view.title;
  confirmWith(ui.renaming, () => request("PUT", `${chat}/title`, { title: ui.name.value }));
  ui.name.select();
};

ui.delete.onclick = () =>
  confirmWith(ui.deleting, async () => {
    await request("DELETE", session);
    saveDraft(id, "");
    location.replace("/");
  });

const listChats = () => listMore().catch((error) => (ui.problem.textContent = error.message));
ui.more.onclick = listChats;

async function poll() {
  if (!document.hidden && linkedId() && !isActing) await refresh();
  setTimeout(poll, POLL_MS);
}
document.onvisibilitychange = () => document.hidden || refresh();

ui.text.value ||= readDraft(draftKey());
await Promise.all([listChats(), refresh()]);
setTimeout(poll, POLL_MS);
