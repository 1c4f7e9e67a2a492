# Each alert has an entry in docs/runbooks.md. None depends on recording.yml.
groups:
  - name: ibexporter-job-alerts
    rules:
      # Set these to where your people reach Grafana, and the docs/ folder of this project.
      - record: site:ib_links:info
        expr: vector(1)
        labels:
          grafana: http://localhost:3000
          manual: file:///usr/share/doc/ibexporter

      # While a node cannot be scraped, what it last said holds for two minutes.
      - record: instance:ib_job:held
        expr: |
          max by (cluster, instance, job_id, measure, verdict, cause, actor, fault, finding, partition, user, array_id) (
            label_replace({__name__=~"ib_job_(transport|main_cause|request_fault|finding|info)"}, "measure", "$1", "__name__", "ib_job_(.+)")
          )
          or max without (replica, prometheus_replica) (last_over_time(instance:ib_job:held[2m]))
          and on (cluster, instance) last_over_time(ib_devices[2m])
          unless on (cluster, instance) ib_devices
      # The ID by which the job was submitted, which an array's tasks share.
      - record: job_id:ib_submission:one
        expr: |
          topk by (cluster, job_id) (1, group by (cluster, job_id, submission) (
            label_replace(instance:ib_job:held{measure="info", array_id!=""}, "submission", "$1", "array_id", "(.+)_.+")
          ))
          or on (cluster, job_id)
          label_replace(group by (cluster, job_id) (instance:ib_job:held), "submission", "$1", "job_id", "(.+)")

      - alert: IBJobTcpFallback
        # One for each job. Where its nodes name different causes, the one that takes precedence is shown.
        expr: |
          (
            count by (cluster, job_id) (group by (cluster, instance, job_id) (instance:ib_job:held{verdict="tcp_fallback"}))
            * on (cluster, job_id) group_left (cause, actor)
            bottomk by (cluster, job_id) (1,
              instance:ib_job:held{measure="main_cause"}
              and on (cluster, instance, job_id) instance:ib_job:held{verdict="tcp_fallback"}
            ) ^ 0
            or on (cluster, job_id)
            count by (cluster, job_id) (group by (cluster, instance, job_id) (instance:ib_job:held{verdict="tcp_fallback"}))
          )
          * on (cluster, job_id) group_left (submission) topk by (cluster, job_id) (1, job_id:ib_submission:one)
        for: 15s
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} has fallen back to TCP.
          description: >-
            {{ $job := printf "cluster=%q, job_id=%q" $labels.cluster $labels.job_id -}}
            It talks over TCP, not RDMA, on {{ $value }} node(s).
            {{- with printf "topk(1, instance:ib_job:held{%s, measure='info'})" $job | query }}
            {{- with . | first }}
            {{- with .Labels.array_id }} Array task: {{ . }}.{{ end }}
            {{- with .Labels.partition }} Partition: {{ . }}.{{ end }}
            {{- with .Labels.user }} User: {{ . }}.{{ end }}
            {{- end }}{{ end }}
            Cause: {{ or $labels.cause "undetermined" }}, on
            {{- range $at, $node := printf "group by (instance) (instance:ib_job:held{%s, verdict='tcp_fallback'}) and on (instance) instance:ib_job:held{%s, cause=%q}" $job $job $labels.cause | query | sortByLabel "instance" }}
            {{- if lt $at 3 }} {{ reReplaceAll ":[0-9]+$" "" $node.Labels.instance }}{{ else if eq $at 3 }} and more{{ end }}
            {{- end }}.
            {{- with printf "topk(1, last_over_time(ib_cause_info{cause=%q}[5m]))" $labels.cause | query }}
            {{ . | first | label "summary" }} Fix: {{ . | first | label "fix" }}{{ end }}
            For more, run `ibexporter report {{ $labels.job_id }}`.
          runbook_url: '{{ with query "site:ib_links:info" }}{{ . | first | label "manual" }}{{ end }}/runbooks.md#ibjobtcpfallback'
          dashboard_url: >-
            {{ with query "site:ib_links:info" }}{{ . | first | label "grafana" }}{{ end -}}
            /d/ibexporter-job?var-cluster={{ urlquery $labels.cluster }}&var-job={{ urlquery $labels.job_id }}

      - alert: IBJobMixedTransport
        expr: |
          count by (cluster, job_id) (group by (cluster, instance, job_id) (instance:ib_job:held{verdict="mixed"}))
          unless on (cluster, job_id) instance:ib_job:held{verdict="tcp_fallback"}
        for: 15m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} has had heavy TCP beside RDMA for 15 minutes.
          description: On {{ $value }} node(s), TCP carries a real share of the traffic to its other nodes.

      - alert: IBJobStalled
        # Not for one node that idles while the others work. Where no link is to blame, a long phase looks the same.
        expr: |
          count by (cluster, job_id) (group by (cluster, instance, job_id) (instance:ib_job:held{finding="stalled"}))
          > 0.5 * count by (cluster, job_id) (group by (cluster, instance, job_id) (instance:ib_job:held))
          or count by (cluster, job_id) (
            group by (cluster, instance, job_id) (instance:ib_job:held{finding="stalled"})
            and on (cluster, instance, job_id) instance:ib_job:held{finding="sick_link"}
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.job_id }} has stopped exchanging data.
          description: >-
            On {{ $value }} node(s) it has been silent for far longer than ever before.
            For more, run `ibexporter report {{ $labels.job_id }}`.

      - alert: IBJobBadPKey
        expr: count by (cluster, job_id, fault) (group by (cluster, instance, job_id, fault) (instance:ib_job:held{fault=~"pkey_.+"}))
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
      - record: port:ib_job_bytes:rate5m
        expr: max by (cluster, instance, job_id, device, port, attribution) (rate(ib_job_rdma_transmitted_bytes_total[5m]))
      - record: device:ib_job_bytes:median5m
        expr: quantile by (cluster, job_id, device) (0.5, sum by (cluster, job_id, instance, device) (port:ib_job_bytes:rate5m))
      - record: instance:ib_job_transport:recent
        expr: group by (cluster, instance, job_id, verdict) (last_over_time(ib_job_transport[1m]))
      - record: port:ib_job:recent
        expr: group by (cluster, instance, job_id, device, port) (last_over_time(ib_job_port_info[1m]))

      - alert: IBJobOddNode
        expr: |
          (
            sum by (cluster, job_id, instance) (port:ib_job_bytes:rate5m)
            or 0 * count by (cluster, job_id, instance) (instance:ib_job_transport:recent)
          )
          / on (cluster, job_id) group_left ()
          (quantile by (cluster, job_id) (0.5, sum by (cluster, job_id, instance) (port:ib_job_bytes:rate5m)) > 1e7)
          < 0.25
          and on (cluster, job_id, instance) instance:ib_job_transport:recent{verdict!="unknown"}
          and on (cluster, job_id) count by (cluster, job_id) (instance:ib_job_transport:recent{verdict="rdma"}) >= 3
          unless on (cluster, instance) rate(ib_unattributed_transmitted_bytes_total{reason="shared"}[5m]) > 1e6
        for: 10m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} sends little from {{ $labels.instance }}.
          description: That node sends {{ $value | humanizePercentage }} of what the job's median node does.

      - alert: IBJobOddRail
        # A port that carries under half of what the job's busiest does is no rail: nodes use storage ports unevenly.
        expr: |
          (
            sum by (cluster, job_id, instance, device) (port:ib_job_bytes:rate5m)
            or 0 * count by (cluster, job_id, instance, device) (port:ib_job:recent)
          )
          / on (cluster, job_id, device) group_left ()
          (
            device:ib_job_bytes:median5m > 1e7
            > on (cluster, job_id) group_left () 0.5 * max by (cluster, job_id) (device:ib_job_bytes:median5m)
          )
          < 0.25
          and on (cluster, job_id, instance) count by (cluster, job_id, instance) (port:ib_job:recent) > 1
          and on (cluster, job_id, instance) instance:ib_job_transport:recent{verdict="rdma"}
          and on (cluster, job_id) count by (cluster, job_id) (instance:ib_job_transport:recent{verdict="rdma"}) >= 3
          unless on (cluster, instance, device) rate(ib_unattributed_transmitted_bytes_total{reason="shared"}[5m]) > 1e6
        for: 10m
        labels:
          severity: info
        annotations:
          summary: Job {{ $labels.job_id }} sends little on {{ $labels.device }} of {{ $labels.instance }}.
          description: That rail carries {{ $value | humanizePercentage }} of what it does on the job's median node.

  - name: ibexporter-link-alerts
    rules:
      # While a node cannot be scraped, what it last said holds for two minutes.
      # A virtual function only repeats its physical port's state and rate, so it adds no alert for those.
      - record: port:ib_problem:held
        expr: |
          max without (replica, prometheus_replica) (
            ib_port_problem unless on (cluster, instance, device, port) ib_port_transient
            or ib_port_problem{problem=~"errors|remote_errors|congestion"}
            or last_over_time(port:ib_problem:held[2m])
            and on (cluster, instance) last_over_time(ib_devices[2m])
            unless on (cluster, instance) ib_devices
          )

      - alert: IBLinkDown
        # A reboot wipes the node's own memory of the link. So a port also counts if it was active within the hour, or
        # had this alert within the day, and the alert lasts through an hour of the node's absence.
        expr: |
          max without (problem, alertname, alertstate, severity, replica, prometheus_replica) (
            port:ib_problem:held{problem=~"down|no_subnet_manager"}
            or ib_state_id < 4 unless on (cluster, instance, device, port) ib_physical_state_id == 3
            unless on (cluster, instance, device, port) ib_port_transient
            and on (cluster, instance, device, port) (
              max_over_time(ib_state_id[1h]) >= 4
              or last_over_time(ALERTS{alertname="IBLinkDown", alertstate="firing"}[1d])
            )
            or ALERTS{alertname="IBLinkDown", alertstate="firing"} unless on (cluster, instance) ib_devices
            and on (cluster, instance) last_over_time(ib_devices[1h])
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is not active."
          # Generated from down no_subnet_manager
          description: "The link is down, and has been up before. Drain the node, and check the cable and the switch port. Or: The link is up, but no subnet manager has configured it. Check that a subnet manager runs on this fabric, and see its log."
          jobs: &jobs_on_the_link >-
            {{ range $at, $job := printf "group by (job_id) (last_over_time(ib_job_port_info{cluster=%q, instance=%q, device=%q, port=%q}[5m]))" $labels.cluster $labels.instance $labels.device $labels.port | query | sortByLabel "job_id" }}
            {{- if lt $at 10 }}{{ if $at }}, {{ end }}{{ $job.Labels.job_id }}{{ else if eq $at 10 }} and more{{ end }}
            {{- else }}none{{ end }}

      - alert: IBLinkFlapping
        expr: port:ib_problem:held{problem="flapping"}
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} keeps going down."
          # Generated from flapping
          description: "The link went down three times in 15 minutes. Drain the node, and reseat or replace the cable."
          jobs: *jobs_on_the_link

      - alert: IBLinkDegraded
        # Fewer lanes than it supports count only where most nodes have them all, on the same device of the same model.
        expr: |
          max without (problem) (
            port:ib_problem:held{problem=~"below_capability|below_siblings|bond_degraded"}
            or port:ib_problem:held{problem="below_supported"} and on (cluster, instance, device) (
              last_over_time(ib_info[2m]) and on (cluster, board_id, device) (
                count by (cluster, board_id, device) (
                  last_over_time(ib_info[2m]) and on (cluster, instance, device) port:ib_problem:held{problem="below_supported"}
                ) < 0.5 * count by (cluster, board_id, device) (
                  last_over_time(ib_info[2m]) and on (cluster, instance, device) last_over_time(ib_state_id[2m]) >= 4
                )
              )
            )
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is slower than it should be."
          # Generated from below_capability below_siblings below_supported bond_degraded
          description: "The link is slower than it has been, or runs on one lane. Reseat the cable, and check the switch port's width and speed. Or: The link has fewer lanes than the others of the same model and fabric on this node. Reseat the cable, and check the switch port's width and speed. Or: The link has fewer lanes than the port can run. A split cable allows no more. Compare it with a like node. If that is faster, reseat the cable and check the switch port. Or: One of the bond's links is down. Find the member in /proc/net/bonding, and check its cable and switch port."
          jobs: *jobs_on_the_link

      - alert: IBPcieLimited
        expr: port:ib_problem:held{problem="pcie_limited"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is held back by PCIe."
          # Generated from pcie_limited
          description: "The adapter's PCIe link cannot carry the port's rate. Reseat the card, or move it to a wider slot."
          jobs: *jobs_on_the_link

      - alert: IBLinkErrors
        expr: port:ib_problem:held{problem="errors"}
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} keeps counting errors."
          # Generated from errors
          description: "Error counters rose twice, or by ten, in five minutes. Clean or replace the cable and its transceivers."
          jobs: *jobs_on_the_link

      - alert: IBRemoteErrors
        expr: port:ib_problem:held{problem="remote_errors"}
        for: 10m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} gets packets that an earlier hop spoilt."
          # Generated from remote_errors
          description: "Packets keep arriving that an earlier hop has marked as bad. That is no fault of this cable. Find the link further away whose receive errors rise, with ibqueryerrors."
          jobs: *jobs_on_the_link

      - alert: IBLinkCongested
        expr: port:ib_problem:held{problem="congestion"}
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is congested."
          # Generated from congestion
          description: "The port spends a tenth of its effort waiting for credit, paused or told to slow down. Look for an oversubscribed uplink, or a slow link at the receiving end."
          jobs: *jobs_on_the_link

      - alert: IBPfcStorm
        # Paused half the time; or, where the driver counts no time, a flood of pause frames.
        expr: |
          max without (priority, replica, prometheus_replica) (
            rate(ib_priority_transmitted_pause_seconds_total[5m]) > 0.5
            or rate(ib_priority_received_pause_seconds_total[5m]) > 0.5
            or rate(ib_ethernet_transmitted_pause_seconds_total[5m]) > 0.5
            or rate(ib_ethernet_received_pause_seconds_total[5m]) > 0.5
            or (rate(ib_priority_received_pause_frames_total[5m]) > 50000 unless ib_priority_received_pause_seconds_total)
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} is in a PFC storm."
          description: Flow control keeps the link, or one of its priorities, paused for most of the time.
          jobs: *jobs_on_the_link

      - alert: IBCounterSaturated
        # The counters that are left out fill up on a healthy link: that of waits within hours.
        expr: |
          count without (counter) (
            max without (replica, prometheus_replica) (last_over_time(ib_port_saturated{
              counter!~"port_xmit_wait|PortVLXmitWait.*|.*[dD]iscard.*|VL15_dropped|.*_(constraint|relay|physical)_errors"
            }[2m]))
          )
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.device }}/{{ $labels.port }} on {{ $labels.instance }} has counters that can count no higher."
          description: "{{ $value }} counter(s) are stuck at their ceiling, so new errors or traffic go unseen."

      - alert: IBAdapterLost
        # The second part catches, for an hour, an adapter that did not come back with a reboot. A device that is
        # still there, but is no longer counted, is not lost.
        expr: |
          max without (replica, prometheus_replica) (
            count without (device) (last_over_time(ib_device_lost[1m]))
            or max_over_time(ib_devices[1h]) - last_over_time(ib_devices[1m]) > 0
            unless on (cluster, instance)
            count by (cluster, instance) (group by (cluster, instance, device) (last_over_time(ib_info[2m])))
            == count by (cluster, instance) (group by (cluster, instance, device) (last_over_time(ib_info[1h])))
          )
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has lost an adapter."
          description: "{{ $value }} RDMA device(s) that were there have gone."

  - name: ibexporter-exporter-alerts
    rules:
      - alert: IBExporterDown
        expr: max without (replica, prometheus_replica) (up{job=~".*ibexporter.*"}) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} does not answer.
          description: Nothing is known of that node's links and jobs.

      - alert: IBExporterStale
        # By whether the timestamp changes, so that a wrong clock on the node does not matter.
        expr: |
          max without (source, device, replica, prometheus_replica) (
            last_over_time(ibexporter_source_stale[1m]) == 1
            or (changes(ibexporter_sample_timestamp_seconds[3m]) == 0 and last_over_time(ibexporter_sample_timestamp_seconds[1m]))
          )
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} is stuck on a read.
          description: A device or a job's processes have not answered for 5 minutes.

      - alert: IBExporterBlind
        expr: |
          count without (source, device, job_id, reason, scheduler, replica, prometheus_replica) (
            (last_over_time(ibexporter_source_success[2m]) == 0 unless last_over_time(ibexporter_source_stale[2m]) == 1)
            or last_over_time(ib_job_unknown_reason{reason=~"no_permission|inspector_unreachable|processes_hidden|sockets_unreadable"}[1m])
            or last_over_time(ibexporter_unrecognised_processes[1m]) > 0
          )
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: ibexporter on {{ $labels.instance }} cannot see all that it needs.
          description: A fallback there could go unnoticed. `ibexporter doctor` on the node says what is missing.

      - alert: IBExporterMissing
        # No target at all, or none left in a cluster that had some in the last day.
        expr: |
          absent(ib_devices)
          or group by (cluster) (last_over_time(cluster:ib_rules:time[1d])) unless on (cluster) ib_devices
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Prometheus gets nothing from any ibexporter{{ with $labels.cluster }} of {{ . }}{{ end }}.
          description: No fallback or link fault can be seen. Check the scrape configuration and service discovery.

      - alert: IBRecordingRulesMissing
        expr: |
          group by (cluster) (ib_devices) unless on (cluster) cluster:ib_rules:time
          or group by (cluster) (ib_job_record_info) unless on (cluster) life:ib_job:info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The recording rules of ibexporter are not loaded, or fail.
          description: Jobs are not being recorded for `ibexporter report`, `ibexporter jobs` and the dashboards.
