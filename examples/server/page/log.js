// Draws turns. Text enters through `append`, so it is never markup; see markdown.js for answers.

import { appendMarkdown, markdownOf } from "./markdown.js";

const DENIED = "The call was denied: ";
const SKIPPED = "This call was interrupted before it had any effect.";
const scroller = document.getElementById("scroller");

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

// An element for someone's words, which may run from right to left.
export const words = (className, ...children) => Object.assign(element("div", className, ...children), { dir: "auto" });

// The view stays at the end while the log grows, unless the reader has scrolled up.
let staysAtEnd = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  if (scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40) staysAtEnd = true;
  else if (scroller.scrollTop < lastTop) staysAtEnd = false;
  lastTop = scroller.scrollTop;
});
const sizes = new ResizeObserver(() => staysAtEnd && scrollToEnd());
[scroller, ...scroller.children].forEach((node) => sizes.observe(node));

export function scrollToEnd() {
  staysAtEnd = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

// A line of the page's own. `actions` maps the labels of buttons to what they do.
export function notice(text, actions = {}, className = "") {
  const buttons = Object.entries(actions).map(([label, action], index) =>
    Object.assign(element("button", index === 0 ? "primary" : "", label), {
      // The second click of a double click may land on the button of the next question.
      onclick: (event) => event.detail < 2 && action(),
    }),
  );
  return element("div", `notice ${className}`, element("span", "", text), ...buttons);
}

// One turn on the screen, drawn from its events, live or stored.
export class Turn {
  node = element("article", "turn");
  #cards = new Map();
  // The last element that belongs to an earlier model call than the running one.
  #beforeReply = null;
  #isReplying = false;
  // Text that is no longer part of the turn, and stays on the screen until the model writes anew.
  #outdated = null;

  constructor(events, outdatedText) {
    events.forEach((event) => this.draw(event));
    this.#keep(outdatedText);
    if (this.#outdated) this.node.append(this.#outdated);
  }

  get hasCalls() {
    return this.#cards.size > 0;
  }

  // The text on the screen that the server has not stored: that of a reply which has yet to end.
  get unstoredText() {
    const last = this.node.lastElementChild;
    const isOpen = this.#isReplying && last !== this.#beforeReply && last?.classList.contains("assistant");
    return markdownOf(this.#outdated ?? (isOpen ? last : null));
  }

  #keep(text) {
    this.#outdated = text ? words("assistant outdated") : null;
    if (text) appendMarkdown(this.#outdated, text);
  }

  draw(event) {
    const isReplaced = ["text_delta", "tool_use", "message_stop"].includes(event.type);
    this.#outdated?.remove();
    if (event.type === "retry" && event.discard_partial) this.#keep(this.unstoredText);
    if (isReplaced) this.#outdated = null;
    this.#add(event);
    if (this.#outdated) this.node.append(this.#outdated);
  }

  #add(event) {
    switch (event.type) {
      case "prompt":
        return this.node.append(words("user", event.text));
      case "input":
        return this.node.append(words("user", asText(event.message.content)));
      case "message_start":
        [this.#beforeReply, this.#isReplying] = [this.node.lastElementChild, true];
        return;
      case "message_stop":
        this.#isReplying = false;
        // A reply that was held for a verdict has had no other events.
        if (this.node.lastElementChild === this.#beforeReply) this.#reply(event.message.content);
        return;
      case "text_delta":
        return event.text && appendMarkdown(this.#growing("assistant"), event.text);
      case "thinking_delta":
        return event.text && this.#growing("thinking").append(event.text);
      case "citation":
        return this.#cite(event.citation.source);
      case "tool_use":
        return this.node.append(this.#card(event.tool_use));
      case "tool_result":
        return this.#result(event.tool_result);
      case "approval_request":
        return event.approval_id ? this.#question(event.tool_use) : this.#waitsForStaff(event.tool_use);
      case "retry":
        while (event.discard_partial && this.node.lastElementChild !== this.#beforeReply) {
          this.node.lastElementChild.remove();
        }
    }
  }

  #reply(blocks) {
    blocks.forEach((block) => this.#block(block));
    blocks.flatMap((block) => block.citations ?? []).forEach(({ source }) => this.#cite(source));
  }

  // A source's address comes from the web or a tool, so only a web address becomes a link.
  #cite({ title, url, id }) {
    const list = this.#growing("sources");
    const item = element(/^https?:\/\//i.test(url ?? "") ? "a" : "span", "", title ?? url ?? id ?? "A source");
    if (item.tagName === "A") Object.assign(item, { href: url, title: url, target: "_blank", rel: "noopener noreferrer" });
    if (![...list.children].some((listed) => listed.isEqualNode(item))) list.append(item);
  }

  #block({ type, text, thinking, tool_use }) {
    if (type === "text") this.draw({ type: "text_delta", text });
    if (type === "thinking") this.draw({ type: "thinking_delta", text: thinking });
    if (type === "tool_use") this.draw({ type, tool_use });
  }

  #growing(className) {
    const last = this.node.lastElementChild;
    const goesOn = last !== this.#beforeReply && last?.classList.contains(className);
    return goesOn ? last : this.node.appendChild(words(className));
  }

  #card({ id, name, input }) {
    const header = element("header", "", element("span", "name", name), element("span", "status", "Waiting"));
    const card = element("section", "tool", header);
    const shown = typeof input === "string" ? input : JSON.stringify(input, null, 2);
    if (shown !== "{}") card.append(element("pre", "input", shown));
    this.#cards.set(id, card);
    return card;
  }

  // The card is drawn again, since the call that waits may be a corrected one or a sub-agent's.
  #question(call) {
    const [earlier, card] = [this.#cards.get(call.id), this.#card(call)];
    if (earlier?.className === "tool") earlier.replaceWith(card);
    else this.node.append(card);
    mark(card, "asking", "Needs approval");
  }

  #waitsForStaff({ id, name }) {
    const card = this.#cards.get(id);
    if (card?.className === "tool" && card.querySelector(".name").textContent === name) mark(card, "asking", "Waits for staff");
  }

  #result({ tool_use_id, content, is_error }) {
    const [card, text] = [this.#cards.get(tool_use_id), asText(content)];
    if (!card) return;
    if (is_error && text.startsWith(DENIED)) return mark(card, "denied", "Denied");
    if (is_error && text === SKIPPED) return mark(card, "denied", "Skipped");
    mark(card, is_error ? "failed" : "done", is_error ? "Failed" : "Done");
    card.append(element("pre", "result", text));
  }
}

function mark(card, className, status) {
  card.className = `tool ${className}`;
  card.querySelector(".status").replaceChildren(status);
}

function asText(content) {
  return typeof content === "string" ? content : content.map((block) => block.text ?? "").join("");
}
