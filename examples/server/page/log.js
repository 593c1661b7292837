// Draws a conversation. Text enters the page only through `append`, so it is never markup.

const log = document.getElementById("log");
const scroller = document.getElementById("scroller");
const calls = new Map();
// The last element that belongs to an earlier model call than the running one.
let beforeReply = null;

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export function clear() {
  log.replaceChildren();
  calls.clear();
}

// Runs `draw`, and stays at the end unless the reader has scrolled away.
export function following(draw) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  const drawn = draw();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  return drawn;
}

// A line of the page's own. `actions` maps the labels of buttons to what they do.
export function notice(text, actions = {}, className = "") {
  const buttons = Object.entries(actions).map(([label, onclick], index) =>
    Object.assign(element("button", index === 0 ? "primary" : "", label), { onclick }),
  );
  log.append(element("div", `notice ${className}`, element("span", "", text), ...buttons));
}

export function clearNotices() {
  log.querySelectorAll(".notice").forEach((node) => node.remove());
}

// Draws one event. `decide(approvalId, allow)` answers a question.
export function draw(event, decide) {
  switch (event.type) {
    case "prompt":
      return log.appendChild(element("div", "user", event.text));
    case "message_start":
      beforeReply = log.lastElementChild;
      return;
    case "text_delta":
      return extend("assistant", event.text);
    case "thinking_delta":
      return extend("thinking", event.text);
    case "tool_use":
      return addCall(event.tool_use);
    case "tool_result": {
      const { tool_use_id, content, is_error } = event.tool_result;
      const card = mark(tool_use_id, is_error ? "failed" : "done", is_error ? "Failed" : "Done");
      return card?.append(element("pre", "result", asText(content)));
    }
    case "approval_request":
      mark(event.tool_use.id, "asking", "Needs approval");
      return notice(`Let the agent run ${event.tool_use.name}?`, {
        Allow: () => decide(event.approval_id, true),
        Deny: () => decide(event.approval_id, false),
      });
    case "retry":
      while (event.discard_partial && log.lastElementChild !== beforeReply) {
        log.lastElementChild.remove();
      }
      return;
    case "message_stop":
      if (event.stop_reason === "max_tokens") notice("The reply was cut off at its length limit.");
  }
}

function extend(className, text) {
  if (!text) return;
  if (log.lastElementChild?.className !== className) log.append(element("div", className));
  log.lastElementChild.append(text);
}

function addCall({ id, name, input }) {
  const header = element("header", "", element("span", "name", name), element("span", "status", "Waiting"));
  const card = element("section", "tool", header);
  if (asText(input) !== "{}") card.append(element("pre", "input", asText(input)));
  calls.set(id, card);
  log.append(card);
}

function mark(id, className, status) {
  const card = calls.get(id);
  if (!card) return null;
  card.className = `tool ${className}`;
  card.querySelector(".status").replaceChildren(status);
  return card;
}

function asText(value) {
  return typeof value === "string" ? value : JSON.stringify(value, null, 2);
}
