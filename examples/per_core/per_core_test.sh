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
stop "$pid"
