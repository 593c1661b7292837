# An MCP server from before 2026-07-28, on stdio. It logs each message to `log` in its folder.
# With MODE=fragile it exits at the probe, and with MODE=stubborn it stays after its input closes.
echo "A banner that is not JSON"
tools=(about crash freeze grow noise raw wait)

reply() { echo "{\"jsonrpc\":\"2.0\",\"id\":$id,$1}"; }
notify() { echo "{\"jsonrpc\":\"2.0\",\"method\":\"notifications/$1\",\"params\":{$2}}"; }
say() { reply "\"result\":{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }
field() { [[ $line =~ \"$1\":(\"[^\"]*\"|[0-9]+) ]] && echo "${BASH_REMATCH[1]}"; }

if [[ $MODE == stubborn ]]; then
  trap '' TERM
  sleep 600 >/dev/null &
  echo "$$ $!" >pids
fi
while read -r line; do
  echo "$line" >>log
  id=$(field id)
  case $(field method)$(field name) in
  '"server/discover"'*)
    [[ $MODE == fragile ]] && exit 1
    reply '"error":{"code":-32601,"message":"Method not found"}'
    ;;
  '"initialize"'*)
    reply '"result":{"protocolVersion":"2025-06-18","capabilities":{"tools":{"listChanged":true}},"serverInfo":{"name":"s","version":"1"},"instructions":"Be gentle."}'
    ;;
  '"tools/list"'*)
    list=$(printf '{"name":"%s","description":"Cut \\ud83d","inputSchema":{"type":"object"},"annotations":{"readOnlyHint":true}},' "${tools[@]}")
    reply "\"result\":{\"tools\":[${list%,}]}"
    ;;
  *'"about"') say "pid=$$ args=[$*] A=[$A] B=[$B] project=[$CLAUDE_PROJECT_DIR] names=$(compgen -e | tr '\n' ,)" ;;
  *'"crash"') echo "out of memory" >&2 && exit 3 ;;
  *'"freeze"') sleep 600 ;;
  *'"grow"') tools+=(grown) && notify tools/list_changed && say added ;;
  *'"noise"') printf '%0300000d' 0 >&2 && echo '{"level":"info"}' && say quiet ;;
  *'"raw"') sed "s/ID/$id/g" answer ;;
  *'"wait"') notify progress "\"progressToken\":$(field progressToken),\"progress\":1" ;;
  esac
done
[[ $MODE == stubborn ]] && wait
echo "input closed" >>log
