# For `promtool test rules`. In each case the node "bad" fires at one time and not at another, and
# the nodes beside it never do.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: NeapDown
    interval: 1m
    input_series:
      - {series: 'up{job="neap",instance="bad"}', values: 1x10 0x50}
      - {series: 'up{job="neap",instance="restarted"}', values: 1x12 0 1x40}
      - {series: 'up{job="other",instance="foreign"}', values: 0x60}
    alert_rule_test:
      - {alertname: NeapDown, eval_time: 11m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapDown",alertstate="firing"})
        eval_time: 13m
        exp_samples: [{labels: '{job="neap",instance="bad",severity="critical"}', value: 1}]

  # This checks the times. stall_test.sh checks the rule against real nodes.
  - name: NeapStalled
    interval: 1m
    input_series:
      - {series: 'neap_oldest_held_flow_seconds{name="bad"}', values: 0+60x60}
      - {series: 'neap_oldest_blocked_send_seconds{name="bad"}', values: 0+60x60}
      - {series: 'neap_oldest_held_flow_seconds{name="once"}', values: 0 0 45 0x60}
      - {series: 'neap_oldest_blocked_send_seconds{name="slow"}', values: 29x60}
    alert_rule_test:
      - {alertname: NeapStalled, eval_time: 1m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapStalled",alertstate="firing"})
        eval_time: 2m
        exp_samples: [{labels: '{name="bad",severity="critical"}', value: 1}]

  - name: NeapMemoryNearBudget
    interval: 1m
    input_series:
      - {series: 'neap_memory_budget_bytes{name="bad"}', values: 100x60}
      - {series: 'neap_memory_bytes{name="bad",pool="pages",state="in_use"}', values: 45x60}
      - {series: 'neap_memory_bytes{name="bad",pool="verbs",state="posted"}', values: 40x60}
      - {series: 'neap_memory_budget_bytes{name="cached"}', values: 100x60}
      - {series: 'neap_memory_bytes{name="cached",pool="pages",state="in_use"}', values: 75x60}
      - {series: 'neap_memory_bytes{name="cached",pool="pages",state="cached"}', values: 20x60}
    alert_rule_test:
      - {alertname: NeapMemoryNearBudget, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapMemoryNearBudget",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]

  - name: NeapSendsWaitForMemory
    interval: 1m
    input_series:
      - {series: 'neap_sends_blocked_total{name="bad",reason="budget_full"}', values: 0+1x60}
      - {series: 'neap_sends_blocked_total{name="once",reason="budget_full"}', values: 0 9x60}
      - {series: 'neap_sends_blocked_total{name="streaming",reason="flow_full"}', values: 0+900x60}
    alert_rule_test:
      - {alertname: NeapSendsWaitForMemory, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapSendsWaitForMemory",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",reason="budget_full",severity="warning"}', value: 1}]

  - name: NeapRefusingSenders
    interval: 1m
    input_series:
      - {series: 'neap_flow_stops_total{name="bad",reason="memory"}', values: 0+1x60}
      - {series: 'neap_flow_stops_total{name="once",reason="memory"}', values: 0 9x60}
      - {series: 'neap_flow_stops_total{name="pausing",reason="high_mark"}', values: 0+900x60}
    alert_rule_test:
      - {alertname: NeapRefusingSenders, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapRefusingSenders",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",reason="memory",severity="warning"}', value: 1}]

  - name: NeapShrinkingTooEagerly
    interval: 1m
    input_series:
      - series: 'neap_memory_regrown_bytes_total{name="bad",pool="pages"}'
        values: 0+100000000x60
      - series: 'neap_memory_regrown_bytes_total{name="slight",pool="pages"}'
        values: 0+30000000x60
    alert_rule_test:
      - {alertname: NeapShrinkingTooEagerly, eval_time: 29m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapShrinkingTooEagerly",alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{name="bad",pool="pages",severity="info"}', value: 1}]

  - name: NeapMessagesNotDelivered
    interval: 1m
    input_series:
      - {series: 'neap_message_outcomes_total{name="bad",outcome="delivered"}', values: 0+1000x60}
      - {series: 'neap_message_outcomes_total{name="bad",outcome="failed"}', values: 0+8x60}
      - {series: 'neap_message_outcomes_total{name="bad",outcome="unknown"}', values: 0+8x60}
      - {series: 'neap_message_outcomes_total{name="busy",outcome="delivered"}', values: 0+1000x60}
      - {series: 'neap_message_outcomes_total{name="busy",outcome="failed"}', values: 0+8x60}
      - {series: 'neap_message_outcomes_total{name="idle",outcome="failed"}', values: 0x60}
    alert_rule_test:
      - {alertname: NeapMessagesNotDelivered, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapMessagesNotDelivered",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]

  - name: NeapSlowAcks
    interval: 1m
    input_series:
      - {series: 'neap_ack_latency_seconds_bucket{name="bad",le="0.25"}', values: 0+980x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="bad",le="0.5"}', values: 0+1000x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="bad",le="+Inf"}', values: 0+1000x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="quick",le="0.25"}', values: 0+995x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="quick",le="0.5"}', values: 0+1000x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="quick",le="+Inf"}', values: 0+1000x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="idle",le="0.25"}', values: 0+0x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="idle",le="0.5"}', values: 0+0x60}
      - {series: 'neap_ack_latency_seconds_bucket{name="idle",le="+Inf"}', values: 0+0x60}
    alert_rule_test:
      - {alertname: NeapSlowAcks, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapSlowAcks",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]

  - name: NeapLinksFlapping
    interval: 1m
    input_series:
      - {series: 'neap_reconnects_total{name="bad"}', values: 0+5x60}
      - {series: 'neap_peers{name="bad"}', values: 3x60}
      - {series: 'neap_reconnects_total{name="large"}', values: 0+5x60}
      - {series: 'neap_peers{name="large"}', values: 1000x60}
      - {series: 'neap_reconnects_total{name="rare"}', values: 0+0.5x60}
      - {series: 'neap_peers{name="rare"}', values: 1x60}
    alert_rule_test:
      - {alertname: NeapLinksFlapping, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapLinksFlapping",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]

  - name: NeapFailedOver
    interval: 1m
    input_series:
      - {series: 'neap_path_changes_total{name="bad",reason="failover"}', values: 0x10 1x50}
      - {series: 'neap_path_changes_total{name="healed",reason="failback"}', values: 0x10 1x50}
    alert_rule_test:
      - {alertname: NeapFailedOver, eval_time: 30m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapFailedOver",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",reason="failover",severity="info"}', value: 1}]

  - name: NeapLinksFailing
    interval: 1m
    input_series:
      - {series: 'neap_link_failures_total{name="bad",reason="descriptors"}', values: 0+1x60}
      - {series: 'neap_link_failures_total{name="once",reason="protocol"}', values: 0 9x60}
    alert_rule_test:
      - {alertname: NeapLinksFailing, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapLinksFailing",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",reason="descriptors",severity="warning"}', value: 1}]

  - name: NeapPeersRefused
    interval: 1m
    input_series:
      - {series: 'neap_handshake_failures_total{name="bad",reason="key"}', values: 0+1x60}
      - {series: 'neap_handshake_failures_total{name="once",reason="key"}', values: 0 9x60}
      - {series: 'neap_handshake_failures_total{name="probed",reason="timeout"}', values: 0+9x60}
    alert_rule_test:
      - {alertname: NeapPeersRefused, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapPeersRefused",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",reason="key",severity="warning"}', value: 1}]

  - name: NeapReloadRefused
    interval: 1m
    input_series:
      - {series: 'neap_reload_refused{name="bad"}', values: 1x60}
      - {series: 'neap_reload_refused{name="mended"}', values: 1 1 0x58}
    alert_rule_test:
      - {alertname: NeapReloadRefused, eval_time: 4m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapReloadRefused",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]

  - name: NeapCertificateExpiring
    interval: 1m
    input_series:
      # That is 14 days and 10 minutes after the start.
      - {series: 'neap_certificate_expiry_timestamp_seconds{name="bad"}', values: 1210200x60}
      - {series: 'neap_certificate_expiry_timestamp_seconds{name="fresh"}', values: 9000000x60}
      - {series: 'neap_certificate_expiry_timestamp_seconds{name="none"}', values: 0x60}
    alert_rule_test:
      - {alertname: NeapCertificateExpiring, eval_time: 9m, exp_alerts: []}
    promql_expr_test:
      - expr: sum without (alertname, alertstate)
          (ALERTS{alertname="NeapCertificateExpiring",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{name="bad",severity="warning"}', value: 1}]
