#!/bin/bash
# No faulty block or link may slip past the check.
# shellcheck disable=SC2016 # The backticks are Markdown.
set -euo pipefail
check=$PWD/tools/manual/check
mkdir -p "$TEST_TMPDIR"/tree/{docs,examples,include}
cp include/neap.h include/neap.hpp include/neap_calls.hpp include/neap_plugin.h "$TEST_TMPDIR/tree/include"
cd "$TEST_TMPDIR/tree"
git init --quiet
printf 'void Run() {\n  First(a < b);\n  Second();\n}\n' >examples/example.cc
printf '# The `first` page\n' >README.md

run() { # PAGE
  printf '%b\n' "$1" >docs/new.md
  "$check" . 2>&1
}

refuses() { # COMPLAINT PAGE
  if report=$(run "$2") || [[ $report != *"$1"* ]]; then
    echo "FAILED: no '$1' for $2: $report" >&2
    exit 1
  fi
}

run '# Here\n[a](../README.md#the-first-page) [b](#here) [c](../examples) [d](https://example.org)
```cpp\nFirst(a < b);\nSecond();\n```
```c\nif (port > 1 && why != "x"[0] + why) neap_flush(node);\n```
```c\n#include <stdlib.h>\nstatic int Helper(void) { return 0; }\nint main(void) { return Helper(); }\n```
```text\nnot code\n```'

refuses 'docs/new.md:2:' '```cpp\nnode.NoSuchCall();\n```'
refuses 'does not compile' '```c\nFirst(a < b);\nThird();\n```'
refuses 'does not compile' '- In a list:\n\n  ~~~c\n  neap_flush();\n  ~~~'
refuses 'label this block' '```\nneap_flush();\n```'
refuses 'label this block' '```c++\nneap_flush();\n```'
refuses 'label this block' 'Indented:\n\n    neap_flush();'
refuses 'no file' '| a |\n|---|\n| [b](missing.md) |'
refuses 'no file' '![a](missing.svg)'
refuses 'no heading' '[a](../README.md#missing)'
