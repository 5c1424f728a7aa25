# Leave this out if Grafana has your Prometheus already: the dashboards let you choose any.
apiVersion: 1

datasources:
  - name: Neap Prometheus
    uid: neap-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      # The scrape_interval in prometheus.yml. Grafana derives $__rate_interval from it.
      timeInterval: 15s
