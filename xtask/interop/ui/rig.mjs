// Replicas of the `server` example on one store, and a scripted Chat Completions model behind them.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { json } from 'node:stream/consumers';
import { after, before, beforeEach } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';

/**
 * `script` holds the model's next replies, each `{text, reasoning, calls: [[name, input]], finish}`.
 * `status` makes one an HTTP error, and `rest` is a promise of more text.
 * Every reply numbers its calls from `call_0`, as some servers do. `log` is what the replicas logged in this test.
 */
export const rig = { urls: [], script: [], requests: [], log: '' };
/** The replicas' options. The first two are plain, and the third cannot read its notes. */
const REPLICAS = [[], [], ['--notes', '.'], ['--forbid', 'guarantee'], ['--staff-approve'], ['--staff-approve', '--for-staff']];
export const [BROKEN, GUARDED, STAFF_APPROVE, FOR_STAFF] = [2, 3, 4, 5];
let folder;

export const notes = () => readFile(join(folder, 'notes.txt'), 'utf8');
export const post = (path, body = {}, url = rig.urls[0]) =>
  fetch(url + path, { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) });

/** The messages of the model's latest request, each as `role: content`, without the instructions. */
export const heard = () =>
  rig.requests.at(-1).messages.slice(1).map(({ role, content }) => `${role}: ${typeof content === 'string' ? content : JSON.stringify(content)}`);

export async function until(condition) {
  for (const deadline = Date.now() + 60_000; !(await condition()); await sleep(20)) {
    assert.ok(Date.now() < deadline, `never saw ${condition}`);
  }
}

/** Waits until the second replica can reach the session's turn, which the first one runs. */
export const untilShared = (id) =>
  until(async () => {
    const response = await fetch(`${rig.urls[1]}/api/sessions/${id}/events`);
    await response.body?.cancel();
    return response.status === 200 && rig.requests.length > 0;
  });

/** Allows the session's open approval on the staff's replica, in a detached turn. */
export async function allowAsStaff(id) {
  const response = await post(`/api/sessions/${id}/approvals/${await approvalId(id)}`, { allow: true, detach: true }, rig.urls[FOR_STAFF]);
  assert.equal(response.status, 200);
  await response.body.cancel();
}

export async function approvalId(id) {
  const { events } = await (await fetch(`${rig.urls[FOR_STAFF]}/api/sessions/${id}`)).json();
  return events.at(-1).approval_id;
}

/** Waits until the log has `text`, and returns how often. */
export async function timesLogged(text) {
  await until(() => rig.log.includes(text));
  return rig.log.split(text).length - 1;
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
const replicas = [];

before(async () => {
  assert.ok(process.env.AGENTKIT_SERVER, 'set AGENTKIT_SERVER to the path of the `server` example');
  folder = await mkdtemp(join(tmpdir(), 'agentkit-ui-'));
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const env = {
    AGENTKIT_BACKEND: 'openai-chat',
    AGENTKIT_BASE_URL: `http://127.0.0.1:${server.address().port}/v1`,
    AGENTKIT_MODEL: 'test-model',
    AGENTKIT_API_KEY: 'test-key',
  };
  for (const options of REPLICAS) {
    const replica = spawn(process.env.AGENTKIT_SERVER, ['--port', '0', ...options], { cwd: folder, env, stdio: ['ignore', 'pipe', 'pipe'] });
    replica.stderr.on('data', (text) => (rig.log += text));
    replicas.push(replica);
    const { value: line } = await createInterface(replica.stdout)[Symbol.asyncIterator]().next();
    rig.urls.push(line.replace('Listening on ', ''));
  }
});

beforeEach(async () => {
  Object.assign(rig, { script: [], requests: [], log: '' });
  await writeFile(join(folder, 'notes.txt'), '');
});

after(async () => {
  replicas.forEach((replica) => replica.kill('SIGKILL'));
  server.close().closeAllConnections();
  await rm(folder, { recursive: true });
});
