# promtool test rules alerts.test.yml
# In each test, cluster or instance "bad" must fire, and the others must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 15s
tests:
  - name: IBJobTcpFallback
    interval: 15s
    input_series:
      # Job 1 falls back on two of its nodes, for different causes. The other cluster has a healthy job 1.
      - {series: 'ib_job_transport{cluster="bad",instance="n1",job_id="1",verdict="tcp_fallback"}', values: 1x8 stale}
      - {series: 'ib_job_transport{cluster="bad",instance="n2",job_id="1",verdict="tcp_fallback"}', values: 1x8 stale}
      - {series: 'ib_job_transport{cluster="bad",instance="n3",job_id="1",verdict="rdma"}', values: 1x8 stale}
      - {series: 'ib_job_main_cause{cluster="bad",instance="n1",job_id="1",cause="undetermined",actor="operator"}', values: 35x8 stale}
      - {series: 'ib_job_main_cause{cluster="bad",instance="n2",job_id="1",cause="nccl_ib_disabled",actor="user"}', values: 5x8 stale}
      - {series: 'ib_job_info{cluster="bad",instance="n1",job_id="1",partition="gpu",user="user1",array_id="9_2"}', values: 1x8 stale}
      - {series: 'ib_cause_info{cluster="bad",instance="n2",cause="nccl_ib_disabled",summary="It is off.",fix="Turn it on."}', values: 1x8 stale}
      - {series: 'ib_job_transport{cluster="good",instance="m1",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{cluster="good",instance="m1",job_id="2",verdict="tcp_by_design"}', values: 1x20}
      - {series: 'ib_job_main_cause{cluster="good",instance="m1",job_id="2",cause="gloo_backend",actor="user"}', values: 9x20}
    alert_rule_test:
      - {alertname: IBJobTcpFallback, eval_time: 0s}
      - alertname: IBJobTcpFallback
        eval_time: 30s
        exp_alerts:
          - exp_labels: {cluster: bad, job_id: "1", submission: "9", cause: nccl_ib_disabled, actor: user, severity: warning}
            exp_annotations:
              summary: Job 1 has fallen back to TCP.
              description: >-
                It talks over TCP, not RDMA, on 2 node(s). Array task: 9_2. Partition: gpu. User: user1.
                Cause: nccl_ib_disabled, on n2. It is off. Fix: Turn it on.
                For more, run `ibexporter report 1`.
              runbook_url: file:///usr/share/doc/ibexporter/runbooks.md#ibjobtcpfallback
              dashboard_url: http://localhost:3000/d/ibexporter-job?var-cluster=bad&var-job=1
      - {alertname: IBJobTcpFallback, eval_time: 3m}

  - name: IBJobTcpFallback across a failed scrape, two replicas and a change of labels
    interval: 15s
    input_series:
      - {series: 'ib_devices{instance="n1",replica="a"}', values: 1x3 stale _ 1x20}
      - {series: 'ib_devices{instance="n1",replica="b"}', values: 1x3 stale _ 1x20}
      - {series: 'ib_job_transport{instance="n1",replica="a",job_id="1",verdict="tcp_fallback"}', values: 1x3 stale _ 1x4 stale}
      - {series: 'ib_job_transport{instance="n1",replica="b",job_id="1",verdict="tcp_fallback"}', values: 1x3 stale _ 1x4 stale}
      - {series: 'ib_job_main_cause{instance="n1",replica="a",job_id="1",cause="undetermined",actor="operator"}', values: 35x3 stale _ 35x4 stale}
      - {series: 'ib_job_main_cause{instance="n1",replica="b",job_id="1",cause="undetermined",actor="operator"}', values: 35x3 stale _ 35x4 stale}
      - {series: 'ib_job_info{instance="n1",replica="a",job_id="1"}', values: 1x2 stale}
      - {series: 'ib_job_info{instance="n1",replica="b",job_id="1",user="user1"}', values: 1x3 stale _ 1x4 stale}
    promql_expr_test:
      - expr: count by (submission) (count_over_time(ALERTS{alertname="IBJobTcpFallback",alertstate="firing"}[1h]) == 10)
        eval_time: 4m
        exp_samples: [{labels: '{submission="1"}', value: 1}]

  - name: IBJobTcpFallback on a node that stays away
    interval: 15s
    input_series:
      - {series: 'ib_devices{instance="n1"}', values: 1x3 stale}
      - {series: 'ib_job_transport{instance="n1",job_id="1",verdict="tcp_fallback"}', values: 1x3 stale}
    alert_rule_test:
      - {alertname: IBJobTcpFallback, eval_time: 4m}

  - name: IBJobStalled on most nodes or beside a sick link, and not on one idle node of three
    interval: 1m
    input_series:
      - {series: 'ib_job_finding{instance="n1",job_id="1",finding="stalled"}', values: 1x15}
      - {series: 'ib_job_finding{instance="n1",job_id="2",finding="stalled"}', values: 1x15}
      - {series: 'ib_job_info{instance="n2",job_id="2"}', values: 1x15}
      - {series: 'ib_job_info{instance="n3",job_id="2"}', values: 1x15}
      - {series: 'ib_job_finding{instance="n1",job_id="3",finding="stalled"}', values: 1x15}
      - {series: 'ib_job_finding{instance="n1",job_id="3",finding="sick_link"}', values: 1x15}
      - {series: 'ib_job_info{instance="n2",job_id="3"}', values: 1x15}
    promql_expr_test:
      - expr: count by (job_id) (ALERTS{alertname="IBJobStalled",alertstate="firing"})
        eval_time: 12m
        exp_samples: [{labels: '{job_id="1"}', value: 1}, {labels: '{job_id="3"}', value: 1}]

  - name: IBJobMixedTransport
    interval: 1m
    input_series:
      - {series: 'ib_job_transport{cluster="bad",instance="n1",job_id="1",verdict="mixed"}', values: 1x20}
      - {series: 'ib_job_transport{cluster="bad",instance="n2",job_id="1",verdict="mixed"}', values: 1x20}
      - {series: 'ib_job_transport{cluster="brief",instance="n1",job_id="1",verdict="mixed"}', values: 1x5 stale}
      - {series: 'ib_job_transport{cluster="worse",instance="n1",job_id="1",verdict="mixed"}', values: 1x20}
      - {series: 'ib_job_transport{cluster="worse",instance="n2",job_id="1",verdict="tcp_fallback"}', values: 1x20}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="IBJobMixedTransport",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{cluster="bad"}', value: 1}]

  - name: IBJobOddNode
    interval: 1m
    input_series:
      - {series: 'ib_job_transport{instance="n1",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="n2",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="n3",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="sharing",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="bad",job_id="1",verdict="idle"}', values: 1x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n1",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n2",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n3",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_unattributed_transmitted_bytes_total{instance="sharing",reason="shared"}', values: 0+60000000000x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBJobOddNode",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBJobOddRail
    interval: 1m
    input_series:
      - {series: 'ib_job_transport{instance="n1",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="n2",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_transport{instance="bad",job_id="1",verdict="rdma"}', values: 1x20}
      - {series: 'ib_job_port_info{instance="bad",job_id="1",device="a"}', values: 1x20}
      - {series: 'ib_job_port_info{instance="bad",job_id="1",device="b"}', values: 1x20}
      - {series: 'ib_job_port_info{instance="bad",job_id="1",device="unused"}', values: 1x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n1",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n1",job_id="1",device="b"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n2",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n2",job_id="1",device="b"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="bad",job_id="1",device="a"}', values: 0+60000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="bad",job_id="1",device="b"}', values: 0+600000000x20}
      # Node n2 writes little of the checkpoints.
      - {series: 'ib_job_port_info{instance="n2",job_id="1",device="a"}', values: 1x20}
      - {series: 'ib_job_port_info{instance="n2",job_id="1",device="storage"}', values: 1x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n1",job_id="1",device="storage"}', values: 0+6000000000x20}
      - {series: 'ib_job_rdma_transmitted_bytes_total{instance="n2",job_id="1",device="storage"}', values: 0+60000x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBJobOddRail",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBJobBadPKey
    interval: 1m
    input_series:
      - {series: 'ib_job_request_fault{cluster="bad",instance="n1",job_id="1",fault="pkey_absent"}', values: 1x5}
      - {series: 'ib_job_request_fault{cluster="bad",instance="n2",job_id="1",fault="pkey_absent"}', values: 1x5}
      - {series: 'ib_job_request_fault{cluster="other",instance="n1",job_id="1",fault="variable_ignored"}', values: 1x5}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="IBJobBadPKey",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{cluster="bad"}', value: 1}]

  - name: IBLinkDown
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="down"}', values: 1x5}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="down"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="errors"}', values: 1x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkDown",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkDown names its jobs, across a failed scrape and two replicas
    interval: 15s
    input_series:
      - {series: 'ib_devices{instance="n1"}', values: 1x5 stale 1x20}
      - {series: 'ib_port_problem{instance="n1",replica="a",device="d",port="1",problem="down"}', values: 1x5 stale 1x20}
      - {series: 'ib_port_problem{instance="n1",replica="b",device="d",port="1",problem="down"}', values: 1x5 stale 1x20}
      - {series: 'ib_job_port_info{instance="n1",job_id="7",device="d",port="1"}', values: 1x2 stale}
      - {series: 'ib_job_port_info{instance="n1",job_id="8",device="d",port="1"}', values: 1x20}
      - {series: 'ib_job_port_info{instance="n1",job_id="9",device="other",port="1"}', values: 1x20}
    alert_rule_test:
      - alertname: IBLinkDown
        eval_time: 2m15s
        exp_alerts:
          - exp_labels: {instance: n1, device: d, port: "1", severity: critical}
            exp_annotations:
              summary: d/1 on n1 is not active.
              description: >-
                The link is down, and has been up before. Drain the node, and check the cable and the switch port.
                Or: The link is up, but no subnet manager has configured it.
                Check that a subnet manager runs on this fabric, and see its log.
              jobs: 7, 8

  - name: IBLinkDown stays through a reboot that zeroes the counters
    interval: 1m
    input_series:
      - {series: 'ib_devices{instance="bad"}', values: 1x5 stale _x19 1x200}
      - {series: 'ib_state_id{instance="bad",device="d",port="1"}', values: 1x5 stale _x19 1x150 4x50}
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="down"}', values: 1x5 stale}
      - {series: 'ib_devices{instance="pulled"}', values: 1x5 stale _x9 1x200}
      - {series: 'ib_state_id{instance="pulled",device="d",port="1"}', values: 4x5 stale _x9 1x200}
      - {series: 'ib_devices{instance="healthy"}', values: 1x5 stale _x9 1x200}
      - {series: 'ib_state_id{instance="healthy",device="d",port="1"}', values: 4x5 stale _x9 1 4x200}
      - {series: 'ib_state_id{instance="healthy",device="uncabled",port="1"}', values: 1x5 stale _x9 1x200}
      - {series: 'ib_state_id{instance="healthy",device="retired",port="1"}', values: 4x5 stale _x9 1x200}
      - {series: 'ib_physical_state_id{instance="healthy",device="retired",port="1"}', values: 5x5 stale _x9 3x200}
    promql_expr_test:
      - expr: count by (instance) (min_over_time((ALERTS{alertname="IBLinkDown",alertstate="firing"} ^ 0)[160m:15s]))
        eval_time: 170m
        exp_samples: [{labels: '{instance="bad"}', value: 1}, {labels: '{instance="pulled"}', value: 1}]
      - expr: sum(count_over_time(ALERTS{alertname="IBLinkDown",alertstate="firing",instance="bad"}[160m])) >= bool 640
        eval_time: 170m
        exp_samples: [{labels: '{}', value: 1}]
      - expr: count by (instance) (ALERTS{alertname="IBLinkDown"})
        eval_time: 180m
        exp_samples: [{labels: '{instance="pulled"}', value: 1}]

  - name: IBLinkDown for a physical port, and not for its virtual functions
    interval: 1m
    input_series:
      - {series: 'ib_state_id{instance="bad",device="pf",port="1"}', values: 4x2 1x8}
      - {series: 'ib_port_problem{instance="bad",device="pf",port="1",problem="down"}', values: _x3 1x8}
      - {series: 'ib_state_id{instance="bad",device="vf",port="1"}', values: 4x2 1x8}
      - {series: 'ib_port_problem{instance="bad",device="vf",port="1",problem="down"}', values: _x3 1x8}
      - {series: 'ib_port_transient{instance="bad",device="vf",port="1"}', values: 1x11}
      - {series: 'ib_state_id{instance="released",device="vf",port="1"}', values: 4x2 1x8}
      - {series: 'ib_physical_state_id{instance="released",device="vf",port="1"}', values: 5x2 2x8}
      - {series: 'ib_port_transient{instance="released",device="vf",port="1"}', values: 1x11}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkDown",alertstate="firing"})
        eval_time: 8m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkFlapping
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="flapping"}', values: 1x5}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="flapping"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="down"}', values: 1x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkFlapping",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkDegraded
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="below_capability"}', values: 1x15}
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="below_siblings"}', values: 1x15}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="below_capability"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="pcie_limited"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkDegraded",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkDegraded below what it supports, unless most of its model are
    interval: 1m
    input_series:
      - {series: 'ib_info{instance="bad",device="d",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="bad",device="d",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="below_supported"}', values: 1x15}
      - {series: 'ib_info{instance="fast1",device="d",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="fast1",device="d",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="fast2",device="d",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="fast2",device="d",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="split1",device="d",board_id="B"}', values: 1x15}
      - {series: 'ib_state_id{instance="split1",device="d",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="split1",device="d",port="1",problem="below_supported"}', values: 1x15}
      - {series: 'ib_info{instance="split2",device="d",board_id="B"}', values: 1x15}
      - {series: 'ib_state_id{instance="split2",device="d",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="split2",device="d",port="1",problem="below_supported"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkDegraded",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkDegraded for a rail, and not for storage ports of the same model or a port with no like
    interval: 1m
    input_series:
      - {series: 'ib_info{instance="n1",device="rail0",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n1",device="rail0",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="n1",device="rail1",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n1",device="rail1",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="n1",device="storage",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n1",device="storage",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="n1",device="storage",port="1",problem="below_supported"}', values: 1x15}
      - {series: 'ib_info{instance="n2",device="rail0",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n2",device="rail0",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="n2",device="rail1",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n2",device="rail1",port="1"}', values: 4x15}
      - {series: 'ib_info{instance="n2",device="storage",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="n2",device="storage",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="n2",device="storage",port="1",problem="below_supported"}', values: 1x15}
      - {series: 'ib_info{instance="bad",device="rail0",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="bad",device="rail0",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="bad",device="rail0",port="1",problem="below_supported"}', values: 1x15}
      - {series: 'ib_info{instance="alone",device="other",board_id="A"}', values: 1x15}
      - {series: 'ib_state_id{instance="alone",device="other",port="1"}', values: 4x15}
      - {series: 'ib_port_problem{instance="alone",device="other",port="1",problem="below_supported"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkDegraded",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBPcieLimited
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="pcie_limited"}', values: 1x15}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="pcie_limited"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="below_siblings"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBPcieLimited",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkErrors
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="errors"}', values: 1x15}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="errors"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="congestion"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkErrors",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBRemoteErrors
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="remote_errors"}', values: 1x15}
      - {series: 'ib_port_transient{instance="bad",device="d",port="1"}', values: 1x15}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="remote_errors"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="errors"}', values: 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBRemoteErrors",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBLinkCongested
    interval: 1m
    input_series:
      - {series: 'ib_port_problem{instance="bad",device="d",port="1",problem="congestion"}', values: 1x35}
      - {series: 'ib_port_problem{instance="brief",device="d",port="1",problem="congestion"}', values: 1 stale}
      - {series: 'ib_port_problem{instance="other",device="d",port="1",problem="errors"}', values: 1x35}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBLinkCongested",alertstate="firing"})
        eval_time: 31m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBPfcStorm
    interval: 1m
    input_series:
      - {series: 'ib_priority_received_pause_seconds_total{instance="bad",priority="3"}', values: 0+50x15}
      - {series: 'ib_priority_transmitted_pause_seconds_total{instance="bad",priority="3"}', values: 0+40x15}
      - {series: 'ib_priority_received_pause_seconds_total{instance="mild",priority="3"}', values: 0+3x15}
      - {series: 'ib_priority_received_pause_frames_total{instance="mild",priority="3"}', values: 0+6000000x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBPfcStorm",alertstate="firing"})
        eval_time: 10m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBCounterSaturated
    interval: 1m
    input_series:
      - {series: 'ib_port_saturated{instance="bad",counter="port_xmit_data"}', values: 1x20}
      - {series: 'ib_port_saturated{instance="bad",counter="port_rcv_data"}', values: 1x20}
      - {series: 'ib_port_saturated{instance="busy",counter="port_xmit_wait"}', values: 1x20}
      - {series: 'ib_port_saturated{instance="busy",counter="port_xmit_discards"}', values: 1x20}
      - {series: 'ib_port_saturated{instance="downstream",counter="port_rcv_remote_physical_errors"}', values: 1x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBCounterSaturated",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBAdapterLost
    interval: 1m
    input_series:
      - {series: 'ib_device_lost{instance="bad",device="a"}', values: 1x5}
      - {series: 'ib_device_lost{instance="reloaded",device="a"}', values: 1 stale}
      - {series: 'ib_devices{instance="ethernet"}', values: 0x5}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBAdapterLost",alertstate="firing"})
        eval_time: 3m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBAdapterLost across a reboot
    interval: 1m
    input_series:
      - {series: 'ib_devices{instance="bad"}', values: 8x30 7x15}
      - {series: 'ib_devices{instance="steady"}', values: 8x45}
      - {series: 'ib_devices{instance="grown"}', values: 7x30 8x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBAdapterLost",alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBAdapterLost when a device has gone, and not when one is no longer counted or a virtual function goes
    interval: 1m
    input_series:
      - {series: 'ib_devices{instance="bad"}', values: 2x30 1x15}
      - {series: 'ib_info{instance="bad",device="a",board_id="A"}', values: 1x45}
      - {series: 'ib_info{instance="bad",device="b",board_id="A"}', values: 1x30 stale}
      - {series: 'ib_devices{instance="upgraded"}', values: 2x30 1x15}
      - {series: 'ib_info{instance="upgraded",device="a",board_id="A"}', values: 1x45}
      - {series: 'ib_info{instance="upgraded",device="management",board_id="A"}', values: 1x45}
      - {series: 'ib_devices{instance="guest"}', values: 1x45}
      - {series: 'ib_info{instance="guest",device="a",board_id="A"}', values: 1x45}
      - {series: 'ib_info{instance="guest",device="vf",board_id="A"}', values: 1x30 stale}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBAdapterLost",alertstate="firing"})
        eval_time: 40m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterDown
    interval: 1m
    input_series:
      - {series: 'up{job="ibexporter",instance="bad"}', values: 0x10}
      - {series: 'up{job="ibexporter",instance="restarted"}', values: 1 0 1x8}
      - {series: 'up{job="node",instance="other"}', values: 0x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBExporterDown",alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterStale
    interval: 1m
    input_series:
      - {series: 'ibexporter_source_stale{instance="bad",source="device",device="a"}', values: 1x10}
      - {series: 'ibexporter_source_stale{instance="good",source="jobs"}', values: 0x10}
      - {series: 'ibexporter_sample_timestamp_seconds{instance="good"}', values: 0+60x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBExporterStale",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterStale when sampling stops
    interval: 1m
    input_series:
      - {series: 'ibexporter_sample_timestamp_seconds{instance="bad"}', values: 5x10}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBExporterStale",alertstate="firing"})
        eval_time: 7m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterBlind
    interval: 1m
    input_series:
      - {series: 'ib_job_unknown_reason{instance="bad",job_id="1",reason="no_permission"}', values: 1x20}
      - {series: 'ibexporter_unrecognised_processes{instance="bad",scheduler="pbs"}', values: 3x20}
      - {series: 'ib_job_unknown_reason{instance="shared",job_id="1",reason="traffic_unattributable"}', values: 1x20}
      - {series: 'ibexporter_source_success{instance="good",source="jobs"}', values: 1x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBExporterBlind",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterBlind when the pod watch fails
    interval: 1m
    input_series:
      - {series: 'ibexporter_source_success{instance="bad",source="pods"}', values: 0x20}
      - {series: 'ibexporter_source_stale{instance="bad",source="pods"}', values: 0x20}
      - {series: 'ibexporter_source_success{instance="brief",source="pods"}', values: 0x5 1x15}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertname="IBExporterBlind",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{instance="bad"}', value: 1}]

  - name: IBExporterMissing
    interval: 1m
    input_series:
      - {series: 'ib_devices{cluster="bad",instance="n1"}', values: 1x3 stale}
      - {series: 'cluster:ib_rules:time{cluster="bad"}', values: 1x3 stale}
      - {series: 'ib_devices{cluster="good",instance="n1"}', values: 1x20}
      - {series: 'cluster:ib_rules:time{cluster="good"}', values: 1x20}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="IBExporterMissing",alertstate="firing"})
        eval_time: 16m
        exp_samples: [{labels: '{cluster="bad"}', value: 1}]

  - name: IBRecordingRulesMissing
    interval: 1m
    input_series:
      - {series: 'ib_devices{cluster="bad",instance="n1"}', values: 1x20}
      - {series: 'ib_devices{cluster="good",instance="n1"}', values: 1x20}
      - {series: 'cluster:ib_rules:time{cluster="good"}', values: 1x20}
    promql_expr_test:
      - expr: count by (cluster) (ALERTS{alertname="IBRecordingRulesMissing",alertstate="firing"})
        eval_time: 11m
        exp_samples: [{labels: '{cluster="bad"}', value: 1}]
