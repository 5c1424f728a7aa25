#!/bin/bash
# Makes the wheel, installs it, and uses it with a library that is elsewhere.
source tools/build/testing.sh
tools/build/install "$TEST_TMPDIR/tree"
mkdir "$TEST_TMPDIR/checkout"
cp -rL --parents Makefile bindings/python tools/build/wheel "$TEST_TMPDIR/checkout"
cd "$TEST_TMPDIR"

make -C checkout wheel SETUP=true
version=$(tree/bin/neap --version)
python3 -m pip install --quiet --no-index --no-compile --target site \
  "checkout/dist/neap-${version#neap }-py3-none-any.whl"
diff -r "$sources/bindings/python/neap" site/neap
LD_LIBRARY_PATH=$PWD/tree/lib use_from_python "$PWD/site" "$PWD/tree"

mkdir old
gcc -shared -xc /dev/null -o old/libneap.so.1
refusal=$(LD_LIBRARY_PATH=old PYTHONPATH=site python3 -c 'import neap' 2>&1 || true)
[[ $refusal == *'ImportError: '*'undefined symbol'*'as recent as'* ]]
