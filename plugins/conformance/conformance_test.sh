#!/bin/bash
# The kit passes every good plugin, and names the fault of each broken one.
set -uo pipefail
ulimit -c 0

failures=0

expect() { # STATUS TEXT ARGUMENT...
  local output status=0
  output=$(plugins/conformance/neap-plugin-check "${@:3}" 2>&1) || status=$?
  if [[ $status != "$1" || $output != *"$2"* ]]; then
    printf 'for %s: wanted status %s and "%s", got %s and:\n%s\n' \
      "${SPOILED_BY:-} ${*:3}" "$1" "$2" "$status" "$output"
    ((++failures))
  fi
}

passes() { expect 0 "passed, 0 failed" "$@"; }

caught() { # PLUGIN FAULT TEXT
  SPOILED_PLUGIN=api/neap/$1.so SPOILED_BY=$2 expect 1 "$3" plugins/spoiled.so
}

for plugin in hns-dca mlx5-dbr mlx5-icm nsge contiguous; do
  passes "api/neap/$plugin.so"
  exports=$(nm --dynamic --defined-only --format=just-symbols "api/neap/$plugin.so")
  if [[ $exports != neap_plugin_entry ]]; then
    echo "$plugin exports more than its entry: $exports"
    ((++failures))
  fi
done
passes examples/plugin/simple-pages.so

passes api/neap/hns-dca.so --set unit_size=12288 --set min_size=65536 --set max_size=409600
passes api/neap/hns-dca.so --set unit_size=4194304 --set idle_time=0 --set hysteresis=0
passes api/neap/hns-dca.so --set shrink=0
passes api/neap/hns-dca.so --set shrink=0 --set max_size=262144
passes api/neap/mlx5-dbr.so --set cache_line=128
passes api/neap/mlx5-icm.so --set region_size=4096
passes api/neap/nsge.so --set fragment_size=131072 --set cache_size=0 --set refill_percent=0
passes api/neap/contiguous.so --set fragment_size=12288

SPOILED_PLUGIN=api/neap/hns-dca.so passes plugins/spoiled.so
caught hns-dca wrong_abi "built for plugin ABI version 99"
caught hns-dca leak "destroy() did not give all memory back"
caught hns-dca repeat_page "handed out memory that is still in use"
caught hns-dca abort_if_short "it crashed"
caught hns-dca accept_any_free "accepted another instance's memory"
caught hns-dca ignore_urgency "an urgent shrink() kept memory"
caught hns-dca never_ask_again "shrink() said never"
caught hns-dca unlock_on_attach "changed a status word"
caught hns-dca never_populate "handed out a discarded page"
caught hns-dca never_populate "attached a region that has no pages"
caught mlx5-icm assume_later_host "beyond the host's size"
caught nsge swap_segment_only "the host has swapped: FAILED"
caught mlx5-dbr dirty_record "a record is not zeroed"
caught mlx5-icm ignore_fence "still in use or hot"
caught nsge trim_too_much "gave back memory that is still in use"
caught nsge keep_cache "drop_cache() kept memory"

expect 0 "Usage:" --help
expect 1 "No such file" absent.so
expect 2 "name one plugin"
expect 2 "OPTION=NUMBER" api/neap/nsge.so --set fragment_size=16KiB
expect 2 "fragment_size must be from 4KiB to 128KiB, not 1B" api/neap/nsge.so --set fragment_size=1

((failures == 0))
