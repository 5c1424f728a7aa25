#!/bin/bash
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

cores=$(nproc)
start server examples/per_core/per_core
await_metrics server

for ((peer = 0; peer < cores; ++peer)); do expect 0 ping "$address" --count 3; done
mapfile -t busy < <(sed -n 's/^a peer on core //p' "$scratch/server" | sort -u)
((${#busy[@]} == cores)) || fail "only ${#busy[@]} of $cores nodes had a peer"

for core in "${busy[@]}"; do
  node="{name=\"core-$core\"}"
  metric_is "neap_messages_received_total$node" -eq 3 || fail "$node has not counted its own pings"
  metric_is "neap_memory_budget_bytes$node" -eq $(((4 << 30) / cores)) || fail "$node's share"
done

# Behind a proxy, each link comes from another port, and still finds its node.
server=$pid
start proxy tools/proxy/proxy "$address" --max-bytes 4000 --seed 1
for ((peer = 0; peer < cores; ++peer)); do
  expect 0 ping "$address" --count 300 --set 'transports=[tcp]'
done
stop "$pid"
metric_is neap_reconnects_total -ge 10 || fail "too few links were cut"
metric_is neap_handshake_failures_total -eq 0 || fail "a link has reached the wrong node"
stop "$server"
