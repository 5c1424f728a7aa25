#!/bin/bash
# The conformance suite and the self-test, with emulated pages of $1 KiB.
source tools/neap/testing.sh
export NEAP_TEST_PAGE_KIB=$1 LD_PRELOAD=$PWD/tests/hosts/large_pages.so

# A quarter of this ring is not a whole number of large pages.
expect 0 selftest --set transports=shm --set shm.ring_size=144KiB --set listen=127.0.0.1:0
has "$out" "pages of $1 KiB"
for transport in shm tcp; do NEAP_TEST_TRANSPORT=$transport tests/conformance/conformance; done
