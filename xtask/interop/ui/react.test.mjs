// The React component of docs/front-ends.md, as a page in Chromium, against the `server` example.
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { readFile } from 'node:fs/promises';
import { createServer, request as forward } from 'node:http';
import { pipeline } from 'node:stream';
import { after, test } from 'node:test';
import { build } from 'esbuild';
import { chromium } from 'playwright-core';
import { CITED, STAFF_APPROVE, allowAsStaff, heard, notes, rig, startReplica, until } from './rig.mjs';

const PATIENCE_MS = 60_000;
const PAGE = '<!doctype html><meta charset="utf-8"><link rel="icon" href="data:,"><main></main><script src="/page.js"></script>';
const MOUNT = `
  import { StrictMode } from 'react';
  import { createRoot } from 'react-dom/client';
  createRoot(document.querySelector('main')).render(<StrictMode><Chat id={location.hash.slice(1)} /></StrictMode>);`;
const save = (text) => ['save_note', { text }];

const [, component] = /^```jsx\n(.*?)^```$/ms.exec(await readFile(process.env.AGENTKIT_PAGE_DOC, 'utf8'));
const bundle = await build({
  stdin: { contents: component + MOUNT, loader: 'jsx', resolveDir: import.meta.dirname },
  bundle: true,
  jsx: 'automatic',
  write: false,
});

/** Where the proxy sends the page's requests. `before` can hold one up, and `isLost` cuts its response off. */
let route;
const proxy = createServer(async (request, response) => {
  if (request.url === '/page.js') return response.end(bundle.outputFiles[0].contents);
  if (!request.url.startsWith('/api/')) return response.writeHead(200, { 'content-type': 'text/html' }).end(PAGE);
  await route.before?.(request);
  const { url, isLost } = route;
  const upstream = forward(url + request.url, { method: request.method, headers: request.headers, agent: false }, (reply) => {
    if (isLost) return reply.resume().on('end', () => response.writeHead(502).end('Bad gateway.'));
    pipeline(reply, response.writeHead(reply.statusCode, reply.headers), () => {});
  });
  request.pipe(upstream).on('error', () => (response.headersSent ? response.destroy() : response.writeHead(502).end('Bad gateway.')));
});
await once(proxy.listen(0, '127.0.0.1'), 'listening');
const browser = await chromium.launch({ executablePath: process.env.AGENTKIT_CHROMIUM, args: ['--disable-quic'] });
after(async () => {
  await browser.close();
  proxy.close().closeAllConnections();
});

function check(name, body) {
  test(`React: ${name}`, async (t) => {
    route = { url: rig.urls[0] };
    const [id, page, errors] = [crypto.randomUUID(), await browser.newPage(), []];
    t.after(() => page.close());
    page.setDefaultTimeout(PATIENCE_MS);
    page.on('pageerror', (error) => errors.push(error.message));
    // React reports its own faults, such as a key that is used twice, on the console.
    page.on('console', (line) => line.type() === 'error' && !line.text().startsWith('Failed to load') && errors.push(line.text()));
    await page.goto(`http://127.0.0.1:${proxy.address().port}/#${id}`);
    const lines = () => page.locator('p').allTextContents();
    await body({
      id,
      page,
      click: (name) => page.getByRole('button', { name }).click(),
      async say(text) {
        await page.getByRole('textbox').fill(text);
        await page.getByRole('button', { name: 'Send' }).click();
      },
      async shows(...expected) {
        await until(async () => `${await lines()}` === `${expected}`).catch(async () => assert.deepEqual(await lines(), expected));
      },
    });
    assert.deepEqual([errors, rig.script], [[], []]);
  });
}

check('approvals, before and after a reload', async ({ page, say, click, shows }) => {
  rig.script = [{ text: 'Saving.', calls: [save('milk'), save('eggs')] }, { text: 'One is saved.' }];
  await say('Save both.');
  await shows('Save both.', 'Saving.', 'save_note {"text":"milk"}: approval-requested');
  await click('Allow');
  const asked = ['Save both.', 'Saving.', 'save_note {"text":"milk"}: output-available', 'save_note {"text":"eggs"}: approval-requested'];
  await shows(...asked);
  await page.reload();
  await shows(...asked);
  await click('Deny');
  await shows(...asked.slice(0, 3), 'save_note {"text":"eggs"}: output-denied', 'One is saved.');
  assert.equal(await notes(), 'milk\n');
});

check('only a safe source is a link', async ({ page, say, shows }) => {
  rig.script = [CITED];
  for (const step of [() => say('Is it?'), () => page.reload()]) {
    await step();
    await shows('Is it?', CITED.text);
    assert.equal(await page.getByRole('link', { name: 'A page' }).getAttribute('href'), CITED.cites[0]);
  }
});

const LOCATED = ['Where am I?', 'get_location {}: output-available', 'In Oslo.'];

check('a client-side tool', async ({ say, shows }) => {
  rig.script = [{ calls: [['get_location', {}]] }, { text: 'In Oslo.' }];
  await say('Where am I?');
  await shows(...LOCATED);
  assert.equal(heard().at(-1), 'tool: Oslo');
});

check('a client-side tool that is called while the page is closed', async ({ id, page, say, shows }) => {
  const [rest, url] = [Promise.withResolvers(), page.url()];
  rig.script = [{ calls: [['get_location', {}]], rest: rest.promise }, { text: 'In Oslo.' }];
  await say('Where am I?');
  await until(() => rig.requests.length === 1);
  await page.goto('about:blank');
  rest.resolve('');
  await until(async () => (await (await fetch(`${rig.urls[0]}/api/chat/${id}`)).text()).includes('"providerExecuted":false'));
  await page.goto(url);
  await shows(...LOCATED);
});

check('a reload in the middle of an answer, on another replica', async ({ page, say, click, shows }) => {
  const rest = Promise.withResolvers();
  rig.script = [{ text: 'Saving.', calls: [save('milk')] }, { text: 'It is ', rest: rest.promise }];
  const start = ['Save.', 'Saving.', 'save_note {"text":"milk"}: output-available'];
  await say('Save.');
  await click('Allow');
  await shows(...start, 'It is ');
  route.url = rig.urls[1];
  await page.reload();
  await shows(...start, 'It is ');
  rest.resolve('saved.');
  await shows(...start, 'It is saved.');
});

check('an answer that ends between the history and the stream', async ({ id, page, say, shows }) => {
  const rest = Promise.withResolvers();
  rig.script = [{ text: 'Hel', rest: rest.promise }];
  await say('Hi.');
  await shows('Hi.', 'Hel');
  route.before = async ({ url }) => {
    if (!url.endsWith('/stream')) return;
    rest.resolve('lo.');
    await until(async () => (await fetch(`${rig.urls[0]}/api/chat/${id}/stream`)).status === 204);
  };
  await page.reload();
  await shows('Hi.', 'Hello.');
});

check('a replica that is killed in the middle of an answer', async ({ say, click, shows }) => {
  const { replica, url } = await startReplica();
  route.url = url;
  rig.script = [{ calls: [save('milk')] }, { text: 'It was ', rest: new Promise(() => {}) }, { text: 'It is saved.' }, { text: 'Bye.' }];
  const start = ['Save.', 'save_note {"text":"milk"}: output-available'];
  await say('Save.');
  await click('Allow');
  await shows(...start, 'It was ');
  replica.kill('SIGKILL');
  // The page's first request after that reaches no replica either.
  route.before = () => (route.before = () => (route.url = rig.urls[1]));
  await shows(...start, 'It is saved.');
  await say('Thanks.');
  await shows(...start, 'It is saved.', 'Thanks.', 'Bye.');
  assert.equal(await notes(), 'milk\n');
});

check('a message whose response is lost is answered once', async ({ say, click, shows }) => {
  rig.script = [{ text: 'Hello.' }];
  route.before = ({ method }) => (route.isLost = method === 'POST');
  await say('Hi.');
  await shows('Hi.', 'Bad gateway.');
  route = { url: rig.urls[1] };
  await click('Try again');
  await shows('Hi.', 'Hello.');
  assert.equal(rig.requests.length, 1);
});

check('a failed answer says why after a reload too, and goes on', async ({ page, say, click, shows }) => {
  rig.script = [{ calls: [save('milk')] }, { status: 401 }, { text: 'Done.' }];
  const start = ['Save.', 'save_note {"text":"milk"}: output-available'];
  await say('Save.');
  await click('Allow');
  await shows(...start, "The model's provider refused this server's key.");
  await page.reload();
  await shows(...start, "The model's provider refused this server's key.");
  await click('Try again');
  await shows(...start, 'Done.');
  assert.equal(await notes(), 'milk\n');
});

check('a message while staff decide', async ({ id, say, shows }) => {
  route.url = rig.urls[STAFF_APPROVE];
  rig.script = [{ calls: [save('milk')] }, { text: 'It is saved.' }];
  await say('Save.');
  await shows('Save.', 'save_note {"text":"milk"}: input-available');
  await say('Any news?');
  await until(async () => (await (await fetch(`${route.url}/api/chat/${id}`)).text()).includes('Any news?'));
  await shows('Save.', 'save_note {"text":"milk"}: input-available', 'Any news?');
  await allowAsStaff(id);
  await shows('Save.', 'save_note {"text":"milk"}: output-available', 'Any news?', 'It is saved.');
});
