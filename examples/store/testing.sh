# shellcheck shell=bash
# What the store's script tests share. Source it from the root of the runfiles.
store=$PWD/examples/store/neap-store
host=127.0.0.1
common=(--set memory.budget=64MiB) # For every server and client.
launcher=()                        # Goes before a server's command.

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

clean_up() {
  local job
  for job in $(jobs -p); do kill -KILL "$job" 2>/dev/null || true; done
}

await() { # COMMAND...
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "still not true: $*"
    sleep 0.02
  done
}

expect_failure() { # STATUS TEXT COMMAND...
  local status=0
  "${@:3}" 2>error || status=$?
  if [[ $status != "$1" ]] || ! grep -qF -- "$2" error; then
    fail "${*:3}: wanted $1 and '$2', got $status and '$(<error)'"
  fi
}

# Serves $dir, and sets $server to the process and $address.
start_server() { # OPTION...
  rm -f server.out
  "${launcher[@]}" "$store" serve "${common[@]}" --set "listen=$host:0" \
    --dir "${dir:-data/store}" "$@" >server.out 3>&- &
  server=$!
  await grep -qs '^listening on ' server.out
  read -r _ _ address <server.out
}

stop_server() {
  kill "$server"
  wait "$server" || fail "the server exited with $?"
}

# And succeeds, which `[[ -z $(COMMAND) ]]` would not ask.
prints_nothing() { # COMMAND...
  local output
  output=$("$@") && [[ -z $output ]]
}

client() { "$store" "$1" "${common[@]}" "$address" "${@:2}"; }
make_file() { head -c "$2" <(seq "$RANDOM" 99999999 || true) >"$1"; }
has_partial() { [[ -n $(find "${dir:-data/store}/incoming" -type f -size +0) ]]; }
has_no_partial() { prints_nothing ls -A "${dir:-data/store}/incoming"; }

# Leaves a put half done. What is written to descriptor 3 goes on with it; closing that ends it.
start_upload() { # NAME
  rm -f pipe
  mkfifo pipe
  "$store" put "${common[@]}" "$address" pipe "$1" 2>upload.error &
  uploader=$!
  exec 3>pipe
  make_file first_part 600000
  cat first_part >&3
  await has_partial
}

expect_failed_upload() {
  if wait "$uploader"; then fail "the put succeeded"; fi
  grep -F "$address" upload.error
}

# Runs each function whose name starts with PREFIX, in a directory of its own.
run_tests() { # PREFIX
  local name
  cd "${TEST_TMPDIR:-$TMPDIR}" || exit
  for name in $(compgen -A function "$1"); do
    echo "--- $name"
    (
      set -E
      trap 'echo "FAILED at line $LINENO: $BASH_COMMAND" >&2' ERR
      trap clean_up EXIT
      mkdir "$name"
      cd "$name" || exit
      "$name"
    )
    rm -r "$name"
  done
}
