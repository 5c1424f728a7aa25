#!/bin/bash
# The configuration is valid, and every alert has its cases and its line in the manual.
# shellcheck source=tools/neap/testing.sh
source tools/neap/testing.sh
promtool=$(tools/build/monitoring_tools)/promtool
here=deploy/prometheus

"$promtool" check config "$here/prometheus.yml"
"$promtool" test rules "$here/alerts_test.yml"

alerts=$(sed -n 's/^ *- alert: //p' "$here/alerts.yml")
diff <(echo "$alerts") <(sed -n 's/^  - name: //p' "$here/alerts_test.yml") ||
  fail "the alerts and their cases differ"
diff <(echo "$alerts") <(sed -n 's/^| .\(Neap[A-Za-z]*\). |.*/\1/p' docs/monitoring.md) ||
  fail "the alerts and those in the manual differ"
(($(grep -c '^ *action: ' "$here/alerts.yml") == $(wc -l <<<"$alerts"))) ||
  fail "an alert does not say what to do"
