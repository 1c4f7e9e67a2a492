# What the dashboards read. Rates are of bytes transmitted: within a job, one node's are another's received.
groups:
  - name: ibexporter-jobs
    rules:
      - record: job_id:ib_rdma_bytes:rate2m
        expr: sum by (cluster, job_id, attribution) (rate(ib_job_rdma_transmitted_bytes_total[2m]))
      - record: job_id:ib_peer_tcp_bytes:rate2m
        expr: sum by (cluster, job_id) (rate(ib_job_tcp_transmitted_bytes_total{peer="job"}[2m]))
      - record: job_id:ib_nodes:count
        expr: count by (cluster, job_id, verdict) (ib_job_transport)
      - record: cluster:ib_attributed_bytes:rate2m
        expr: sum by (cluster, attribution) (job_id:ib_rdma_bytes:rate2m)
      - record: cluster:ib_job_nodes:count
        expr: sum by (cluster, verdict) (job_id:ib_nodes:count)
      - record: job_id:ib_job_info:one
        expr: topk by (cluster, job_id) (1, count by (cluster, job_id, user, account, name) (ib_job_info)) ^ 0

  # Each sample stands for one interval, which is how the dashboards get node-hours. Keep it at 15s.
  - name: ibexporter-fallback
    interval: 15s
    rules:
      - record: job_id:ib_fallback_nodes:count
        expr: |
          count by (cluster, job_id, cause, actor, user, account) (
            (ib_job_main_cause and on (cluster, instance, job_id) ib_job_transport{verdict="tcp_fallback"})
            * on (cluster, instance, job_id) group_left (user, account) ib_job_info
          )
      - record: cause:ib_fallback_nodes:count
        expr: sum by (cluster, cause) (job_id:ib_fallback_nodes:count)

  - name: ibexporter-fabric
    rules:
      - record: cluster:ib_unattributed_bytes:rate2m
        expr: sum by (cluster, reason) (rate(ib_unattributed_transmitted_bytes_total[2m]))

  # increase() misses what a job moved before its first scrape, and all of a job that is scraped once.
  # Here each run of a job's counters from zero is a series of its own, so its total is
  #   sum(max_over_time(run:ib_job_bytes:sum{job_id="123"}[1d]))
  - name: ibexporter-totals
    rules:
      - record: run:ib_job:info
        expr: count_values without () ("run", ib_job_first_seen_timestamp_seconds)
      - record: run:ib_job_bytes:sum
        expr: |
          sum by (cluster, instance, job_id, path) (
            label_replace(ib_job_rdma_transmitted_bytes_total, "path", "rdma_$1", "attribution", "(.+)")
            or label_replace(ib_job_tcp_transmitted_bytes_total, "path", "tcp_$1", "peer", "(.+)")
          )
          * on (cluster, instance, job_id) group_left (run) run:ib_job:info
