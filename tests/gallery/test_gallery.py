"""Healthy nodes raise nothing in a day of ordinary work, and with one fault they raise exactly that."""

import pytest

from tests.gallery import alerts
from tests.gallery.nodes import DAY_MINUTES, FAULT_MINUTES, NODES, live

# The alerts, the findings, and the start of each of doctor's complaints.
RAISED = {
    "HgxH100": (
        {"IBLinkDegraded mlx5_2"},
        {"sick_link"},
        ["mlx5_2/1: The link has fewer lanes", "mlx5_2/1: The link is slower"],
    ),
    "HgxB200": ({"IBJobStalled"}, {"stalled"}, []),
    "CloudGuest": ({"IBLinkDown mlx5_ib2"}, set(), ["mlx5_ib2/1: The link"]),
    "Efa": ({"IBJobTcpFallback"}, set(), []),
    "Kubernetes": ({"IBAdapterLost"}, set(), []),
    "CpuWithLustre": (
        {"IBLinkErrors mlx5_0"},
        {"sick_link"},
        ["mlx5_0/1: Error counters rose", "mlx5_0/1 has counted"],
    ),
}


def run_all(directories, story, minutes):
    nodes = {name: kind(directories.mktemp(name)) for name, kind in NODES.items()}
    for node in nodes.values():
        live(node, getattr(node, story), minutes)
    return nodes


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return run_all(tmp_path_factory, "day", DAY_MINUTES)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run_all(tmp_path_factory, "fault", FAULT_MINUTES)


@pytest.mark.parametrize("name", NODES)
def test_a_healthy_day_has_no_finding_and_a_clean_doctor(healthy, name):
    node = healthy[name]
    assert (node.findings, node.complaints) == ({}, {})
    # Silence proves something only if the jobs were seen and judged.
    assert {job for job, verdicts in node.verdicts.items() if "rdma" in verdicts} == node.senders != set()
    assert set().union(*node.verdicts.values()) <= {"idle", "rdma", "unknown"}


@pytest.mark.needs("promtool")
def test_a_healthy_day_fires_no_alert(healthy, tmp_path):
    assert alerts.fired(healthy, tmp_path) == {name: set() for name in NODES}


@pytest.mark.parametrize("name", NODES)
def test_a_fault_gives_only_its_findings_and_complaints(faulty, name):
    _, findings, complaints = RAISED[name]
    node = faulty[name]
    assert set(node.findings) == findings
    assert len(node.complaints) == len(complaints), node.complaints
    assert all(map(str.startswith, node.complaints, complaints)), node.complaints


@pytest.mark.needs("promtool")
def test_a_fault_fires_only_its_alert(faulty, tmp_path):
    assert alerts.fired(faulty, tmp_path) == {name: raised[0] for name, raised in RAISED.items()}
