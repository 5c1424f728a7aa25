# Scrapes Neap and evaluates its alerts: prometheus --config.file=prometheus.yml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The alert NeapDown depends on this name.
  - job_name: neap
    static_configs:
      # The `metrics.listen` of each process, however many nodes it has.
      - targets: ["127.0.0.1:9464"]

# Alerts reach nobody until they have somewhere to go:
# alerting:
#   alertmanagers:
#     - static_configs:
#         - targets: ["127.0.0.1:9093"]
