#!/bin/sh
# Runs a simulated cluster and a Prometheus for it, until interrupted. Usage: demo.sh IBEXPORTER [DEMO OPTIONS]
set -eu
command -v prometheus > /dev/null || { echo "This needs Prometheus on the PATH." >&2; exit 2; }
ibexporter=$1
shift
directory="${XDG_RUNTIME_DIR:-/tmp}/ibexporter-demo-$(id -u)"
address=${PROMETHEUS_ADDRESS:-127.0.0.1:10414}
data=$(mktemp -d)
started=

stop() {
    # shellcheck disable=SC2086
    kill $started 2> /dev/null || true
    wait
    rm -rf "$data"
}
trap stop EXIT
trap 'exit 0' INT TERM

touch "$data/started"
"$ibexporter" demo --nodes 6 --log.level warn "$@" &
demo=$!
started=$demo
until [ -n "$(find "$directory/prometheus.yml" -newer "$data/started" 2> /dev/null)" ]; do
    kill -0 "$demo" 2> /dev/null || exit 2
    sleep 0.2
done
prometheus --config.file="$directory/prometheus.yml" --storage.tsdb.path="$data" --web.listen-address="$address" \
    --log.level=warn &
prometheus=$!
started="$demo $prometheus"
echo "http://$address" > "$directory/prometheus.url"

cat <<END
A simulated cluster is running. Give it half a minute, and then try these in another terminal:

  $ibexporter jobs
  $ibexporter report 101
  $ibexporter job 101
  $ibexporter top

Its alerts are at http://$address/alerts, and its first node's page is at http://localhost:10415/.
Ctrl-C ends it.
END
wait "$prometheus"
