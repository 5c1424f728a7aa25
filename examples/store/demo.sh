#!/bin/bash
# Stores files of this machine from many clients at once while the server breaks its links, reads
# them back the same way, and compares them. `--guest [MIB CLIENTS]` does so over soft-RoCE.
#
#   NEAP_DEMO_MIB      how much to store (512)
#   NEAP_DEMO_CLIENTS  how many clients run at once (16)
#   NEAP_DEMO_HOST     where to listen (the address of an RDMA device, or else 127.0.0.1)
set -euo pipefail
export LC_ALL=C

if [[ ${1:-} == --guest ]]; then
  echo "Booting a guest with soft-RoCE."
  NEAP_DEMO_MIB=${NEAP_DEMO_MIB:-${2:-24}} NEAP_DEMO_CLIENTS=${NEAP_DEMO_CLIENTS:-${3:-4}} \
    exec tools/guest/run 'examples/store/demo.sh --in-guest'
fi

store=examples/store/neap-store
options=(--profile deploy/profiles/storage-server.yaml)
limit=$((${NEAP_DEMO_MIB:-512} << 20))
clients=${NEAP_DEMO_CLIENTS:-16}
caveat=
if [[ ${1:-} == --in-guest ]]; then
  options+=(--set 'transports=[verbs]')
  caveat=' (emulated)'
fi

fail() {
  echo "demo FAILED: $*" >&2
  [[ ! -s $work/server.log ]] || tail -n 5 "$work/server.log" | sed 's/^/server: /' >&2
  exit 1
}

clean_up() {
  local job
  for job in $(jobs -p); do kill "$job" 2>/dev/null || true; done
  wait
  rm -rf "$work"
}

# RDMA cannot use the loopback interface. Even so, no traffic leaves this machine.
rdma_host() {
  local port interface
  for port in /sys/class/infiniband/*/ports/*; do
    grep -qs ': ACTIVE$' "$port/state" || continue
    # RoCE names its interface in the GID table; InfiniBand's sits beside the device.
    for interface in $(cat "$port"/gid_attrs/ndevs/0 || ls "$port"/../../device/net); do
      ip -o -4 address show dev "$interface" up | grep -m 1 -oP 'inet \K[0-9.]+' && return
    done
  done 2>/dev/null
  return 1
}

# Prints "SIZE PATH" lines that add up to the limit at most, with a few files for each client.
choose_files() {
  local largest=$((limit / clients / 2))
  { find /usr/bin /usr/lib -regextype posix-extended -regex '[-+./_[:alnum:]]+' -type f -readable \
    -size "+$((largest / 8))c" -size "-${largest}c" -printf '%s %p\n' 2>/dev/null || true; } |
    awk -v left="$limit" '(left -= $1) < 0 { exit } { print }'
}

memory() { # FIELD
  awk -v field="$1:" '$1 == field { printf "%.1f MiB", $2 / 1024 }' "/proc/$server/status"
}

# Runs a client for each line of arguments on stdin, and sums up what they print.
run_clients() { # COMMAND
  local start=$EPOCHREALTIME reconnects
  xargs -L 1 -P "$clients" "$store" "$1" "${options[@]}" "$address" \
    >"$work/$1.out" 2>"$work/$1.log" || fail "$1: $(tail -n 5 "$work/$1.log")"
  reconnects=$(awk '{ sum += $(NF - 1) } END { print sum }' "$work/$1.out")
  printf '%-11s %s%s, %d reconnects\n' "$1" "$(awk -v from="$start" -v to="$EPOCHREALTIME" \
    -v mib="$((total >> 20))" 'BEGIN { printf "%.1f MiB/s", mib / (to - from) }')" \
    "$caveat" "$reconnects"
  ((reconnects > 0)) || fail "no link was broken during $1"
}

work=$(mktemp -d -t neap-demo.XXXXXX)
trap clean_up EXIT
mkdir "$work/back"

paths=() total=0
while read -r size path; do
  paths+=("$path")
  total=$((total + size))
done < <(choose_files)
((total > 0)) || fail "found no files to store in /usr/bin or /usr/lib"

host=${NEAP_DEMO_HOST:-$(rdma_host || echo 127.0.0.1)}
mkfifo "$work/ready"
"$store" serve "${options[@]}" --set "listen=$host:0" --set security.allow_anyone=true \
  --dir "$work/store" \
  --break-links-every $((total / 8)) >"$work/ready" 2>"$work/server.log" &
server=$!
exec {ready}<"$work/ready"
read -r -u "$ready" _ _ address || fail "the server did not start"
before=$(memory VmRSS)

echo "neap-store is listening on $address, with ${options[1]}."
echo "$clients clients at a time put and get ${#paths[@]} local files, $((total >> 20)) MiB in all."
echo "The server breaks every busy link after each $((total >> 23)) MiB."
echo

run_clients put < <(for i in "${!paths[@]}"; do echo "${paths[i]} $i"; done)
run_clients get < <(for i in "${!paths[@]}"; do echo "$i $work/back/$i"; done)
echo "transport   $(grep -ohP ' over \K\w+' "$work"/{put,get}.out | sort -u | paste -sd +)"

sleep 5
echo "server RSS  $before before, $(memory VmHWM) at the peak, $(memory VmRSS) 5 s after"

for i in "${!paths[@]}"; do
  cmp "${paths[i]}" "$work/back/$i" || fail "${paths[i]} came back different"
done
kill "$server"
wait "$server" || fail "the server exited with status $?"
echo "compared    all ${#paths[@]} files came back identical"
