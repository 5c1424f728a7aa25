# shellcheck shell=bash
# What the scripts that run other people's programs on the provider share. They run from the root of
# their runfiles, and start again here in a network namespace that has only loopback.
set -Eeuo pipefail
if [[ -z ${NEAP_IN_NAMESPACE:-} ]]; then
  NEAP_IN_NAMESPACE=1 exec unshare --map-root-user --net "$0" "$@"
fi
ip link set lo up
trap 'echo "FAILED at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR

tests=$PWD/bindings/libfabric/tests
export FI_PROVIDER_PATH=$PWD/bindings/libfabric FI_PROVIDER=neap
export FI_LOG_LEVEL=info FI_LOG_PROV=neap

# Two jobs of Open MPI must not share a temporary directory, whose name has to be short.
work=$(mktemp -d /tmp/neap-judge.XXXXXX)
trap 'cd / && rm -rf "$work"' EXIT
cd "$work" || exit
export TMPDIR=$work HOME=$work FI_NEAP_PROFILE=$work/profile.yaml
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OPENBLAS_NUM_THREADS=1

# TRANSPORT is tcp, shm or encrypted. Links break after every BREAK_EVERY messages, unless that is 0.
use() { # TRANSPORT BREAK_EVERY
  echo "--- $1, breaking links every $2 messages"
  if [[ $1 == encrypted ]]; then
    (umask 077 && head -c 32 /dev/urandom | base64 >job.key)
    echo "{transports: tcp, security: {key_file: job.key, encryption: required}}"
  else
    echo "transports: $1"
  fi >"$FI_NEAP_PROFILE"
  break_every=$2
  rank=(env)
  ((break_every == 0)) || rank+=("LD_PRELOAD=$tests/breaker.so" "NEAP_BREAK_EVERY=$break_every")
}

# Runs one process or one job. Its output goes to `out`, and the provider's log to `log`.
logged() { # COMMAND...
  timeout "${NEAP_JUDGE_SECONDS:-600}" "$@" >>out 2>>log </dev/null || {
    tail -n 40 out log >&2
    return 1
  }
}

open_mpi() { # RANKS COMMAND...
  : >out 2>log
  logged mpirun.openmpi -n "$1" --oversubscribe --bind-to none --mca plm_rsh_agent false \
    --mca pml cm --mca mtl ofi --mca btl self --mca osc pt2pt --mca mtl_ofi_provider_include neap \
    "${rank[@]}" "${@:2}"
}

# Without NOLOCAL, ranks on one machine would not use the provider.
mpich() { # RANKS COMMAND...
  : >out 2>log
  MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 \
    logged "$NEAP_MPICH/bin/mpiexec" -n "$1" "${rank[@]}" "${@:2}"
}

# Each endpoint logs its node's own counts as it closes. No judge can pass without them.
went_through_neap() { # ENDPOINTS LEAST_RECEIVED_BY_EACH
  sed -n 's/.*closed after sending \([0-9]*\) .* receiving \([0-9]*\), with \([0-9]*\) .*/\1 \2 \3/p' log |
    awk -v endpoints="$1" -v least="$2" -v breaking="$break_every" '
      { received += $2; reconnects += $3; enough += $2 >= least }
      END {
        print NR " endpoints received " received " datagrams, with " reconnects " reconnects"
        exit !(NR == endpoints && enough == endpoints && (breaking ? reconnects >= 2 : 1))
      }'
}
