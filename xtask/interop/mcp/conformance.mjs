// Usage: node conformance.mjs 'CLIENT COMMAND' [SCENARIO...]
//
// Runs the official client scenarios. The suite can exit with 0 after no checks at all,
// so a run passes here only if it also has enough successful checks. The client gets the server's URL as
// its last argument.
import { spawnSync } from 'node:child_process';
import { mkdtempSync, readFileSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

const FIRST_WITH_AUTH = '2025-03-26';
const LEGACY = '2025-11-25';
const MODERN = '2026-07-28';
// Each row has the scenario, the revision, and how many checks must pass.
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
  // Here the count is of distinct checks, since the suite repeats one for each request with a token.
  // The suite's extensions are left out: client-credentials-basic and -jwt, dpop, dpop-nonce,
  // enterprise-managed-authorization and wif-jwt-bearer.
  ['auth/2025-03-26-oauth-metadata-backcompat', FIRST_WITH_AUTH, 9],
  ['auth/2025-03-26-oauth-endpoint-fallback', FIRST_WITH_AUTH, 4],
  ['auth/metadata-default', LEGACY, 15],
  ['auth/metadata-var1', LEGACY, 15],
  ['auth/metadata-var2', LEGACY, 15],
  ['auth/metadata-var3', LEGACY, 15],
  ['auth/basic-cimd', LEGACY, 10],
  ['auth/scope-from-www-authenticate', LEGACY, 11],
  ['auth/scope-from-scopes-supported', LEGACY, 11],
  ['auth/scope-omitted-when-undefined', LEGACY, 11],
  ['auth/scope-step-up', LEGACY, 12],
  ['auth/scope-retry-limit', LEGACY, 10],
  ['auth/token-endpoint-auth-basic', LEGACY, 16],
  ['auth/token-endpoint-auth-post', LEGACY, 16],
  ['auth/token-endpoint-auth-none', LEGACY, 16],
  ['auth/pre-registration', LEGACY, 10],
  ['auth/metadata-default', MODERN, 16],
  ['auth/metadata-var1', MODERN, 16],
  ['auth/metadata-var2', MODERN, 16],
  ['auth/metadata-var3', MODERN, 16],
  ['auth/basic-cimd', MODERN, 10],
  ['auth/scope-from-www-authenticate', MODERN, 12],
  ['auth/scope-from-scopes-supported', MODERN, 12],
  ['auth/scope-omitted-when-undefined', MODERN, 12],
  ['auth/scope-step-up', MODERN, 14],
  ['auth/scope-retry-limit', MODERN, 11],
  ['auth/token-endpoint-auth-basic', MODERN, 17],
  ['auth/token-endpoint-auth-post', MODERN, 17],
  ['auth/token-endpoint-auth-none', MODERN, 17],
  ['auth/pre-registration', MODERN, 10],
  ['auth/resource-mismatch', MODERN, 2],
  ['auth/offline-access-scope', MODERN, 13],
  ['auth/offline-access-not-supported', MODERN, 12],
  ['auth/authorization-server-migration', MODERN, 14],
  ['auth/iss-supported', MODERN, 12],
  ['auth/iss-not-advertised', MODERN, 12],
  ['auth/iss-supported-missing', MODERN, 8],
  ['auth/iss-wrong-issuer', MODERN, 8],
  ['auth/iss-unexpected', MODERN, 8],
  ['auth/iss-normalized', MODERN, 8],
  ['auth/metadata-issuer-mismatch', MODERN, 3],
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
  const ids = checks.filter((check) => check.status === 'SUCCESS').map((check) => check.id);
  const passed = scenario.startsWith('auth/') ? new Set(ids).size : ids.length;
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
