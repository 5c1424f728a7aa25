#!/bin/bash
# A real Prometheus scrapes nodes that are wedged, and one that is only overloaded.
# shellcheck source=deploy/prometheus/testing.sh
source deploy/prometheus/testing.sh

echo 'version: 1' >"$scratch/full.yaml"
start nodes tools/neap/troubled_nodes "$scratch/full.yaml"
nodes=$pid
await_metrics nodes

# Only the rule's times are cut, which makes it harder for the overloaded node to stay silent.
sed '/alert: NeapStalled/,/for:/{s/> 30\b/> 4/g; s/for: 1m/for: 1s/}' deploy/prometheus/alerts.yml \
  >"$scratch/alerts.yml"
start_prometheus "\"$metrics\""

fires_for() { # NAMES
  answers 'ALERTS{alertname="NeapStalled",alertstate="firing"}' \
    "map(.metric.name) | sort | join(\" \") == \"$1\""
}

await fires_for 'full paused to-full to-paused'
answers 'neap_port_state{port="4000",name!="busy"} == 1' \
  'length == 2 and all(.metric.state == .metric.name)' || fail "the ports' states are wrong"
answers 'neap_port_held_bytes{name="full"} / neap_port_limit_bytes' \
  'length == 1 and (.[0].value[1] | tonumber | . > 0.5 and . <= 1)' || fail "the port is not full"
fetch "http://$metrics/metrics" | "$tools/promtool" check metrics >"$out" 2>&1 ||
  fail "promtool finds fault with the metrics"

# This is what the alert tells the operator to do.
echo 'ports: {4000: {queue_limit: 64MiB}}' >"$scratch/full.yaml"
kill -HUP "$nodes"
await fires_for 'paused to-paused'
await answers 'neap_message_outcomes_total{name="to-full",outcome="delivered"} == 1000' 'length == 1'

# Silence proves something only if senders were seen waiting at both ends, for longer than it takes
# the rule to fire.
await answers 'count_over_time((neap_oldest_held_flow_seconds{name="busy"} > 0)[10m:250ms]) > 24' \
  'length == 1'
await answers 'count_over_time((neap_oldest_blocked_send_seconds{name=~"to-busy.*"} > 0)[10m:250ms]) > 24' \
  'length == 8'
answers 'count_over_time(ALERTS{alertname="NeapStalled",name=~".*busy.*"}[10m])' 'length == 0' ||
  fail "overload was taken for a stall"

for process in "$prometheus" "$nodes"; do stop "$process"; done
