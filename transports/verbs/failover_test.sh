#!/bin/bash
# Between two guests, RDMA is cut in the middle of a verified stream while TCP stays up. The stream
# has to go on over TCP, and to return to RDMA afterwards.
set -euo pipefail

neap=$1
readonly SERVER=192.0.2.1 PORT=18700 DONE_PORT=7 COUNT=1600
# Long, so that a busy machine is not taken for a dead path.
readonly SETTINGS=(--set 'transports=[verbs, tcp]' --set security.allow_anyone=true
  --set verbs.ack_timeout=1s --set limits.flow_window=64KiB
  --set 'timeouts={connect: 200s, peer: 200s, link: 30s, path: 5s, failback: 1s}')
readonly CUT=(pref 10 iif eth0 ipproto udp dport 4791 blackhole)

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

server() {
  "$neap" serve --verbose --set "listen=$SERVER:$PORT" "${SETTINGS[@]}" 2>"$TMPDIR/log" &
  busybox nc -l -p "$DONE_PORT"
  kill -TERM $!
  wait $!
  cat "$TMPDIR/log"
  grep -q 'failed over from verbs .* to tcp' "$TMPDIR/log" || fail "no failover in the log"
  grep -q 'failed back from tcp .* to verbs' "$TMPDIR/log" || fail "no failback in the log"
}

# Sets $bytes, which have left by any means, $tcp_segments likewise, and $tcp_links.
# shellcheck disable=SC2034 # The conditions read them.
look() {
  local fields
  read -r bytes </sys/class/net/eth0/statistics/tx_bytes
  # In one go: `read` seeks between lines, and the file's text shifts as its counters grow.
  read -ra fields <<<"$(grep '^Tcp: [0-9]' /proc/net/snmp)"
  tcp_links=${fields[9]} tcp_segments=${fields[11]}
}

# await CONDITION: until it has held while a megabyte was sent.
await() {
  look
  local mark=$bytes
  while ((bytes < mark + 1000000)); do
    kill -0 "$stream" || fail "the stream ended before $1: $(<"$TMPDIR/result")"
    sleep 0.2
    look
    (($1)) || mark=$bytes
  done
}

client() {
  trap 'until busybox nc "$SERVER" "$DONE_PORT"; do sleep 1; done' EXIT
  # Packets for this host would otherwise be taken before the cut is looked at.
  ip rule add pref 20 lookup local
  ip rule delete pref 0
  # With the small window, this makes the stream outlast all that follows.
  tc qdisc add dev eth0 root netem delay 100ms

  "$neap" perf "$SERVER:$PORT" --size 20000 --count "$COUNT" --verify --json "${SETTINGS[@]}" \
    >"$TMPDIR/result" &
  stream=$!
  await 'tcp_links == 0'
  echo "Cutting RDMA"
  ip rule add "${CUT[@]}"
  await "tcp_links > 0 && tcp_segments > $tcp_segments + 50"
  echo "On TCP; restoring RDMA"
  ip rule delete "${CUT[@]}"
  await 'tcp_links == 0'
  echo "On RDMA again"
  tc qdisc delete dev eth0 root

  # Any loss, repeat, disorder or damage makes it fail.
  wait "$stream" || fail "the stream: $(<"$TMPDIR/result")"
  cat "$TMPDIR/result"
  grep -Eq "\"delivered\": $COUNT,.*\"moves\": ([2-9]|[0-9]{2})" "$TMPDIR/result" ||
    fail "not all was delivered, or a move was not reported"
}

case ${2:-} in
  server) server ;;
  client) client ;;
  *) exec tools/guest/run "$0 $neap server" "$0 $neap client" ;;
esac
