"""Whose bytes a port carried, on simulated nodes with a known truth."""

import sys

import pytest
from msgspec.structs import replace

from ibexporter.demo.flows import FlowKind
from ibexporter.demo.simulation import UCX
from ibexporter.model.workload import Runtime
from ibexporter.views.node import job_report
from ibexporter.views.node.answers import report_on
from tests.support.simulation import GB, KERNEL, MB, MIB, SERVICE, Node, assert_in_range, assert_own
from tests.support.tree import write

JOB_BYTES, REST = "ib_job_rdma_transmitted_bytes_total", "ib_unattributed_transmitted_bytes_total"


def printed(node, job, capsys, as_json=False):
    job_report.show(report_on(node.view(job), node.snapshot), sys.stdout, as_json)
    return " ".join(capsys.readouterr().out.split())


def test_a_job_alone_gets_its_bytes_and_packets_at_once_and_is_never_queried():
    node = Node()
    node.flow("A", 30 * GB, pairs=5000)
    node.run(20)
    assert node.share("A") == pytest.approx(1)
    assert (node.labels("A"), node.queries, node.possible("A")) == ({"exclusive"}, 0, 0)
    node.end_job("A")
    ((_, packets),) = node.run(1).view("A").packets
    assert packets == pytest.approx(node.adapters[0].carrier.truth["A"].packets, rel=0.06)


@pytest.mark.parametrize(
    ("rate", "message", "pairs"), [(45 * GB, MIB, 8), (10 * GB, MIB, 400), (GB, 256, 3000)]
)
def test_a_ucx_job_beside_idle_storage_gets_everything(rate, message, pairs):
    node = Node()
    node.ucx("A", rate, ranks=128, message=message)
    node.flow(KERNEL, pairs=pairs)
    node.rest(40).play()
    assert node.share("A") == pytest.approx(1)
    assert node.labels("A") == {"exclusive"}


def test_keep_alives_of_storage_are_not_taken_for_wraps():
    node = Node()
    node.ucx("A", 45 * GB)
    node.flow(KERNEL, 20_000, pairs=400, message=200)
    assert_own(node.play(), "A")


def test_storage_that_reads_takes_nothing_from_what_a_ucx_job_sends():
    node = Node()
    node.ucx("A", 2 * GB)
    node.flow(KERNEL, 0, 5 * GB, pairs=100, busy=16)
    assert_own(node.play(), "A", KERNEL, within=0.04)
    assert_in_range(node, "A")


def test_storage_that_is_read_from_is_not_taken_to_write():
    """An NFS server moves both ways on the client's receive queue."""
    node = Node()
    node.ucx("A", 2 * GB)
    node.flow(KERNEL, GB, 5 * GB, module="rpcrdma", read_out=1)
    assert_in_range(node.play(), "A")


def test_a_ucx_job_keeps_its_balance_of_directions_through_checkpoints_to_nfs():
    node = Node()
    node.ucx("A", 4 * GB)
    storage = node.flow(KERNEL, pairs=4, module="rpcrdma", read_out=1)
    node.rest(5).run(15)
    storage.sends = 6 * GB
    assert_own(node.run(30).play(0), "A", within=0.05)


@pytest.mark.parametrize("query_seconds", [0.0002, 0.002])
@pytest.mark.parametrize("neighbour", ["B", KERNEL])
def test_a_ucx_job_beside_bursts_of_a_listed_owner(neighbour, query_seconds):
    node = Node(query_seconds=query_seconds)
    node.ucx("A", 4 * GB)
    node.flow(neighbour, 20 * GB, pairs=32, phases=(3, 4))
    assert_own(node.play(90), *node.jobs, within=0.1)
    assert_in_range(node, *node.jobs)


@pytest.mark.parametrize("early_rate", [0, MB], ids=["silent until then", "one pair wakes first"])
def test_a_listed_job_that_starts_after_a_busy_hidden_one_loses_no_round(early_rate):
    node = Node()
    node.ucx("A", 10 * GB)
    node.flow("B", early_rate)
    late = node.flow("B", pairs=40)
    node.rest(5).run(13)
    late.sends = late.receives = 20 * GB
    assert_own(node.run(20).play(0), "A", "B", within=0.1)


def test_a_ucx_job_beside_thousands_of_idle_storage_connections_is_judged_and_gets_most_of_its_bytes():
    node = Node()
    node.flow(KERNEL, 0, 2 * GB, pairs=3000, busy=20)
    node.ucx("A", 8 * GB)
    assert node.rest(5).run(40).verdict("A") == "rdma"
    assert 0.8 < node.play().share("A") <= 1


@pytest.mark.parametrize("busy", [1, 16, 100])
def test_5000_pairs_beside_storage_that_writes_in_bursts(busy):
    node = Node()
    node.flow("A", 10 * GB, pairs=5000)
    node.flow(KERNEL, 12 * GB, 0, pairs=100, busy=busy, phases=(3, 8))
    node.play(300)
    assert_own(node, "A", within=0.1)
    assert_in_range(node, "A")


@pytest.mark.parametrize(
    ("other", "kind"),
    [(KERNEL, FlowKind.CONNECTED), (SERVICE, FlowKind.CONNECTED), (SERVICE, FlowKind.DATAGRAM)],
)
@pytest.mark.parametrize("stack", ["verbs", "ucx"])
def test_storage_ipoib_and_services_are_not_the_jobs(other, kind, stack):
    node = Node()
    node.ucx("A", 10 * GB) if stack == "ucx" else node.flow("A", 10 * GB)
    node.flow(other, 3 * GB * (kind is FlowKind.CONNECTED), kind=kind)
    node.flow(KERNEL, GB, kind=FlowKind.IPOIB, message=2044)
    assert_own(node.play(), "A", other, within=0.04)
    assert node.unattributed("ipoib") == pytest.approx(sum(node.adapters[0].carrier.ipoib.bytes))
    assert node.labels("A") == {"exclusive"}


def test_a_service_that_hides_as_the_job_does_leaves_the_bytes_shared():
    node = Node()
    node.service = Runtime(mapped=UCX)
    node.ucx("A", 2 * GB)
    node.flow(SERVICE, 5 * GB, kind=FlowKind.HIDDEN)
    assert node.play().given("A") == 0
    assert_in_range(node, "A")


def test_an_open_device_is_not_use():
    node = Node(rails=3)
    for rail, job in enumerate("AB"):
        node.job(job, "nccl")
        node.flow(job, 30 * GB, pairs=400, rail=rail)
    node.flow(SERVICE, 5 * GB, kind=FlowKind.HIDDEN, rail=2)
    assert_own(node.play(), "A", "B", SERVICE, within=1e-6)
    assert (node.queries, len(node.view("A").state.ports)) == (0, 3)


def test_a_protection_domain_that_names_nobody_could_be_any_holders():
    node = Node()
    node.flow("A", GB)
    node.flow("B", GB)
    (adapter,) = node.adapters
    named = adapter.creators()
    adapter.creators = lambda: replace(
        named, domains=dict(zip(named.domains, (min(named.domains), 0), strict=True))
    )
    assert_in_range(node.play(), "A", "B")
    assert node.given("A") == 0


def test_a_single_node_job_leaves_the_port_to_its_neighbour_as_an_estimate():
    node = Node()
    node.ucx("A", 5 * GB)
    node.ucx("B", nodes=1)
    assert_own(node.play(), "A", within=1e-6)
    assert (node.labels("A"), node.given("B"), node.verdict("B")) == ({"estimated"}, 0, "local_only")


def test_a_claim_of_one_node_does_not_outweigh_queue_pairs_that_move():
    node = Node()
    node.ucx("A", 5 * GB)
    node.job("B", "nccl", nodes=1)
    node.flow("B", 5 * GB)
    assert_own(node.play(), "A", "B", within=0.04)


def test_two_ucx_jobs_get_a_range_and_the_report_says_how_to_get_more(capsys):
    node = Node()
    node.ucx("A", 6 * GB)
    node.ucx("B", 2 * GB)
    node.play()
    assert (node.given("A"), node.given("B"), node.queries) == (0, 0, 0)
    assert node.possible("B") == node.unattributed("shared") == pytest.approx(node.carried)
    assert "possibly also" in (text := printed(node, "A", capsys))
    assert "A service level or a virtual function for each job, or UCX_IB_MLX5_DEVX_OBJECTS=" in text
    assert '"possible": [{"port": "hca0/1"' in printed(node, "A", capsys, as_json=True)


@pytest.mark.parametrize(
    ("settings", "is_listed"),
    [
        ({"UCX_IB_MLX5_DEVX_OBJECTS": "", "UCX_TLS": "^dc"}, True),
        ({"UCX_IB_MLX5_DEVX": "no", "UCX_TLS": "rc,sm,self"}, True),
        ({"UCX_IB_MLX5_DEVX": "no"}, False),
        ({"UCX_IB_MLX5_DEVX": "no", "UCX_TLS": "ib,sm"}, False),
        ({"UCX_TLS": "^dc"}, False),
    ],
)
def test_ucx_without_devx_is_recognised(settings, is_listed, capsys):
    node = Node()
    for job, rate in (("A", 6 * GB), ("B", 2 * GB)):
        node.job(job, "ucx", **settings)
        node.flow(job, kind=FlowKind.DATAGRAM, pairs=16)
        node.flow(job, rate, pairs=400, read_in=1, read_out=1, handshakes=True)
    assert node.play().share("B") == pytest.approx(int(is_listed), abs=0.05)
    assert ("UCX runs without DEVX" in printed(node, "A", capsys)) == is_listed


def test_a_virtual_function_for_each_job_is_recognised(capsys):
    node = Node(rails=2, is_virtual_function=True)
    for rail, job in enumerate("AB"):
        node.job(job, "ucx")
        node.flow(job, 5 * GB, kind=FlowKind.HIDDEN, rail=rail)
    assert_own(node.play(), "A", "B", within=1e-6)
    assert "hca1: a virtual function" in printed(node, "B", capsys)


@pytest.mark.parametrize("has_datagrams", [True, False])
def test_a_job_that_hides_unannounced_gives_its_neighbour_nothing(has_datagrams):
    node = Node()
    node.flow("A", 2 * GB)
    node.flow("B", 20 * GB, kind=FlowKind.HIDDEN)
    if has_datagrams:
        node.flow("B", kind=FlowKind.DATAGRAM)
    assert_in_range(node.play(), "A", "B")
    assert node.share("B") > 0.95 or not has_datagrams


def test_datagrams_that_are_received_are_not_given_to_a_hidden_neighbour():
    node = Node()
    node.ucx("A", GB)
    node.flow("B", 100 * MB, 5 * GB, kind=FlowKind.DATAGRAM, message=4096)
    assert_in_range(node.play(), "A", "B")


def test_bytes_that_are_settled_every_ten_seconds_arrive_smoothly():
    node = Node()
    node.ucx("A", 10 * GB, jitter=0)
    node.flow(KERNEL, pairs=400)
    node.run(30)
    for _ in range(30):
        before = node.given("A", 0)
        assert node.run(1).given("A", 0) - before == pytest.approx(10 * GB, rel=0.02)


@pytest.mark.parametrize("glitch", [0, 2**64 - 1, 12345])
@pytest.mark.parametrize("readings", [1, 3])
def test_a_byte_counter_that_reads_wrong_for_a_moment_changes_nothing(glitch, readings):
    node = Node()
    node.adapters[0].carrier.total.bytes[:] = 5e14, 5e14
    node.run(2).flow("A", 100 * MB)
    exported = node.run(5).snapshot.traffic[0].bytes
    with node.unreadable(glitch):
        assert node.run(readings).snapshot.traffic[0].bytes == exported
    assert node.run(5).share("A") == pytest.approx(1)


def test_a_byte_counter_that_is_reset_loses_only_what_moved_just_before():
    node = Node()
    node.adapters[0].carrier.total.bytes[:] = 5e14, 5e14
    node.run(2).flow("A", GB)
    node.run(5).adapters[0].carrier.total.bytes[:] = 0, 0
    assert node.run(5).share("A") == pytest.approx(1)


@pytest.mark.parametrize(("changes", "reason"), [(True, "unreadable"), (False, None)])
def test_a_gap_across_a_change_of_owners_is_nobodys(changes, reason):
    node = Node()
    node.flow("A", GB)
    node.run(3)
    with node.unreadable():
        node.run(30)
        if changes:
            node.end_job("A")
            node.run(30).flow("B")
        node.run(5)
    node.run(2).rest(20)
    if reason:
        assert (node.given("B"), node.possible("B")) == (0, 0)
        assert node.unattributed(reason) + node.given("A") == pytest.approx(node.carried)
    else:
        assert node.share("A") == pytest.approx(1)


def test_byte_files_that_failed_while_the_link_was_down_are_read_when_it_is_up(tree, node):
    port = tree.device()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    port.set(state="1: DOWN")
    port.counters(port_xmit_data="N/A", port_rcv_data="N/A")
    node.tick(5, times=12 * 12)
    port.set(state="4: ACTIVE")
    port.move(4000)
    assert node.tick(times=6).value(JOB_BYTES) == 4000


def test_from_files_alone_bytes_are_exclusive_shared_or_nobodys(tree, node):
    port = tree.device(netdev="ib0")
    node.tick()
    port.move(1000)
    node.tick()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    port.move(20_000)
    write(port.device_path / "device/net/ib0/statistics", {"tx_bytes": 4968, "tx_packets": 1})
    node.tick()
    tree.slurm_job(2, tree.process(11, holds=[port]))
    port.move(300_000)
    metrics = node.tick()
    assert [(s.labels["job_id"], s.labels["attribution"], s.value) for s in metrics.find(JOB_BYTES)] == [
        ("1", "exclusive", 15_000)
    ]
    assert {s.labels["reason"]: s.value for s in metrics.find(REST)} == {
        "no_job": 1000,
        "ipoib": 5000,
        "shared": 300_000,
    }


def test_an_ended_jobs_counters_stay_a_few_minutes(tree, node):
    port = tree.device()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    port.move(8000)
    tree.end_slurm_job(1)
    node.tick()
    metrics = node.tick(60, times=4)
    assert (metrics.value(JOB_BYTES), metrics.find("ib_job_info")) == (8000, [])
    assert 'job_id="1"' not in node.tick(60, times=3).text
