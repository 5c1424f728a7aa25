# shellcheck shell=bash
# What the block device's scripts share. Source it from the root of the runfiles.
# shellcheck source=examples/store/testing.sh
source examples/store/testing.sh
export LC_ALL=C
block=$PWD/examples/block/neap-block
# Bazel gives it a search path for the library that starts from where it really is.
plugin=$(realpath examples/block/nbdkit-neap-plugin.so)
settings=(memory.budget=64MiB) # For both ends.
size=64MiB
uri='nbd+unix:///?socket=nbd.sock'

use_transport() { # NAME
  settings+=("transports=[$1]")
  [[ $1 == verbs ]] || return 0
  host=192.0.2.1
  settings+=(security.allow_anyone=true)
}

# Waits for a file that a process writes once it is ready.
await_ready() { # PROCESS FILE
  local deadline=$((SECONDS + 120))
  until [[ -s $2 ]]; do
    kill -0 "$1" 2>/dev/null || fail "the process ended before it wrote $2"
    ((SECONDS < deadline)) || fail "nothing wrote $2"
    sleep 0.02
  done
}

# Serves $file, on the address that it had before if it had one. Sets $server and $address.
# shellcheck disable=SC2120 # Most callers pass nothing.
serve_volume() { # OPTION...
  rm -f server.out
  "${launcher[@]}" "$block" serve --file "${file:-volume}" --size "$size" \
    "${settings[@]/#/--set=}" --set "listen=${address:-$host:0}" \
    --set metrics.listen=127.0.0.1:0 "$@" >server.out 3>&- &
  server=$!
  await_ready "$server" server.out
  read -r _ _ address <server.out
}

crash_server() {
  kill -KILL "$server"
  wait "$server" 2>/dev/null || true
}

# Offers the server's volume at $uri, and sets $nbdkit.
# shellcheck disable=SC2120 # Most callers pass nothing.
start_nbdkit() { # PARAMETER...
  # A socket's path must be short, and nbdkit would expand a relative one.
  local socket=/proc/$BASHPID/cwd/nbd.sock
  rm -f nbd.sock nbdkit.pid
  nbdkit --exit-with-parent --unix "$socket" --pidfile nbdkit.pid "$plugin" \
    "server=$address" "${settings[@]/#/set=}" "$@" 2> >(tee -a nbdkit.log >&2) 3>&- &
  nbdkit=$!
  await_ready "$nbdkit" nbdkit.pid
}

stop_both() {
  kill "$nbdkit"
  wait "$nbdkit" || fail "nbdkit exited with $?"
  stop_server
}

# The sum of the server's series whose names start so.
metric() { # PREFIX
  curl -sSf --noproxy '*' "$(sed -n 's/^metrics on //p' server.out)" |
    awk -v prefix="$1" 'index($1, prefix) == 1 { sum += $NF } END { printf "%.0f\n", sum }'
}

# Writes blocks of random sizes in random order, each with a checksum, and reads them back.
fio_verify() { # OPTION...
  fio --name=judge --ioengine=nbd "--uri=$uri" --rw=randwrite --bsrange=512-256k --iodepth=16 \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randseed=7 --end_fsync=1 "$@"
}
