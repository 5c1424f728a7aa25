# shellcheck shell=bash
# What the tests of the installed tree, the package and the Bazel dependency share.
set -Eeuo pipefail
trap 'echo "FAILED at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND" >&2' ERR
sources=$PWD
unset LD_LIBRARY_PATH

# The tests build with the very files that the manual shows.
manual_block() { # LANGUAGE [INDEX]
  awk -v fence="\`\`\`$1" -v wanted="${2:-1}" '
    /^```$/ { inside = 0 }
    inside
    $0 == fence { inside = ++seen == wanted }' "$sources/docs/installing.md"
}

says_hello() { # PROGRAM...
  local program
  for program in "$@"; do [[ $("$program") == hello ]]; done
}

# Builds a C and a C++ program through pkg-config and through CMake, and runs all four.
build_against() ( # PREFIX
  cd "$(mktemp -d -p "$TEST_TMPDIR")"
  cp "$sources"/examples/hello/hello.{c,cc} .

  export PKG_CONFIG_PATH=$1/lib/pkgconfig
  [[ "neap $(pkg-config --modversion neap)" == "$("$1/bin/neap" --version)" ]]
  # shellcheck disable=SC2162 # pkg-config escapes the spaces in a path.
  read -a flags < <(pkg-config --cflags --libs neap)
  cc hello.c "${flags[@]}" "-Wl,-rpath,$1/lib" -o hello_c
  c++ -std=c++20 hello.cc "${flags[@]}" "-Wl,-rpath,$1/lib" -o hello_cc

  manual_block cmake >CMakeLists.txt
  cmake -B build "-DCMAKE_PREFIX_PATH=$1"
  cmake --build build

  for program in {.,build}/hello_{c,cc}; do
    [[ $(ldd "$program") == *"libneap.so.1 => $1/"* ]]
    says_hello "$program"
  done

  sed -i 's/find_package(neap [0-9.]*/find_package(neap 999/' CMakeLists.txt
  [[ $(cmake -B build 2>&1 || true) == *'requested version "999"'* ]]
)

# Sends a datagram with the package in one directory, which has to load the library of PREFIX.
use_from_python() { # DIRECTORY PREFIX
  [[ -f $1/neap/py.typed ]]
  PYTHONPATH=$1 python3 -B - "$@" <<'PROGRAM'
import os, sys, neap

assert neap.__file__.startswith(sys.argv[1])
assert os.path.realpath(sys.argv[2] + "/lib/libneap.so.1") in open("/proc/self/maps").read()
with neap.Node(settings={"listen": "127.0.0.1:0"}) as node:
    port = node.bind()
    port.send(node.connect(node.listen()[0]), port.number, b"hello", timeout=60)
    assert port.receive(timeout=60).payload == b"hello"
PROGRAM
}

# Copies a file into a volume, with the server and the nbdkit plugin of PREFIX.
use_block_device() ( # PREFIX
  cd "$(mktemp -d -p "$TEST_TMPDIR")"
  plugin=$1/lib/nbdkit/nbdkit-neap-plugin.so
  [[ $(ldd "$plugin") == *"libneap.so.1 => $1/"* ]]
  [[ $(patchelf --print-needed "$1/lib/libneap.so.1") != *nbd* ]]

  head -c 3M /dev/urandom >image
  mkfifo ready
  "$1/bin/neap-block" serve --file volume --size 3MiB --set listen=127.0.0.1:0 >ready &
  server=$!
  trap 'kill "$server" 2>/dev/null || true' EXIT
  read -r _ _ address <ready
  # shellcheck disable=SC2016 # nbdkit sets it.
  nbdkit --unix - --run 'nbdcopy --flush image "$uri"' "$plugin" "server=$address"
  cmp image volume
  kill "$server"
  wait "$server"
)

# Has libfabric load the provider of PREFIX.
use_provider() { # PREFIX
  [[ $(ldd "$1/lib/libfabric/libneap-fi.so") == *"libneap.so.1 => $1/"* ]]
  [[ $(patchelf --print-needed "$1/lib/libneap.so.1") != *fabric* ]]
  [[ $(FI_PROVIDER_PATH=$1/lib/libfabric FI_PROVIDER=neap fi_info) == 'provider: neap'*FI_EP_RDM* ]]
}
