# Each alert is about one node: it keeps the labels `instance` and `name`.
groups:
  - name: neap
    rules:
      - alert: NeapDown
        expr: up{job="neap"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the process
          action: See whether it runs, and whether its metrics.listen is the target.

      # An overloaded node has waits all the time, but each turn ends one.
      - alert: NeapStalled
        expr: neap_oldest_held_flow_seconds > 30 or neap_oldest_blocked_send_seconds > 30
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A sender has waited over 30 s without a turn
          action: >-
            Find the port with neap info. Have its application release messages or resume it, or
            raise its limits under ports in the profile and reload.

      - alert: NeapMemoryNearBudget
        expr: |
          sum without (pool, state) (neap_memory_bytes{state!="cached"})
            / neap_memory_budget_bytes > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 80% of the budget is in use
          action: Release kept messages sooner, look for a stalled peer, or raise memory.budget.

      - alert: NeapSendsWaitForMemory
        expr: rate(neap_sends_blocked_total{reason="budget_full"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Sends keep waiting for the budget
          action: >-
            Look for peers that do not acknowledge; lower limits.peer_window or raise
            memory.budget.

      - alert: NeapRefusingSenders
        expr: rate(neap_flow_stops_total{reason="memory"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Senders are refused for lack of memory, and send twice
          action: Release messages sooner, or raise ports.N.queue_limit or memory.budget.

      - alert: NeapShrinkingTooEagerly
        expr: rate(neap_memory_regrown_bytes_total[5m]) > 1024 * 1024
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A pool keeps taking back what it has just released
          action: Raise hysteresis in the options of the allocators. The pool shm has no such option.

      - alert: NeapMessagesNotDelivered
        expr: |
          sum without (outcome) (rate(neap_message_outcomes_total{outcome!="delivered"}[5m]))
            / sum without (outcome) (rate(neap_message_outcomes_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of sent messages fail or have an unknown outcome
          action: Read the outcomes' causes, and neap_messages_rejected_total at the peers.

      - alert: NeapSlowAcks
        expr: histogram_quantile(0.99, rate(neap_ack_latency_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of sampled acks take more than 250 ms
          action: Check the network, and that both ends poll often enough.

      - alert: NeapLinksFlapping
        expr: |
          rate(neap_reconnects_total[5m]) * 60
            > clamp_min(neap_peers / 10, 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Links keep breaking
          action: >-
            Check cables and switches, and that timeouts.link allows for the longest pause of a
            peer.

      - alert: NeapFailedOver
        expr: increase(neap_path_changes_total{reason="failover"}[10m]) > 0
        labels: {severity: info}
        annotations:
          summary: A connection has left a path that failed
          action: Repair the path that the node's log names. Connections move back by themselves.

      - alert: NeapLinksFailing
        expr: rate(neap_link_failures_total[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Links keep being closed or turned away
          action: >-
            By reason: find the peer in the log (protocol), raise memory.budget (memory), or raise
            the limit on open files (descriptors).

      - alert: NeapPeersRefused
        expr: rate(neap_handshake_failures_total{reason=~"key|incompatible|memory"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Peers keep being refused
          action: >-
            By reason: compare `security` (key) or cluster and versions (incompatible) with the
            peer in the log, or raise memory.budget (memory). If the log says that events about
            peers are unread, the application has to read them instead.

      - alert: NeapReloadRefused
        expr: neap_reload_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A node does not run with the profile that it was last given
          action: >-
            Its log says why, and which keys are still in force. Mend the profile and reload, or
            restart.

      - alert: NeapCertificateExpiring
        expr: (neap_certificate_expiry_timestamp_seconds > 0) - time() < 14 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate or an authority expires within 14 days, or has expired
          action: Replace it and reload. Once it has expired, no new link can be made with it.
