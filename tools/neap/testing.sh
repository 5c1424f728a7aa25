# shellcheck shell=bash disable=SC2034 # The tests read the variables.
# What the tests of the commands share. They run in Bazel's runfiles tree.
set -euo pipefail

# A sanitiser exits with 1 by default, which many cases expect of the command itself.
export ASAN_OPTIONS=${ASAN_OPTIONS:-}:exitcode=99 UBSAN_OPTIONS=${UBSAN_OPTIONS:-}:exitcode=99

neap=tools/neap/neap
scratch=$(mktemp -d -p "${TEST_TMPDIR:-/tmp}")
out=$scratch/out
err=$scratch/err

clean_up() {
  local job
  for job in $(jobs -p); do kill -KILL "$job" 2>/dev/null || true; done
  rm -rf "$scratch"
}
trap clean_up EXIT

fail() {
  echo "FAILED: $*"
  tail -n 20 "$out" "$err" "$scratch/server" 2>/dev/null || true
  exit 1
} >&2

# expect STATUS ARGS...: runs neap, and leaves what it printed in $out and $err.
expect() {
  local wanted=$1 status=0
  shift
  timeout 120 "$neap" "$@" >"$out" 2>"$err" || status=$?
  [[ $status == "$wanted" ]] || fail "neap $* exited with $status instead of $wanted"
}

# has FILE PATTERN...
has() {
  local pattern
  for pattern in "${@:2}"; do grep -Eq -e "$pattern" "$1" || fail "no '$pattern' in $1"; done
}

# refused STATUS PATTERN ARGS...: the command says why on stderr, and gives no result.
refused() {
  expect "$1" "${@:3}"
  has "$err" "$2"
  [[ ! -s $out ]] || fail "neap ${*:3} printed a result"
}

# await COMMAND...: until it succeeds.
await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "never true: $*"
    sleep 0.02
  done
}

# start NAME COMMAND...: runs a server, which writes to $scratch/NAME. Sets $pid and $address.
start() {
  local log=$scratch/$1
  : >"$log"
  "${@:2}" >"$log" 2>&1 &
  pid=$!
  await grep -q '^listening on ' "$log"
  address=$(sed -n '/^listening on /{s///p;q}' "$log")
}

# serve ARGS...: also sets $server, its process, and $metrics, its endpoint.
serve() {
  start server "$neap" serve --set listen=127.0.0.1:0 --set metrics.listen=127.0.0.1:0 "$@"
  server=$pid
  await_metrics server
}

# await_metrics NAME: sets $metrics to the endpoint of a server that was started under that name.
await_metrics() {
  await grep -q '^metrics on ' "$scratch/$1"
  metrics=$(sed -n 's|^metrics on http://\(.*\)/metrics$|\1|p' "$scratch/$1")
}

# stop PID: it has to end with success.
stop() {
  kill -TERM "$1"
  wait "$1" || fail "exit status $? after SIGTERM"
}

# metric NAME: the sum of its series at the server. With all its labels, NAME is one series.
metric() {
  {
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
    awk -v name="$1" '$1 == name || index($1, name "{") == 1 { sum += $NF; n++ }
      END { if (n) printf "%.0f", sum }' <&3
  } 3<>"/dev/tcp/${metrics%:*}/${metrics##*:}"
}

# metric_is NAME -ge 5
metric_is() { test "$(metric "$1")" "$2" "$3"; }

# result FIELD -eq 5: checks a number in the JSON that perf printed.
result() {
  local value
  value=$(sed -n "s/.*\"$1\": \([0-9]*\).*/\1/p" "$out")
  test "$value" "$2" "$3" || fail "$1 is '$value', which is not $2 $3"
}

# intact COUNT: that many were sent and delivered, and the server found no fault.
intact() {
  local field
  for field in sent delivered; do result "$field" -eq "$1"; done
  for field in lost duplicated reordered corrupt; do result "$field" -eq 0; done
}

# Runs every function whose name starts with test_, and stops the server that it leaves.
run_tests() {
  local name
  for name in $(compgen -A function test_); do
    [[ $name == *"${TESTBRIDGE_TEST_ONLY:-}"* ]] || continue
    echo "$name"
    server=
    "$name"
    [[ -z $server ]] || stop "$server"
  done
}
