#!/bin/bash
# A real Prometheus, with the shipped configuration, scrapes a loaded server and a process with a
# node per core. Every query of every dashboard has to answer, for each of them.
# shellcheck source=deploy/prometheus/testing.sh
source deploy/prometheus/testing.sh
dashboards=(deploy/grafana/dashboards/*.json)

start per_core examples/per_core/per_core
per_core=$pid
await_metrics per_core
several=$metrics
cores=() # Its one address, for each of the nodes that take turns behind it.
for _ in $(seq "$(nproc)"); do cores+=("$address"); done
serve --set memory.budget=128MiB
single=$metrics

cp deploy/prometheus/alerts.yml "$scratch"
start_prometheus "\"$single\", \"$several\""

# expand QUERY INSTANCE NAME, as Grafana would.
expand() {
  local query=${1//\$__rate_interval/10m}
  query=${query//\$instance/$2}
  echo "${query//\$name/$3}"
}

# A rate needs a sample from before the load, and one from after the memory has gone back.
await answers 'neap_peers' "length == 1 + ${#cores[@]}"
expect 0 perf "$address" --mode burst --size 4096 --count 5000
expect 0 perf "$address" --mode latency --size 64 --count 200
for core in "${cores[@]}"; do expect 0 ping "$core" --count 3; done
await answers 'increase(neap_ack_latency_seconds_count[10m]) > 0' "length == 1 + ${#cores[@]}"
await answers "rate(neap_shrink_runs_total{instance=\"$single\"}[10m]) > 0" 'length > 0'

for metrics in "$single" "$several"; do
  fetch "http://$metrics/metrics" | "$tools/promtool" check metrics >"$out" 2>&1 ||
    fail "promtool finds fault with the metrics"
done

# Each query is followed by its answers: for either process, for one node of several, and for all.
answers "neap_peers{instance=\"$several\"}" 'length > 0' || fail "no nodes at $several"
one=$(jq -r '.data.result[0].metric.name' "$out")
while read -r target && read -r query; do
  echo "$target"
  fetch "$api/query" --data-urlencode "query=$(expand "$query" "$single" '.*')"
  fetch "$api/query" --data-urlencode "query=$(expand "$query" "$several" '.*')"
  fetch "$api/query" --data-urlencode "query=$(expand "$query" "$several" "$one")"
  fetch "$api/query" --data-urlencode "query=$(expand "$query" '.*' '.*')"
done < <(jq -r '.panels[].targets[] | tojson, .expr' "${dashboards[@]}") >"$scratch/answers"

jq -sr --argjson nodes "${#cores[@]}" '
  def numbers: length > 0 and all(.value[1] | test("^[-0-9.e+]+$"));
  if length == 0 then "there are no queries" else empty end,
  (range(0; length; 5) as $at | .[$at] as $target |
    [.[$at + 1:$at + 5][].data.result] as [$single, $several, $one, $all] |
    [$target.legendFormat | scan("{{(\\w+)}}")[0]] as $legend |
    (if [$single, $several, $one, $all] | all(numbers) | not then "no data"
    elif $all | map([.metric[$legend[]]]) | length != (unique | length) then "lines share a legend"
    elif ($legend | index("name")) and ([$several, $one] | map(length)) != [$nodes, 1] then
      "not one line for each node"
    else empty end) + ": " + $target.expr)' "$scratch/answers" >"$out"
[[ ! -s $out ]] || fail "some panels are wrong"

while read -r query; do
  [[ $query =~ ^label_values\((.*),\ ([a-z]+)\)$ ]] || fail "cannot read the variable $query"
  label=${BASH_REMATCH[2]}
  answers "$(expand "${BASH_REMATCH[1]}" '.*' '.*')" "any(.metric.$label)" || fail "empty: $query"
done < <(jq -r '.templating.list[] | select(.type == "query").query' "${dashboards[@]}" | sort -u)

# The tests of the alerts make their series up, so see that these exist.
while read -r selector; do
  answers "$selector" 'length > 0' || fail "an alert needs $selector"
done < <(grep -oE '\b(neap_\w+|up)\{[^}]*\}|\bneap_\w+' deploy/prometheus/alerts.yml | sort -u)
fetch "$api/rules" >"$out"
jq -e '[.data.groups[].rules[]] | length > 0 and all(.health == "ok" and .state != "firing")' "$out" \
  >/dev/null || fail "an alert fails, or fires on healthy servers"

for process in "$prometheus" "$per_core" "$server"; do stop "$process"; done
