// Keeps the page in step with one session. The server has all the state: after each action, and each
// second, the page asks what has changed, so a reload or another tab shows the same chat.

import { OFFLINE, json, request, resumeTurn } from "./api.js";
import { address, announce, listMore, listNewest, moveToTop, readDraft, saveDraft, showCurrent } from "./chats.js";
import { openStream } from "./follow.js";
import { Turn, element, notice, scrollToEnd, words } from "./log.js";
import { rendered } from "./markdown.js";
import * as outbox from "./outbox.js";
import { patch } from "./patch.js";

const POLL_MS = 1000;
// How often the page looks while a worker is about to take a message.
const QUEUED_POLL_MS = 150;
// Buttons that appear this soon after an action wait, so that a second click cannot reach them.
const DOUBLE_CLICK_MS = 500;
const WAITING = "Waiting for the model…";
const RECOVERING = "The server was interrupted. The answer will go on by itself in a few seconds…";

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const linkedId = () => new URLSearchParams(location.search).get("session");
const id = linkedId() || crypto.randomUUID();
const session = `/sessions/${encodeURIComponent(id)}`;
const chat = `/page/chats/${encodeURIComponent(id)}`;
const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;
const draftKey = () => linkedId() || "";

let view = null;
// The drawn turns that are committed, by their JSON. They never change, so they are drawn once.
let drawn = new Map();
// The unfinished turn on the screen: its `turn`, its `key`, and the `source` that it was drawn from.
let live = null;
let following = null;
// What the followed turn is doing.
let progress = WAITING;
let refreshing = Promise.resolve();
let nextPoll = null;
let actions = 0;
let actedAt = -Infinity;

// A question has no id if it is someone else's to answer.
const waitsForStaff = () => view.unfinished?.events.some((event) => event.approval_id === "") ?? false;
const isLiveOutdated = () => live?.source === null;
const isQueued = () => view?.state === "idle" && view.unread?.some((message) => message.is_due);

function currentState() {
  if (actions) return "busy";
  if (outbox.unsent(id).length) return "sending";
  return isQueued() ? "queued" : (view?.state ?? "loading");
}

function currentStatus() {
  if (isQueued()) return WAITING;
  if (view?.state !== "running") return "";
  if (ui.problem.textContent === OFFLINE) return "The answer will go on when the server is back…";
  if (view.has_lost_its_server) return RECOVERING;
  return following ? progress : "The answer is being written…";
}

function updateControls() {
  document.body.dataset.state = currentState();
  ui.status.textContent = currentStatus();
  ui.stop.hidden = !(view?.state === "running" && view.can_follow);
  const wait = actedAt + DOUBLE_CLICK_MS - performance.now();
  for (const button of ui.log.querySelectorAll(".notice button")) button.disabled = actions > 0 || wait > 0;
  if (wait > 0) setTimeout(updateControls, wait + 1);
  drawWaiting();
}

// The messages that no turn has taken yet.
function drawWaiting() {
  const unread = view?.unread ?? [];
  const known = new Set([...(view?.taken ?? []), ...unread.map((message) => message.id)]);
  const bubble = (text, note) => [words("user", text), element("small", "", note)];
  const waiting = [
    ...unread.flatMap(({ text, is_due }) => bubble(text, is_due ? "Sent" : "Scheduled")),
    ...outbox.unsent(id).flatMap((message) => (known.has(message.id) ? [] : bubble(message.text, "Sending…"))),
  ];
  patch(ui.waiting, element("div", "", ...waiting));
}

// Runs one action of the user's, and then draws its outcome.
async function act(action) {
  // The button is about to be disabled or removed. On a phone the text area would open the keyboard.
  if (ui.log.contains(document.activeElement) || document.activeElement === ui.stop) {
    (isTouchScreen() ? ui.scroller : ui.text).focus({ preventScroll: true });
  }
  actions++;
  actedAt = performance.now();
  ui.problem.textContent = "";
  updateControls();
  const failure = await action().then(() => null, (error) => error);
  await refresh();
  if (failure) ui.problem.textContent = failure.message;
  actions--;
  updateControls();
}

function refresh() {
  refreshing = refreshing.then(async () => {
    try {
      const query = view?.version && !isLiveOutdated() ? `?version=${view.version}` : "";
      const latest = linkedId() ? await json("GET", chat + query) : { state: "idle", turns: [] };
      if (ui.problem.textContent === OFFLINE) ui.problem.textContent = "";
      if (latest) await show(latest);
      if (view.can_follow && !following && !isLiveOutdated() && !document.hidden) await follow();
    } catch (error) {
      ui.problem.textContent = error.message;
    }
    updateControls();
    clearTimeout(nextPoll);
    nextPoll = setTimeout(poll, isQueued() ? QUEUED_POLL_MS : POLL_MS);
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
  const before = live;
  const source = JSON.stringify([latest.state, latest.reason, latest.goes_on, latest.can_follow, unfinished]);
  if (source !== before?.source) {
    stopFollowing();
    const unstored = before && before.key === unfinished?.key ? before.turn.unstoredText : "";
    // The reply that was on the screen may have ended, and been stored, while no stream was open.
    const isStored = unfinished?.events.some(({ type, text }) => type === "text_delta" && text.startsWith(unstored));
    live = unfinished && { turn: drawUnfinished(latest, isStored ? "" : unstored), key: unfinished.key, source };
  }
  await rendered();

  // An answer that has just ended keeps its nodes, and with them the reader's selection.
  const ended = before && before !== live && [...nodes].find(([key]) => !drawn.has(key));
  if (ended) {
    patch(before.turn.node, ended[1]);
    nodes.set(ended[0], before.turn.node);
  }
  if (view && view.title !== title) announce(id, title);
  [view, drawn] = [latest, nodes];
  const wanted = [...nodes.values(), ...(live ? [live.turn.node] : [])];
  // Nodes that stay are not moved, for the same reason.
  const firstChanged = wanted.findIndex((node, index) => node !== ui.log.children[index]);
  const kept = firstChanged < 0 ? wanted.length : firstChanged;
  while (ui.log.children.length > kept) ui.log.lastElementChild.remove();
  ui.log.append(...wanted.slice(kept));
  drawWaiting();

  ui.title.textContent = title ?? "New chat";
  document.title = title ?? "agentkit chat";
  ui.rename.hidden = ui.delete.hidden = !title;
  showCurrent(id, title);
}

function drawCommitted(turn, isLast) {
  const { node } = new Turn(turn.events, turn.earlier);
  const retry = () => act(() => request("POST", `${chat}/regenerate`, { turn_id: turn.id }));
  if (turn.notice) node.append(notice(turn.notice, isLast ? { Retry: retry } : {}));
  return node;
}

// Each action names the turn or the approval that it means, so an outdated tab cannot harm another.
function drawUnfinished({ state, reason, goes_on, unfinished: { key, events, earlier } }, unstoredText) {
  const hasReply = events.some((event) => event.type !== "prompt");
  const turn = new Turn(events, unstoredText || (hasReply ? "" : earlier));
  const question = events.find((event) => event.type === "approval_request");
  if (question?.approval_id === "") {
    turn.node.append(notice(`Waiting for staff to decide on ${question.tool_use.name}.`));
  } else if (question) {
    const path = `${session}/approvals/${encodeURIComponent(question.approval_id)}`;
    const decide = (allow) => () => act(() => resumeTurn(path, { allow }));
    turn.node.append(notice(`Let the agent run ${question.tool_use.name}?`, { Allow: decide(true), Deny: decide(false) }));
  } else if (state === "suspended") {
    turn.node.append(notice("This answer waits for a tool in another app."));
  } else if (state === "interrupted") {
    const settle = (discard) => () => act(() => request("POST", `${chat}/settle`, { turn: key, discard }));
    const buttons = { Retry: () => act(() => resumeTurn(`${session}/pending/resume?${turnQuery(key)}`)) };
    if (goes_on) buttons.Stop = settle(false);
    // What a tool has done must stay visible, and so must an answer that has yet to be replaced.
    else if (!turn.hasCalls && !earlier) buttons.Discard = settle(true);
    const text = `${reason ?? "The answer was interrupted."}${goes_on ? " It will go on by itself." : ""}`;
    turn.node.append(notice(text, buttons, "error"));
  }
  return turn;
}

const turnQuery = (key) => new URLSearchParams({ turn: key });

// A new stream begins at the run's first event, so the turn is then drawn again.
function stopFollowing() {
  if (!following) return;
  following.close();
  following = null;
  live.source = null;
}

async function follow() {
  const source = (following = await openStream(`/api${session}/events`));
  if (!source) return;
  const [{ turn }, turnId] = [live, view.unfinished.id];
  progress = WAITING;
  // The next poll follows again, so a stream that keeps failing cannot spin.
  source.onerror = stopFollowing;
  source.onmessage = ({ data }) => {
    const event = JSON.parse(data);
    if (event.type === "turn_end" || event.turn_id !== turnId) {
      stopFollowing();
      return event.type === "turn_end" && refresh();
    }
    turn.draw(event);
    progress = statusAfter(event);
    ui.status.textContent = currentStatus();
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

ui.composer.onsubmit = (event) => {
  event.preventDefault();
  const text = ui.text.value;
  if (!text.trim()) return;
  ui.text.value = ui.problem.textContent = "";
  if (document.activeElement === ui.send) ui.text.focus();
  // A message ends the user's own question or a failed answer. It waits behind any other turn.
  const isStuck = ["suspended", "interrupted"].includes(view?.state) && !waitsForStaff();
  outbox.add(id, text, isStuck ? view.unfinished.key : null);
  saveDraft(draftKey(), "");
  history.replaceState(null, "", address(id));
  updateControls();
  scrollToEnd();
  sendWaiting();
};

const sendWaiting = () => outbox.flush(afterSending).then(updateControls);

// A message that the server will never take goes back to its chat's draft.
async function afterSending({ chat: chatId, text }, error) {
  const isRefused = error && outbox.isFinal(error);
  if (isRefused) saveDraft(chatId, text + readDraft(chatId));
  if (chatId !== id) return error || listNewest().catch(() => null);
  if (isRefused) ui.text.value = text + ui.text.value;
  if (error) return (ui.problem.textContent = error.message);
  await refresh();
  moveToTop(id);
}

ui.text.oninput = () => saveDraft(draftKey(), ui.text.value);
ui.text.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter is a line break.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouchScreen()) return;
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
    outbox.unsent(id).forEach((message) => outbox.forget(message.id));
    await request("DELETE", session);
    announce(id, null);
    saveDraft(id, "");
    location.replace("/");
  });

const listChats = () => listMore().catch((error) => (ui.problem.textContent = error.message));
ui.more.onclick = listChats;

// A hidden tab holds no connection, and looks again when it is shown.
function poll() {
  sendWaiting();
  if (!document.hidden) return refresh();
  nextPoll = setTimeout(poll, POLL_MS);
}
document.onvisibilitychange = () => (document.hidden ? stopFollowing() : refresh());

ui.text.value ||= readDraft(draftKey());
ui.send.disabled = false;
updateControls();
sendWaiting();
await Promise.all([listChats(), refresh()]);
