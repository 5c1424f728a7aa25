#!/bin/bash
# `neap selftest` on soft-RoCE: in one guest alone, and then against a server in another, with a
# receive queue for each link at one end.
set -euo pipefail

neap=$1
readonly DONE_PORT=7
out=${TMPDIR:-/tmp}/out

limited() { # ARGUMENT...
  ulimit -l 8192
  exec setpriv --bounding-set -ipc_lock "$neap" "$@" --set verbs.ack_timeout=2s
}

selftest() { # ARGUMENT...
  (limited selftest "$@") | tee "$out"
  [[ $(grep -c '^ok  *verbs, ' "$out") == 6 ]]
  grep -q '^ok  *device rxe0: vendor 0xffffff, .* firmware ' "$out"
  grep -q '^ok  *rdma-core: libibverbs' "$out"
}

case ${2:-} in
  server)
    limited serve --set listen=192.0.2.1:18700 --set security.allow_anyone=true &
    busybox nc -l -p "$DONE_PORT"
    kill -TERM $!
    wait $!
    ;;
  client)
    trap 'until busybox nc 192.0.2.1 "$DONE_PORT"; do sleep 1; done' EXIT
    selftest --set transports=verbs
    selftest 192.0.2.1:18700 --set 'transports=[shm, verbs]' --set verbs.receive_queue=per_link
    grep -q '^skipped  *shm: the server is on another machine' "$out"
    ;;
  *) exec tools/guest/run "$0 $neap server" "$0 $neap client" ;;
esac
