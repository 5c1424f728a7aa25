#!/bin/bash
# fio, QEMU and libnbd judge the block device while its links break.
# The argument is the transport, or --guest for verbs on soft-RoCE.
set -euo pipefail
if [[ $1 == --guest ]]; then exec tools/guest/run 'examples/block/judges_test.sh verbs'; fi

# shellcheck source=examples/block/testing.sh
source examples/block/testing.sh
transport=$1 mib=48 break_every=1500000
[[ $transport != verbs ]] || mib=6 break_every=700000 # Emulation is slow.
size=${mib}MiB
use_transport "$transport"

# Runs a judge, which has to succeed although links broke under it.
judge() { # COMMAND...
  local before after
  before=$(metric neap_reconnects_total)
  "$@"
  after=$(metric neap_reconnects_total)
  echo "$1 passed through $((after - before)) broken links"
  ((after > before)) || fail "no link broke during: $*"
}

# Noise, with a hole and with zeroes, which the tools send as requests of other kinds.
make_image() { # FILE MIB
  head -c "$2M" /dev/urandom >"$1"
  fallocate --punch-hole --offset 1MiB --length 512KiB "$1"
  dd if=/dev/zero of="$1" bs=256K seek=9 count=1 conv=notrunc status=none
}

test_outside_programs_find_no_fault() {
  serve_volume --break-links-every "$break_every"
  start_nbdkit
  judge fio_verify "--size=${mib}M" --fsync=64

  make_image first "$mib"
  judge qemu-img convert -n -W -f raw -O raw first "$uri"
  judge qemu-img compare -f raw -F raw first "$uri"
  cmp first volume

  make_image second "$mib"
  judge nbdcopy --flush --connections=4 --threads=4 --request-size=$((4 << 20)) second "$uri"
  cmp second volume
  judge nbdcopy "$uri" copy
  cmp second copy

  # A qcow2 image inside the volume has tables that must agree with each other.
  make_image inner $((mib * 2 / 3))
  judge qemu-img convert -f raw -O qcow2 inner "$uri"
  qemu-img check -f qcow2 "$uri"
  judge qemu-img compare -f raw -F qcow2 inner "$uri"

  local name bytes
  for name in shm tcp verbs; do
    bytes=$(metric "neap_transport_received_bytes_total{transport=\"$name\"")
    echo "$bytes bytes came over $name"
    if [[ $name == "$transport" ]]; then ((bytes > 2 * mib << 20)); else ((bytes == 0)); fi
  done
  [[ ! -s nbdkit.log ]] || fail "nbdkit saw errors"
  stop_both
}

run_tests test_
