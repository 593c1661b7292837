// The list of chats, and the drafts that wait in them.

import { json } from "./api.js";
import { element } from "./log.js";

const [list, more, menu] = ["chats", "more", "menu"].map((id) => document.getElementById(id));
const links = new Map();
let next = null;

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

// Marks the open chat in the list. With no title it does not exist, or no longer does.
export function showCurrent(id, title) {
  if (!title) return links.get(id)?.remove();
  Object.assign(link(id), { textContent: title, ariaCurrent: "page" });
  if (!link(id).isConnected) list.prepend(link(id));
}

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
