// A scripted Chat Completions model on loopback, for the length of a test file.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { createServer } from 'node:http';
import { json } from 'node:stream/consumers';
import { after, beforeEach } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

/**
 * `script` holds the model's next replies, each `{text, reasoning, cites: [url], calls: [[name, input]], finish}`.
 * `status` makes one an HTTP error, and `rest` is a promise of more text.
 * Every reply numbers its calls from `call_0`, as some servers do. `log` is what the replicas logged in this test.
 */
export const rig = { urls: [], script: [], requests: [], log: '' };

export const CITED = { text: 'Yes, it is.', cites: ['https://example.com/a', 'javascript:alert(1)'] };

/** The messages of the model's latest request, each as `role: content`, without the instructions. */
export const heard = () =>
  rig.requests.at(-1).messages.slice(1).map(({ role, content }) => `${role}: ${typeof content === 'string' ? content : JSON.stringify(content)}`);

export async function until(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); await sleep(20)) {
    assert.ok(Date.now() < deadline, `never saw ${condition}`);
  }
}

async function model(request, response) {
  rig.requests.push(await json(request));
  const reply = rig.script.shift() ?? { status: 400 };
  if (reply.status) return response.writeHead(reply.status).end('<html>internal.example is down</html>');
  response.writeHead(200, { 'content-type': 'text/event-stream' });
  const write = (chunk) => response.write(`data: ${JSON.stringify({ id: 'c', model: 'test-model', ...chunk })}\n\n`);
  const send = (delta, finish_reason = null) => write({ choices: [{ index: 0, delta, finish_reason }] });
  if (reply.reasoning) send({ reasoning_content: reply.reasoning });
  for (const word of reply.text?.split(/(?<= )/) ?? []) send({ content: word });
  const annotation = (url) => ({ type: 'url_citation', url_citation: { url, title: 'A page', start_index: 0, end_index: 3 } });
  if (reply.cites) send({ annotations: reply.cites.map(annotation) });
  for (const [index, [name, input]] of (reply.calls ?? []).entries()) {
    const text = JSON.stringify(input);
    send({ tool_calls: [{ index, id: `call_${index}`, type: 'function', function: { name, arguments: text.slice(0, 1) } }] });
    send({ tool_calls: [{ index, function: { arguments: text.slice(1) } }] });
  }
  if (reply.rest) send({ content: await reply.rest });
  send({}, reply.finish ?? (reply.calls ? 'tool_calls' : 'stop'));
  write({ choices: [], usage: { prompt_tokens: 30, completion_tokens: 5, total_tokens: 35 } });
  response.end('data: [DONE]\n\n');
}

const server = createServer(model);
await once(server.listen(0, '127.0.0.1'), 'listening');

/** The variables that point an example at the model. */
export const env = {
  AGENTKIT_BACKEND: 'openai-chat',
  AGENTKIT_BASE_URL: `http://127.0.0.1:${server.address().port}/v1`,
  AGENTKIT_MODEL: 'test-model',
  AGENTKIT_API_KEY: 'test-key',
};

beforeEach(() => void Object.assign(rig, { script: [], requests: [], log: '' }));
after(() => server.close().closeAllConnections());
