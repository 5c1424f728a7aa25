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
declare -A uris processes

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
  fi
  processes[$name]="$nbdkit ${server:-}"
  cd ..
done

# The user and system time of its processes so far, in microseconds.
cpu_time() { # CONTENDER
  local process
  for process in ${processes[$1]}; do cat "/proc/$process/stat"; done |
    awk -v hz="$(getconf CLK_TCK)" '{ sum += $14 + $15 } END { printf "%.0f\n", sum * 1e6 / hz }'
}

# Adds a figure to the contender's `rates`, and one to its `costs`.
measure() { # CONTENDER PATTERN BLOCK DEPTH UNIT
  local before job=".jobs[0].${2#rand}"
  before=$(cpu_time "$1")
  fio --name=bench --ioengine=nbd "--uri=${uris[$1]}" "--rw=$2" "--bs=$3" "--iodepth=$4" \
    --time_based "--runtime=$seconds" --output-format=json --output=fio.json >/dev/null
  jq -e "($(cpu_time "$1") - $before) / $job.total_ios" fio.json >>"$1/costs"
  jq -e --arg unit "$5" \
    "$job"' | {"us": (1e6 / .iops), "k/s": (.iops / 1e3), "MiB/s": (.bw / 1024)}[$unit]' \
    fio.json >>"$1/rates"
  # Otherwise the next contender would pay for this one's write-back.
  sync "$1/volume"
}

# Prints each contender's median, least and most.
summaries() { # FILE
  local name
  for name in "${CONTENDERS[@]}"; do
    sort -g "$name/$1" | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)], v[1], v[NR] }'
  done
}

echo "$(nproc) cores of $(sed -n 's/^model name.*: //p;T;q' /proc/cpuinfo), Linux $(uname -r)," \
  "$(nbdkit --version), $(fio --version); load $(cut -d ' ' -f 1 /proc/loadavg) at the start."
echo "The median of $runs runs of $seconds s, and their range. CPU is nbdkit's and neap-block's."
echo
echo '| fio | File plugin, TCP | Neap, TCP | The hop | Neap, shared memory | The hop |' \
  'CPU for a request, in that order |'
echo '|---|---|---|---|---|---|---|'
for row in "${ROWS[@]}"; do
  read -r pattern block_size depth unit <<<"$row"
  rm -f ./*/{rates,costs}
  # They take turns, so that a change in the machine's load falls on all alike.
  for ((run = 0; run < runs; ++run)); do
    for name in "${CONTENDERS[@]}"; do measure "$name" "$pattern" "$block_size" "$depth" "$unit"; done
  done
  printf '| %s %s, depth %s |' "$pattern" "$block_size" "$depth"
  summaries rates | awk -v unit="$unit" '
    { printf " %.0f %s (%.0f to %.0f) |", $1, unit, $2, $3 }
    NR == 1 { base = $1; next }
    unit == "us" { printf " %+.0f us |", $1 - base; next }
    { printf " %.2f of the rate |", $1 / base }'
  summaries costs | awk '{ printf "%s %.0f", NR == 1 ? "" : ",", $1 } END { print " us |" }'
done

for name in "${CONTENDERS[@]}"; do
  for process in ${processes[$name]}; do
    kill "$process"
    wait "$process"
  done
done
