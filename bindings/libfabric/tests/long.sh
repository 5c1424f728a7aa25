#!/bin/bash
# The long runs of the judges, and MPICH: `make test-mpi`.
#
# Debian's MPICH does not use libfabric, so this takes conda-forge's, and with it a newer libfabric.
# NEAP_MPICH names the prefix of another.
set -euo pipefail
mpich=${NEAP_MPICH:-${XDG_CACHE_HOME:-~/.cache}/neap/mpich}
if [[ ! -x $mpich/bin/mpicc ]]; then
  client=$(type -P micromamba mamba conda | head -n 1) || true
  [[ -n $client && -z ${NEAP_MPICH:-} ]] || {
    echo "there is no MPICH in $mpich; put micromamba on PATH, or set NEAP_MPICH" >&2
    exit 1
  }
  "$client" create --yes --quiet --prefix "$mpich" --override-channels --channel conda-forge \
    mpich=5 </dev/null >&2
fi
for judge in ${1:-pingpong netpipe hpcc scalapack cases mpich}; do
  echo "=== $judge"
  NEAP_MPICH=$mpich bindings/libfabric/tests/judges_test.sh "$judge" long
done
