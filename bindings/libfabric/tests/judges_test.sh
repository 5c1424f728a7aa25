#!/bin/bash
# Has programs that check their own results judge the provider: `judges_test.sh JUDGE [long]`.
# shellcheck source=bindings/libfabric/tests/judges.sh
source bindings/libfabric/tests/judges.sh
long=${2:+1}

judge_pingpong() {
  local mode server
  for mode in msg tagged; do
    : >out 2>log
    local command=("${rank[@]}" fi_pingpong -p neap -e rdm -m "$mode" -c -S all -I "$((long ? 50 : 2))")
    logged "${command[@]}" &
    server=$!
    until [[ $(ss -Hltn 'sport = 47592') ]]; do kill -0 $server && sleep 0.01; done
    logged "${command[@]}" 127.0.0.1
    wait $server
    (($(grep -c '^6m ' out) == 2))
    went_through_neap 2 80
  done
}

judge_netpipe() {
  open_mpi 2 NPopenmpi -i -u $((long ? 64 << 20 : 2 << 20)) -n "$((long ? 100 : 10))" -o netpipe.out
  cat out log >both
  (($(grep -c 'Integrity check passed' both) >= 36))
  if grep 'Integrity check failed' both; then return 1; fi
  went_through_neap 2 360
}

judge_hpcc() {
  sed "s/^1000 /$((long ? 2000 : 200)) /; s/^80 /20 /" /usr/share/doc/hpcc/examples/_hpccinf.txt >hpccinf.txt
  rm -f hpccoutf.txt
  open_mpi 4 hpcc
  local line
  for line in Success=1 CommWorldProcs=4 MPIRandomAccess_Errors=0 MPIRandomAccess_LCG_Errors=0; do
    grep -qx "$line" hpccoutf.txt
  done
  if grep FAILED hpccoutf.txt; then return 1; fi
  went_through_neap 4 1000
}

judge_scalapack() {
  local directory=(/usr/lib/*/scalapack/openmpi-tests) program
  cp "${directory[0]}/LU.dat" .
  for program in xdlu ${long:+xslu xclu xzlu}; do
    open_mpi 4 "${directory[0]}/$program"
    grep -q '^ *240 tests completed and passed' out
    went_through_neap 4 10000
  done
}

run_cases() { # LAUNCHER PROGRAM
  "$1" 2 "$2" large-ahead 100
  went_through_neap 2 100
  # More than the receiver has room for.
  "$1" 2 "$2" small-ahead 100000
  went_through_neap 2 2
  ((long && break_every == 0)) || return 0
  for each in cancel 'window 8' 'window 1000000' 'burst 20' 'mebibytes 2500'; do
    # shellcheck disable=SC2086 # A case has its number.
    "$1" 3 "$2" $each
    went_through_neap 3 2
  done
  [[ $transport == tcp ]] || return 0
  "$1" 3 "$2" away 60
  went_through_neap 3 2
}

judge_cases() { run_cases open_mpi "$tests/mpi_cases"; }

judge_mpich() {
  MPICH_CC=cc "$NEAP_MPICH/bin/mpicc" -O1 "$tests/mpi_cases.c" "-Wl,-rpath,$NEAP_MPICH/lib" -o mpi_cases
  run_cases mpich ./mpi_cases
}

declare -rA BREAK_EVERY=([pingpong]=11 [netpipe]=53 [hpcc]=1009 [scalapack]=1009 [cases]=97 [mpich]=97)
for transport in tcp shm ${long:+encrypted}; do
  for every in 0 "${BREAK_EVERY[$1]}"; do
    use "$transport" "$every"
    "judge_$1"
  done
done
