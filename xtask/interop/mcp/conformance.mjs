// Usage: node conformance.mjs 'CLIENT COMMAND' [SCENARIO...]
//
// Runs the official client scenarios that need no OAuth. The suite can exit with 0 after no checks at all,
// so a run passes here only if it also has enough successful checks. The client gets the server's URL as
// its last argument.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const LEGACY = '2025-11-25';
const MODERN = '2026-07-28';
// Each row has the scenario, the revision, and the checks that the official TypeScript client passes.
const RUNS = [
  ['initialize', LEGACY, 1],
  ['tools_call', LEGACY, 2],
  ['elicitation-sep1034-client-defaults', LEGACY, 5],
  ['sse-retry', LEGACY, 3],
  ['json-schema-2020-12-preservation', LEGACY, 9],
  ['tools_call', MODERN, 2],
  ['request-metadata', MODERN, 6],
  ['sep-2322-client-request-state', MODERN, 5],
  ['http-standard-headers', MODERN, 3],
  ['http-custom-headers', MODERN, 18],
  ['http-invalid-tool-headers', MODERN, 12],
  ['json-schema-ref-no-deref', MODERN, 1],
  ['json-schema-2020-12-preservation', MODERN, 9],
];
const SUITE = join(import.meta.dirname, 'node_modules/@modelcontextprotocol/conformance/dist/index.js');
// The suite's servers would listen on every interface; this keeps them on loopback. It binds a handle,
// because naming a host makes listen() asynchronous and some scenarios read their port at once.
const LOOPBACK = `data:text/javascript,${encodeURIComponent(`
  import net from 'node:net';
  const { listen } = net.Server.prototype;
  net.Server.prototype.listen = function (...args) {
    if (args[0] === 0 && typeof args[1] !== 'string') args[0] = net._createServerHandle('127.0.0.1', 0, 4);
    return listen.apply(this, args);
  };`)}`;

const [command, ...only] = process.argv.slice(2);
const names = new Set(RUNS.map(([name]) => name));
if (!command || only.some((name) => !names.has(name))) {
  console.error(`usage: node conformance.mjs 'CLIENT COMMAND' [SCENARIO...]\nscenarios: ${[...names].join(' ')}`);
  process.exit(2);
}
if (parseInt(process.versions.node) < 22) {
  console.error(`the suite needs Node 22 or later, and this is ${process.version}`);
  process.exit(2);
}

const runs = RUNS.filter(([name]) => !only.length || only.includes(name));
let failed = 0;
let total = 0;
for (const [scenario, revision, expected] of runs) {
  const out = mkdtempSync(join(tmpdir(), 'conformance-'));
  const args = ['client', '--command', command, '--scenario', scenario, '--spec-version', revision, '-o', out];
  const suite = spawnSync(process.execPath, ['--import', LOOPBACK, SUITE, ...args], { encoding: 'utf8', timeout: 90_000 });
  const file = readdirSync(out, { recursive: true }).find((path) => path.endsWith('checks.json'));
  const checks = file ? JSON.parse(readFileSync(join(out, file))) : [];
  const passed = checks.filter((check) => check.status === 'SUCCESS').length;
  const bad = checks.filter((check) => check.status === 'FAILURE' || check.status === 'WARNING');
  const ok = suite.status === 0 && !bad.length && passed >= expected;
  total += passed;
  console.log(`${ok ? 'ok  ' : 'FAIL'} ${revision} ${scenario}: ${passed} of ${expected} checks`);
  if (ok) {
    rmSync(out, { recursive: true });
    continue;
  }
  failed++;
  for (const check of bad) console.log(`     ${check.id}: ${check.errorMessage ?? check.description}`);
  console.log(file ? `     the checks and the client's output are in ${out}` : (suite.error?.message ?? suite.stderr));
}
console.log(`${runs.length - failed} of ${runs.length} runs passed, with ${total} checks`);
process.exit(failed ? 1 : 0);
