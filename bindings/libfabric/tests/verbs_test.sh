#!/bin/bash
# Runs the provider's tests on soft-RoCE, with the locked memory of an ordinary process.
exec tools/guest/run "
  ulimit -l 8192
  export NEAP_TEST_TRANSPORT=verbs FI_NEAP_IFACE=eth0 FI_PROVIDER=neap FI_PROVIDER_PATH=bindings/libfabric
  exec setpriv --bounding-set -ipc_lock bindings/libfabric/tests/provider_test"
