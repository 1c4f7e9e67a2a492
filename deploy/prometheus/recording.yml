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
            {__name__=~"ib_job_(rdma_.+|.+_total|link_(?:data_)?rate_bytes_per_second|record_info|nodes|partial|ended_timestamp_seconds)"},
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

  # Groups run side by side, so what `report` does not read is kept out of the one above.
  - name: ibexporter-bytes
    rules:
      # It finds the run itself: another group's answer could be older than a restart.
      - record: run:ib_job_bytes:sum
        expr: |
          sum by (cluster, instance, job_id, path) (max by (cluster, instance, job_id, path, device, port, interface) (
            label_replace(ib_job_rdma_transmitted_bytes_total, "path", "rdma_$1", "attribution", "(.+)")
            or label_replace(ib_job_tcp_transmitted_bytes_total, "path", "tcp_$1", "peer", "(.+)")
          ))
          * on (cluster, instance, job_id) group_left (run) count_values by (cluster, instance, job_id) ("run",
            max by (cluster, instance, job_id) (ib_job_first_seen_timestamp_seconds)
          )

  # A few numbers for each life, as `report` works them out, so that the list of jobs reads nothing of each node.
  - name: ibexporter-summaries
    rules:
      - record: life:ib_job:summary
        labels: {measure: start}
        expr: |
          group by (cluster, job_id, life) (life:ib_job:one)
          * on (cluster, job_id) group_left () min by (cluster, job_id) (job_id:ib_life_start:first)
      - record: life:ib_job:summary
        labels: {measure: running}
        expr: |
          group by (cluster, job_id, life) (life:ib_job:one and on (cluster, job_id) job_id:ib_nodes:count)
          or 0 * group by (cluster, job_id, life) (life:ib_job:one)
      - record: life:ib_job:summary
        labels: {measure: end}
        expr: |
          group by (cluster, job_id, life) (life:ib_job:summary{measure="running"} == 1) * time()
          or max by (cluster, job_id, life) (run:ib_job:last{measure="ended_timestamp_seconds"})
      - record: life:ib_job:summary
        labels: {measure: nodes}
        expr: |
          count by (cluster, job_id, life) (
            group by (cluster, job_id, life, instance) (run:ib_job:last{measure="record_info"})
          )
      # On each node, the verdicts that held for over a tenth of the time in which there was traffic to judge.
      - record: life:ib_job_verdict:one
        expr: |
          group by (cluster, job_id, life, verdict) (
            sum by (cluster, job_id, life, instance, verdict) (run:ib_job:last{measure="transport_seconds_total"})
            unless sum by (cluster, job_id, life, instance, verdict) (run:ib_job:last{measure="transport_seconds_total"})
            <= on (cluster, job_id, life, instance) group_left () 0.1 * sum by (cluster, job_id, life, instance) (
              run:ib_job:last{measure="transport_seconds_total", verdict=~"tcp_fallback|mixed|rdma|tcp_by_design"}
            )
          )
      # The gravest of them, as a number: with a label, a verdict that no longer holds would stay in the list.
      - record: life:ib_job:summary
        labels: {measure: verdict}
        expr: |
          min by (cluster, job_id, life) (
            1 * life:ib_job_verdict:one{verdict="tcp_fallback"}
            or 2 * life:ib_job_verdict:one{verdict="mixed"}
            or 3 * life:ib_job_verdict:one{verdict="rdma"}
            or 4 * life:ib_job_verdict:one{verdict="tcp_by_design"}
            or 5 * life:ib_job_verdict:one{verdict="unknown"}
            or 6 * life:ib_job_verdict:one{verdict="local_only"}
            or 7 * life:ib_job_verdict:one{verdict="idle"}
          )
      - record: life:ib_job:summary
        labels: {measure: received}
        expr: |
          sum by (cluster, job_id, life) (
            max without (replica, prometheus_replica) (run:ib_job:last{measure="rdma_received_bytes_total"})
          )
      # The bytes that its links could have carried in one direction while it ran.
      # Up to QDR, a link has a data rate below its stated rate, so the lower of the two counts.
      - record: life:ib_job:summary
        labels: {measure: room}
        expr: |
          sum by (cluster, job_id, life) (
            sum by (cluster, job_id, life, instance, run) (
              min without (measure, replica, prometheus_replica) (run:ib_job:last{measure=~"link_(data_)?rate_bytes_per_second"})
            )
            * sum by (cluster, job_id, life, instance, run) (
              max without (replica, prometheus_replica) (run:ib_job:last{measure="transport_seconds_total"})
            )
          )
      - record: life:ib_job:summary
        labels: {measure: mean_use}
        expr: |
          max by (cluster, job_id, life) (
            life:ib_job:sum{measure="rdma_transmitted_bytes_total"} or life:ib_job:summary{measure="received"}
          )
          / max by (cluster, job_id, life) (life:ib_job:summary{measure="room"})
      - record: life:ib_job:summary
        labels: {measure: possible_mean_use}
        expr: |
          sum by (cluster, job_id, life) (max without (replica, prometheus_replica) (
            life:ib_job:sum{measure=~"rdma_transmitted_bytes_total|rdma_transmitted_possible_bytes_total"}
          ))
          / max by (cluster, job_id, life) (life:ib_job:summary{measure="room"})
          and on (cluster, job_id, life) life:ib_job:sum{measure="rdma_transmitted_possible_bytes_total"}
      - record: life:ib_job:summary
        labels: {measure: peak_use}
        expr: |
          max by (cluster, job_id, life) (
            run:ib_job:last{measure="rdma_peak_bytes_per_second"}
            / ignoring (measure) min without (measure) (run:ib_job:last{measure=~"link_(data_)?rate_bytes_per_second"})
          )
