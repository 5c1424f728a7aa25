#!/bin/bash
# Builds and runs programs in another Bazel workspace, which fetches Neap from a Git URL.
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
manual_block starlark 1 |
  sed "s|URL|file://$TEST_TMPDIR/neap|; s|COMMIT|$(git -C ../neap rev-parse HEAD)|" >WORKSPACE
manual_block starlark 2 >BUILD.bazel
manual_block text >.bazelrc
cp "$checkout/.bazelversion" .

# The build is not optimised, and the cache leaves only what has changed since the last run.
env -u TEST_TMPDIR "$checkout/tools/build/tool" bazel --batch --nohome_rc \
  --output_base="$TEST_TMPDIR/output" build --noshow_progress \
  --experimental_repository_disable_download \
  --incompatible_strict_action_env --disk_cache=~/.cache/neap/bazel-disk //:hello_c //:hello_cc \
  @neap//api:neap.h @neap//api:neap.hpp @neap//plugins:neap_plugin.h

# No node opens without its plugins.
says_hello bazel-bin/hello_{c,cc} bazel-bin/hello_c.runfiles/*/hello_c
