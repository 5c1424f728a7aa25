#!/bin/bash
# The options of the server and the plugin, and what they say of mistakes.
set -euo pipefail
# shellcheck source=examples/block/testing.sh
source examples/block/testing.sh

test_the_server_names_each_mistake() {
  expect_failure 2 '--size is required' "$block" serve --file volume
  expect_failure 2 '--file is required' "$block" serve --size 1M
  expect_failure 2 '--size is 0' "$block" serve --file volume --size 0
  expect_failure 2 '--size' "$block" serve --file volume --size -1
  expect_failure 2 'budgte' "$block" serve --file volume --size 1M --set memory.budgte=1GiB
  [[ ! -e volume ]]
  expect_failure 1 'cannot open absent/volume' "$block" serve --file absent/volume --size 1M
  mkfifo pipe
  expect_failure 1 'not a regular file' "$block" serve --file pipe --size 1M
  serve_volume
  expect_failure 1 'in use by another server' "$block" serve --file volume --size "$size"
  stop_server
  expect_failure 1 'has 67108864 bytes' "$block" serve --file volume --size 1M
}

test_the_plugin_names_each_mistake_before_it_forks() {
  refused() { expect_failure 1 "$1" nbdkit --unix - --run true "$plugin" "${@:2}"; }
  refused 'server= is missing'
  refused 'server= is given twice' server=127.0.0.1:1 server=127.0.0.1:2
  refused '99999' server=127.0.0.1:99999
  refused 'no parameter colour=' server=127.0.0.1:1 colour=red
  refused 'profile= is empty' server=127.0.0.1:1 profile=
  refused 'absent.yaml' server=127.0.0.1:1 profile=absent.yaml
  refused 'budgte' server=127.0.0.1:1 set=memory.budgte=1GiB
  refused 'whole number of seconds' server=127.0.0.1:1 timeout=0
}

test_the_plugin_describes_itself() {
  nbdkit "$plugin" --dump-plugin >dump
  grep -x thread_model=parallel dump
  grep -x "neap_version=$("$block" --version | cut -d ' ' -f 2)" dump
  nbdkit "$plugin" --help >help
  grep '^server=' help
  serve_volume
  start_nbdkit
  [[ $(nbdinfo --size "$uri") == $((64 << 20)) ]]
  for ability in write flush fua trim zero multi-conn; do nbdinfo --can "$ability" "$uri"; done
  stop_both
}

# nbdkit becomes a daemon here, and so forks and leaves its directory.
test_a_daemon_encrypts_with_a_key_from_relative_paths() {
  local socket=/proc/$BASHPID/cwd/nbd.sock
  od -An -N32 -tx1 /dev/urandom | tr -d ' \n' | install -m 600 /dev/stdin secret.key
  echo '{version: 1, transports: [tcp], security: {key_file: secret.key, encryption: required}}' \
    >secure.yaml
  serve_volume --profile secure.yaml
  # shellcheck disable=SC2016 # nbdkit sets it.
  expect_failure 1 'requires encryption' \
    nbdkit --unix - --run 'nbdinfo --size "$uri"' "$plugin" "$address"

  trap 'kill "$(<daemon.pid)" || true; clean_up' EXIT
  nbdkit --unix "$socket" --pidfile daemon.pid "$plugin" "$address" profile=secure.yaml \
    set=security.key_file=secret.key
  await test -s daemon.pid
  qemu-io -f raw -c 'write -P 7 0 2M' -c 'read -P 7 0 2M' "$uri"
  stop_server
}

test_sighup_reloads_the_profile() {
  settings=()
  echo '{version: 1, memory: {budget: 64MiB}}' >server.yaml
  serve_volume --profile server.yaml 2>server.log
  start_nbdkit
  qemu-io -f raw -c 'write -P 7 0 2M' "$uri"
  echo '{version: 1, memory: {budget: 96MiB}}' >server.yaml
  kill -HUP "$server"
  await grep -q 'reloaded the profile' server.log
  (($(metric neap_memory_budget_bytes) == 96 << 20))

  # Clients go on using the pieces that they were told of.
  echo '{version: 1, limits: {message_size: 64KiB}}' >server.yaml
  kill -HUP "$server"
  await grep -q 'not reloaded.*limits.message_size' server.log
  qemu-io -f raw -c 'read -P 7 0 2M' -c 'write -P 8 0 2M' -c 'read -P 8 0 2M' "$uri"
  stop_both
}

run_tests test_
