#!/bin/bash
# The commands as their users see them.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

small=(--set memory.budget=64MiB)
mib=$((1 << 20))

test_usage() {
  local command
  for command in check doctor serve info ping perf; do
    expect 0 "$command" --help
    has "$out" --profile --set
  done
  refused 2 perf
  refused 2 frobnicate frobnicate
  refused 2 ADDR ping
  refused 2 port ping 127.0.0.1
  refused 2 empty check --profile ''
  refused 2 --mode perf 127.0.0.1:0 --mode sideways
  refused 2 --count perf 127.0.0.1:0 --count 0
  refused 2 --count perf 127.0.0.1:0 --count -1
  refused 2 'leading zero' perf 127.0.0.1:0 --count 010
  refused 2 'leading zero' perf 127.0.0.1:0 --size 010KiB
  refused 2 --size perf 127.0.0.1:0 --size -1
  refused 2 --size perf 127.0.0.1:0 --size 99999999999999999999
  refused 2 --size ping 127.0.0.1:0 --size 1025
  refused 2 --size perf 127.0.0.1:0 --mode read --size 0
  refused 2 --size perf 127.0.0.1:0 --mode write --size 2GiB
  refused 2 --linger perf 127.0.0.1:0 --linger nan
}

test_sizes_have_the_units_of_a_profile() {
  local size
  serve
  for size in 2K=2048 2Ki=2048 2KiB=2048 2kB=2000 1Mi=1048576 '1 MB=1000000'; do
    expect 0 perf "$address" --size "${size%=*}" --count 1 --json
    result size -eq "${size#*=}"
  done
  expect 0 ping "$address" --size 1KiB --count 1
}

test_check_prints_a_valid_profile() {
  expect 0 check --set memory.budget=1.5GiB deploy/profiles/storage-server.yaml
  has "$out" 'budget: 1536MiB' 'transports: \[verbs, tcp\]'
  cp "$out" "$scratch/effective.yaml"
  expect 0 check "$scratch/effective.yaml"
  cmp "$out" "$scratch/effective.yaml"
}

test_a_bad_profile_stops_every_command() {
  local file=$scratch/bad.yaml
  printf 'listen: 127.0.0.1:0\nmemory:\n  budgit: 1GiB\n' >"$file"
  local error="^$file:3: memory.budgit: .*\"budget\""
  refused 2 "$error" check "$file"
  refused 2 "$error" serve --profile "$file"
  refused 2 "$error" doctor --profile "$file"
  refused 2 "$error" info 127.0.0.1:0 --profile "$file"
  refused 2 "$error" ping 127.0.0.1:0 --profile "$file"
  refused 2 "$error" perf 127.0.0.1:0 --profile "$file"
  refused 2 'absent.yaml: .*No such file' check absent.yaml
  refused 2 '^--set memory.budget: .*reserve' check --set memory.budget=1MiB
}

test_a_bad_plugin_is_named() {
  refused 2 'ring.plugin: .*absent\.so' check --set ring.plugin=absent
  echo 'not a shared object' >"$scratch/broken.so"
  refused 2 'ring.plugin: .*broken\.so' check --set ring.plugin=broken --set "plugin_path=$scratch"
}

test_the_shipped_profiles_serve() {
  local profile
  for profile in deploy/profiles/*.yaml; do
    [[ -z $server ]] || stop "$server"
    serve --profile "$profile" --set name=far-end
    expect 0 ping "$address" --count 3 --size 1024 --profile "$profile"
    has "$out" "^reply 3 from $address \(far-end\)" '^3 of 3 answered'
    expect 0 perf "$address" --profile "$profile" --size 1MiB --count 20 --verify --json
    intact 20
  done
}

test_an_address_in_use_is_named() {
  serve
  refused 1 "$address.*in use" serve --set "listen=$address"
  refused 1 "$metrics.*in use" serve --set listen=127.0.0.1:0 --set "metrics.listen=$metrics"
}

test_an_absent_peer_fails_and_a_late_one_is_awaited() {
  # No other test takes ports on this address.
  start gone "$neap" serve --set listen=127.0.0.77:0
  stop "$pid"
  refused 1 "$address" ping "$address" --set timeouts.connect=200ms
  refused 1 "$address" perf "$address" --set timeouts.connect=200ms --peers 3

  "$neap" ping "$address" >"$out" &
  local client=$!
  sleep 0.3
  serve --set "listen=$address"
  wait "$client" || fail "ping did not wait for the server"
}

test_an_unbound_port_is_named() {
  start bare tools/neap/bare_node
  expect 0 ping "$address"
  refused 1 'port 18700.*neap serve' perf "$address"
  stop "$pid"
}

test_an_oversize_message_is_refused_by_either_end() {
  serve --set limits.message_size=64KiB
  refused 1 limits.message_size perf "$address" --size 65537 --count 1
  refused 1 limits.message_size perf "$address" --size 100GiB --count 1
  expect 0 perf "$address" --size 64KiB --count 1
}

test_verbs_alone_needs_a_device() {
  if compgen -G '/sys/class/infiniband/*' >/dev/null; then
    echo "  skipped: this machine has an RDMA device"
    return
  fi
  refused 1 'RDMA device' serve --set listen=127.0.0.1:0 --set 'transports=[verbs]'
}

test_garbage_closes_only_its_own_link() {
  serve --set 'transports=[tcp]'
  "$neap" ping "$address" --count 100000 --interval 0.01 >"$scratch/ping" &
  local client=$!
  await grep -q '^reply 1 ' "$scratch/ping"
  printf 'GET / HTTP/1.0\r\nUser-Agent: not a Neap node, and long enough to tell\r\n\r\n' \
    >"/dev/tcp/${address%:*}/${address##*:}"
  await metric_is 'neap_link_failures_total{reason="protocol"}' -eq 1
  await grep -q "^reply $(($(wc -l <"$scratch/ping") + 2)) " "$scratch/ping"
  metric_is neap_reconnects_total -eq 0 || fail "the other link was disturbed"
  kill -TERM "$client"
  wait "$client" && fail "an interrupted ping succeeded"
  has "$scratch/ping" ' of 100000 answered'
}

test_every_mode_and_size_under_a_small_budget() {
  serve "${small[@]}"
  local mode size
  for mode in latency stream; do
    for size in 0 1 4097 100000; do
      expect 0 perf "$address" --mode "$mode" --size "$size" --count 200 --warmup 10 --peers 2 \
        --verify --json "${small[@]}"
      intact 400
    done
    expect 0 perf "$address" --mode "$mode" --size 16MiB --count 3 --verify --borrow --json \
      "${small[@]}"
    intact 3
  done
  expect 0 perf "$address" --mode latency --count 20 --spin --json
  has "$out" '^\{.*"transport": "[a-z]+".*\}$' '"p50_us": [0-9.]*[1-9]' p99_us p999_us mib_per_s
  result msgs_per_s -gt 0
  expect 0 perf "$address"
  has "$out" '^delivered +100000$'
}

# Scripts read these fields, so a release may only add to them.
test_perf_keeps_the_fields_of_its_json() {
  local field
  serve
  expect 0 perf "$address" --mode latency --count 20 --urgent-pings --verify --json
  has "$out" '"mode": "latency"' '"transport": "[a-z]+"'
  for field in size peers sent delivered seconds {msgs,mib}_per_s p{50,99,999}_us urgent_pings \
    urgent_{p50,p99,max}_us reconnects moves resent lost duplicated reordered corrupt; do
    result "$field" -ge 0
  done
}

test_many_peers_and_several_runs_at_once() {
  serve
  "$neap" perf "$address" --peers 200 --count 10 --verify --json --linger 600 >"$scratch/many" &
  local client=$!
  expect 0 perf "$address" --count 50000 --borrow --verify --json
  intact 50000
  await test -s "$scratch/many"
  out=$scratch/many intact 2000
  await metric_is neap_peers -eq 200
  stop "$client"
  await metric_is neap_peers -eq 0
}

test_a_burst_is_kept_and_then_given_back() {
  serve
  expect 0 perf "$address" --mode burst --size 4KiB --count 5000 --peers 4 --verify --json
  intact 20000
  # More than a port's default queue limit.
  await metric_is neap_memory_peak_bytes -ge $((20000 * 4096))
  await metric_is neap_memory_bytes -le $((8 * mib))
  metric_is neap_shrink_runs_total -ge 1 || fail "no shrink was counted"
  metric_is neap_shrink_released_bytes_total -ge $((64 * mib)) || fail "too little was released"
}

test_a_burst_beyond_the_budget_waits() {
  serve "${small[@]}"
  expect 0 perf "$address" --mode burst --size 4KiB --count 10000 --peers 3 --verify --json \
    "${small[@]}"
  intact 30000
  result seconds -ge 1
  metric_is neap_memory_budget_bytes -eq $((64 * mib)) || fail "the budget is not the profile's"
  metric_is neap_memory_peak_bytes -ge $((24 * mib)) || fail "the server kept too little"
  metric_is neap_memory_peak_bytes -le $((64 * mib)) || fail "the server passed its budget"
}

test_urgent_pings_share_the_connection() {
  serve --set 'transports=[tcp]' "${small[@]}"
  local mode
  for mode in stream read write; do
    expect 0 perf "$address" --mode "$mode" --size 16MiB --count 4 --borrow --urgent-pings \
      --verify --json --set 'transports=[tcp]' "${small[@]}"
    intact 4
    result urgent_pings -ge 1
    result urgent_p50_us -gt 0
    has "$out" urgent_p99_us
  done
  expect 0 perf "$address" --count 1000 --peers 3 --urgent-pings --json --set 'transports=[tcp]'
  result delivered -eq 3000
  result urgent_pings -ge 3
}

test_sighup_reloads_under_load() {
  local profile=$scratch/live.yaml
  echo 'memory: {budget: 256MiB}' >"$profile"
  serve --profile "$profile"
  reload() { # TEXT PATTERN
    echo "$1" >"$profile"
    kill -HUP "$server"
    await grep -q "$2" "$scratch/server"
  }
  "$neap" perf "$address" --mode burst --size 64KiB --count 2000 --verify --json >"$out" 2>"$err" &
  local client=$!
  await metric_is neap_memory_peak_bytes -ge $((80 * mib))
  reload 'memory: {budget: 64MiB}' 'reloaded the profile'
  wait "$client" || fail "the burst did not survive the reload"
  intact 2000
  await metric_is neap_memory_bytes -le $((64 * mib))

  reload 'memory: {budget: 1GiB, bugdet: 1}' 'nothing has changed: .*live.yaml:1: .*unknown key'
  reload '{memory: {budget: 1GiB}, cluster: other}' 'nothing has changed: .*cannot change cluster'
  metric_is neap_memory_budget_bytes -eq $((64 * mib)) || fail "a bad reload changed the budget"
}

# stop_under_load MODE METRIC LEAST: stops the server once that shows a client to be busy.
stop_under_load() {
  serve
  "$neap" perf "$address" --mode "$1" --count 100000000 >"$out" 2>"$err" &
  local client=$! status=0
  await metric_is "$2" -ge "$3"
  stop "$server"
  server=
  wait "$client" || status=$?
  ((status == 1)) || fail "perf exited with $status when its server left"
  has "$err" "$address"
}

test_sigterm_tells_a_busy_client() { stop_under_load latency neap_messages_received_total 100; }

test_sigterm_tells_a_reader() {
  stop_under_load read neap_exposures 1
  has "$err" "$address.*(draining|closed)"
}

run_tests
