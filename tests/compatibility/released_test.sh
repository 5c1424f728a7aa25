#!/bin/bash
# Two installations serve each other while links break, and nothing is lost, repeated or spoiled.
# CASE picks the cases whose printed name contains it.
if (($# < 4 || $# > 5)); then
  echo "usage: $0 OLD_PREFIX NEW_PREFIX PROXY PER_CORE [CASE], or make test-released" >&2
  exit 2
fi
# shellcheck source=tools/neap/testing.sh
source "$(dirname "$0")/../../tools/neap/testing.sh"

declare -rA programs=([old]=$1/bin/neap [new]=$2/bin/neap)
proxy=$3 per_core=$4 only=${5:-}
mib=$((1 << 20))
# These make a client soon give up on a frozen server, even if it only awaits an echo.
impatient=(--set timeouts.link=200ms --set timeouts.idle_probe=200ms)

# begin SERVER_ARGS...: starts the server of this case, and sets $target, which clients dial.
begin() {
  neap=${programs[$serving]} serve --set "transports=[$transport]" "$@"
  target=$address relay='' frozen='' clients=()
}

# cut_within BYTES: on TCP, a proxy ends each link at some byte up to that one.
# Handshakes pass whole, because a node counts one that is cut short as a protocol error.
cut_within() {
  [[ $transport == tcp ]] || return 0
  start proxy "$proxy" "$target" --min-bytes 4096 --max-bytes "$1" --seed 1
  target=$address relay=$pid
}

# launch VERSION PEERS COUNT PERF_ARGS...: starts a client.
launch() {
  local id=${#clients[@]}
  "${programs[$1]}" perf "$target" --set "transports=[$transport]" --verify --json \
    --peers "$2" --count "${@:3}" >"$scratch/out$id" 2>"$scratch/err$id" &
  clients[id]=$! totals[id]=$(($2 * $3))
}

ended() { ! kill -0 "$1" 2>/dev/null; }
sockets() { find "/proc/$1/fd" -lname 'socket:*' -printf '%l\n' 2>/dev/null || true; }
lost_a_socket() { ended "$1" || grep -qvxFf <(sockets "$1") <<<"$2"; }

# No proxy can stand in shared memory, so the server is frozen until each client has dropped a link.
freeze() {
  local id before=()
  frozen=yes
  kill -STOP "$server"
  for id in "${!clients[@]}"; do before[id]=$(sockets "${clients[id]}"); done
  for id in "${!clients[@]}"; do await lost_a_socket "${clients[id]}" "${before[id]}"; done
  kill -CONT "$server"
}

carried() {
  local name=neap_transport
  echo $(($(metric "${name}_sent_bytes_total") + $(metric "${name}_received_bytes_total")))
}
carried_or_ended() { (($(carried) >= $1)) || ended "${clients[0]}"; }

# This breaks the links three times, with traffic before each break.
freeze_in_traffic() {
  for _ in 1 2 3; do
    await carried_or_ended $(($(carried) + mib))
    freeze
  done
}

# A client serves no metrics, but it warns of each protocol error, so it has to be silent. It may
# only report the stall that a frozen server causes.
no_protocol_errors() {
  ! grep -qvE '^neap: (no longer )?stalled: ' "$err" || fail "the client complained"
  metric_is 'neap_link_failures_total{reason="protocol"}' -eq 0 ||
    fail "the server counted protocol errors"
}

# Awaits the clients, and checks what they and the server saw.
finish() {
  local id status cuts
  for id in "${!clients[@]}"; do
    local out=$scratch/out$id err=$scratch/err$id
    await ended "${clients[id]}"
    status=0
    wait "${clients[id]}" || status=$?
    ((status == 0)) || fail "neap perf exited with $status"
    intact "${totals[id]}"
    has "$out" "\"transport\": \"$transport\""
    result reconnects -ge 1
    no_protocol_errors
  done
  metric_is neap_reconnects_total -ge 1 || fail "the server saw no link break"
  echo "  reconnects: $(metric neap_reconnects_total), flow stops: $(metric neap_flow_stops_total)"
  [[ -n $relay ]] || return 0
  stop "$relay"
  cuts=$(sed -n 's/^cuts: //p' "$scratch/proxy")
  ((cuts >= 3)) || fail "only $cuts cuts"
  # A node limits its log, so after many cuts a client's protocol error shows only as a lost link.
  [[ -n $frozen ]] || metric_is neap_reconnects_total -le "$cuts" ||
    fail "more links broke than the $cuts that were cut"
}

# traffic MAX_BYTES_PER_LINK PEERS TCP_COUNT SHM_COUNT PERF_ARGS...
# Shared memory gets more messages, since they have to outlast the freezes.
traffic() {
  begin
  if [[ $transport == tcp ]]; then
    cut_within "$1"
    launch "$dialling" "$2" "$3" "${@:5}"
  else
    launch "$dialling" "$2" "$4" "${@:5}" "${impatient[@]}"
    freeze_in_traffic
  fi
  finish
}

test_small_stream() { traffic 800000 1 500000 3000000 --size 64; }
test_medium_stream() { traffic 1000000 1 2000 50000 --size 20000 --urgent-pings; }
test_large_stream() { traffic $((48 * mib)) 1 8 48 --size 16MiB --borrow; }
test_small_ping_pong() { traffic 20000 1 500 40000 --size 1000 --mode latency; }
test_large_ping_pong() { traffic $((48 * mib)) 1 4 20 --size 16MiB --mode latency; }
test_medium_reads() { traffic 1000000 1 200 5000 --size 200000 --mode read; }
test_medium_writes() { traffic 1000000 1 200 5000 --size 200000 --mode write; }
test_large_reads() { traffic $((48 * mib)) 1 8 40 --size 16MiB --mode read; }
test_large_writes() { traffic $((48 * mib)) 1 8 40 --size 16MiB --mode write; }
test_eight_clients() { traffic 1000000 8 1000 20000 --size 4097; }

# held_back MAX_BYTES_PER_LINK PERF_ARGS...: the server keeps a burst that is beyond its budget.
held_back() {
  begin --set memory.budget=64MiB
  cut_within "$1"
  launch "$dialling" "${@:2}" --mode burst "${impatient[@]}"
  break_while_held_back
}

# A proxy counts bytes, so only a freeze breaks a link on which nothing may be sent.
break_while_held_back() {
  await metric_is neap_flow_stops_total -ge 1
  freeze
  finish
  metric_is neap_memory_peak_bytes -le $((64 * mib)) || fail "the server passed its budget"
}

test_held_back_small() { held_back $((8 * mib)) 3 100000 --size 256; }
test_held_back_large() { held_back $((48 * mib)) 3 4 --size 16MiB --borrow; }

test_held_back_with_both_versions() {
  begin --set memory.budget=64MiB
  cut_within $((8 * mib))
  launch old 2 2500 --size 20000 --mode burst "${impatient[@]}"
  launch new 2 2500 --size 20000 --mode burst "${impatient[@]}"
  break_while_held_back
}

# Each library runs the other release's plugins. Messages of this size are ones that a ring can give up.
test_other_plugins() {
  begin --set memory.budget=64MiB --set "plugin_path=[$(dirname "${programs[$dialling]}")/../lib/neap]"
  cut_within $((8 * mib))
  launch "$dialling" 2 2500 --size 5000 --mode burst "${impatient[@]}"
  launch "$dialling" 2 200 --size 300000 --mode burst "${impatient[@]}"
  break_while_held_back
}

test_ping_and_info() {
  begin
  expect 0 ping "$target" --set "transports=[$transport]" --count 3 --size 1KiB
  has "$out" "^reply 3 from $target" '^3 of 3 answered'
  no_protocol_errors
  expect 0 info "$target" --set "transports=[$transport]"
  has "$out" "over $transport holds .* of 256 MiB" '^pool +in_use' '^port +state'
  no_protocol_errors
  expect 0 info "$target" --set "transports=[$transport]" --json
  has "$out" '^\{"name": .*"port": 18700, .*"asker": true'
  no_protocol_errors
}

# The nodes that share an address are always today's.
test_one_address() {
  local id
  start server "$per_core" "transports=[$transport]"
  server=$pid target=$address clients=()
  await_metrics server
  cut_within 20000
  for id in 0 1 2 3; do
    "$neap" ping "$target" --set "transports=[$transport]" --count 400 --size 1KiB --interval 5ms \
      "${impatient[@]}" >"$scratch/out$id" 2>&1 &
    clients[id]=$!
    await grep -qs '^reply 1 ' "$scratch/out$id"
  done
  [[ $transport == tcp ]] || freeze
  for id in "${!clients[@]}"; do wait "${clients[id]}" || fail "$(tail -n 2 "$scratch/out$id")"; done
  [[ $transport != tcp ]] || stop "$relay"
  metric_is neap_reconnects_total -ge 4 || fail "too few links broke"
  (($(sed -n 's/^a peer on core //p' "$scratch/server" | sort -u | wc -l) > 1 || $(nproc) == 1)) ||
    fail "the clients were not spread"
}

# start_store NAME VERSION SERVE_ARGS...: serves the directory NAME. Sets $pid and $address.
start_store() {
  start "$1" "${programs[$2]}-store" serve --dir "$scratch/stores/$1" --set listen=127.0.0.1:0 \
    --set "transports=[$transport]" "${@:3}"
}

# store VERSION COMMAND ARGS...: has to succeed, and leaves what it printed in $out.
store() { neap=${programs[$1]}-store expect 0 "$2" --set "transports=[$transport]" "${@:3}"; }

# new_stores: removes the directories, and writes a file of several windows to $scratch/large.
new_stores() {
  rm -rf "$scratch/stores"
  seq 800000 >"$scratch/large"
}

same() { diff -r "$1" "$2" >"$out" || fail "$1 and $2 differ"; }

test_store_commands() {
  local size
  new_stores
  start_store server "$serving" --break-links-every 1MiB
  server=$pid
  for size in 0 16384 16385 262144 5000000; do
    head -c "$size" "$scratch/large" >"$scratch/in"
    store "$dialling" put "$address" "$scratch/in" "$size"
    has "$out" "$size bytes over $transport"
    store "$dialling" get "$address" "$size" "$scratch/back"
    same "$scratch/in" "$scratch/back"
  done
  store "$dialling" put "$address" "$scratch/large" 0
  has "$out" ', [1-9][0-9]* reconnects'
  store "$dialling" delete "$address" 0
  neap=${programs[$dialling]}-store refused 1 "there is no object '0'" delete "$address" 0

  # The other release takes the directory over.
  stop "$server"
  start_store server "$dialling"
  server=$pid
  store "$serving" list "$address"
  [[ $(cut -f 2 "$out" | xargs) == '16384 16385 262144 5000000' ]] || fail "the list is wrong"
  store "$serving" get "$address" 5000000 "$scratch/back"
  same "$scratch/in" "$scratch/back"
}

# store_pair SERVE_ARGS...: each release is the other's replica, and both take puts at once.
store_pair() {
  local first second other i job jobs=()
  new_stores
  start_store server "$serving"
  stop "$pid"
  second=$address
  start_store other "$dialling" --replica "$second" "$@"
  first=$address other=$pid
  start_store server "$serving" --replica "$first" --set "listen=$second" "$@"
  server=$pid
  for i in 1 2; do
    out=$scratch/out$i store old put "$first" "$scratch/large" "$i" &
    jobs+=($!)
    out=$scratch/out-$i store new put "$second" "$scratch/large" "$i" &
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job"; done
  store new delete "$first" 1
  same "$scratch/stores/"{server,other}
  same "$scratch/large" "$scratch/stores/server/objects/2"

  # The replica changes its release between two puts.
  stop "$server"
  start_store server "$dialling" --set "listen=$second" "$@"
  server=$pid
  store new put "$first" "$scratch/large" 3
  same "$scratch/large" "$scratch/stores/server/objects/3"
  stop "$other"
}

test_store_replicas() { store_pair; }
# The least that the release starts with, which has no room for the ports for calls.
test_store_replicas_at_the_smallest_budget() {
  store_pair --set limits.message_size=1MiB --set memory.budget=5056KiB
}

passed=0
for way in old:new new:old; do
  dialling=${way%:*} serving=${way#*:}
  neap=${programs[$dialling]}
  for transport in tcp shm; do
    for name in $(compgen -A function test_); do
      title="$dialling client, $serving server, $transport: ${name#test_}"
      [[ $title == *"$only"* ]] || continue
      echo "$title"
      "$name"
      stop "$server"
      ((++passed))
    done
  done
done
((passed > 0)) || fail "no case has '$only' in its name"
echo "$passed cases passed in $SECONDS s."
