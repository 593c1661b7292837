# An MCP server on stdio with the tool `note`, and as many more as its argument says.
# In its folder it writes its process id to `server-pid`, and a line to `notes` for each call.
echo $$ >server-pid
echo "$NODE_EXTRA_CA_CERTS $https_proxy" >server-network
tools='{"name":"note","description":"Takes a note.","inputSchema":{"type":"object"}}'
for ((n = 0; n < ${1:-0}; n++)); do
  tools+=",{\"name\":\"spare$n\",\"inputSchema\":{\"type\":\"object\"}}"
done

reply() { echo "{\"jsonrpc\":\"2.0\",\"id\":$id,$1}"; }

while read -r line; do
  [[ $line =~ \"id\":(\"[^\"]*\"|[0-9]+) ]] || continue
  id=${BASH_REMATCH[1]}
  case $line in
  *'"initialize"'*)
    reply '"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"s","version":"1"}}'
    ;;
  *'"tools/list"'*) reply "\"result\":{\"tools\":[$tools]}" ;;
  *'"tools/call"'*)
    echo "[$AGENTKIT_MODEL]" >>notes
    reply '"result":{"content":[{"type":"text","text":"Noted."}]}'
    ;;
  *) reply '"error":{"code":-32601,"message":"Method not found"}' ;;
  esac
done
