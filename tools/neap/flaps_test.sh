#!/bin/bash
# Nothing is lost, duplicated, reordered or corrupted when two paths keep going silent in turn.
# shellcheck source=tools/neap/flapping.sh
source tools/neap/flapping.sh

# 50 MB cannot pass in 20 turns of 2 MB.
test_twenty_flaps() {
  flapping 2000000 perf --size 20000 --count 2500 --verify --json
  cat "$out"
  intact 2500
  result moves -ge 20
  metric_is neap_path_changes_total -ge 20 || fail "the server has counted too few moves"
  has "$err" 'failed over from tcp 127.0.0.1:[0-9]+ to tcp 127.0.0.2:'
  has "$scratch/server" 'failed over from tcp'
}

run_tests
