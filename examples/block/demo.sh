#!/bin/bash
# Has fio and qemu-img use a volume on Neap while the server breaks its links, and then restarts the
# server under them.
#
#   NEAP_DEMO_MIB  the volume's size (256)
set -euo pipefail
# shellcheck source=examples/block/testing.sh
source examples/block/testing.sh
mib=${NEAP_DEMO_MIB:-256}
size=${mib}MiB
use_transport tcp

work=$(mktemp -d -t neap-demo.XXXXXX)
trap 'clean_up; rm -rf "$work"' EXIT
cd "$work"

step() { # TITLE COMMAND...
  local before broken
  before=$(metric neap_reconnects_total)
  "${@:2}" >step.out 2>&1 || fail "$1: $(tail -n 10 step.out)"
  broken=$(($(metric neap_reconnects_total) - before))
  ((broken > 0)) || fail "no link was broken during: $1"
  printf '%-62s passed, %d reconnects\n' "$1" "$broken"
}

drill=(--break-links-every $((mib << 16)))
serve_volume "${drill[@]}" 2>server.log
start_nbdkit
echo "neap-block serves $mib MiB on $address, and breaks a link after each $((mib >> 4)) MiB."
echo "nbdkit is its client over TCP, and offers the volume to programs that speak NBD."
echo

step 'fio: random writes of 512 B to 256 KiB, verified by CRC32C' fio_verify "--size=${mib}M"
head -c "${mib}M" /dev/urandom >image
step 'qemu-img: copy an image in' qemu-img convert -n -f raw -O raw image "$uri"
stop_server
serve_volume "${drill[@]}" 2>server.log
echo 'The server is restarted, and nbdkit is not.'
step 'qemu-img: compare the volume with the image' qemu-img compare -f raw -F raw image "$uri"
step 'nbdcopy: copy the volume out' nbdcopy "$uri" copy
stop_both
cmp image copy
cmp image volume
echo "The copy and the server's file are identical to the image."
