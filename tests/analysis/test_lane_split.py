"""Jobs on different lanes of one port, in the simulator."""

import io
import random

import pytest

from ibexporter.demo.flows import FlowKind
from ibexporter.metrics.exposition import OPENMETRICS, Encoder
from ibexporter.views.node import answers, job_report
from tests.support.scrape import Metrics
from tests.support.simulation import GB, KERNEL, Node, assert_in_range, assert_own


def ucx(node, job, rate, asks=None, uses=None, variable="UCX_IB_SL", **options):
    settings = {} if asks is None else {variable: str(asks)}
    return node.ucx(job, rate, settings=settings, lane=(asks or 0) % 4 if uses is None else uses, **options)


def assert_adds_up(node):
    (port,) = node.snapshot.traffic
    for d in (0, 1):
        given = sum(row.bytes[d] for job in node.snapshot.jobs for row in job.rdma)
        assert (
            given + sum(amount[d] for amount in port.unattributed.values()) + port.pending[d] == port.bytes[d]
        )


@pytest.mark.parametrize(
    ("levels", "storage"), [((1, 2), None), ((1, 2), 0), ((1, 2), 4 * GB), ((None, 1), None), ((None, 1), 0)]
)
@pytest.mark.parametrize("phases", [None, (2, 2), (8, 25)])
def test_two_ucx_jobs_on_two_service_levels_each_get_their_bytes(levels, phases, storage):
    node = Node(lanes=4)
    ucx(node, "A", 20 * GB, levels[0], phases=phases)
    ucx(node, "B", 3 * GB, levels[1], phases=phases, message=10_000)
    if storage is not None:
        node.flow(KERNEL, storage / 4, storage, pairs=40, phases=(5, 5))
    node.play(90)
    assert_own(node, "A", "B", within=0.05)
    assert_in_range(node, "A", "B")
    assert node.labels("A") == node.labels("B") == {"estimated"}
    assert [(row.kind, row.lane) for row in node.view("B").lanes] == [("vl", str(levels[1]))]
    assert_adds_up(node)


@pytest.mark.parametrize("phases", [None, (2, 2), (8, 25)])
def test_a_job_on_busy_storages_lane_gets_most_of_its_bytes_and_none_of_storages(phases):
    """While storage's queue pairs wake, nothing says how much of the lane is theirs."""
    node = Node(lanes=4)
    ucx(node, "A", 20 * GB, phases=phases)
    ucx(node, "B", 3 * GB, 1, phases=phases)
    node.flow(KERNEL, GB, 4 * GB, pairs=40, phases=(5, 5))
    assert_in_range(node.play(300), "A", "B")
    assert min(node.share("A"), node.share("B")) > 0.5


def test_traffic_classes_split_a_roce_port_and_ucx_has_one_by_default():
    node = Node(lanes=8, link_layer="Ethernet")
    ucx(node, "A", 10 * GB, uses=3)
    ucx(node, "B", 5 * GB, 160, uses=5, variable="UCX_IB_TRAFFIC_CLASS", held_up=0.05)
    node.play()
    assert_own(node, "A", "B", within=0.05)
    paused = node.adapters[0].carrier.total.paused
    assert [node.view(job).delays[0].pause_seconds for job in "AB"] == pytest.approx([0, paused], rel=0.05)


def test_storage_on_a_roce_jobs_priority_is_not_the_jobs():
    node = Node(lanes=8, link_layer="Ethernet")
    ucx(node, "A", 10 * GB, uses=3)
    ucx(node, "B", 10 * GB, 160, uses=5, variable="UCX_IB_TRAFFIC_CLASS")
    node.flow(KERNEL, 2 * GB, lane=3)
    assert_in_range(node.play(), "A", "B")
    assert node.share("A") > 0.95


@pytest.mark.parametrize(
    ("liar", "other"),
    [((1, 0), None), ((1, 2), 2), ((2, 1), 2), ((None, 2), 2), ((1, 3), 2), ((3, 2), 2)],
    ids=[
        "stays on the default",
        "joins the other",
        "claims the other's",
        "claims nothing",
        "a third",
        "storage's",
    ],
)
@pytest.mark.parametrize("storage", [0, 2 * GB])
def test_a_job_that_lies_about_its_level_gains_and_gives_nothing(liar, other, storage):
    node = Node(lanes=4)
    ucx(node, "liar", 5 * GB, *liar)
    ucx(node, "other", 10 * GB, other)
    node.flow(KERNEL, storage, lane=3 if liar[0] == 3 else 0)
    node.play()
    assert_in_range(node, "liar", "other")
    assert node.share("liar") < 0.01 and node.share("other") < 0.01


def test_two_jobs_on_one_lane_do_not_keep_a_third_from_its_bytes():
    node = Node(lanes=4)
    for job, level in (("A", 1), ("B", 5), ("C", 2)):
        ucx(node, job, 5 * GB, level)
    node.play()
    assert_own(node, "C")
    assert_in_range(node, "A", "B", "C")


@pytest.mark.parametrize("unit", [0.25, 4])
def test_lanes_that_disagree_with_the_port_split_nothing(unit):
    node = Node(lanes=4)
    node.slow_counters = lambda adapter: {c: int(n * unit) for c, n in adapter.lane_counters().items()}
    ucx(node, "A", 10 * GB, 1)
    ucx(node, "B", 5 * GB, 2)
    assert node.play().given("A") == node.given("B") == 0


def test_ipoib_on_a_jobs_lane_is_not_the_jobs():
    node = Node(lanes=4)
    ucx(node, "A", GB)
    ucx(node, "B", 5 * GB, 2)
    node.flow(KERNEL, GB, kind=FlowKind.IPOIB, message=2044)
    assert_own(node.play(), "A", "B")


def test_a_job_that_comes_and_goes_has_its_bytes_when_its_end_is_announced():
    node = Node(lanes=4)
    ucx(node, "A", 10 * GB, 1)
    node.run(22)
    ucx(node, "B", 5 * GB, 2)
    node.run(50).end_job("B")
    (announced,) = [job for _ in range(5) if node.tick() for job in node.finished]
    assert sum(sum(row.bytes) for row in announced.rdma) == pytest.approx(node.true("B"), rel=0.05)
    assert_own(node.play(), "A")


def test_bytes_are_let_go_when_the_lanes_stop_answering():
    node = Node(lanes=4)
    ucx(node, "A", 10 * GB, 1)
    ucx(node, "B", 5 * GB, 2)
    frozen = node.run(20).adapters[0].lane_counters()
    node.slow_counters = lambda adapter: frozen
    assert_in_range(node.play(30), "A", "B")
    assert_adds_up(node)


@pytest.mark.parametrize("seed", range(40))
def test_honest_jobs_on_any_lanes_never_get_much_more_than_their_own(seed):
    chance, node = random.Random(seed), Node(seed, lanes=4)
    for job in "ABCD"[: chance.randint(2, 4)]:
        level, rate = chance.randrange(4), chance.choice([0, 0.1, 2, 10]) * GB
        options = {
            "phases": chance.choice([None, (1, 1), (10, 20)]),
            "message": chance.choice([3000, 1 << 20]),
        }
        if chance.random() < 0.6:
            ucx(node, job, rate, level, **options)
        else:
            node.job(job, "nccl", NCCL_IB_SL=str(level))
            node.flow(job, rate, lane=level, pairs=chance.choice([2, 200]), **options)
    node.flow(KERNEL, chance.choice([0, GB]), pairs=30)
    node.play(70)
    assert [job for job in node.jobs if node.given(job) > 1.1 * node.true(job)] == []
    assert_adds_up(node)


def test_jobs_are_forgotten_on_a_port_whose_lanes_are_never_read():
    node = Node()
    never_changing = {}
    node.slow_counters = lambda adapter: never_changing
    for job in map(str, range(100)):
        node.flow(job, GB)
        node.run(2).end_job(job)
        node.tick(600)
    (ledger,) = node.pipeline.analyzer._attribution._ledgers.values()
    assert sum(len(period.given) for period in ledger._lanes._periods) < 10


def test_a_job_gets_every_lane_of_a_port_that_is_its_own():
    node = Node(lanes=4)
    node.flow("A", GB, lane=2)
    node.flow("A", 3 * GB, lane=3)
    lanes = {row.lane: row.bytes[0] for row in node.play().rest(16).view("A").lanes}
    assert lanes == pytest.approx(
        {str(n): node.adapters[0].carrier.lanes[n].bytes[0] for n in (2, 3)}, rel=0.01
    )


def test_ipoib_on_another_lane_is_not_a_lone_jobs():
    node = Node(lanes=4)
    ucx(node, "A", 20 * GB, 1)
    node.flow(KERNEL, GB, kind=FlowKind.IPOIB, message=2044)
    assert [row.lane for row in node.play().view("A").lanes] == ["1"]


def test_waiting_is_shown_for_the_job_whose_lane_waited():
    node = Node(lanes=4)
    ucx(node, "A", 10 * GB, 1, held_up=0.01, jitter=0)
    ucx(node, "B", 5 * GB, 2, held_up=0.06, jitter=0)
    metrics = Metrics(Encoder(OPENMETRICS, ()).encode(node.play().snapshot, False).decode())
    for job in "AB":
        truth = node.adapters[0].carrier.truth[job].waits
        assert metrics.value("ib_job_transmit_wait_total", job_id=job) == pytest.approx(truth, rel=0.02)
    job_report.show(answers.report_on(node.view("B"), node.snapshot), text := io.StringIO(), as_json=False)
    assert "hca0/1: 75% of its transmit wait" in text.getvalue()


def test_jobs_on_one_lane_share_its_waiting_by_their_bytes():
    node = Node(lanes=4)
    node.flow("A", 9 * GB, held_up=0.02, jitter=0)
    node.flow("B", 3 * GB, held_up=0.02, jitter=0)
    delays = node.play().rest(16).view("B").delays[0]
    assert delays.wait_ticks / delays.port_wait_ticks == pytest.approx(0.25, abs=0.02)
