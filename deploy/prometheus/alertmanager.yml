route:
  receiver: operators
  # One notification for each job, and one for each kind of link or exporter fault.
  group_by: [alertname, cluster, job_id]
  group_wait: 30s
  group_interval: 5m
  repeat_interval: 12h
  routes:
    # All tasks of an array in one notification.
    - matchers: [alertname="IBJobTcpFallback"]
      group_by: [alertname, cluster, submission]

inhibit_rules:
  - source_matchers: [alertname="IBJobTcpFallback"]
    target_matchers: [alertname=~"IBJobMixedTransport|IBJobOddNode|IBJobOddRail"]
    equal: [cluster, job_id]
  - source_matchers: [alertname=~"IBLinkDown|IBLinkFlapping"]
    target_matchers: [alertname=~"IBLinkErrors|IBLinkDegraded|IBLinkCongested"]
    equal: [cluster, instance, device, port]

receivers:
  - name: operators
    webhook_configs:
      - url: http://localhost:5001/
        send_resolved: true
