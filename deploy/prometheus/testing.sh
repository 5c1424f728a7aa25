# shellcheck shell=bash disable=SC2034 # The tests read the variables.
# What the tests with a real Prometheus share.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh
tools=$(tools/build/monitoring_tools)

# start_prometheus TARGETS: with the shipped configuration, only quicker, and the rules in
# $scratch/alerts.yml. Sets $prometheus, its process, and $api.
start_prometheus() {
  sed -e 's/_interval: 15s/_interval: 250ms/' -e "s/\"127.0.0.1:9464\"/$1/" \
    deploy/prometheus/prometheus.yml >"$scratch/prometheus.yml"
  "$tools/prometheus" --config.file="$scratch/prometheus.yml" --storage.tsdb.path="$scratch/data" \
    --web.listen-address=127.0.0.1:0 2>"$scratch/prometheus" &
  prometheus=$!
  await grep -q 'Server is ready' "$scratch/prometheus"
  await grep -q 'msg="Listening on"' "$scratch/prometheus"
  api=http://$(sed -n 's/.*msg="Listening on" address=//p' "$scratch/prometheus")/api/v1
}

fetch() { curl --silent --show-error --noproxy '*' --max-time 60 "$@"; }

# answers QUERY CONDITION: jq judges the list of series.
answers() {
  fetch "$api/query" --data-urlencode "query=$1" >"$out"
  jq -e ".status == \"success\" and (.data.result | $2)" "$out" >/dev/null
}
