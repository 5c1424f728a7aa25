#!/bin/bash
# Two guests run `neap` over a cable that loses packets, and that is then pulled in mid-stream.
set -euo pipefail

neap=$1
readonly SERVER=192.0.2.1 PORT=18700 DONE_PORT=7
# Long, so that a busy machine is not taken for a dead peer.
readonly SETTINGS=(--set 'transports=[verbs]' --set security.allow_anyone=true
  --set timeouts.connect=200s --set timeouts.peer=200s)

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Runs neap as an ordinary process, which may lock that many KiB.
limited() { # KIB ARGUMENT...
  ulimit -l "$1"
  exec setpriv --bounding-set -ipc_lock "$neap" "${@:2}" "${SETTINGS[@]}"
}

# Prints a verified run's result. Any loss, repeat, disorder or damage makes `neap` fail.
stream() { # SIZE COUNT [ADDRESS [MODE]]
  local result
  result=$(limited 8192 perf "${3:-$SERVER}:$PORT" --mode "${4:-stream}" --size "$1" --count "$2" \
    --verify --json) || fail "the ${4:-stream} of $2 x $1: $result"
  echo "$result"
  [[ $(field transport <<<"$result") == verbs && $(field delivered <<<"$result") == "$2" ]] ||
    fail "not all of it went over verbs"
}

field() { sed -E 's/.*"'"$1"'": ?"?([^,"}]*).*/\1/'; }
sent_bytes() { cat /sys/class/net/eth0/statistics/tx_bytes; }

server() {
  local status=0 text
  text=$(limited 64 serve --set "listen=$SERVER:$PORT" 2>&1) || status=$?
  echo "$text"
  [[ $status == 1 && $text == *"64 KiB"*RLIMIT_MEMLOCK*"ulimit -l"* ]] ||
    fail "too little locked memory was not explained"

  # Acks are lost as well as data.
  tc qdisc add dev eth0 root netem loss 1%
  limited 8192 serve --set "listen=['0.0.0.0:$PORT', '[::]:$PORT']" &
  busybox nc -l -p "$DONE_PORT"
  kill -TERM $!
  wait $!
}

client() {
  trap 'ip link set eth0 up; until busybox nc "$SERVER" "$DONE_PORT"; do sleep 1; done' EXIT

  echo "With 3% of the packets lost"
  tc qdisc add dev eth0 root netem loss 3%
  stream 64 50000
  stream 1MiB 6 '[2001:db8::1]'
  stream 64KiB 20 "$SERVER" read
  stream 64KiB 20 "$SERVER" write
  tc -s qdisc show dev eth0 | grep -E 'dropped [1-9]' || fail "no packet was dropped"

  echo "With the link taken down and up"
  # Slowly enough that the stream is still running when this script gets its turn.
  tc qdisc replace dev eth0 root netem rate 40mbit
  local mark=$(($(sent_bytes) + 1000000))
  stream 100KiB 160 >"$TMPDIR/result" &
  while (($(sent_bytes) < mark)); do
    kill -0 $! || fail "the stream ended early"
    sleep 0.1
  done
  ip link set eth0 down
  while rdma resource show qp | grep 'type RC state RTS' >/dev/null; do sleep 0.1; done
  sleep 1 # For some dials to fail.
  tc qdisc delete dev eth0 root
  ip link set eth0 up
  wait $!
  cat "$TMPDIR/result"
  (($(field reconnects <"$TMPDIR/result") >= 1)) || fail "the link was never replaced"
}

case ${2:-} in
  server) server ;;
  client) client ;;
  *) exec tools/guest/run "$0 $neap server" "$0 $neap client" ;;
esac
