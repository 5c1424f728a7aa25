#!/bin/bash
# A real server behind a real nbdkit: spoilt, cut off, killed, frozen, stopped and out of disk.
set -euo pipefail
# shellcheck source=examples/block/testing.sh
source examples/block/testing.sh
proxy=$PWD/tools/proxy/proxy
settings+=(timeouts.connect=60s) # A restart may be slow on a busy machine.

# One NBD connection. Without `writeback`, every write would have FUA.
io() { qemu-io -f raw -t writeback "${@/#/--cmd=}" "$uri" 1>&2; }

# Another, which starts with a write and stays open. Closing it fails if any command has.
open_session() { # COMMAND
  rm -f session.in
  mkfifo session.in
  stdbuf -oL qemu-io -f raw -t writeback "$uri" <session.in >session.out 2>&1 &
  session=$!
  exec 3>session.in
  echo "$1" >&3
  await grep -q wrote session.out
}

close_session() { # COMMAND
  echo "$1" >&3
  exec 3>&-
  wait "$session"
}

has_written() { (($(metric neap_transport_received_bytes_total) > $1)); }

test_the_judges_notice_one_spoilt_byte() {
  local byte
  serve_volume
  start_nbdkit
  fio_verify --size=8M --bsrange=4k-4k >fio.out
  fio_verify --size=8M --bsrange=4k-4k --verify_only >fio.out
  cp volume original
  qemu-img compare -f raw -F raw original "$uri"

  byte=$(od -An -tu1 -j 5000000 -N 1 volume)
  printf %b "\\0$(printf %o $((byte ^ 1)))" |
    dd of=volume bs=1 seek=5000000 conv=notrunc status=none
  expect_failure 1 'crc32c: verify failed' \
    fio_verify --size=8M --bsrange=4k-4k --verify_only >fio.out
  if qemu-img compare -f raw -F raw original "$uri" >compared; then fail "qemu-img saw nothing"; fi
  grep 'Content mismatch' compared
  stop_both
}

# The server's drill breaks a link as a request arrives. The proxy does so at any byte.
test_links_that_are_cut_at_any_byte_spoil_nothing() {
  settings+=('transports=[tcp]')
  serve_volume
  "$proxy" --min-bytes 1000 --max-bytes 2000000 "$address" >proxy.out &
  await_ready $! proxy.out
  read -r _ _ address <proxy.out
  start_nbdkit
  fio_verify --size=32M >fio.out
  (($(metric neap_reconnects_total) >= 16))
  [[ ! -s nbdkit.log ]]
  stop_both
}

test_after_a_kill_no_flush_vouches_for_what_may_be_lost() {
  serve_volume
  start_nbdkit
  io 'write -P 1 0 64k' flush
  cp volume flushed
  open_session 'write -P 2 0 64k'
  crash_server
  cp flushed volume # As a power cut would.
  serve_volume

  if io 'write -P 3 1M 4k' flush; then fail "a second connection's flush succeeded"; fi
  if close_session flush; then fail "the writer's flush succeeded"; fi
  await grep -q 'they may be lost' nbdkit.log
  # nbdkit learns a moment later that the connections have closed.
  await io 'read -P 1 0 64k' 'write -P 4 0 64k' flush
  stop_both
}

test_an_orderly_restart_is_invisible() {
  serve_volume
  start_nbdkit
  open_session 'write -P 2 0 64k'
  stop_server
  serve_volume
  close_session flush
  io 'read -P 2 0 64k'
  stop_both
}

# A kill leaves the page cache, so every write that succeeded has to read back.
test_kills_under_load_spoil_nothing() {
  local writer round seed=0
  settings+=('transports=[tcp]')
  serve_volume
  start_nbdkit
  until [[ -e enough ]]; do
    fio_verify --size=64M --end_fsync=0 "--randseed=$((++seed))" >fio.out
  done &
  writer=$!
  for round in 1 2 3; do
    await has_written $((round << 20))
    crash_server
    serve_volume
  done
  touch enough
  wait "$writer"
  stop_both
}

test_a_server_that_stays_frozen_or_dead_gives_errors() {
  serve_volume
  start_nbdkit set=timeouts.{connect,link,peer}=2s
  open_session 'write -P 2 0 64k'
  kill -STOP "$server"
  if close_session 'write -P 3 0 64k'; then fail "a frozen server took a write"; fi
  grep 'Input/output error' session.out
  crash_server
  expect_failure 1 'nbd' nbdinfo --size "$uri"
  await grep -qF "cannot call the block server: $address" nbdkit.log
  serve_volume
  await io 'read -P 2 0 64k'
  stop_both
}

test_a_full_disk_fails_only_the_requests_that_need_room() {
  local file=small/volume
  mkdir small
  launcher=(unshare -rm sh -c 'mount -t tmpfs -o size=2m none small && exec "$@"' -)
  if ! "${launcher[@]}" true; then
    echo 'No mount namespace here, so a limit on file size stands in for the full disk.'
    truncate -s "$size" "$file"
    launcher=(prlimit --fsize=2000000)
  fi
  serve_volume
  start_nbdkit
  open_session 'write -P 1 0 1M'
  expect_failure 1 'No space left on device' io 'write -P 2 1M 8M'
  expect_failure 1 'No space left on device' io 'write -P 2 20M 4k'
  io 'read -P 1 0 1M' 'write -P 3 0 4k' 'discard 1M 8M' 'write -f -P 4 1M 64k' 'read -P 4 1M 64k'
  close_session flush
  stop_both
}

# The tools keep to the size that they are told, so the file is what shrinks.
test_a_read_beyond_the_file_fails_alone() {
  serve_volume
  start_nbdkit
  truncate -s 1M volume
  expect_failure 1 'Input/output error' io 'read 2M 4k'
  await grep -q 'ends too soon' nbdkit.log
  io 'write -P 1 0 4k' 'read -P 1 0 4k' flush
  stop_both
}

test_the_largest_requests_pass_the_smallest_budget() {
  local limit=limits.message_size=1MiB least
  expect_failure 2 'at least' "$block" serve --file volume --size 1M --set $limit \
    --set memory.budget=1MiB
  least=$(grep -oP 'at least \K\w+' error)
  settings=("$limit" "memory.budget=$least")
  serve_volume
  start_nbdkit
  io 'write -f -P 5 1 32M' 'read -P 5 1 32M' 'write -z 3 40M' 'read -P 0 3 32M' 'read -P 5 1 2'
  fio_verify --size=16M >fio.out
  stop_both
}

run_tests test_
