"""What a job's processes are doing tells a hang from a job that has good reason to be silent."""

import pytest
from msgspec.structs import replace

from ibexporter.model.hardware import DOWN
from tests.analysis.test_findings import ever, found
from tests.support.simulation import GB, KERNEL, Node

REASONS = {
    "a checkpoint": {"io_rate": GB},
    "no requests": {"state": "S"},
    "stopped": {"state": "T"},
    "frozen in cgroup v2": {"state": "S", "is_frozen": True},
    "frozen in cgroup v1": {"state": "D", "is_frozen": True},
}


def gone_quiet(node, **doing):
    flow = node.flow("A", 10 * GB)
    node.run(60)
    flow.sends = flow.receives = 0
    vars(node.jobs["A"]).update(doing)
    return flow


def spin(node):
    vars(node.jobs["A"]).update(state="R", is_frozen=False, io_rate=0)


@pytest.mark.parametrize("reason", REASONS)
def test_silence_is_a_stall_only_once_the_ranks_spin(reason):
    node = Node()
    node.flow("B", 0)
    gone_quiet(node, **REASONS[reason])
    assert not ever(node, 300)
    spin(node)
    assert not ever(node, 60)
    assert ever(node, 90) == {"stalled"}


def test_ranks_that_are_blocked_in_the_kernel_are_stalled():
    node = Node()
    gone_quiet(node, state="D")
    assert ever(node, 120) == {"stalled"}


def test_a_checkpoint_goes_to_a_separate_storage_port():
    node = Node(rails=2)
    storage = node.flow(KERNEL, 0, rail=1)
    gone_quiet(node)
    storage.sends = 5 * GB
    assert not ever(node, 300)


def test_another_jobs_checkpoint_on_the_storage_port_hides_no_stall():
    node = Node(rails=2)
    node.job("B").io_rate = 5 * GB
    node.flow(KERNEL, 5 * GB, 0, rail=1)
    gone_quiet(node)
    assert ever(node, 120) == {"stalled"}


def test_an_inference_server_spins_between_requests():
    node = Node()
    job = node.job("A", "nccl")
    job.reading = replace(job.reading, processes=(replace(job.reading.processes[0], name="VLLM::Worker_TP"),))
    gone_quiet(node)
    assert not ever(node, 300)


def test_a_long_suspension_hides_no_later_hang():
    node = Node()
    flow = gone_quiet(node, state="T")
    node.run(600)
    spin(node)
    flow.sends = flow.receives = 10 * GB
    assert "stalled" in found(node.run(30).rest(300))


@pytest.mark.parametrize(("state", "findings"), [("S", {"stalled", "sick_link"}), ("T", {"sick_link"})])
def test_a_failed_link_stalls_sleeping_ranks_but_not_suspended_ones(state, findings):
    node = Node()
    gone_quiet(node, state=state)
    node.adapters[0].link = replace(node.adapters[0].link, state=DOWN)
    assert set(found(node.run(40))) == findings


@pytest.mark.parametrize("reason", REASONS)
def test_ranks_with_a_reason_to_wait_have_not_failed_to_connect(reason):
    node = Node()
    node.flow("A", 0)
    vars(node.jobs["A"]).update(REASONS[reason])
    assert not ever(node, 400)


def test_sleeping_ranks_whose_link_is_down_have_failed_to_connect():
    node = Node()
    node.flow("A", 0)
    node.jobs["A"].state = "S"
    node.run(5).adapters[0].link = replace(node.adapters[0].link, state=DOWN)
    assert "hca0/1 went down" in found(node.run(50))["never_connected"].evidence


@pytest.mark.parametrize(("writer", "findings"), [("A", set()), ("B", {"noisy_neighbour"})])
def test_storage_is_a_noisy_neighbour_only_when_it_is_anothers(writer, findings):
    node = Node()
    node.flow("A", 6 * GB, pairs=8)
    node.job("B", "plain", nodes=1)
    node.flow(KERNEL, 42 * GB, pairs=16)
    node.jobs[writer].io_rate = 42 * GB
    assert ever(node, 120) == findings


@pytest.mark.parametrize(("tcp_rate", "findings"), [(400, {"stalled"}), (600, set())])
def test_keep_alives_hide_no_stall_but_light_messages_do(tcp_rate, findings):
    """The limit is 1000 bytes a second in both directions together."""
    node = Node()
    gone_quiet(node, tcp_rate=tcp_rate)
    assert ever(node, 120) == findings


def test_ranks_that_are_seen_asleep_but_use_their_cores_are_stalled():
    node = Node()
    gone_quiet(node, state="S")
    for _ in range(120):
        node.jobs["A"].cpu_seconds += 0.9
        node.tick()
    assert node.view("A").state.findings == ("stalled",)


def test_ranks_that_set_up_rdma_and_only_meet_over_tcp_have_failed_to_connect():
    node = Node()
    node.flow("A", 0)
    node.jobs["A"].tcp_rate = 10_000
    node.run(3).jobs["A"].tcp_rate = 0
    assert ever(node, 400) == {"never_connected"}
