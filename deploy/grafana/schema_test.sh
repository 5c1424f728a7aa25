#!/bin/bash
# The dashboards fit Grafana's schema, and spoiled copies of one do not.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh
tools=$(tools/build/monitoring_tools)
dashboards=(deploy/grafana/dashboards/*.json)

check() { NODE_PATH=$tools/node_modules "$tools/node" deploy/grafana/check/check.cjs "$@" 2>"$err"; }

check "${dashboards[@]}" || fail "a dashboard does not fit the schema"

declare -rA SPOILS=(
  [missing_key]='del(.schemaVersion)'
  [unknown_key]='.panels[0].titel = "x"'
  [wrong_type]='.panels[0].gridPos.w = "12"'
  [variable_kind]='.templating.list[0].type = "source"'
  [panel_option]='.panels[0].options.legend.placement = "middle"'
  [field_option]='.panels[0].fieldConfig.defaults.custom.fillOpacty = 10'
  [query]='del(.panels[0].targets[0].refId)'
)
for name in "${!SPOILS[@]}"; do jq "${SPOILS[$name]}" "${dashboards[0]}" >"$scratch/$name.json"; done
if check "$scratch"/*.json; then fail "the check passes spoiled dashboards"; fi
for name in "${!SPOILS[@]}"; do has "$err" "/$name.json:[0-9]+: "; done

# What the schema leaves open.
jq -se 'map(.uid) | length == (unique | length)' "${dashboards[@]}" >"$out" || fail "a uid repeats"
for dashboard in "${dashboards[@]}"; do
  jq -e '[.templating.list[].name] == ["datasource", "instance", "name"] and
    (.panels | map(.id) | length == (unique | length)) and
    all(.panels[]; .datasource.uid == "${datasource}" and .description != null) and
    all(.panels[].targets; map(.refId) | length == (unique | length)) and
    all(.panels[].targets[].expr | scan("neap_\\w+(?:\\{[^}]*)?");
        contains("instance=~\"$instance\",name=~\"$name\""))' "$dashboard" >"$out" ||
    fail "$dashboard repeats an id, lacks a description, or ignores a variable"
done
