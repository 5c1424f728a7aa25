#!/bin/bash
# Installs a tree, moves it, and uses it as someone without the sources would.
source tools/build/testing.sh
tree="$TEST_TMPDIR/moved tree"

tools/build/install "$TEST_TMPDIR/staged/usr"
tools/build/install "$TEST_TMPDIR/staged/usr" # An upgrade goes over what is there.
mv "$TEST_TMPDIR/staged/usr" "$tree"
cd "$TEST_TMPDIR"
PATH=$tree/bin:$PATH

[[ $(find "$tree" -type l -printf '%P %l') == 'lib/libneap.so libneap.so.1' ]]
for program in neap neap-store neap-block; do
  [[ $(ldd "$tree/bin/$program") == *"libneap.so.1 => $tree/"* ]]
done
for profile in "$tree"/share/neap/profiles/*; do neap check "$profile" >/dev/null; done
for part in grafana prometheus; do diff -r "$sources/deploy/$part" "$tree/share/neap/$part"; done

[[ $(patchelf --print-soname "$tree/lib/libneap.so") == libneap.so.1 ]]
exports=$(nm -D --defined-only --just-symbols "$tree/lib/libneap.so")
[[ $exports == *neap_poll* && $(grep -vE '^(neap_|NEAP_[0-9.]+(@|$))' <<<"$exports" || true) == '' ]]
[[ $(grep -rlF -e "$TEST_TMPDIR/staged" -e @VERSION@ "$tree" || true) == '' ]]
build_against "$tree"
use_from_python "$tree/lib/python" "$tree"
use_block_device "$tree"
use_provider "$tree"

cp "$sources/examples/plugin/simple_pages.c" .
mkdir header plugins
cp "$tree/include/neap_plugin.h" header/
gcc -std=c11 -shared -fPIC -I header simple_pages.c -o plugins/simple-pages.so
neap-plugin-check plugins/simple-pages.so

# A server that has the new plugin for its pages, and the bundled ones for the rest.
mkfifo ready
neap-store serve --profile "$tree/share/neap/profiles/storage-server.yaml" --dir data \
  --set listen=127.0.0.1:0 --set "plugin_path=[$PWD/plugins]" \
  --set 'allocators.pages={plugin: simple-pages}' >ready &
server=$!
trap 'kill "$server" 2>/dev/null || true' EXIT
read -r _ _ address <ready
grep -F "$PWD/plugins/simple-pages.so" "/proc/$server/maps"
grep -F "$tree/lib/neap/nsge.so" "/proc/$server/maps"
neap ping "$address" --count 1
neap-store put "$address" "$tree/lib/libneap.so.1" library
neap-store get "$address" library copy
cmp "$tree/lib/libneap.so.1" copy
kill "$server"
wait "$server"
