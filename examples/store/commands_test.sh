#!/bin/bash
# The neap-store command as its users meet it, with real processes and signals.
set -euo pipefail
proxy=$PWD/tools/proxy/proxy
recorded=$PWD/examples/store/testdata
# shellcheck source=examples/store/testing.sh
source examples/store/testing.sh

is_shutting_down() { ! client list 2>error && grep -q 'shutting down' error; }

test_files_of_every_size_come_back() {
  start_server
  for size in 0 1 16384 16385 262143 262144 262145 2097152 5000000; do
    make_file in "$size"
    client put in "file $size" | grep -F "$size bytes"
    client get "file $size" out
    cmp in out
  done
  echo piped | client put - 'file 1'
  [[ $(client get 'file 1' -) == piped ]]
  client delete 'file 0'
  diff <(client list | head -n 2) <(printf '6\tfile 1\n16384\tfile 16384\n')
  expect_failure 1 "there is no object 'file 0'" client delete 'file 0'
  stop_server
}

test_more_data_at_once_than_the_budget_holds() {
  local pids=()
  start_server
  make_file in 3000000
  for i in {1..32}; do
    (client put in "$i" && client get "$i" "out$i" && cmp in "out$i" && rm "out$i") &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid"; done
  [[ $(client list | wc -l) == 32 ]]
  stop_server
}

test_nothing_is_lost_through_a_proxy_that_cuts_links() {
  start_server
  "$proxy" "$address" --min-bytes 300000 --max-bytes 600000 >proxy.out &
  local cutter=$!
  await grep -qs '^listening on ' proxy.out
  read -r _ _ address <proxy.out
  make_file in 3000000
  client put --set 'transports=[tcp]' in name
  client get --set 'transports=[tcp]' name out
  cmp in out
  kill "$cutter"
  wait "$cutter"
  (($(sed -n 's/^cuts: //p' proxy.out) >= 8))
  stop_server
}

test_bad_usage_and_bad_names_are_explained() {
  "$store" --help | grep delete
  expect_failure 2 --dir "$store" serve
  expect_failure 2 127.0.0.1 "$store" serve --dir data --replica 127.0.0.1
  expect_failure 2 memory.budgie "$store" serve --dir data --set memory.budgie=1
  expect_failure 2 --break-links-every "$store" serve --dir /dev/null --break-links-every -1
  expect_failure 2 --drain-seconds "$store" serve --dir /dev/null --drain-seconds 010
  start_server
  expect_failure 2 127.0.0.1 "$store" list 127.0.0.1
  expect_failure 1 'absent: No such file' client put absent name
  expect_failure 1 'Is a directory' client put data name
  expect_failure 1 "no '/'" client put server.out ../../../escaped
  expect_failure 1 "no '/'" client get ../format out
  [[ ! -e escaped && ! -e out ]]
  prints_nothing client list
  stop_server
  expect_failure 1 "$address" client list --set timeouts.connect=200ms
}

test_servers_are_named_by_host_names_and_lists() {
  start_server
  local gone=$address
  stop_server
  dir=b start_server
  start_server --replica "$gone, localhost:${address#*:}"
  echo new | address="$gone,localhost:${address#*:}" client put - name
  [[ $(<b/objects/name) == new ]]
  stop_server
}

# The store's first release started with these.
test_a_budget_without_room_for_calls_still_serves() {
  local small=(--set limits.message_size=1MiB --set memory.budget=5056KiB)
  expect_failure 2 127.0.0.1 "$store" serve --dir data "${small[@]}" --set listen=127.0.0.1:0 \
    --replica 127.0.0.1
  start_server "${small[@]}" 2>log
  grep -F "only the first release's protocol" log
  make_file in 700000
  client put in name
  client get --set limits.message_size=256KiB --set memory.budget=3392KiB name - | cmp - in
  stop_server
}

test_replication_needs_the_key_that_the_replica_names() {
  local key both=(--set 'security.key_file=[servers.key, clients.key]')
  for key in servers clients; do (umask 077 && printf '%032d%s\n' 0 "$key" >"$key.key"); done
  common+=(--set security.key_file=clients.key)
  expect_failure 2 strangers "$store" serve --dir b "${both[@]}" --replica-key strangers
  dir=b start_server "${both[@]}" --replica-key servers
  local replica=$address

  start_server --replica "$replica"
  expect_failure 1 "replica $replica: " client put servers.key name
  grep -w key error
  [[ ! -e b/objects/name ]]
  stop_server

  start_server --replica "$replica" "${both[@]}" --replica-key servers
  echo new | client put - name
  [[ $(<b/objects/name) == new ]]
  stop_server

  # The role counts before the order of the keys, and that order if the role is refused.
  start_server --replica "$replica" --set 'security.key_file=[clients.key, servers.key]' \
    --replica-key servers
  echo by-role | client put - name
  [[ $(<b/objects/name) == by-role ]]
  stop_server
  start_server --replica "$replica" "${both[@]}" --replica-key clients
  echo by-order | client put - name
  [[ $(<b/objects/name) == by-order ]]
  stop_server
}

test_a_directory_has_one_server_and_one_format() {
  start_server
  expect_failure 1 'another server' "$store" serve --set listen=127.0.0.1:0 --dir data/store
  stop_server
  [[ $(<data/store/format) == 'neap-store 1' ]]
  echo 'neap-store 2' >data/store/format
  expect_failure 1 data/store/format "$store" serve --set listen=127.0.0.1:0 --dir data/store
}

# Never change the recording: it stands for the directories that users have.
test_a_version_1_directory_opens_whole() {
  local name size sum
  mkdir -p data/store
  tar -xf "$recorded/v1.tar" -C data/store
  has_partial
  start_server
  has_no_partial
  diff <(client list) <(cut -f 2- "$recorded/v1.txt")
  while IFS=$'\t' read -r sum size name; do
    client get "$name" out | grep -F "$size bytes"
    [[ $(sha256sum <out) == "$sum  -" ]]
  done <"$recorded/v1.txt"
  stop_server
}

# Whatever writes anything else needs a new number in `format`.
test_a_new_directory_is_written_as_version_1_was() {
  local name
  mkdir old
  tar -xf "$recorded/v1.tar" -C old
  rm old/incoming/.neap-partial-*
  start_server
  while IFS=$'\t' read -r _ _ name; do
    client put "old/objects/$name" "$name"
  done <"$recorded/v1.txt"
  stop_server
  diff -r old data/store
}

test_a_failed_get_leaves_the_file_as_it_was() {
  start_server
  make_file in 3000000
  client put in name
  mkdir target
  echo old >target/file
  chmod 600 target/file
  expect_failure 1 'there is no object' client get absent target/file
  expect_failure 1 'there is no object' client get absent target/new
  (ulimit -f 1000 && expect_failure 1 'File too large' client get name target/file)
  [[ $(ls -A target) == file && $(<target/file) == old ]]

  # One that succeeds keeps the file's mode, a link to it, and a FIFO in its place.
  ln -s target/file link
  client get name link
  [[ -L link && $(stat -c %a target/file) == 600 ]]
  cmp in target/file
  mkfifo fifo
  client get name fifo &
  cmp in fifo
  wait $!
  stop_server
}

test_a_disk_error_reaches_the_client_and_keeps_the_old_object() {
  start_server
  echo old | client put - name
  prlimit --pid "$server" --fsize=1000000
  make_file in 9000000
  expect_failure 1 "cannot write object 'name': File too large" client put in name
  has_no_partial
  [[ $(client get name -) == old ]]
  stop_server
}

test_the_upload_of_a_killed_client_is_removed() {
  start_server --set timeouts.link=2s --set timeouts.peer=3s --set timeouts.idle_probe=1s
  start_upload name
  prints_nothing client list
  kill -KILL "$uploader"
  await has_no_partial
  stop_server
}

test_sigterm_lets_an_upload_finish_and_turns_new_clients_away() {
  start_server --drain-seconds 100
  start_upload name
  kill "$server"
  await is_shutting_down
  echo rest >&3
  exec 3>&-
  wait "$uploader"
  wait "$server"
  cat first_part - <<<rest | cmp - data/store/objects/name
}

test_sigterm_gives_up_on_a_stalled_upload() {
  start_server --drain-seconds 1
  start_upload name
  stop_server
  has_no_partial
  exec 3>&-
  expect_failed_upload
  [[ ! -e data/store/objects/name ]]
}

test_the_progress_bar_shows_only_on_a_terminal() {
  start_server
  make_file in 1000000
  script --quiet --return --command "${store@Q} put $address in name" /dev/null >screen </dev/null
  grep -qE '\[#+\.+\] 26%' screen
  client put in name &>screen
  [[ $(<screen) != *$'\r'* ]]
  stop_server
}

run_tests test_
