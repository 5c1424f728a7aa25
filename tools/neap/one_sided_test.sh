#!/bin/bash
# `neap perf --mode read` and `--mode write`, and the memory that the server lends for them.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

small=(--set memory.budget=64MiB)
mib=$((1 << 20))

test_every_size_under_a_small_budget() {
  serve "${small[@]}"
  local transport mode size command
  for transport in shm tcp; do
    for mode in read write; do
      command=(perf "$address" --mode "$mode" --json --set "transports=[$transport]" "${small[@]}")
      for size in 1 4097 100000; do
        expect 0 "${command[@]}" --size "$size" --count 150 --warmup 7 --peers 2 --verify
        intact 300
      done
      expect 0 "${command[@]}" --size 16MiB --count 2 --verify
      intact 2
      expect 0 "${command[@]}" --size 1MiB --count 40 --warmup 3 --spin
      has "$out" "\"mode\": \"$mode\", \"transport\": \"$transport\"" mib_per_s
      result delivered -eq 40
      result reconnects -eq 0
    done
  done
  await metric_is neap_exposures -eq 0
}

test_peers_take_turns_when_memory_is_short() {
  serve "${small[@]}"
  local mode
  for mode in read write; do
    expect 0 perf "$address" --mode "$mode" --size 16MiB --count 1 --warmup 1 --peers 3 --verify \
      --json "${small[@]}"
    intact 3
    expect 0 perf "$address" --mode "$mode" --size 64KiB --count 5 --peers 100 --verify --json \
      "${small[@]}"
    intact 500
  done
  metric_is neap_memory_peak_bytes -le $((32 * mib)) || fail "the server lent too much"
}

test_a_lingering_client_holds_nothing() {
  serve
  "$neap" perf "$address" --mode write --size 16MiB --count 1 --linger 600 >"$scratch/idle" &
  local client=$!
  await test -s "$scratch/idle"
  await metric_is neap_memory_bytes -le $((8 * mib))
  metric_is neap_peers -eq 1 || fail "the client left"
  stop "$client"
}

test_a_killed_client_s_loan_goes_to_the_next() {
  serve "${small[@]}" --set timeouts.link=2s --set timeouts.peer=2s
  "$neap" perf "$address" --mode read --size 16MiB --count 100000 >/dev/null &
  local client=$!
  await metric_is neap_exposures -eq 1
  kill -KILL "$client"
  expect 0 perf "$address" --mode write --size 16MiB --count 1 --verify --json
  intact 1
  await metric_is neap_memory_bytes -le $((8 * mib))
}

test_too_large_a_range_is_refused_by_either_end() {
  serve "${small[@]}"
  refused 1 "$address refuses: .*memory.budget" perf "$address" --mode read --size 17MiB --peers 2
  stop "$server"
  serve
  refused 1 'no room .*memory.budget' perf "$address" --mode write --size 64MiB "${small[@]}"
  await metric_is neap_exposures -eq 0
}

test_loans_follow_a_reloaded_budget() {
  local profile=$scratch/live.yaml
  echo 'memory: {budget: 64MiB}' >"$profile"
  serve --profile "$profile"
  set_budget() { # MIB
    echo "memory: {budget: $1MiB}" >"$profile"
    kill -HUP "$server"
    await metric_is neap_memory_budget_bytes -eq $(($1 * mib))
  }
  set_budget 256
  expect 0 perf "$address" --mode read --size 17MiB --count 1
  set_budget 64
  refused 1 'a quarter of its memory.budget' perf "$address" --mode read --size 17MiB --count 1
}

run_tests
