#!/usr/bin/env bash
# Restarts an app under load, and counts the statuses that each proxy's clients get.
# It needs curl, and Go unless CADDY names a Caddy that has the plugin.
set -euo pipefail
cd "$(dirname "$0")"
dir=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; rm -r "$dir"' EXIT
if [[ -z ${CADDY:-} ]]; then
	CADDY=$dir/caddy
	go build -o "$CADDY" ../cmd/caddy
fi

start_app() {
	"$CADDY" respond --listen 127.0.0.1:9001 hello &>>"$dir/log" &
	app=$!
}

send_100() {
	for _ in {1..100}; do
		curl -s --noproxy '*' -o /dev/null -w '%{http_code}\n' "http://$1" &
		sleep 0.04
	done | sort | uniq -c | awk '{ printf "%s%d got %s", (NR > 1 ? ", " : ""), $1, $2 }'
}

start_app
"$CADDY" run --config demo.Caddyfile --adapter caddyfile &>>"$dir/log" &
if ! curl -sf --noproxy '*' -o /dev/null --retry 20 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080; then
	cat "$dir/log" >&2
	exit 1
fi

send_100 127.0.0.1:8080 >"$dir/ours" &
ours=$!
send_100 127.0.0.1:8081 >"$dir/stock" &
stock=$!
sleep 1
echo "Stopping the app for 2 s..."
kill "$app"
wait "$app" || true
sleep 2
start_app
wait "$ours" "$stock"
echo "reverse_proxy:   $(<"$dir/stock")"
echo "resilient_proxy: $(<"$dir/ours")"
