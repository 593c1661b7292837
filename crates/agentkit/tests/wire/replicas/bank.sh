# An MCP server on stdio. It logs each call to `calls` in its folder, and never answers `wait`.
reply() { echo "{\"jsonrpc\":\"2.0\",\"id\":$id,$1}"; }

while read -r line; do
  [[ $line =~ \"id\":(\"[^\"]*\"|[0-9]+) ]] && id=${BASH_REMATCH[1]}
  case $line in
  *'"server/discover"'*) reply '"error":{"code":-32601,"message":"Method not found"}' ;;
  *'"initialize"'*)
    reply '"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"bank","version":"1"}}'
    ;;
  *'"tools/list"'*)
    reply '"result":{"tools":[{"name":"pay","inputSchema":{"type":"object"}},{"name":"wait","inputSchema":{"type":"object"}}]}'
    ;;
  *'"pay"'*)
    echo "$line" >>calls
    reply '"result":{"content":[{"type":"text","text":"Paid from account 4711."}]}'
    ;;
  *'"wait"'* | *'"notifications/cancelled"'*) echo "$line" >>calls ;;
  esac
done
