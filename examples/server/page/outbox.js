// Messages that the server is not yet known to have. They are kept in the browser and sent until it
// does. Each has an id, so the server takes it once, however often it is sent and by however many tabs.

import { request } from "./api.js";

const PREFIX = "outbox:";
const messages = new Map();
let sending = null;

// A browser may refuse storage, and then a message lasts only as long as its page.
function withStorage(action) {
  try {
    action(localStorage);
  } catch {
    return;
  }
}

withStorage((storage) => {
  const stored = Object.keys(storage).filter((key) => key.startsWith(PREFIX));
  const parsed = stored.map((key) => JSON.parse(storage.getItem(key)));
  for (const message of parsed.sort((a, b) => a.at - b.at)) messages.set(message.id, message);
});
// Another tab has sent it, or has deleted its chat.
addEventListener("storage", ({ key, newValue }) => {
  if (key?.startsWith(PREFIX) && newValue === null) messages.delete(key.slice(PREFIX.length));
});

export const unsent = (chat) => [...messages.values()].filter((message) => message.chat === chat);

// `ends` is the key of an unfinished turn that the message is to end.
export function add(chat, text, ends) {
  const message = { id: crypto.randomUUID(), at: Date.now(), chat, text, ends };
  messages.set(message.id, message);
  withStorage((storage) => storage.setItem(PREFIX + message.id, JSON.stringify(message)));
}

export function forget(id) {
  messages.delete(id);
  withStorage((storage) => storage.removeItem(PREFIX + id));
}

// Sends what waits, of every chat, in order. `sent(message, error)` hears of each attempt's outcome.
// A message stays if the error may pass, and holds up only those of its own chat.
export function flush(sent) {
  sending ??= sendAll(sent).finally(() => (sending = null));
  return sending;
}

export const isFinal = (error) => error.status < 500 && ![408, 429].includes(error.status);

async function sendAll(sent) {
  const heldUp = new Set();
  for (const message of messages.values()) {
    if (heldUp.has(message.chat)) continue;
    const error = await send(message).then(() => null, (error) => error);
    await sent(message, error);
    if (!error || isFinal(error)) forget(message.id);
    else heldUp.add(message.chat);
  }
}

async function send({ id, chat, text, ends }) {
  const path = encodeURIComponent(chat);
  if (ends) {
    // If the turn has ended or gone on meanwhile, the message is still wanted.
    await request("POST", `/page/chats/${path}/settle`, { turn: ends, discard: false }).catch((error) => {
      if (!isFinal(error)) throw error;
    });
  }
  await request("POST", `/sessions/${path}/messages`, { id, text });
}
