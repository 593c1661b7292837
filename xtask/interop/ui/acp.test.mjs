// The Agent Client Protocol's official TypeScript and Python clients against `chat --acp`.
import assert from 'node:assert/strict';
import { execFile, spawn } from 'node:child_process';
import { once } from 'node:events';
import { existsSync } from 'node:fs';
import { mkdir, mkdtemp, readFile, realpath, rm, writeFile } from 'node:fs/promises';
import { createServer } from 'node:http';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable, Writable } from 'node:stream';
import { json } from 'node:stream/consumers';
import { test } from 'node:test';
import { setTimeout as sleep } from 'node:timers/promises';
import { promisify } from 'node:util';
import * as acp from '@agentclientprotocol/sdk';
import { answer } from './mcp-server.mjs';
import { CITED, env, heard, rig, until } from './model.mjs';

const PNG = 'iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==';
const text = (text) => ({ type: 'text', text });
const edit = (from, to) => ['Edit', { file_path: 'a.txt', old_string: from, new_string: to }];
const read = ['Read', { file_path: 'a.txt' }];
const never = () => new Promise(() => {});

/** A project with one file, and a home of its own in which `chat` starts. */
async function scratch(t) {
  const folder = await realpath(await mkdtemp(join(tmpdir(), 'agentkit-acp-')));
  t.after(() => rm(folder, { recursive: true }));
  const [home, root] = [join(folder, 'home'), join(folder, 'project')];
  await Promise.all([mkdir(home), mkdir(root)]);
  await writeFile(join(root, 'a.txt'), 'one\n');
  return { root, file: join(root, 'a.txt'), options: { cwd: home, env: { ...env, HOME: home, PATH: process.env.PATH } } };
}

/** Starts `chat --acp`, and keeps what an editor would show. `choose` answers its permission requests. */
async function open(t, { root, options }, args = []) {
  const child = spawn(process.env.AGENTKIT_CHAT, ['--acp', ...args], { ...options, stdio: ['pipe', 'pipe', 'inherit'] });
  t.after(() => child.kill('SIGKILL'));
  const editor = { child, exit: once(child, 'exit'), updates: [], calls: new Map(), questions: [], choose: () => 'allow_once' };
  const { agent } = acp
    .client({ name: 'test' })
    .onNotification('session/update', ({ params: { update } }) => {
      editor.updates.push(update);
      if (update.toolCallId) editor.calls.set(update.toolCallId, { ...editor.calls.get(update.toolCallId), ...update });
    })
    .onRequest('session/request_permission', async ({ params }) => {
      editor.questions.push(params);
      const kind = await editor.choose();
      const option = params.options.find((option) => option.kind === kind);
      return { outcome: option ? { outcome: 'selected', optionId: option.optionId } : { outcome: 'cancelled' } };
    })
    .connect(acp.ndJsonStream(Writable.toWeb(child.stdin), Readable.toWeb(child.stdout)));
  return Object.assign(editor, {
    agent,
    capabilities: (await agent.request('initialize', { protocolVersion: acp.PROTOCOL_VERSION })).agentCapabilities,
    async create(mcpServers = []) {
      editor.sessionId = (await agent.request('session/new', { cwd: root, mcpServers })).sessionId;
      return editor;
    },
    ask: async (...prompt) => (await agent.request('session/prompt', { sessionId: editor.sessionId, prompt })).stopReason,
    cancel: () => agent.notify('session/cancel', { sessionId: editor.sessionId }),
    said: (kind = 'agent_message_chunk') => editor.updates.filter((update) => update.sessionUpdate === kind).map(({ content }) => content.text ?? `[${content.type}]`).join(''),
    statuses: () => [...editor.calls.values()].map((call) => call.status),
  });
}

function check(name, body, args) {
  test(`ACP: ${name}`, async (t) => {
    const project = await scratch(t);
    await body(await (await open(t, project, args)).create(), project, t);
    assert.deepEqual(rig.script, []);
  });
}

const ATTACHED = [
  text('Look.'),
  { type: 'image', mimeType: 'image/png', data: PNG },
  { type: 'resource', resource: { uri: 'file:///draft.rs', text: 'fn unsaved() {}' } },
  { type: 'resource_link', name: 'b.txt', uri: 'file:///b.txt' },
];

check('text, reasoning, images and attached files', async (editor) => {
  rig.script = [{ reasoning: 'Hm.', text: 'A dot 🦀\nand code.' }, { text: 'Cut', finish: 'length' }];
  assert.deepEqual([editor.capabilities.loadSession, editor.capabilities.promptCapabilities.image], [true, true]);
  assert.equal(await editor.ask(...ATTACHED), 'end_turn');
  assert.deepEqual([editor.said('agent_thought_chunk'), editor.said()], ['Hm.', 'A dot 🦀\nand code.']);
  for (const part of [PNG, 'fn unsaved() {}', 'file:///b.txt']) assert.ok(heard().join().includes(part), part);
  assert.equal(await editor.ask(text('More.')), 'max_tokens');
});

check('a cited page is a link', async (editor) => {
  rig.script = [CITED];
  await editor.ask(text('Is it?'));
  assert.deepEqual(editor.updates.flatMap(({ content }) => content.uri ?? []), [CITED.cites[0]]);
});

check('calls have titles, paths and diffs, and the user decides on edits', async (editor, { file }) => {
  rig.script = [{ calls: [read] }, { calls: [edit('one', 'two')] }, { calls: [edit('two', 'three')] }, { text: 'Done.' }];
  editor.choose = () => (editor.questions.length === 1 ? 'allow_once' : 'reject_once');
  assert.equal(await editor.ask(text('Edit.')), 'end_turn');
  const [first, second] = editor.calls.values();
  const diff = [{ type: 'diff', path: file, oldText: 'one\n', newText: 'two\n' }];
  assert.deepEqual([first.kind, first.locations, second.kind, second.content], ['read', [{ path: file }], 'edit', diff]);
  assert.match(first.title + second.title, /Read a\.txt.*a\.txt/);
  const asked = editor.questions[0].toolCall;
  assert.deepEqual([asked.toolCallId, asked.title, asked.content], [second.toolCallId, second.title, diff]);
  assert.deepEqual([editor.statuses(), await readFile(file, 'utf8')], [['completed', 'completed', 'failed'], 'two\n']);
});

check("a sub-agent's edit is shown and asked about", async (editor, { file }) => {
  rig.script = [{ calls: [['Task', { prompt: 'Edit.' }]] }, { calls: [read] }, { calls: [edit('one', 'two')] }, { text: 'Edited.' }, { text: 'Done.' }];
  await editor.ask(text('Go.'));
  assert.deepEqual([editor.statuses(), editor.questions.length, editor.said()], [['completed', 'completed', 'completed'], 1, 'Done.']);
  assert.deepEqual([editor.calls.get(editor.questions[0].toolCall.toolCallId).content[0].path, await readFile(file, 'utf8')], [file, 'two\n']);
});

check('a command shows its output, and says if it would leave the sandbox', async (editor, { root }) => {
  const outside = { command: 'echo made > ../outside.txt', unsandboxed: true };
  rig.script = [{ calls: [['Bash', { command: 'echo "![x](y)"; exit 3' }], ['Bash', outside]] }, { text: 'Done.' }];
  await editor.ask(text('Run.'));
  const [failed] = editor.calls.values();
  assert.equal(failed.kind, 'execute');
  assert.match(failed.content[0].content.text, /^```\n.*!\[x\]\(y\).*\n```$/s);
  assert.match(JSON.stringify(editor.questions.at(-1)), /outside the sandbox.*Allow beyond the sandbox/);
  assert.equal(await readFile(join(root, '../outside.txt'), 'utf8'), 'made\n');
});

check('cancelling an answer or a question keeps what was done', async (editor, { file }) => {
  rig.script = [{ text: 'One, two', rest: never() }, { calls: [read] }, { calls: [edit('one', 'two')] }, { text: 'Fine.' }];
  const counting = editor.ask(text('Count.'));
  await until(() => editor.said() === 'One, two');
  await assert.rejects(editor.ask(text('And?')), /a prompt is running/);
  await editor.cancel();
  assert.equal(await counting, 'cancelled');
  editor.choose = () => editor.cancel();
  assert.equal(await editor.ask(text('Edit.')), 'cancelled');
  assert.equal(await editor.ask(text('Never mind.')), 'end_turn');
  assert.deepEqual([editor.statuses(), await readFile(file, 'utf8')], [['completed', 'failed'], 'one\n']);
  assert.ok(heard().includes('assistant: One, two'), heard());
});

for (const [name, stop] of Object.entries({
  'cancelling': (editor) => editor.cancel(),
  'closing the session': (editor) => editor.agent.request('session/close', { sessionId: editor.sessionId }),
  'closing the input': (editor) => editor.child.stdin.end() && editor.exit,
  'SIGTERM': (editor) => editor.child.kill() && editor.exit,
})) {
  check(`${name} ends a running command`, async (editor, { root }) => {
    const ticks = join(root, 'ticks');
    rig.script = [{ calls: [['Bash', { command: 'for i in $(seq 600); do echo >> ticks; sleep 0.1; done' }]] }];
    const running = editor.ask(text('Tick.')).catch(() => 'cancelled');
    await until(() => existsSync(ticks));
    await stop(editor);
    assert.equal(await running, 'cancelled');
    await sleep(500);
    const before = await readFile(ticks, 'utf8');
    await sleep(1000);
    assert.equal(await readFile(ticks, 'utf8'), before);
  }, ['--no-sandbox']);
}

check('a later process loads the session', async (editor, project, t) => {
  rig.script = [{ reasoning: 'Hm.', calls: [read] }, { text: 'It says one.' }, { calls: [read] }, { text: 'Still.' }];
  await editor.ask(...ATTACHED);
  editor.child.stdin.end();
  assert.deepEqual(await editor.exit, [0, null]);
  const later = Object.assign(await open(t, project), { sessionId: editor.sessionId });
  const load = (sessionId) => later.agent.request('session/load', { sessionId, cwd: project.root, mcpServers: [] });
  await assert.rejects(load('unknown'), { code: -32002 });
  await load(editor.sessionId);
  assert.deepEqual([later.said('user_message_chunk'), later.said('agent_thought_chunk'), later.said()], ['Look.[image][resource_link][resource_link]', 'Hm.', 'It says one.']);
  await later.ask(text('Again.'));
  assert.deepEqual([later.statuses(), heard().includes('assistant: It says one.')], [['completed', 'completed'], true]);
});

check("the editor's MCP servers run, and end with their session", async (editor, { root }, t) => {
  const remote = createServer(async (request, response) => {
    if (request.method !== 'POST') return response.writeHead(405).end();
    const body = answer(await json(request), request.headers['x-word']);
    response.writeHead(body ? 200 : 202, { 'content-type': 'application/json' }).end(body);
  });
  await once(remote.listen(0, '127.0.0.1'), 'listening');
  t.after(() => remote.close().closeAllConnections());
  await editor.create([
    { name: 'near', command: process.execPath, args: [join(import.meta.dirname, 'mcp-server.mjs')], env: [{ name: 'WORD', value: 'apple' }] },
    { name: 'far', type: 'http', url: `http://127.0.0.1:${remote.address().port}/mcp`, headers: [{ name: 'X-Word', value: 'pear' }] },
    { name: 'broken', command: join(root, 'missing'), args: [], env: [] },
  ]);
  rig.script = [{ calls: [['mcp__near__tell', {}], ['mcp__far__tell', {}]] }, { text: 'Done.' }];
  await editor.ask(text('Ask them.'));
  const [near, far] = heard().slice(-2).map((result) => result.split(' ').slice(1));
  assert.deepEqual([near.slice(0, 2), far], [['apple', root], ['pear']]);
  await editor.agent.request('session/close', { sessionId: editor.sessionId });
  await until(() => {
    try {
      return !process.kill(Number(near[2]), 0);
    } catch {
      return true;
    }
  });
});

check('bad requests and a failing model get clear errors, and the session goes on', async (editor, { root }) => {
  rig.script = [{ status: 401 }, { text: 'Hello.' }];
  const create = (cwd) => editor.agent.request('session/new', { cwd, mcpServers: [] });
  await assert.rejects(create('relative'), { code: -32602, message: /absolute/ });
  await assert.rejects(create(join(root, 'missing')), /missing/);
  await assert.rejects(editor.agent.request('session/prompt', { sessionId: 'unknown', prompt: [text('Hi.')] }), /not open/);
  await assert.rejects(editor.ask(text(' ')), /empty/);
  await assert.rejects(editor.ask({ type: 'audio', mimeType: 'audio/wav', data: 'AA==' }), /only text, images and files/);
  await assert.rejects(editor.ask({ type: 'image', mimeType: 'image/png', data: '*' }), /Base64/);
  await assert.rejects(editor.ask(text('Hi.')), /401/);
  assert.deepEqual([await editor.ask(text('Hi.')), editor.said()], ['end_turn', 'Hello.']);
});

test('ACP: the Python client', async (t) => {
  const { root, file, options } = await scratch(t);
  rig.script = [{ reasoning: 'Hm.', calls: [read] }, { calls: [edit('one', 'two')] }, { text: 'Done.' }, { text: 'Wait', rest: never() }];
  const [python, client] = ['venv/bin/python', 'acp_client.py'].map((name) => join(import.meta.dirname, name));
  await promisify(execFile)(python, [client, process.env.AGENTKIT_CHAT, root], options);
  assert.deepEqual([rig.script, await readFile(file, 'utf8')], [[], 'two\n']);
});
