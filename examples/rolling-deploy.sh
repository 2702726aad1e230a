#!/bin/sh
# Restarts upstreams one at a time, and fails no request.
#
#   rolling-deploy.sh RESTART UPSTREAM...
#
# RESTART is your command. It gets one address, and returns when the new version
# is listening there. CADDY is the binary, CADDY_ADMIN the admin API's address if
# it is not the default, and WAIT how long a drain, or passing the checks, may take.
#
# If a step fails, the script stops, and leaves that upstream drained.
set -eu

restart=${1:?usage: rolling-deploy.sh RESTART UPSTREAM...}
shift

for upstream; do
	"${CADDY:-caddy}" resilient-proxy drain "$upstream" --wait "${WAIT:-60s}"
	"$restart" "$upstream"
	"${CADDY:-caddy}" resilient-proxy resume "$upstream" --wait "${WAIT:-60s}"
done
