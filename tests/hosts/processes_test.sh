#!/bin/bash
# Neap as a guest in processes that have habits and libraries of their own.
source tools/neap/testing.sh
library=$(realpath api/libneap.so.1)
cc -Wall -Wextra -Werror -Iinclude tests/hosts/host.c -ldl -o "$scratch/host"

skip() { echo "SKIPPED: $*" | tee -a "${TEST_WARNINGS_OUTPUT_FILE:-/dev/null}"; }

# host HABIT [VARIABLE=VALUE...]: on each transport. $out has what the last process had mapped.
host() {
  local transports status
  for transports in '[verbs, tcp]' tcp shm; do
    status=0
    env "${@:2}" timeout 120 "$scratch/host" "$library" "$1" "transports=$transports" \
      listen=127.0.0.1:0 metrics.listen=127.0.0.1:0 >"$out" 2>"$err" || status=$?
    [[ $status != 77 ]] || { skip "this user's limits do not allow $1" && return; }
    [[ $status == 0 && ! -s $err ]] || fail "the host with $* exited with $status on $transports"
  done
}

test_loaded_again_and_again() {
  host nothing
  host protobuf
}

test_with_locked_memory() { host mlockall; }

test_with_thousands_of_descriptors() { host descriptors; }

test_with_other_allocators() {
  local allocator
  for allocator in libjemalloc.so.2 libtcmalloc_minimal.so.4; do
    host nothing "LD_PRELOAD=$allocator"
    has "$out" "$allocator"
  done
}

test_with_another_libstdcxx() {
  local directory
  directory=$(tools/build/other_libstdcxx) || { skip "there is no other libstdc++" && return; }
  host nothing "LD_LIBRARY_PATH=$directory"
  has "$out" "$directory/libstdc"
  LD_LIBRARY_PATH=$directory expect 0 selftest --set transports=tcp --set listen=127.0.0.1:0
}

test_with_its_own_protobuf() {
  local flags
  c++ -std=c++20 -Wall -Werror -Iinclude -c tests/hosts/own_protobuf.cc -o "$scratch/own.o"
  for flags in -lprotobuf '-l:libprotobuf.a -Wl,--exclude-libs,ALL'; do
    # shellcheck disable=SC2086 # They are several words.
    c++ "$scratch/own.o" $flags "$library" "-Wl,-rpath,${library%/*}" -o "$scratch/own"
    timeout 60 "$scratch/own" || fail "a host that links $flags exited with $?"
  done
}

test_it_links_only_what_it_uses() {
  ldd --unused "$library" >"$out" || fail "libraries are linked but not used"
  host nothing
  ! grep -E 'libibverbs|librdmacm' "$out" || fail "RDMA's libraries were loaded without verbs"
}

test_without_the_rdma_libraries() {
  mkdir "$scratch/broken"
  touch "$scratch/broken/"{libibverbs,librdmacm}.so.1
  host nothing "LD_LIBRARY_PATH=$scratch/broken"
}

run_tests
