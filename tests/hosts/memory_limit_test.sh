#!/bin/bash
# Neap under a cgroup's limit on memory. The guest has a hierarchy of version 2 for it.
[[ ${1:-} == --in-guest ]] || exec tools/guest/run "$0 --in-guest"
TEST_TMPDIR=$TMPDIR
source tools/neap/testing.sh
mib=$((1 << 20))

pod=/sys/fs/cgroup/pod
mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p $pod/server $pod/other
echo 200M >$pod/memory.max

# inside CGROUP COMMAND...
inside() {
  echo $BASHPID >"$pod/$1/cgroup.procs"
  exec "${@:2}"
}

serve_inside() {
  start server inside server "$neap" serve --set listen=127.0.0.1:0 --set transports=tcp \
    --set metrics.listen=127.0.0.1:0 "$@"
  server=$pid
  await_metrics server
}

test_a_budget_above_the_limit_is_warned_of() {
  (inside server "$neap" doctor) >"$out"
  has "$out" "^warning +budget: 256 MiB of this cgroup's limit of 200 MiB .*25%" \
    "^ok +memory pressure: watched in $pod/memory.pressure"
  serve_inside
  has "$scratch/server" "^neap: budget: 256 MiB of this cgroup's limit of 200 MiB"
}

test_a_share_is_of_the_limit() {
  (inside server "$neap" doctor --set memory.budget=25%) >"$out"
  has "$out" "^ok +budget: 50 MiB of this cgroup's limit"
  serve_inside --set memory.budget=25%
  metric_is neap_memory_budget_bytes -eq $((50 * mib)) || fail "the budget is not a quarter"
  ! grep '^neap:' "$scratch/server" || fail "the server has warned"
}

# Another process of the pod stalls for memory, since the kernel throttles it above memory.high.
press() {
  echo $(($(<$pod/memory.current) + 4 * mib)) >$pod/memory.high
  inside other dd if=/dev/zero of=/dev/null bs=64M count=1 2>/dev/null &
  local other=$!
  await "$@"
  echo max >$pod/memory.high
  wait $other
}

# A scrape would stall under pressure too, so this asks the kernel.
resident() { awk '$1 == "RssAnon:" { print $2 * 1024 }' "/proc/$server/status"; }
resident_below() { (($(resident) < $1)); }

test_pressure_takes_all_that_is_cached() {
  serve_inside --set memory.budget=50% --set allocators.pages.shrink=false \
    --set allocators.chunks.shrink=false
  expect 0 perf "$address" --mode burst --size 64KiB --count 256 --set transports=tcp
  await metric_is 'neap_memory_bytes{pool="chunks",state="cached"}' -ge $((16 * mib))
  metric_is neap_shrink_pressure_total -eq 0 || fail "there has been no pressure yet"
  press resident_below $(($(resident) - 15 * mib))
  await metric_is neap_shrink_pressure_total -ge 1
  metric_is neap_memory_held_bytes -le $mib || fail "memory is still cached"
}

test_a_node_that_does_not_heed_it_has_no_watch() {
  serve_inside --set memory.budget=50% --set memory.heed_pressure=false
  expect 0 perf "$address" --mode burst --size 64KiB --count 256 --set transports=tcp
  [[ -z $(find "/proc/$server/fd" -lname '*pressure*') ]] || fail "it watches all the same"
}

# hears_in_own_loop WRAPPER...
hears_in_own_loop() {
  : >"$out"
  inside server "$@" tests/hosts/cached_in_own_loop >"$out" &
  local host=$!
  await grep -q cached "$out"
  press grep -q 'given back' "$out"
  wait $host
}

test_an_application_with_a_loop_of_its_own_hears_of_pressure_too() { hears_in_own_loop; }

test_so_does_one_that_cannot_write_its_cgroup() {
  # shellcheck disable=SC2016 # The inner shell expands it.
  hears_in_own_loop unshare --mount --propagation unchanged \
    bash -c 'mount -o remount,bind,ro /sys/fs/cgroup && exec "$0"'
}

run_tests
