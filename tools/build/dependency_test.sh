#!/bin/bash
# Builds and runs programs in another Bazel `workspace` or `module` ($1), which fetches Neap from a Git URL.
source tools/build/testing.sh
checkout=$(dirname "$(realpath WORKSPACE)")
cd "$TEST_TMPDIR"

# A repository of the files as they are now, committed or not.
export GIT_CONFIG_GLOBAL=/dev/null
git init --quiet --initial-branch=main neap
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
  tar -C "$checkout" --null --files-from=- --ignore-failed-read -c | tar -C neap -x
git -C neap add --all
git -C neap -c user.name=test -c user.email=test@localhost commit --quiet --message=Snapshot

mkdir server
cd server
cp "$sources"/examples/hello/hello.{c,cc} .
cp "$checkout/.bazelversion" .
manual_block starlark 3 >BUILD.bazel
fetching() { sed "s|URL|file://$TEST_TMPDIR/neap|; s|COMMIT|$(git -C ../neap rev-parse HEAD)|"; }
bazel() {
  env -u TEST_TMPDIR "$checkout/tools/build/tool" bazel --batch --nohome_rc \
    --output_base="$TEST_TMPDIR/output" "$@"
}

# Bazel's own module asks a registry for these, so each gets a stand-in.
go_offline() {
  local name stubs=$TEST_TMPDIR/stubs
  forward() { for name; do printf 'def %s(**kwargs):\n    native.%s(**kwargs)\n' "$name" "$name"; done; }
  mkdir -p "$stubs"/{registry,rules_cc/cc,rules_python/python,rules_license/rules}
  touch WORKSPACE.bzlmod "$stubs"/{rules_cc/cc,rules_python/python,rules_license/rules}/BUILD
  forward cc_binary cc_library cc_test cc_toolchain cc_toolchain_suite >"$stubs/rules_cc/cc/defs.bzl"
  forward py_binary py_library py_runtime py_test >"$stubs/rules_python/python/defs.bzl"
  echo 'def license(**_kwargs): pass' >"$stubs/rules_license/rules/license.bzl"
  # The real one comes with Bazel.
  cp -r "$(env -C "$checkout" -u TEST_TMPDIR tools/build/tool bazel --batch --nohome_rc \
    --output_base="$TEST_TMPDIR/probe" info install_base)/platforms" "$stubs/"
  chmod -R u+w "$stubs"
  for name in apple_support buildozer platforms protobuf rules_cc rules_java rules_license \
    rules_proto rules_python zlib; do
    mkdir -p "$stubs/$name"
    echo "module(name = '$name')" >"$stubs/$name/MODULE.bazel"
    echo "common --override_module=$name=$stubs/$name" >>.bazelrc
  done
  echo 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")' \
    >>"$stubs/platforms/MODULE.bazel"
  echo "common --registry=file://$stubs/registry --lockfile_mode=off" >>.bazelrc
}

if [[ $1 == module ]]; then
  manual_block starlark 1 | fetching >MODULE.bazel
  manual_block text | grep -v bzlmod >.bazelrc
  go_offline
else
  manual_block starlark 2 | fetching >WORKSPACE
  manual_block text >.bazelrc
fi

# The build is not optimised, and the cache leaves only what has changed since the last run.
bazel build --noshow_progress --experimental_repository_disable_download \
  --incompatible_strict_action_env --disk_cache=~/.cache/neap/bazel-disk //:hello_c //:hello_cc \
  @neap//api:neap.h @neap//api:neap.hpp @neap//plugins:neap_plugin.h

# No node opens without its plugins.
says_hello bazel-bin/hello_{c,cc} bazel-bin/hello_c.runfiles/*/hello_c
