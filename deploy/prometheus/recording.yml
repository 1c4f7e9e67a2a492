# What the dashboards and the commands `report` and `jobs` read.
# Rates are of bytes transmitted: within a job, one node's are another's received.
# Each `max by` makes a node that is scraped twice, as by two replicas, count once.
groups:
  - name: ibexporter-jobs
    rules:
      - record: job_id:ib_rdma_bytes:rate2m
        expr: |
          sum by (cluster, job_id, attribution) (
            max by (cluster, instance, job_id, device, port, attribution) (rate(ib_job_rdma_transmitted_bytes_total[2m]))
          )
      - record: job_id:ib_peer_tcp_bytes:rate2m
        expr: |
          sum by (cluster, job_id) (
            max by (cluster, instance, job_id, interface) (rate(ib_job_tcp_transmitted_bytes_total{peer="job"}[2m]))
          )
      - record: job_id:ib_nodes:count
        expr: count by (cluster, job_id, verdict) (max by (cluster, instance, job_id, verdict) (ib_job_transport))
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
            bottomk by (cluster, instance, job_id) (1,
              ib_job_main_cause and on (cluster, instance, job_id) ib_job_transport{verdict="tcp_fallback"}
            )
            * on (cluster, instance, job_id) group_left (user, account) topk by (cluster, instance, job_id) (1, ib_job_info)
          )
      - record: cause:ib_fallback_nodes:count
        expr: sum by (cluster, cause) (job_id:ib_fallback_nodes:count)

  - name: ibexporter-fabric
    rules:
      - record: cluster:ib_unattributed_bytes:rate2m
        expr: |
          sum by (cluster, reason) (
            max by (cluster, instance, device, port, reason) (rate(ib_unattributed_transmitted_bytes_total[2m]))
          )

  # increase() misses what a job moved before its first scrape, and all of a job that is scraped once.
  # So these keep its counters as they are. A "run" is one node's counters from zero, and a restart of the daemon
  # begins another. A "life" is a job until it has been gone from every node for five minutes, so a reused ID has
  # several. Both labels hold the time at which they began.
  - name: ibexporter-totals
    rules:
      - record: cluster:ib_rules:time
        expr: group by (cluster) (ib_devices) * time()
      - record: run:ib_job:info
        expr: |
          count_values by (cluster, instance, job_id) ("run",
            max by (cluster, instance, job_id) (ib_job_first_seen_timestamp_seconds)
          )
      - record: run:ib_job_bytes:sum
        expr: |
          sum by (cluster, instance, job_id, path) (max by (cluster, instance, job_id, path, device, port, interface) (
            label_replace(ib_job_rdma_transmitted_bytes_total, "path", "rdma_$1", "attribution", "(.+)")
            or label_replace(ib_job_tcp_transmitted_bytes_total, "path", "tcp_$1", "peer", "(.+)")
          ))
          * on (cluster, instance, job_id) group_left (run) topk by (cluster, instance, job_id) (1, run:ib_job:info)
      - record: job_id:ib_life_start:first
        expr: |
          min by (cluster, job_id) (last_over_time(job_id:ib_life_start:first[5m]))
          and on (cluster, job_id) last_over_time(run:ib_job:info[5m])
          or floor(min by (cluster, job_id) (ib_job_first_seen_timestamp_seconds))
      - record: life:ib_job:one
        expr: count_values by (cluster, job_id) ("life", min by (cluster, job_id) (job_id:ib_life_start:first))
      # Each run's last values, kept until the life is over.
      - record: run:ib_job:last
        expr: |
          max by (
            cluster, instance, job_id, measure, device, port, attribution, vl, sl, priority, peer, interface,
            verdict, cause, finding, problem, counter, partition, array_id, user, account, name
          ) (label_replace(
            {__name__=~"ib_job_(rdma_.+|.+_total|link_rate_bytes_per_second|record_info|nodes|partial|ended_timestamp_seconds)"},
            "measure", "$1", "__name__", "ib_job_(.+)"
          ) > 0)
          * on (cluster, instance, job_id) group_left (run, life) (
            topk by (cluster, instance, job_id) (1, run:ib_job:info)
            * on (cluster, job_id) group_left (life) topk by (cluster, job_id) (1, life:ib_job:one)
          )
          or max without (replica, prometheus_replica) (
            last_over_time(run:ib_job:last[5m])
            unless on (cluster, instance, job_id, run) run:ib_job:info
            and on (cluster, job_id, life) life:ib_job:one
          )
      - record: life:ib_job:sum
        expr: |
          sum by (cluster, job_id, life, measure, verdict, cause) (max without (replica, prometheus_replica) (
            run:ib_job:last{peer!="external", measure=~"(rdma|tcp)_transmitted.*_bytes_total|(transport|fallback)_seconds_total"}
          ))
      - record: life:ib_job:info
        expr: |
          group by (cluster, job_id, life, partition, array_id, user, account, name) (run:ib_job:last{measure="record_info"})
          * time()
