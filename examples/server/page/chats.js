// The list of chats, and the drafts that wait in them.

import { json } from "./api.js";
import { element } from "./log.js";

const [list, more, menu] = ["chats", "more", "menu"].map((id) => document.getElementById(id));
const links = new Map();
let next = null;
const otherTabs = new BroadcastChannel("chats");
otherTabs.onmessage = ({ data: { id, title } }) => showTitle(id, title);

export const address = (id) => `/?session=${encodeURIComponent(id)}`;

function link(id) {
  if (!links.has(id)) links.set(id, Object.assign(element("a", ""), { href: address(id) }));
  return links.get(id);
}

// Adds the next page. A chat that is already listed keeps its place.
export async function listMore() {
  const page = await json("GET", next ? `/page/chats?${new URLSearchParams({ after: next })}` : "/page/chats");
  for (const { id, title } of page.chats) {
    if (!link(id).isConnected) list.append(Object.assign(link(id), { textContent: title }));
  }
  next = page.next;
  more.hidden = !next;
}

// Adds the chats that have begun since the list was loaded.
export async function listNewest() {
  const { chats } = await json("GET", "/page/chats");
  for (const { id, title } of chats.reverse()) showTitle(id, title);
}

// With no title the chat does not exist, or no longer does.
function showTitle(id, title) {
  if (!title) return links.get(id)?.remove();
  link(id).textContent = title;
  if (!link(id).isConnected) list.prepend(link(id));
}

// Marks the open chat in the list.
export function showCurrent(id, title) {
  showTitle(id, title);
  link(id).ariaCurrent = "page";
}

// Tells the other tabs' lists that a chat is new, renamed or, with no title, deleted.
export const announce = (id, title) => otherTabs.postMessage({ id, title });

export function moveToTop(id) {
  if (link(id).isConnected) list.prepend(link(id));
}

// A browser may refuse storage, and then a draft lasts only as long as its page.
export function readDraft(key) {
  try {
    return localStorage.getItem(`draft:${key}`) ?? "";
  } catch {
    return "";
  }
}

export function saveDraft(key, text) {
  try {
    if (text) localStorage.setItem(`draft:${key}`, text);
    else localStorage.removeItem(`draft:${key}`);
  } catch {
    return;
  }
}

menu.onclick = () => {
  menu.ariaExpanded = String(document.body.classList.toggle("listing"));
};
