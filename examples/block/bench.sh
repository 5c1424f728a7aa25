#!/bin/bash
# fio's rates on a volume behind Neap, beside nbdkit's own file plugin over TCP: `make bench-block`.
#
#   NEAP_BENCH_SECONDS  the length of each run (2)
#   NEAP_BENCH_RUNS     how many runs each figure is the median of (5)
set -euo pipefail
# shellcheck source=examples/block/testing.sh
source examples/block/testing.sh
seconds=${NEAP_BENCH_SECONDS:-2} runs=${NEAP_BENCH_RUNS:-5}
size=256MiB
readonly CONTENDERS=(file tcp shm)
# Each is fio's pattern, block size and depth, and the unit to show.
readonly ROWS=('randread 4k 1 us' 'randwrite 4k 1 us' 'randread 4k 16 k/s' 'randwrite 4k 16 k/s'
  'read 1m 4 MiB/s' 'write 1m 4 MiB/s')

work=$(mktemp -d -t neap-bench.XXXXXX)
trap 'clean_up; rm -rf "$work"' EXIT
cd "$work"
declare -A uris
processes=()

# Each has a directory, with a file that is fully written and so in the page cache.
for name in "${CONTENDERS[@]}"; do
  mkdir "$name"
  cd "$name"
  dd if=/dev/urandom of=volume bs=1M count="${size%MiB}" iflag=fullblock conv=fsync status=none
  if [[ $name == file ]]; then
    nbdkit --exit-with-parent --ipaddr 127.0.0.1 --port 0 --pidfile nbdkit.pid file volume &
    nbdkit=$!
    await_ready "$nbdkit" nbdkit.pid
    uris[$name]=nbd://$(ss -Hltnp | awk -v owner="pid=$nbdkit," 'index($0, owner) { print $4 }')
  else
    settings=("transports=[$name]") address=
    serve_volume
    start_nbdkit
    uris[$name]="nbd+unix:///?socket=$name/nbd.sock"
    processes+=("$server")
  fi
  processes=("$nbdkit" "${processes[@]}")
  cd ..
done

measure() { # CONTENDER PATTERN BLOCK DEPTH UNIT
  fio --name=bench --ioengine=nbd "--uri=${uris[$1]}" "--rw=$2" "--bs=$3" "--iodepth=$4" \
    --time_based "--runtime=$seconds" --output-format=json --output=fio.json >/dev/null
  jq -e --arg side "${2#rand}" --arg unit "$5" '.jobs[0][$side] |
    {"us": (1e6 / .iops), "k/s": (.iops / 1e3), "MiB/s": (.bw / 1024)}[$unit]' fio.json
  # Otherwise the next contender would pay for this one's write-back.
  sync "$1/volume"
}

# Prints the median, the least and the most.
summary() { # FILE
  sort -g "$1" | awk '{ value[NR] = $1 } END { print value[int((NR + 1) / 2)], value[1], value[NR] }'
}

echo "$(nproc) cores of $(sed -n 's/^model name.*: //p;T;q' /proc/cpuinfo), Linux $(uname -r)," \
  "$(nbdkit --version), $(fio --version); load $(cut -d ' ' -f 1 /proc/loadavg) at the start."
echo "The median of $runs runs of $seconds s, and their range."
echo
echo '| fio | File plugin, TCP | Neap, TCP | Against the file plugin | Neap, shared memory | Against the file plugin |'
echo '|---|---|---|---|---|---|'
for row in "${ROWS[@]}"; do
  read -r pattern block_size depth unit <<<"$row"
  rm -f ./*/figures
  # They take turns, so that a change in the machine's load falls on all alike.
  for ((run = 0; run < runs; ++run)); do
    for name in "${CONTENDERS[@]}"; do
      measure "$name" "$pattern" "$block_size" "$depth" "$unit" >>"$name/figures"
    done
  done
  printf '| %s %s, depth %s |' "$pattern" "$block_size" "$depth"
  for name in "${CONTENDERS[@]}"; do summary "$name/figures"; done | awk -v unit="$unit" '
    { printf " %.0f %s (%.0f to %.0f) |", $1, unit, $2, $3 }
    NR == 1 { base = $1; next }
    unit == "us" { printf " %+.0f us |", $1 - base; next }
    { printf " %.2f |", $1 / base }
    END { print "" }'
done

for process in "${processes[@]}"; do
  kill "$process"
  wait "$process"
done
