#!/bin/bash
# `neap doctor` on a machine with an RDMA device, and `neap info` as another user. The guest has both.
set -euo pipefail

neap=$1
[[ ${2:-} == --in-guest ]] || exec tools/guest/run "$0 $neap --in-guest"
out=$TMPDIR/out

has() { # PATTERN...
  local pattern
  cat "$out"
  for pattern; do grep -Eq -e "$pattern" "$out" || { echo "FAILED: no '$pattern'" && exit 1; }; done
}

doctor() { # LOCKED_KIB
  (
    ulimit -l "$1"
    exec setpriv --bounding-set -ipc_lock "$neap" doctor --set listen=192.0.2.1:18700 \
      --set security.allow_anyone=true
  ) >"$out"
}

ip link add eth1 type dummy
rdma link add rxe1 type rxe netdev eth1
doctor 8192
has '^ok +device rxe0: usable' 'rxe0 port 1 GID [0-9]+, 192.0.2.1: taken' \
  'rxe0 port 1 GID [0-9]+, \[2001:db8::1\]: passed over' '^warning +device rxe1 port 1: .*not active' \
  '^warning +locked memory: .*8192 KiB' '^ok +verbs on 192.0.2.1:18700: can listen'
doctor 64 && exit 1
has '^error +verbs on .*64 KiB.*ulimit -l'

# A container that was not given the device's files.
hidden() { unshare --mount sh -c 'mount -t tmpfs none /dev/infiniband && exec "$@"' sh "$@"; }
hidden "$neap" doctor >"$out"
has '^warning +verbs on .*has the RDMA device rxe0, but no file for it in /dev/infiniband' \
  '^ok +tcp on .*can listen'
hidden "$neap" ping 127.0.0.1:9 --set timeouts.connect=1ms &>"$out" && exit 1
has '^neap: verbs is passed over: .*/dev/infiniband'

printf '%040d\n' 1 >"$TMPDIR/client.key"
printf '%040d\n' 2 >"$TMPDIR/admin.key"
chmod -R a+rX "$TMPDIR"
"$neap" serve --set "security.key_file=[$TMPDIR/client.key, $TMPDIR/admin.key]" \
  --set security.info_keys=admin --set shm.allowed_users=65534 &
server=$!
# The capability lets it find the program, wherever that was built.
ask() { # TRANSPORT KEY
  setpriv --reuid 65534 --inh-caps +dac_read_search --ambient-caps +dac_read_search \
    "$neap" info 127.0.0.1:18700 --set "transports=$1" --set timeouts.connect=100s \
    --set "security.key_file=$TMPDIR/$2.key" &>"$out"
}
for transport in tcp shm; do
  ask "$transport" client && exit 1
  has 'gives no report'
done
ask tcp admin
has ' holds '
kill "$server"
wait "$server"
