# Goes in /etc/grafana/provisioning/dashboards/.
apiVersion: 1
providers:
  - name: ibexporter
    folder: InfiniBand
    type: file
    options:
      path: /var/lib/grafana/dashboards/ibexporter
