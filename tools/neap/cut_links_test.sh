#!/bin/bash
# Nothing is lost, duplicated, reordered or corrupted when links break at arbitrary bytes.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

# through_proxy MAX_BYTES_PER_LINK COUNT PERF_ARGS...
through_proxy() {
  serve --set 'transports=[tcp]'
  start proxy tools/proxy/proxy "$address" --max-bytes "$1" --seed 1
  expect 0 perf "$address" --set 'transports=[tcp]' --verify --json --count "${@:2}"
  cat "$out"
  intact "$2"
  has "$out" '"transport": "tcp"'
  # Only datagrams are counted as resent, and a transfer's is seldom under way.
  [[ $* =~ read|write ]] || result resent -gt 0
  stop "$pid"
  cuts=$(sed -n 's/^cuts: //p' "$scratch/proxy")
  echo "$cuts cuts"
  ((cuts >= 100)) || fail "only $cuts cuts"
}

# 80 MB of headers and payloads cannot pass in fewer than 100 links of at most 800 kB.
test_a_million_small_messages() { through_proxy 800000 1000000 --size 64; }

test_fragmented_messages() { through_proxy 1000000 500 --size 200000 --borrow; }

test_both_directions() { through_proxy 20000 1000 --size 1000 --mode latency; }

test_calls() { through_proxy 100000 20000 --size 200 --mode call --depth 32; }

test_large_calls() { through_proxy 1000000 300 --size 200000 --mode call --depth 4 --borrow; }

test_reads() { through_proxy 1000000 500 --size 200000 --mode read; }

test_writes() { through_proxy 1000000 500 --size 200000 --mode write; }

test_small_reads() { through_proxy 20000 2000 --size 1000 --mode read; }

test_small_writes() { through_proxy 20000 2000 --size 1000 --mode write; }

run_tests
