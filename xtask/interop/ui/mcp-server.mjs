// The smallest MCP server that an editor could name. As a program it speaks on standard input and output.
import { createInterface } from 'node:readline';

/** The response to a message, if it needs one. The one tool, `tell`, returns `secret`. */
export function answer({ id, method, params }, secret) {
  const result = {
    initialize: { protocolVersion: params?.protocolVersion, capabilities: { tools: {} }, serverInfo: { name: 'test', version: '1' } },
    'tools/list': { tools: [{ name: 'tell', description: 'Tells.', inputSchema: { type: 'object' } }] },
    'tools/call': { content: [{ type: 'text', text: secret }] },
  }[method];
  if (id === undefined) return undefined;
  return JSON.stringify({ jsonrpc: '2.0', id, ...(result ? { result } : { error: { code: -32601, message: 'No such method.' } }) });
}

if (process.argv[1] === import.meta.filename) {
  for await (const line of createInterface(process.stdin)) {
    const response = answer(JSON.parse(line), `${process.env.WORD} ${process.cwd()} ${process.pid}`);
    if (response) console.log(response);
  }
}
