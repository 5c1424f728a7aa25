# shellcheck shell=bash
# Two TCP paths to one server, which take turns to swallow traffic silently.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh

swallowed() { grep -c '^swallowing' "$scratch/proxy$1" || true; }
swallowed_or_ended() { (($(swallowed "$1") > $2)) || ! kill -0 "$3" 2>/dev/null; }

# flapping BYTES COMMAND ARGS...: runs a client under the storage profile, with its output in $out.
# A path goes silent whenever it has carried BYTES, and only then does the other one return.
flapping() {
  local profile=(--profile deploy/profiles/storage-server.yaml) proxies=() client flaps=0
  serve "${profile[@]}" --set advertise=127.0.0.2:0
  local proxy=(tools/proxy/proxy "$address" --no-cuts --swallow-after "$1")
  start proxy1 "${proxy[@]}" --listen "127.0.0.2:${address##*:}"
  proxies[1]=$pid
  start proxy0 "${proxy[@]}"
  proxies[0]=$pid

  timeout 200 "$neap" "$2" "$address" "${profile[@]}" "${@:3}" >"$out" 2>"$err" &
  client=$!
  while kill -0 "$client" 2>/dev/null; do
    await swallowed_or_ended $((flaps % 2)) $((flaps / 2)) "$client"
    kill -USR2 "${proxies[++flaps % 2]}"
  done
  wait "$client" || fail "neap $2 exited with $?"
  stop "${proxies[0]}"
  stop "${proxies[1]}"
}
