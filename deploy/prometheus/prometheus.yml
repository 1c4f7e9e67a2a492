global:
  scrape_interval: 15s
  # No longer than the scrape interval, or job totals miss the last scrape before a daemon restarts.
  evaluation_interval: 15s

rule_files:
  - recording.yml
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [localhost:9093]

scrape_configs:
  # IBExporterDown looks for "ibexporter" in this name.
  - job_name: ibexporter
    static_configs:
      - targets: [node001:10415, node002:10415]
        labels:
          # Job IDs are unique only within a cluster. Every rule and dashboard keeps clusters apart by this label.
          cluster: example
