// Shows answers as Markdown. The server renders it, and this is the only HTML that enters the page.

import { json } from "./api.js";
import { patch } from "./patch.js";

const BATCH_CHARS = 500_000;
const sources = new WeakMap();
const outdated = new Set();
let rendering = null;

// Adds to the Markdown of `node`. Until its first rendering, the node shows the plain text.
export function appendMarkdown(node, text) {
  sources.set(node, (sources.get(node) ?? "") + text);
  if (!node.classList.contains("markdown")) node.append(text);
  outdated.add(node);
  rendering ??= renderAll();
}

export const markdownOf = (node) => sources.get(node) ?? "";

// Resolves once every node shows all its text.
export async function rendered() {
  await rendering;
}

async function renderAll() {
  // The caller may be about to add more.
  await null;
  while (outdated.size) {
    const nodes = takeBatch();
    const texts = nodes.map((node) => sources.get(node));
    const pages = await json("POST", "/page/markdown", texts).catch(() => null);
    nodes.forEach((node, index) => {
      node.classList.toggle("markdown", pages !== null);
      if (pages) patch(node, Object.assign(document.createElement("template"), { innerHTML: pages[index] }).content);
      else node.textContent = sources.get(node);
    });
    // A growing answer is rendered whole each time, so a longer one is rendered less often.
    if (outdated.has(nodes.at(-1))) {
      await new Promise((done) => setTimeout(done, 50 + texts.at(-1).length / 100));
    }
  }
  rendering = null;
}

function takeBatch() {
  const nodes = [];
  let chars = 0;
  for (const node of outdated) {
    chars += sources.get(node).length;
    if (nodes.length && chars > BATCH_CHARS) break;
    nodes.push(node);
    outdated.delete(node);
  }
  return nodes;
}
