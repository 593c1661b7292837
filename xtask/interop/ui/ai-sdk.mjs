// Drives the AI SDK's AbstractChat, the class behind useChat, without a browser.
//
// Steps:   {send: TEXT, dropAfter?: N}      sends a message; the connection breaks after N chunks
//          {send: TEXT, files?, edit?: ID}  attaches files, or replaces the user message with that id
//          {approve: BOOL, reason?, tool?}  answers the first open approval
//          {output: VALUE, tool?}           answers the first open client-side call
//          {outputError: TEXT, tool?}       fails that call
//          {resend: true}                   posts the messages again
//          {regenerate: true, messageId?}
//          {reload: true}                   starts a new page that has the history up to the last user message
//          {resume: true}                   GET URL/ID/stream
// Options: {version: 7 | 6, id, messages, headers, body, timeoutMs}
// Result:  {messages, status, problems, exchanges, toolCalls}
import { loopback, recordingFetch } from './common.mjs';

const MAX_AUTOMATIC_SENDS = 5;

export async function drive(url, steps, options = {}) {
  const { version = 7, id = crypto.randomUUID(), messages = [], headers, body, timeoutMs = 30_000 } = options;
  if (version !== 7 && version !== 6) throw new Error('version must be 7 or 6');
  const ai = await import(version === 7 ? 'ai' : 'ai6');
  const wire = { exchanges: [] };
  const problems = [];
  const toolCalls = [];
  const fetch = recordingFetch(wire, timeoutMs);
  let automaticSends = 0;

  // These are the SDK's two stock conditions. A server that leaves one true for ever makes a real page loop.
  function sendAutomaticallyWhen(state) {
    const due =
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(state) ||
      ai.lastAssistantMessageIsCompleteWithToolCalls(state);
    if (!due || ++automaticSends <= MAX_AUTOMATIC_SENDS) return due;
    problems.push('the client keeps sending automatically');
    return false;
  }
  const open = (history) =>
    new (class extends ai.AbstractChat {})({
      id,
      state: memoryState(history),
      transport: new ai.DefaultChatTransport({ api: loopback(url), fetch, headers, body }),
      sendAutomaticallyWhen,
      onToolCall: ({ toolCall }) => void toolCalls.push(toolCall.toolName),
    });
  let chat = open(messages);

  function waiting(state, name) {
    const parts = chat.lastMessage?.parts.filter(ai.isToolUIPart) ?? [];
    const part = parts.find((p) => p.state === state && (!name || ai.getToolName(p) === name));
    if (!part) throw new Error(`no tool part is in the state ${state}`);
    return part;
  }
  async function perform(step) {
    if ('send' in step) return chat.sendMessage({ text: step.send, files: step.files, messageId: step.edit });
    if (step.resend) return chat.sendMessage();
    if (step.regenerate) return chat.regenerate({ messageId: step.messageId });
    if (step.resume) return chat.resumeStream();
    if (step.reload) {
      chat = open(chat.messages.slice(0, chat.messages.findLastIndex((m) => m.role === 'user') + 1));
    } else if ('approve' in step) {
      const { approval } = waiting('approval-requested', step.tool);
      await chat.addToolApprovalResponse({ id: approval.id, approved: step.approve, reason: step.reason });
    } else if ('output' in step || 'outputError' in step) {
      const part = waiting('input-available', step.tool);
      const answer = 'output' in step ? { output: step.output } : { state: 'output-error', errorText: step.outputError };
      await chat.addToolOutput({ tool: ai.getToolName(part), toolCallId: part.toolCallId, ...answer });
    } else {
      throw new Error(`unknown step ${JSON.stringify(step)}`);
    }
  }

  for (const [index, step] of steps.entries()) {
    wire.dropAfter = step.dropAfter;
    automaticSends = 0;
    const first = wire.exchanges.length;
    try {
      await perform(step);
      // Automatic sends are not awaited by the SDK, so wait until the chat has been idle for a moment.
      for (let idle = 0; idle < 3; idle = ['submitted', 'streaming'].includes(chat.status) ? 0 : idle + 1) {
        await new Promise((done) => setTimeout(done, 5));
      }
      if (step.dropAfter && chat.error?.message === 'network error') continue;
      if (chat.error) throw chat.error;
      // The client accepts a stream that just stops, so that check is the driver's.
      for (const { status, chunks } of wire.exchanges.slice(first)) {
        const ended = chunks.some((c) => c.type === 'finish' || c.type === 'abort') && chunks.at(-1) === '[DONE]';
        if (status === 200 && !ended) throw new Error('the stream ended without finish and [DONE]');
      }
    } catch (error) {
      problems.push(`step ${index}: ${error.message}`);
      break;
    }
  }
  return JSON.parse(JSON.stringify({ messages: chat.messages, status: chat.status, problems, toolCalls, exchanges: wire.exchanges }));
}

function memoryState(messages) {
  return {
    status: 'ready',
    error: undefined,
    messages: structuredClone(messages),
    snapshot: (value) => structuredClone(value),
    pushMessage(message) {
      this.messages = [...this.messages, structuredClone(message)];
    },
    popMessage() {
      this.messages = this.messages.slice(0, -1);
    },
    replaceMessage(index, message) {
      this.messages = this.messages.with(index, structuredClone(message));
    },
  };
}
