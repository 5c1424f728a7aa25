#!/bin/bash
# `neap doctor` and `neap info`.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

test_doctor_explains_each_finding() {
  printf '%040d\n' 7 >"$scratch/cluster.key"
  chmod 644 "$scratch/cluster.key"
  (
    ulimit -n 512
    expect 0 doctor --set listen=127.0.0.1:0 --set "security.key_file=$scratch/cluster.key"
  )
  has "$out" '^ok +plugin .*hns-dca.so, version [0-9.]+, .*ABI 1' '^ok +tcp on 127.0.0.1:0: can listen' \
    '^ok +verbs on 127.0.0.1:0: passed over: .*RDMA' '^warning +descriptors: .* 512.*ulimit -n' \
    '^warning +key .*chmod'
  if grep 'add tcp' "$out"; then fail "tcp is listed already"; fi

  expect 1 doctor --set listen=127.0.0.1:0 --set 'transports=[verbs]'
  has "$out" '^error .*add tcp'
  refused 2 'unknown key' doctor --set nonsense=1

  serve
  echo "{listen: $address, metrics: {listen: $metrics}}" >"$scratch/running.yaml"
  expect 0 doctor "$scratch/running.yaml"
  has "$out" '^warning +tcp on .*running already' '^warning +metrics on .*running already'
  expect 0 doctor --set listen=127.0.0.1:0 --set metrics.listen=127.0.0.1:0
  has "$out" '^ok +metrics on 127.0.0.1:0: can listen'
  expect 1 doctor --set listen=127.0.0.1:0 --set metrics.listen=203.0.113.1:0
  has "$out" '^error +metrics on 203.0.113.1:0'
}

test_info_answers_its_own_user() {
  local transport
  for transport in shm tcp; do
    serve --set "transports=[$transport]" --set name=north
    expect 0 info "$address"
    has "$out" "\(north\) over $transport holds .* of 256 MiB" '^pool +in_use' '^pages ' \
      '^port +state' "^[0-9]+ +127.0.0.1:[0-9]+ .* $transport +true .* true$"
    : >"$scratch/watch" # The last watcher's lines must not pass for this one's.
    "$neap" info "$address" --watch --json >"$scratch/watch" &
    await awk 'END { exit NR < 2 }' "$scratch/watch"
    [[ $transport == tcp ]] || has "$scratch/watch" "\"pid\": $!, \"asker\": true"
    stop $!
    expect 0 info "$address" --json
    has "$out" '^\{"name": "north", .*"peer_count": 1, .*\}$'
    stop "$server"
  done
  server=
}

# Once it is the command, and no longer the shell that starts it.
catches_sigterm() { # PID
  [[ $(<"/proc/$1/comm") == neap ]] &&
    ((0x$(awk '$1 == "SigCgt:" { print $2 }' "/proc/$1/status") & 1 << 14))
}

test_info_fails_if_it_is_stopped_before_any_report() {
  serve
  kill -STOP "$server"
  "$neap" info "$address" --json >"$out" 2>"$err" &
  local client=$! status=0
  await catches_sigterm "$client"
  kill -TERM "$client"
  wait "$client" || status=$?
  kill -CONT "$server"
  ((status == 1)) || fail "info exited with $status"
  has "$err" interrupted
}

test_info_watches_a_burst() {
  serve --set memory.budget=64MiB
  : >"$scratch/watch"
  "$neap" info "$address" --watch 20ms >"$scratch/watch" 2>&1 &
  local watcher=$!
  await grep -q holds "$scratch/watch"
  expect 0 perf "$address" --mode burst --size 64KiB --count 2000
  stop "$watcher"
  has "$scratch/watch" '^[0-9]+ +full +[0-9]+ MiB' \
    'this node port [0-9]+ .*by that port, until this node releases'
  has "$scratch/watch" '^The oldest flow that it holds back has waited [0-9]+ m?s\.$' \
    '^port .* limit +peer_limit +waiting_flows$' '^18700 +full .* MiB +- +1$' \
    '^from +to +bytes +waited +state$' 'this node port 18700 +[0-9]+ MiB +[0-9]+ m?s +paused'
}

test_info_shows_the_limits_that_a_reload_gives_a_port() {
  echo 'version: 1' >"$scratch/ports.yaml"
  serve --profile "$scratch/ports.yaml"
  echo 'ports: {18700: {queue_limit: 40MiB, peer_limit: 12MiB}}' >"$scratch/ports.yaml"
  kill -HUP "$server"
  await metric_is 'neap_port_limit_bytes{port="18700"}' -eq $((40 << 20))
  expect 0 info "$address"
  has "$out" '^18700 +open .* 40 MiB +12 MiB +0$'
  if grep oldest "$out"; then fail "nothing waits"; fi
}

# Scripts read these fields, so a release may only add to them.
test_info_keeps_the_fields_of_its_json() {
  serve --set memory.budget=64MiB
  : >"$scratch/watch"
  "$neap" info "$address" --watch 0.02 --json >"$scratch/watch" &
  local watcher=$! text='"[^"]*"' number='[0-9]+' flag='(true|false)'
  await test -s "$scratch/watch"
  expect 0 perf "$address" --mode burst --size 64KiB --count 2000
  stop "$watcher"
  has_fields() { # WHAT_PRECEDES NAME=PATTERN...
    local pattern=$1 field
    local added='("(peer_limit_bytes|waiting_flows)": [0-9]+, )*'
    for field in "${@:2}"; do pattern+="$added\"${field%%=*}\": ${field#*=}(, )?"; done
    has "$scratch/watch" "$pattern"
  }
  has_fields '^\{' {name,cluster}="$text" {budget,memory,sending,links,buffers}_bytes="$number"
  has_fields '' {port,peer}_count="$number.*"
  has_fields '"pools": \[\{' pool="$text" {in_use,cached,posted,hot}_bytes="$number"
  has_fields '"ports": \[\{' port=18700 state='"full"' {held,reserve,limit}_bytes="$number"
  has_fields '"peers": \[\{' {address,name,key,transport}="$text" linked="$flag" \
    {reconnects,held_bytes,blocked_sends,peer,pid}="$number" asker="$flag" encrypted=false
  has_fields '"flows": \[\{' direction='"in"' port=18700 urgent="$flag" \
    state='"(paused|refused)"' bytes="$number" held_ms="$number"
  has_fields '' oldest_{blocked_send,held_flow}_ms="$number"
  has_fields '"ports": \[\{[^}]*' peer_limit_bytes=0
  has_fields '"ports": \[\{[^}]*' waiting_flows=1
}

run_tests
