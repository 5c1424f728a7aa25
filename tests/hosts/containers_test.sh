#!/bin/bash
# Neap in sandboxes, user namespaces and odd networks. All of it runs in a network of its own.
if [[ ${1:-} != --inside ]]; then exec unshare --map-root-user --net "$0" --inside; fi
source tools/neap/testing.sh
ip link set lo up
forbid=tests/hosts/forbid

# reaches TRANSPORT ARGS...: pings the server, and says by which transport.
reaches() {
  expect 0 ping "$address" --count 1 "${@:2}"
  has "$out" "over $1"
}

# without WHAT LISTEN LOST CAUSE KEPT: a server in that sandbox says why it has lost one transport,
# as its doctor does, and is reached by the other.
without() {
  start server "$forbid" "$1" "$neap" serve --set "listen=$2" --set security.allow_anyone=true
  has "$scratch/server" "^neap: $3 is passed over: .*$4"
  reaches "$5"
  stop "$pid"
  "$forbid" "$1" "$neap" doctor --set "listen=$2" --set security.allow_anyone=true >"$out"
  has "$out" "^warning +$3 on .*: passed over: .*$4" "^ok +$5 on .*: can listen"
}

test_a_healthy_server_prints_no_warning() {
  serve
  reaches shm
  reaches tcp --set 'transports=[verbs, tcp]'
  [[ ! -s $err ]] || fail "the client has warned"
  ! grep '^neap:' "$scratch/server" || fail "the server has warned"
  expect 0 doctor
  ! grep -E '^(warning|error) +(shm|verbs|tcp) ' "$out" || fail "the doctor has warned"
}

test_a_forbidden_transport_does_not_stop_the_others() {
  ip address add 192.0.2.1/32 dev lo
  without unix 127.0.0.1:0 shm AF_UNIX tcp
  without netlink 192.0.2.1:0 shm AF_NETLINK tcp
  without inet 127.0.0.1:18700 tcp 'IPv4 socket' shm
  without inet6 '[::1]:18700' tcp 'IPv6 socket' shm
}

test_a_client_says_why_it_cannot_dial() {
  local sandbox
  serve
  for sandbox in unix:AF_UNIX memfd:memfd_create; do
    "$forbid" "${sandbox%:*}" "$neap" ping "$address" --count 1 >"$out" 2>"$err"
    has "$out" 'over tcp'
    has "$err" "^neap: shm is passed over: .*${sandbox#*:}"
  done
  "$forbid" memfd "$neap" doctor >"$out"
  has "$out" '^warning +shm for dialling: .*memfd_create'
  "$forbid" memfd "$neap" selftest --set transports=shm >"$out" && fail "nothing was tested"
  has "$out" '^skipped +shm: .*memfd_create'
  (ulimit -f 100 && reaches tcp)
  has "$err" '^neap: shm is passed over: .*ulimit -f'
}

test_an_address_of_a_missing_family_is_left_out() {
  local both=(--set transports=tcp --set 'listen=["[::1]:0", 127.0.0.1:0]')
  start server "$forbid" inet6 "$neap" serve "${both[@]}"
  has "$scratch/server" '^neap: tcp is passed over: .*IPv6 socket'
  reaches tcp
  stop "$pid"
  "$forbid" inet6 "$neap" doctor "${both[@]}" >"$out" || fail "the doctor has refused it"
  # shellcheck disable=SC2016 # The inner shell expands it.
  start server unshare --net sh -c 'ip link set lo up &&
    echo 1 >/proc/sys/net/ipv6/conf/lo/disable_ipv6 && exec "$@"' sh "$neap" serve "${both[@]}"
  server=$pid
  has "$scratch/server" '^neap: tcp is passed over: .*disable_ipv6'
}

test_without_random_bytes_the_doctor_says_so() {
  "$forbid" getrandom "$neap" doctor >"$out" && fail "the doctor has passed it"
  has "$out" '^error .*must allow getrandom'
}

test_with_no_transport_left_the_cause_is_the_error() {
  ! "$forbid" unix "$neap" serve --set 'transports=[verbs, shm]' 2>"$err" || fail "it has started"
  tail -n 1 "$err" >"$out"
  has "$out" AF_UNIX
}

# In a namespace that maps nobody, the server and every client show as the overflow id.
test_an_unmapped_user_is_a_stranger() {
  start server unshare --user "$neap" serve --set listen=127.0.0.1:0 \
    --set "shm.allowed_users=$(</proc/sys/kernel/overflowuid)"
  server=$pid
  reaches tcp
  has "$scratch/server" 'not sharing memory .*does not map'
  refused 1 'gives no report' info "$address" --set transports=tcp
}

test_a_link_local_address_takes_its_interface_by_name() {
  ip address add fe80::1/64 dev lo nodad
  serve --set 'listen=[fe80::1%lo]:18700' --set security.allow_anyone=true
  address='[fe80::1%lo]:18700'
  reaches shm
  reaches tcp --set transports=tcp
  refused 1 'link-local; name its interface' ping '[fe80::1]:18700' --set timeouts.connect=100ms
  refused 2 'names no interface' ping '[fe80::1%eth9]:18700'
}

test_a_pod_takes_its_address_from_the_environment() {
  local ip
  # shellcheck disable=SC2016 # The profile expands it.
  echo 'listen: !env "[${POD_IP}]:0"' >"$scratch/pod.yaml"
  for ip in 127.0.0.2 ::1; do
    POD_IP=$ip start server "$neap" serve --profile "$scratch/pod.yaml"
    [[ $address == *$ip* ]] || fail "it listens on $address"
    stop "$pid"
  done
  refused 2 'pod.yaml:1: listen: .*"POD_IP" is not set' check "$scratch/pod.yaml"
}

# With only the server's port to choose from, every dial is given that one.
with_one_port() {
  local range=/proc/sys/net/ipv4/ip_local_port_range before
  before=$(<$range)
  echo 40000 40000 >$range
  "$@"
  echo "$before" >$range
}

test_a_dial_never_connects_to_itself() {
  with_one_port refused 1 'Connection refused' ping 127.0.0.1:40000 --set transports=tcp \
    --set timeouts.connect=300ms
  [[ -z $(ss -Htan 'sport = :40000') ]] || fail "a socket is left on the server's port"
}

connect_from_the_one_port() {
  "$neap" ping "$address" --set transports=tcp --count 1000 --interval 1 >"$out" &
  client=$!
  await sh -c "ss -Htn state established 'sport = :40000' | grep -q ."
}

test_a_dial_does_not_keep_a_server_from_its_port() {
  local client
  serve
  with_one_port connect_from_the_one_port
  start second "$neap" serve --set listen=127.0.0.1:40000
  stop "$pid"
  kill "$client"
  wait "$client" || true
}

# named COMMAND...: runs it with $scratch/hosts as the only source of names.
named() {
  echo 'hosts: files' >"$scratch/nsswitch"
  # shellcheck disable=SC2016 # The inner shell expands these.
  unshare --mount sh -c 'mount --bind "$0/hosts" /etc/hosts &&
    mount --bind "$0/nsswitch" /etc/nsswitch.conf && exec "$@"' "$scratch" "$@"
}

test_every_address_of_a_name_is_tried() {
  local host
  printf '%s both.test\n' 127.0.0.2 ::1 127.0.0.3 >"$scratch/hosts"
  for host in 127.0.0.2 '[::1]' 127.0.0.3; do
    start server "$neap" serve --set "listen='$host:0'"
    RESOLV_MULTI=on named "$neap" ping "both.test:${address##*:}" --count 1 >"$out"
    grep -qF "reply 1 from $address" "$out" || fail "$address was not reached"
    stop "$pid"
  done
}

test_a_name_is_waited_for_and_resolved_again() {
  local client
  serve
  : >"$scratch/hosts"
  named "$neap" ping "late.test:1" --set timeouts.connect=300ms 2>"$err" && fail "it has connected"
  has "$err" 'late.test:1: no link within timeouts.connect .*cannot resolve "late.test"'

  # First it does not exist, then it leads nowhere, and then to the server.
  named "$neap" ping "late.test:${address##*:}" --count 1 --set timeouts.connect=60s >"$out" &
  client=$!
  sleep 0.3
  echo '127.0.0.9 late.test' >"$scratch/hosts"
  sleep 0.6
  echo '127.0.0.1 late.test' >"$scratch/hosts"
  wait "$client" || fail "it has not followed the name"
}

run_tests
