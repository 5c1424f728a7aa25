#!/bin/bash
# Real servers and their replicas that are killed, absent, out of disk or short of memory.
# The argument is the transport, or --guest for verbs on soft-RoCE.
set -euo pipefail
if [[ $1 == --guest ]]; then exec tools/guest/run 'examples/store/faults_test.sh verbs'; fi

# shellcheck source=examples/store/testing.sh
source examples/store/testing.sh
transport=$1 clients=8 limits=(16MiB 1MiB) size=3000000 tests=test_
common+=(--set "transports=$transport")
if [[ $transport == verbs ]]; then
  # Emulation is slow, so it gets one short test, with room for calls.
  host=192.0.2.1 clients=1 limits=(4MiB) size=1200000 tests=test_a_pair
  common+=(--set security.allow_anyone=true)
fi

crash() { # PROCESS
  kill -KILL "$1"
  wait "$1" || true
}

# Serves the directory b, on the address that it had before if it had one.
start_replica() { # OPTION...
  local server address
  dir=b start_server --set "listen=${replica_address:-$host:0}" "$@"
  replica=$server replica_address=$address
}

# Two servers that replicate to each other.
start_pair() { # OPTION...
  start_replica
  dir=a start_server --replica "$replica_address" "$@"
  crash "$replica"
  start_replica --replica "$address" "$@"
}

test_a_crash_keeps_what_was_confirmed_and_nothing_else() {
  start_server
  make_file in 700000
  client put in large | grep "over $transport"
  echo old | client put - name
  start_upload name
  crash "$server"
  has_partial
  start_server --set "listen=$address"
  has_no_partial
  exec 3>&-
  expect_failed_upload
  grep -i restarted upload.error
  diff <(client list) <(printf '700000\tlarge\n4\tname\n')
  [[ $(client get name -) == old ]]
  client get large - | cmp - in
  stop_server
}

test_crashes_at_any_moment_lose_no_confirmed_put() {
  local dir=a round writer name
  common+=(--set timeouts.connect=5s)
  make_file in 600000
  start_replica
  start_server --replica "$replica_address"
  for ((round = 0; round < clients; ++round)); do
    : >"confirmed$round"
    (for i in {1..1000}; do
      [[ ! -e stop$round ]] && client put in "$round.$i" &>/dev/null || exit 0
      echo "$round.$i" >>"confirmed$round"
    done) &
    writer=$!
    await test -s "confirmed$round"
    sleep "0.0$((round * 13 % 10))"
    if ((round % 2 == 0)); then
      crash "$server"
      start_server --set "listen=$address" --replica "$replica_address"
    else
      crash "$replica"
      start_replica
    fi
    touch "stop$round"
    wait "$writer"
  done
  while read -r name; do [[ -e a/objects/$name && -e b/objects/$name ]]; done < <(cat confirmed*)
  for name in {a,b}/objects/*; do cmp in "$name"; done
}

test_a_full_disk_is_reported_and_costs_nothing() {
  local cause='No space left on device' dir=small/store
  mkdir small
  launcher=(unshare -rm sh -c 'mount -t tmpfs -o size=2m none small && exec "$@"' -)
  if ! "${launcher[@]}" true; then
    echo 'No mount namespace here, so a limit on file size stands in for the full disk.'
    launcher=(prlimit --fsize=2000000) cause='File too large'
  fi
  start_server
  local full=$address dir=/proc/$server/cwd/small/store
  launcher=()
  dir=a start_server --replica "$full"

  make_file in 700000
  make_file large 3000000
  client put in name
  expect_failure 1 "replica $full: cannot write object 'name': $cause" client put large name
  cmp in a/objects/name
  await has_no_partial
  address=$full
  expect_failure 1 "cannot write object 'new': $cause" client put large new
  has_no_partial
  client put in second
  diff <(client list) <(printf '700000\tname\n700000\tsecond\n')
  client get name - | cmp - in
}

test_puts_fail_without_the_replica_and_work_once_it_is_there() {
  local dir=a
  start_replica
  start_server --replica "$replica_address" --set timeouts.connect=3s \
    --set timeouts.link=3s --set timeouts.peer=3s
  make_file in 700000
  client put in name

  echo "It restarts while all is quiet."
  crash "$replica"
  start_replica
  client put in second

  echo "It dies in mid-put, and stays away."
  start_upload name
  crash "$replica"
  exec 3>&-
  expect_failed_upload
  grep -F "replica $replica_address" upload.error
  has_no_partial
  expect_failure 1 "replica $replica_address" client put in third
  client get name - | cmp - in

  echo "It comes back."
  start_replica
  client put in fourth
  diff -r a b
  [[ $(client list | wc -l) == 3 ]]

  echo "It is frozen while the server stops."
  start_upload name
  kill -STOP "$replica"
  exec 3>&-
  stop_server
  expect_failed_upload
  has_no_partial
}

test_a_pair_keeps_moving_at_the_smallest_budget() {
  local limit least pids pid i
  make_file in "$size"
  for limit in "${limits[@]}"; do
    expect_failure 2 'at least' "$store" serve --dir a --set "limits.message_size=$limit" \
      --set memory.budget=1MiB
    least=$(grep -oP 'at least \K\w+' error)
    start_pair --set "limits.message_size=$limit" --set "memory.budget=$least"
    pids=()
    for ((i = 0; i < clients; ++i)); do
      client put in "a$i" | grep "over $transport" &
      pids+=($!)
      address=$replica_address client put in "b$i" &
      pids+=($!)
    done
    for pid in "${pids[@]}"; do wait "$pid"; done
    for ((i = 0; i < clients; ++i)); do
      client get "b$i" - | cmp - in
      cmp in "b/objects/a$i"
    done
    diff -r a b
    stop_server
    server=$replica stop_server
    rm -r a b
  done
}

run_tests "$tests"
