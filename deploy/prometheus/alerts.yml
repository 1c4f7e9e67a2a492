# Each alert has an entry in docs/runbooks.md. None depends on the recording rules.
groups:
  - name: ibexporter-job-alerts
    rules:
      - alert: IBJobTcpFallback
        # One for each job. Where its nodes name different causes, the one that takes precedence is shown.
        expr: |
          count by (cluster, job_id) (ib_job_transport{verdict="tcp_fallback"})
          * on (cluster, job_id) group_left (cause, actor)
          bottomk by (cluster, job_id) (1, min by (cluster, job_id, cause, actor) (
            ib_job_main_cause and on (cluster, instance, job_id) ib_job_transport{verdict="tcp_fallback"}
          )) ^ 0
          or on (cluster, job_id)
          count by (cluster, job_id) (ib_job_transport{verdict="tcp_fallback"})
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} has fallen back to TCP.
          description: >-
            It talks over TCP, not RDMA, on {{ $value }} node(s). Cause: {{ or $labels.cause "undetermined" }}.
            For the evidence and the fix, run `ibexporter job {{ $labels.job_id }}` on one of them.

      - alert: IBJobMixedTransport
        expr: |
          count by (cluster, job_id) (ib_job_transport{verdict="mixed"})
          unless on (cluster, job_id) ib_job_transport{verdict="tcp_fallback"}
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} has had heavy TCP beside RDMA for 15 minutes.
          description: On {{ $value }} node(s), TCP carries a real share of the traffic to its other nodes.

      - alert: IBJobBadPKey
        expr: count by (cluster, job_id, fault) (ib_job_request_fault{fault=~"pkey_.+"})
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} asked for a partition that it cannot use.
          description: "{{ $labels.fault }} on {{ $value }} node(s). The job may have failed, or may be on the default partition."

  # These read every job's rates, and are in no hurry.
  - name: ibexporter-outlier-alerts
    interval: 1m
    rules:
      - alert: IBJobOddNode
        expr: |
          (
            sum by (cluster, job_id, instance) (rate(ib_job_rdma_transmitted_bytes_total[5m]))
            or 0 * count by (cluster, job_id, instance) (ib_job_transport)
          )
          / on (cluster, job_id) group_left ()
          (quantile by (cluster, job_id) (0.5, sum by (cluster, job_id, instance) (rate(ib_job_rdma_transmitted_bytes_total[5m]))) > 1e7)
          < 0.25
          and on (cluster, job_id, instance) ib_job_transport{verdict!="unknown"}
          and on (cluster, job_id) count by (cluster, job_id) (ib_job_transport{verdict="rdma"}) >= 3
          unless on (cluster, instance) rate(ib_unattributed_transmitted_bytes_total{reason="shared"}[5m]) > 1e6
        for: 10m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} sends little from {{ $labels.instance }}.
          description: That node sends {{ $value | humanizePercentage }} of what the job's median node does.

      - alert: IBJobOddRail
        expr: |
          (
            sum by (cluster, job_id, instance, device) (rate(ib_job_rdma_transmitted_bytes_total[5m]))
            or 0 * count by (cluster, job_id, instance, device) (ib_job_port_info)
          )
          / on (cluster, job_id, device) group_left ()
          (quantile by (cluster, job_id, device) (0.5, sum by (cluster, job_id, instance, device) (rate(ib_job_rdma_transmitted_bytes_total[5m]))) > 1e7)
          < 0.25
          and on (cluster, job_id, instance) count by (cluster, job_id, instance) (ib_job_port_info) > 1
          and on (cluster, job_id, instance) ib_job_transport{verdict="rdma"}
          and on (cluster, job_id) count by (cluster, job_id) (ib_job_transport{verdict="rdma"}) >= 3
          unless on (cluster, instance, device) rate(ib_unattributed_transmitted_bytes_total{reason="shared"}[5m]) > 1e6
        for: 10m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} sends little on {{ $labels.device }} of {{ $labels.instance }}.
          description: That rail carries {{ $value | humanizePercentage }} of what it does on the job's median node.

  - name: ibexporter-link-alerts
    rules:
      - alert: IBLinkDown
        expr: max without (problem) (ib_port_problem{problem=~"down|no_subnet_manager"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is not active."
          description: The link is down, or no subnet manager has configured it.

      - alert: IBLinkFlapping
        expr: ib_port_problem{problem="flapping"}
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} keeps going down."
          description: The link went down at least three times in 15 minutes.

      - alert: IBLinkDegraded
        expr: max without (problem) (ib_port_problem{problem=~"below_capability|below_siblings"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is slower than it should be."
          description: The link runs on one lane, or below its own earlier rate, or below its siblings'.

      - alert: IBPcieLimited
        expr: ib_port_problem{problem="pcie_limited"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is held back by PCIe."
          description: The adapter's PCIe link is too narrow or too slow for the port's rate.

      - alert: IBLinkErrors
        expr: ib_port_problem{problem="errors"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} keeps counting errors."
          description: Its error counters have been rising for 10 minutes.

      - alert: IBLinkCongested
        expr: ib_port_problem{problem="congestion"}
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is congested."
          description: For 30 minutes the port has often had to wait before it could send.

      - alert: IBPfcStorm
        # Paused half the time; or, where the driver counts no time, a flood of pause frames.
        expr: |
          max without (priority) (
            rate(ib_priority_transmitted_pause_seconds_total[5m]) > 0.5
            or rate(ib_priority_received_pause_seconds_total[5m]) > 0.5
            or (rate(ib_priority_received_pause_frames_total[5m]) > 50000 unless ib_priority_received_pause_seconds_total)
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is in a PFC storm."
          description: Priority flow control keeps a priority paused for most of the time.

      - alert: IBCounterSaturated
        # The wait counter fills within hours on a healthy, busy link.
        expr: count without (counter) (ib_port_saturated{counter!~"port_xmit_wait|PortVLXmitWait.*"})
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} has counters that can count no higher."
          description: "{{ $value }} counter(s) are stuck at their ceiling, so new errors or traffic go unseen."

      - alert: IBAdapterLost
        # The second part catches, for an hour, an adapter that did not come back with a reboot.
        expr: |
          count without (device) (ib_device_lost)
          or max_over_time(ib_devices[1h]) - ib_devices > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost an adapter."
          description: "{{ $value }} RDMA device(s) that were there have gone."

  - name: ibexporter-exporter-alerts
    rules:
      - alert: IBExporterDown
        expr: up{job=~".*ibexporter.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} does not answer.
          description: Nothing is known of that node's links and jobs.

      - alert: IBExporterStale
        # By whether the timestamp changes, so that a wrong clock on the node does not matter.
        expr: |
          max without (source, device) (ibexporter_source_stale == 1)
          or (changes(ibexporter_sample_timestamp_seconds[3m]) == 0 and ibexporter_sample_timestamp_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} is stuck on a read.
          description: A device or a job's processes have not answered for 5 minutes.

      - alert: IBExporterBlind
        expr: |
          count without (source, device, job_id, reason, scheduler) (
            (ibexporter_source_success == 0 unless ibexporter_source_stale == 1)
            or ib_job_unknown_reason{reason=~"no_permission|inspector_unreachable|processes_hidden|sockets_unreadable"}
            or ibexporter_unrecognised_processes > 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} cannot see all that it needs.
          description: A fallback there could go unnoticed. `ibexporter doctor` on the node says what is missing.
