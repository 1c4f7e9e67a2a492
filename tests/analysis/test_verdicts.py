"""Verdicts on simulated nodes. The numbers are those of the situations in test_situations.py."""

from itertools import pairwise

import pytest

from ibexporter.demo.flows import FlowKind
from tests.support.simulation import GB, KERNEL, MB, Node


def start(node, stack, rdma=0, tcp=0, **options):
    """Job A. With the stack `open`, it has the device open and has made nothing on it."""
    flow = None
    if stack == "ucx":
        flow = node.ucx("A", rdma, **options)
    elif stack == "verbs":
        flow = node.flow("A", rdma, **options)
    else:
        node.job("A", "ucx" if stack == "open" else stack)
    node.jobs["A"].tcp_rate = tcp
    return flow


def changes(node, job="A"):
    return [later for earlier, later in pairwise(["idle", *node.verdicts[job]]) if later != earlier]


def settled_changes(node, stack):
    """Beside busy storage, the first short rounds of queries leave room for a hidden job's RDMA."""
    found = changes(node)
    return found[1:] if stack == "ucx" and found[:2] == ["unknown", "tcp_fallback"] else found


@pytest.mark.parametrize("stack", ["verbs", "ucx"])
@pytest.mark.parametrize(
    ("rdma", "tcp", "storage", "verdicts"),
    [
        (0, 100 * MB, 10 * GB, ["tcp_fallback"]),
        (0, 0, 10 * GB, []),
        (GB, 500 * MB, 0, ["mixed"]),
        (GB, 500 * MB, 5 * GB, ["mixed"]),
        (10 * GB, MB, 0, ["rdma"]),
        (10 * GB, MB, 10 * GB, ["rdma"]),
        (MB, GB, 0, ["tcp_fallback"]),
        (20 * MB, 0, 0, ["rdma"]),
    ],
    ids=[
        "4 TCP beside storage",
        "4 storage alone",
        "17 both",
        "17 and storage",
        "9 chatter",
        "9 and storage",
        "21 a trickle",
        "20 light",
    ],
)
def test_the_jobs_own_rdma_breaks_the_tie(stack, rdma, tcp, storage, verdicts):
    node = Node()
    node.flow(KERNEL, 0, storage, pairs=100, busy=8)
    start(node, stack, rdma, tcp)
    assert settled_changes(node.run(60), stack) == verdicts


@pytest.mark.parametrize("neighbour", ["ucx", "verbs", "storage"])
def test_13_a_job_that_has_only_opened_the_device_is_caught_within_seconds(neighbour):
    node = Node()
    node.ucx("B", 5 * GB) if neighbour == "ucx" else node.flow(
        "B" if neighbour == "verbs" else KERNEL, 5 * GB
    )
    start(node, "open", tcp=5 * MB)
    assert (node.run(5).verdict("A"), node.given("A")) == ("tcp_fallback", 0)
    assert neighbour == "storage" or node.verdict("B") == "rdma"


def test_a_light_job_with_listed_pairs_is_shown_on_rdma_by_them_beside_storage_of_short_packets():
    node = Node()
    node.flow(KERNEL, 5 * GB, message=3000)
    start(node, "verbs", 50 * MB, tcp=MB)
    assert changes(node.run(60)) == ["rdma"]


def test_two_ucx_jobs_are_on_rdma_though_their_bytes_cannot_be_split():
    node = Node()
    start(node, "ucx", 6 * GB)
    node.ucx("B", 2 * GB)
    assert (changes(node.run(30)), changes(node, "B")) == (["rdma"], ["rdma"])


@pytest.mark.parametrize(("rdma", "tcp"), [(6 * GB, MB), (0, GB)], ids=["a log stream", "fallen back"])
def test_another_hidden_jobs_bytes_prove_neither_rdma_nor_a_fallback(rdma, tcp):
    node = Node()
    start(node, "ucx", rdma, tcp)
    node.ucx("B", 2 * GB)
    assert (changes(node.run(60)), changes(node, "B")) == (["unknown"], ["rdma"])
    assert node.view("A").state.unknown_reason == "traffic_unattributable"


def test_a_fallen_back_job_is_caught_some_time_after_the_neighbour_that_masked_it_has_gone():
    node = Node()
    start(node, "ucx", tcp=GB)
    node.ucx("B", 2 * GB)
    node.run(100).end_job("B")
    assert changes(node.run(630)) == ["unknown", "tcp_fallback"]


@pytest.mark.parametrize("message", [3000, 1 << 20])
@pytest.mark.parametrize("neighbour", ["B", KERNEL])
@pytest.mark.parametrize("rdma", [20 * MB, 200 * MB])
def test_a_light_ucx_job_with_a_log_stream_beside_a_heavy_neighbour(rdma, neighbour, message):
    node = Node()
    node.flow(neighbour, 30 * GB, message=message, pairs=16)
    start(node, "ucx", rdma, MB)
    assert changes(node.run(60))[-1] in ("rdma", "unknown")
    assert {*changes(node)} <= {"rdma", "unknown"}


def test_a_masked_job_whose_log_stream_goes_on_through_long_compute_phases():
    node = Node()
    node.ucx("B")
    start(node, "ucx", 10 * GB, MB)
    for _ in range(3):
        node.run(10).rest(80)
    assert changes(node) == ["unknown"]


@pytest.mark.parametrize("stack", ["verbs", "ucx"])
def test_19_tcp_at_start_up_is_no_fallback(stack):
    node = Node()
    flow = start(node, stack, tcp=500_000)
    node.run(8).jobs["A"].tcp_rate = 0
    flow.sends = flow.receives = 10 * GB
    assert changes(node.run(5)) == ["rdma"]


def test_no_verdict_outlives_evidence_against_it():
    node = Node()
    flow = start(node, "ucx", tcp=5 * MB)
    node.run(60).jobs["A"].tcp_rate = 0
    flow.sends = flow.receives = 10 * GB
    assert changes(node.run(3)) == ["tcp_fallback", "rdma"]


@pytest.mark.parametrize("storage", [None, 0, GB])
@pytest.mark.parametrize("has_moved_before", [False, True])
def test_10000_pairs_that_start_after_a_pause_beside_a_trickle_of_tcp(storage, has_moved_before):
    node = Node()
    if storage is not None:
        node.flow(KERNEL, storage, pairs=200)
    flow = start(node, "verbs", 20 * GB * has_moved_before, pairs=10_000)
    node.run(20).rest(90).jobs["A"].tcp_rate = MB
    flow.sends = flow.receives = 20 * GB
    assert changes(node.run(120)) == ["rdma"]


@pytest.mark.parametrize("stack", ["open", "verbs", "ucx"])
def test_tcp_for_5_seconds_in_12_with_storage_in_between(stack):
    node = Node()
    storage = node.flow(KERNEL, pairs=100, busy=8)
    start(node, stack)
    for _ in range(6):
        node.jobs["A"].tcp_rate, storage.receives = 50 * MB, 0
        node.run(5)
        node.jobs["A"].tcp_rate, storage.receives = 0, 5 * GB
        node.run(7)
    assert settled_changes(node, stack) == ["tcp_fallback"]


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_noisy_job_near_a_line_seldom_changes_its_verdict(share):
    node = Node()
    start(node, "verbs", GB, jitter=0)
    for _ in range(3600):
        node.jobs["A"].tcp_rate = GB * share / (1 - share) * node.chance.uniform(0.1, 1.9)
        node.tick()
    assert 1 <= len(changes(node)) <= 4


@pytest.mark.parametrize(
    ("stack", "message", "per_second", "verdicts"),
    [
        ("mpi", 4096, 5, ["tcp_fallback"]),
        ("mpi", 100, 5, []),
        ("plain", 4096, 5, []),
        ("nccl", 4096, 5, []),
        ("verbs", 4096, 5, []),
    ],
    ids=["messages", "heartbeats", "no ranks", "NCCL's own chatter", "it could be using RDMA"],
)
def test_a_light_but_steady_exchange(stack, message, per_second, verdicts):
    node = Node()
    start(node, stack, tcp=message * per_second)
    node.jobs["A"].tcp_message = message
    assert changes(node.run(20)) == []
    assert changes(node.run(40)) == verdicts


def test_a_report_every_ten_seconds_is_no_steady_exchange():
    node = Node()
    start(node, "mpi")
    for second in range(600):
        node.jobs["A"].tcp_rate = 65_536 * (second % 10 == 0)
        node.tick()
    assert changes(node) == []


def test_one_burst_of_tcp_is_not_sustained():
    node = Node()
    start(node, "mpi", tcp=GB)
    node.run(3).jobs["A"].tcp_rate = 0
    assert changes(node.run(30)) == []


@pytest.mark.parametrize(("rate", "seconds"), [(10 * GB, 20), (20 * MB, 120)], ids=["by bytes", "by time"])
def test_12_a_checkpoint_over_tcp_is_a_phase_not_a_fallback(rate, seconds):
    node = Node()
    flow = start(node, "verbs", rate)
    node.run(seconds).jobs["A"].tcp_rate = 100 * MB
    node.rest(60).jobs["A"].tcp_rate = 0
    assert changes(node.run(35)) == ["rdma", "mixed", "rdma"]
    assert flow.sends == rate


def test_19_a_verdict_holds_through_a_quiet_phase_and_new_ranks_choose_anew():
    node = Node()
    start(node, "ucx", 10 * GB)
    node.run(60).rest(100)
    start(node, "open", tcp=100 * MB)
    assert changes(node.run(6)) == ["rdma", "tcp_fallback"]


def test_26_a_job_too_short_to_be_sustained_is_judged_at_its_end():
    node = Node()
    start(node, "mpi", tcp=100 * MB)
    assert node.run(2).verdict("A") == "idle"
    node.end_job("A")
    assert node.run(1).verdict("A") == "tcp_fallback"


@pytest.mark.parametrize("numbers_packets", [None, False])
@pytest.mark.parametrize(
    ("storage", "tcp", "verdict"), [(None, MB, "rdma"), (GB, 0, "rdma"), (GB, MB, "unknown")]
)
def test_sequence_numbers_that_never_move_prove_no_fallback(numbers_packets, storage, tcp, verdict):
    node = Node(numbers_packets=numbers_packets, allows_hiding=False)
    node.adapters[0].are_numbers_live = False
    if storage:
        node.flow(KERNEL, storage)
    start(node, "verbs", 5 * GB, tcp)
    assert changes(node.run(40)) == [verdict]


@pytest.mark.parametrize(("kind", "verdict"), [(FlowKind.CONNECTED, "rdma"), (FlowKind.HIDDEN, "unknown")])
def test_22_on_a_port_that_counts_no_bytes_queue_pairs_decide(kind, verdict):
    node = Node()
    with node.unreadable():
        node.job("A", "ucx" if kind is FlowKind.HIDDEN else "verbs")
        node.flow("A", GB, kind=kind)
        assert node.run(20).verdict("A") == verdict


@pytest.mark.parametrize(("heavy_seconds", "verdict"), [(2, "idle"), (4, "tcp_fallback")])
def test_a_burst_at_the_end_of_a_long_pause_between_samples_is_not_taken_to_fill_it(heavy_seconds, verdict):
    node = Node()
    job = node.job("A", "mpi")
    node.run(5)
    job.tcp_rate = 10 * MB
    node.tick(3)
    node.run(heavy_seconds - 1)
    assert node.verdict("A") == verdict
