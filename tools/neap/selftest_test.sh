#!/bin/bash
# `neap selftest`, alone and against servers that work and that do not.
source tools/neap/testing.sh

passed_on() { # TRANSPORT...
  local transport step
  for transport; do
    for step in connect messages one-sided 'broken links' burst memory; do
      has "$out" "^ok +$transport, $step: "
    done
  done
}

test_alone_it_tries_each_transport_and_shows_no_secret() {
  printf 'very-secret-%032d\n' 1 >"$scratch/cluster.key"
  expect 0 selftest --set "security.key_file=$scratch/cluster.key" --set listen=127.0.0.1:0
  passed_on shm tcp
  has "$out" '^neap [0-9.]+ on Linux ' 'pages of [0-9]+ KiB' '^ok +plugin ' '0 to 16777216 bytes' \
    '^PASSED: [0-9]+ steps passed, and 0 failed'
  ! grep very-secret "$out" "$err" || fail "the key shows"
}

test_against_a_server_with_lower_limits() {
  serve --profile deploy/profiles/low-memory.yaml
  expect 0 selftest "$address" --set 'transports=[verbs, tcp]' --set listen=127.0.0.1:0
  passed_on tcp
  has "$out" '^skipped +verbs: .*RDMA' '0 to 65535 bytes'
}

test_it_says_which_step_failed_and_why() {
  start bare tools/neap/bare_node --set listen=127.0.0.1:0
  expect 1 selftest "$address" --set transports=tcp --set listen=127.0.0.1:0
  has "$out" '^FAILED +tcp, connect: .*needs .neap serve. at the other end' '^FAILED: 0 steps passed'
  stop "$pid"
}

test_without_a_transport_it_fails() {
  expect 1 selftest 127.0.0.1:9 --set transports=verbs --set listen=127.0.0.1:0
  has "$out" '^FAILED: no transport'
}

run_tests
