#!/bin/bash
# The check must refuse each kind of break, and accept each kind of growth.
set -euo pipefail
sources=$PWD
cd "$TEST_TMPDIR"
nm -D --defined-only "$sources/api/libneap.so.1" |
  sed -nE 's/.* (neap_\w+)@.*/void \1(void) {}/p' >stubs

# Runs the tool on the real headers and a library with the real exports, after one edit to them all.
abi() { # MODE SED_SCRIPT
  sed -E "$2" "$sources/include/neap.h" >neap.h
  sed -E "$2" "$sources/include/neap_plugin.h" >neap_plugin.h
  sed -E "$2" "$sources/api/libneap.map" >map
  sed -E "$2" stubs >library.c
  gcc -shared -nostdlib library.c -o library.so -Wl,--version-script=map \
    "-Wl,-soname,$(sed -E "$2" <<<libneap.so.1)"
  "$sources/tools/abi/abi" "$1" baseline library.so neap.h neap_plugin.h
}

refuses() { # WORD_IN_THE_REPORT SED_SCRIPT
  if abi check "$2" >report 2>&1 || ! grep -q 'would break' report || ! grep -q "$1" report; then
    cat report
    echo "FAILED: no report of $1 after $2" >&2
    exit 1
  fi
}

abi record ''
abi check ''

refuses export_neap_flush '/^void neap_flush/d'
refuses function_neap_flush '/^NEAP_API void neap_flush/d'
refuses function_neap_node_close '/void neap_node_close/s/int64_t/int32_t/'
refuses function_neap_port_bind 's/neap_port_options\* options/neap_node_options* options/'
refuses NEAP_TIMED_OUT 's/NEAP_TIMED_OUT = 43/NEAP_TIMED_OUT = 44/'
refuses NEAP_OPTION_BYTES '/NEAP_OPTION_BYTES = 2,/d'
refuses NEAP_PLUGIN_RECORD_SIZE 's/(define NEAP_PLUGIN_RECORD_SIZE) 64/\1 128/'
refuses neap_event__port '/uint16_t port; /d; s/^  uint32_t header_size;/uint16_t port; &/'
refuses neap_plugin__trim 's/^  void \(\*trim\)/void* inserted; &/'
refuses neap_plugin_host__now 's/int64_t \(\*now\)/int32_t (*now)/'
refuses neap_peer_info__key 's/char key\[64\]/char key[32]/'
refuses size_of_neap_segment 's/^\} neap_segment;/int appended; &/'
refuses room_of_neap_node_options__size \
  '/^typedef struct neap_node_options/,/^\}/s/^  uint32_t size;/& uint32_t hidden;/'
refuses room_of_neap_plugin_config__max_segments 's/^  uint32_t max_segments;/& uint32_t hidden;/'
refuses SONAME 's/libneap.so.1/libneap.so.2/'
refuses NEAP_1 's/^NEAP_1/NEAP_2/'

abi check 's/^void neap_flush.*/& void neap_added(void) {}/
  s/^NEAP_API void neap_flush.*/& NEAP_API void neap_added(void);/
  s/NEAP_TIMED_OUT = 43,/& NEAP_ADDED = 59,/
  s/^\} (neap_send_options|neap_event|neap_plugin|neap_plugin_host|neap_plugin_option);/long added; &/'
# That edit took effect.
[[ $(grep -cE 'neap_added|NEAP_ADDED|long added' neap.h) == 4 && $(grep -c 'long added' neap_plugin.h) == 3 ]]
