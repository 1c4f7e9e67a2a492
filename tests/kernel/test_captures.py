"""Public trees captured on real hardware."""

import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.node import Node

SENT, RECEIVED = "ib_port_data_transmitted_bytes_total", "ib_port_data_received_bytes_total"
NAMES = (
    *("gpud-h100", "hwloc-qib-saturated", "procfs", "node-exporter", "rdma-exporter-efa", "rdma-exporter-vf"),
    *("cgroup-exporter-slurm-v2", "cgroup-exporter-slurm-torque-v1"),
)


def raw(tree, device, port, name):
    return int((tree.sys / f"class/infiniband/{device}/ports/{port}/counters/{name}").read_text())


@pytest.mark.needs("promtool")
@pytest.mark.parametrize("name", NAMES)
def test_promtool_finds_nothing_wrong(capture, name):
    node = Node(capture(name))
    node.tick(times=2)
    result = subprocess.run(["promtool", "check", "metrics"], input=node.encode(), capture_output=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


def test_h100(capture):
    tree = capture("gpud-h100")
    metrics = Node(tree).tick()
    assert len(metrics.find(SENT)) == len(metrics.find(RECEIVED)) == 9
    assert metrics.value(SENT, device="mlx5_bond_0") == 4 * raw(tree, "mlx5_bond_0", 1, "port_xmit_data")
    assert metrics.labels("ib_port_saturated", "device", counter="link_downed") == {"mlx5_1"}
    assert not metrics.find("ib_port_problem")


def test_a_saturated_qib_is_never_idle(capture):
    metrics = Node(capture("hwloc-qib-saturated")).tick(times=3)
    assert metrics.value("ib_state_id", device="qib0") == 4
    assert {"port_xmit_data", "port_rcv_data"} <= metrics.labels("ib_port_saturated", "counter")
    assert metrics.value("ib_port_feature", feature="bytes", status="saturated") == 1
    assert not [
        s
        for s in metrics.samples
        if any(word in s.name for word in ("_data_", "peak", "utilisation", "port_packets"))
        and s.name != "ib_data_rate_bytes_per_second"
    ]


def test_omni_path_counts_flits(capture):
    tree = capture("procfs")
    metrics = Node(tree).tick()
    for device, port, unit in (("hfi1_0", 1, 8), ("mlx4_0", 1, 4), ("mlx4_0", 2, 4), ("mlx5_0", 1, 4)):
        assert metrics.value(SENT, device=device, port=str(port)) == unit * raw(
            tree, device, port, "port_xmit_data"
        )
    assert metrics.labels("ib_port_problem", "device", problem="below_capability") == {"mlx5_0"}


def test_values_equal_node_exporters(capture):
    tree = capture("node-exporter")
    metrics = Node(tree).tick()
    wider = {
        "legacy_data_received_bytes": "port_data_received_bytes",
        "legacy_data_transmitted_bytes": "port_data_transmitted_bytes",
        "legacy_packets": "port_packets",
        "legacy_": "",
    }
    samples = [
        s
        for f in text_string_to_metric_families((tree.root / "expected.prom").read_text())
        for s in f.samples
    ]
    expected = {}
    for sample in sorted(samples, key=lambda sample: "legacy" in sample.name):
        name = sample.name.replace("node_infiniband_", "ib_")
        for old, new in wider.items():
            name = name.replace(old, new)
        expected[name, frozenset(sample.labels.items())] = sample.value
    assert len(expected) > 30
    assert {key: metrics.value(key[0], **dict(key[1])) for key in expected} == expected
    assert not [
        s
        for s in metrics.samples
        if s.labels.get("device") == "i40iw0" and s.name.startswith("ib_") and "total" in s.name
    ]


def test_efa(capture):
    metrics = Node(capture("rdma-exporter-efa")).tick()
    assert (metrics.value(SENT), metrics.value(RECEIVED)) == (456, 123)


def test_physical_and_virtual_function(capture):
    metrics = Node(capture("rdma-exporter-vf")).tick()
    assert {s.labels["device"]: s.value for s in metrics.find(RECEIVED)} == {"mlx5_0": 800, "mlx5_4": 4936}
    assert metrics.total("ib_rate_bytes_per_second") == 2 * 50e9


@pytest.mark.parametrize(
    ("name", "jobs"),
    [
        ("cgroup-exporter-slurm-v2", {"4": "slurm"}),
        ("cgroup-exporter-slurm-torque-v1", {"10": "slurm", "11": "slurm", "1182724.batch": "torque"}),
    ],
)
def test_jobs(capture, name, jobs):
    metrics = Node(capture(name)).tick()
    assert {s.labels["job_id"]: s.labels["scheduler"] for s in metrics.find("ib_job_info")} == jobs
