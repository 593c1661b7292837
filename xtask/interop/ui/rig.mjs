// Replicas of the `server` example on one store, with the scripted model behind them.
import assert from 'node:assert/strict';
import { spawn } from 'node:child_process';
import { mkdtemp, readFile, rm, writeFile } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { createInterface } from 'node:readline';
import { after, before, beforeEach } from 'node:test';
import { env, rig, until } from './model.mjs';

export { CITED, heard, rig, until } from './model.mjs';

/** The replicas' options. The first two are plain, and the third cannot read its notes. */
const REPLICAS = [[], [], ['--notes', '.'], ['--forbid', 'guarantee'], ['--staff-approve'], ['--staff-approve', '--for-staff']];
export const [BROKEN, GUARDED, STAFF_APPROVE, FOR_STAFF] = [2, 3, 4, 5];
let folder;

export const notes = () => readFile(join(folder, 'notes.txt'), 'utf8');
export const post = (path, body = {}, url = rig.urls[0]) =>
  fetch(url + path, { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) });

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

const replicas = [];

/** Starts one more replica, and returns its process and its URL. */
export async function startReplica(options = []) {
  const replica = spawn(process.env.AGENTKIT_SERVER, ['--port', '0', ...options], { cwd: folder, env, stdio: ['ignore', 'pipe', 'pipe'] });
  replica.stderr.on('data', (text) => (rig.log += text));
  replicas.push(replica);
  const { value: line } = await createInterface(replica.stdout)[Symbol.asyncIterator]().next();
  return { replica, url: line.replace('Listening on ', '') };
}

before(async () => {
  assert.ok(process.env.AGENTKIT_SERVER, 'set AGENTKIT_SERVER to the path of the `server` example');
  folder = await mkdtemp(join(tmpdir(), 'agentkit-ui-'));
  for (const options of REPLICAS) rig.urls.push((await startReplica(options)).url);
});

beforeEach(() => writeFile(join(folder, 'notes.txt'), ''));

after(async () => {
  replicas.forEach((replica) => replica.kill('SIGKILL'));
  await rm(folder, { recursive: true });
});
