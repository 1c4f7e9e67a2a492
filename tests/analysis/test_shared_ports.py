"""Jobs whose queue pairs are measured, on one simulated port."""

import random
from types import SimpleNamespace

import pytest

from ibexporter.analysis.rdma.bounds import Evidence, Packet
from ibexporter.analysis.rdma.estimates import shares
from ibexporter.analysis.rdma.rhythms import Estimate, Rhythms
from tests.support.simulation import GB, KERNEL, MB, Node, assert_in_range, assert_own

MPI = {"read_in": 1, "read_out": 1, "handshakes": True, "message": 256 << 10}
STEADY = {
    "writes that wrap at 400 Gb/s": [{"sends": 40 * GB, "receives": 0}, {"sends": 7 * GB, "receives": 0}],
    "reads": [{"sends": 0, "receives": n * GB, "read_in": 1} for n in (20, 10, 5, 2.5)],
    "opposite ways": [{"sends": 30 * GB, "receives": 0}, {"sends": 0, "receives": 9 * GB}],
    "read beside write": [{"sends": 30 * GB, "receives": 0}, {"sends": 0, "receives": 9 * GB, "read_in": 1}],
    "mpi": [{"sends": 15 * GB, **MPI}, {"sends": 9 * GB, **MPI}],
    "sixteen": [{"sends": 2 * GB, "pairs": 2}] * 16,
}


@pytest.mark.parametrize("mtu", [4096, 8192])
@pytest.mark.parametrize("case", STEADY)
def test_steady_jobs_with_large_messages_each_get_their_own(case, mtu):
    node = Node(mtu=mtu)
    for job, flow in enumerate(STEADY[case]):
        node.flow(str(job), jitter=0, **flow)
    assert_own(node.play(), *node.jobs, within=0.05)
    assert node.labels("0") == {"estimated"}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("message", [64, 2000])
def test_rhythms_give_a_job_with_short_packets_its_own(seed, message):
    node = Node(seed)
    node.flow("A", 12 * GB, pairs=24, phases=(3, 2))
    node.flow("B", 2e6 * message, pairs=24, phases=(2, 3), message=message)
    assert_own(node.play(), "A")
    assert 0.85 <= node.share("B") <= 1.02


@pytest.mark.parametrize("query_seconds", [0, 0.002])
@pytest.mark.parametrize("jitter", [0, 0.01])
def test_without_rhythms_a_job_with_short_packets_gets_little_more_than_its_least(jitter, query_seconds):
    node = Node(query_seconds=query_seconds)
    node.flow("A", 12 * GB, pairs=8, message=3900, jitter=jitter)
    node.flow("B", 4 * GB, pairs=8, message=2000, jitter=jitter)
    assert 0.7 < node.play().share("B") <= 1.1
    assert node.given("A") + node.possible("A") >= 0.98 * node.true("A")


def test_as_many_tiny_packets_as_full_ones_stay_shared():
    node = Node()
    node.flow("A", 5 * GB, 0, jitter=0)
    node.flow("B", 5 * GB / 64, 0, message=64, jitter=0)
    assert node.play().unattributed("shared", 0) > 0.85 * node.true("A", 0)


def test_a_job_whose_packets_shrink_is_not_paid_by_its_past():
    node = Node()
    node.flow("A", 12 * GB, phases=(3, 2))
    shrinking = node.flow("B", 4 * GB, phases=(2, 3))
    node.play(90)
    given, truth = node.given("B"), node.true("B")
    shrinking.message, shrinking.sends, shrinking.receives = 64, 64 * MB, 64 * MB
    node.play(10)
    assert node.given("B") - given <= 1.1 * (node.true("B") - truth)


def test_a_job_that_moves_nothing_gets_nothing_beside_one_that_writes_and_serves_reads():
    node = Node()
    node.flow("A", 20 * GB, 0, read_out=0.5, pairs=16)
    node.flow("B", pairs=4)
    assert_own(node.play(), "A", within=1e-6)
    assert (node.given("B"), node.possible("B"), node.verdict("B")) == (0, 0, "idle")


def test_a_sequence_that_may_have_gone_all_the_way_round_is_not_trusted():
    node = Node()
    node.ucx("A")
    node.flow("B", 30 * GB, pairs=600, busy=1)
    assert node.play(12).given("A") == 0


def test_what_was_sent_twice_is_not_a_neighbours():
    node = Node()
    node.flow("A", 20 * GB, resent=0.02, jitter=0)
    node.flow("B", 64 * MB, message=64, jitter=0)
    node.run(17).rest(20)
    given, truth = node.given("B"), node.true("B")
    node.run(16)  # the retry counters are read again
    assert node.play().given("B") - given <= 1.1 * (node.true("B") - truth)


@pytest.mark.parametrize("numbers_packets", [None, False])
def test_sequence_numbers_that_never_move_prove_nothing(numbers_packets):
    node = Node(numbers_packets=numbers_packets, allows_hiding=False)
    node.adapters[0].are_numbers_live = False
    node.flow("A", GB)
    node.flow(KERNEL, 5 * GB)
    assert node.play().given("A") == 0
    assert_in_range(node, "A")


def test_sequence_numbers_count_once_one_has_moved():
    node = Node(numbers_packets=None, allows_hiding=False)
    node.flow("A", 5 * GB)
    node.flow("B", 2 * GB)
    assert_own(node.play(), "A", "B")


def test_a_job_that_starts_or_ends_costs_its_neighbour_a_second_or_two():
    node = Node()
    node.flow("A", 10 * GB, pairs=4)
    node.run(20)
    node.flow("B", 10 * GB, pairs=4)
    node.run(20).end_job("B")
    node.run(20).rest(10)
    assert node.share("A") > 0.95
    assert 0.85 < node.share("B") <= 1


def test_the_last_bytes_of_a_queue_pair_that_goes_are_not_a_hidden_neighbours():
    node = Node()
    node.ucx("A")
    storage = node.flow(KERNEL, 0, 5 * GB)
    (adapter,) = node.run(10).adapters
    adapter.carrier.advance(node.now + 0.5, adapter.link)
    adapter.stop(lambda flow: flow is storage)
    assert node.rest(20).given("A") == 0


def test_a_fit_that_predicts_more_than_the_port_carried_is_doubted_by_that_much():
    rhythms, chance, packet = Rhythms(), random.Random(1), Packet(4000, 40)

    def evidence(first, second, second_size):
        amount = 4000 * first + second_size * second
        return Evidence(0, 1, (amount, 0), numbered={"A": (first, 0), "B": (second, 0)})

    for _ in range(60):
        rhythms.add(evidence(chance.randrange(10**6), chance.randrange(10**6), 3000))
    fit = rhythms.estimate(evidence(10**6, 10**6, 100), packet, 0)["B"]
    assert fit.bytes == pytest.approx(3000e6)
    assert fit.bytes - fit.error == pytest.approx(100e6, rel=0.01)


def test_a_vague_fit_gives_a_tiny_job_none_of_a_heavy_ones_bytes():
    """As recorded on Soft-RoCE, where the job with 8-byte messages had moved 0.3 MB."""
    numbered = {"tiny": (1781, 1781), "light": (5430, 5430), "heavy": (42053, 42054)}
    evidence = Evidence(0, 36, (191_687_512, 191_687_628), (53385, 53384), numbered, skew=673)
    fit = SimpleNamespace(estimate=lambda *_: {"tiny": Estimate(6.26e6, 4.59e6)})
    assert max(shares(evidence, frozenset(), Packet(4148, 60), fit)["tiny"].bytes) < 0.33e6
