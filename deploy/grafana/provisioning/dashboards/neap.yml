apiVersion: 1

providers:
  - name: neap
    folder: Neap
    type: file
    options:
      # Where the JSON files have been copied.
      path: /var/lib/grafana/dashboards/neap
