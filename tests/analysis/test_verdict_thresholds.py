"""Each threshold that docs/verdicts.md states, from both sides, on a verdict tracker with no node around it."""

import math

import pytest

from ibexporter.analysis.job.verdict import Circumstances, VerdictTracker
from ibexporter.analysis.rdma.job_use import RdmaUse
from ibexporter.analysis.tcp.exchange import Exchange

MB = 1_000_000
NO_RESOURCES = Circumstances()
RESOURCES = Circumstances(has_resources=True)


class Job:
    def __init__(self, circumstances=RESOURCES):
        self.tracker, self.circumstances, self.now = VerdictTracker(), circumstances, 1000

    def run(self, seconds, tcp=0, proven=0, possible=0, other=0, messages=0, every=1, provisional=False):
        """The amounts are those of one second. Returns the verdict at the end."""
        most = max(proven, possible) * every
        for _ in range(seconds // every):
            start, self.now = self.now, self.now + every
            self.tracker.add_rdma(RdmaUse(start, self.now, proven * every, most, most, provisional))
            rank = Exchange(tcp * every, messages=messages * every)
            self.tracker.add_tcp(self.now, every, rank, Exchange(other * every))
            self.tracker.decide(0, math.inf, self.circumstances)
        return self.tracker.verdict


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("tcp", "verdict"), [(255_000, "idle"), (256_000, "tcp_fallback")])
def test_tcp_is_heavy_from_256_kb_a_second(tcp, verdict, every):
    assert Job().run(40, tcp, every=every) == verdict


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(("proven", "verdict"), [(12_700, "idle"), (12_800, "rdma")])
def test_rdma_counts_from_a_twentieth_of_that(proven, verdict, every):
    assert Job().run(2, proven=proven, every=every) == verdict


@pytest.mark.parametrize(("circumstances", "seconds"), [(NO_RESOURCES, 4), (RESOURCES, 15)])
def test_how_long_heavy_tcp_must_last(circumstances, seconds):
    job = Job(circumstances)
    assert (job.run(seconds - 1, MB), job.run(1, MB)) == ("idle", "tcp_fallback")


@pytest.mark.parametrize("every", [1, 2])
def test_how_long_a_light_exchange_must_last(every):
    job = Job(Circumstances(runs_only_mpi=True))
    assert job.run(60, 500, messages=1, every=every) == "idle"
    assert job.run(32, 500, messages=2, every=every) == "idle"
    assert job.run(2, 500, messages=2, every=every) == "tcp_fallback"


@pytest.mark.parametrize(
    ("tcp", "verdict"), [(9, "rdma"), (11, "mixed"), (89, "mixed"), (91, "tcp_fallback")]
)
def test_a_transport_counts_from_a_tenth(tcp, verdict):
    assert Job().run(40, tcp * MB, (100 - tcp) * MB) == verdict


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [(50, 6, "mixed"), (50, 4, "rdma"), (100, 81, "tcp_fallback"), (100, 79, "mixed")],
)
def test_to_undo_a_verdict_the_share_must_go_twice_as_far(before, after, verdict):
    job = Job()
    job.run(40, before * MB, (100 - before) * MB)
    assert job.run(40, after * MB, (100 - after) * MB) == verdict


def test_the_window_holds_30_seconds_of_traffic_and_no_quiet_time():
    job = Job()
    job.run(10, 1000 * MB, 1000 * MB)
    assert (job.run(100), job.run(29, proven=MB), job.run(1, proven=MB)) == ("mixed", "mixed", "rdma")


@pytest.mark.parametrize(("unclear_seconds", "delay"), [(20, 200), (100, 600)])
def test_a_fallback_waits_ten_times_as_long_as_rdma_was_possible_or_ten_minutes(unclear_seconds, delay):
    job = Job()
    assert job.run(unclear_seconds, MB, possible=MB) == "unknown"
    assert (job.run(delay - 1, MB), job.run(1, MB)) == ("unknown", "tcp_fallback")


def test_bytes_that_may_be_anothers_undo_no_fallback():
    job = Job()
    job.run(20, MB)
    assert job.run(40, MB, possible=100 * MB) == "tcp_fallback"


@pytest.mark.parametrize(("possible", "verdict"), [(MB, "rdma"), (math.inf, "unknown")])
def test_15_seconds_of_possible_rdma_with_no_tcp(possible, verdict):
    job = Job()
    assert (job.run(14, possible=possible), job.run(1, possible=possible)) == ("idle", verdict)


@pytest.mark.parametrize(("tcp_seconds", "verdict"), [(3, "rdma"), (4, "unknown")])
def test_possible_rdma_is_not_enough_after_sustained_tcp(tcp_seconds, verdict):
    job = Job()
    job.run(tcp_seconds, MB)
    assert job.run(40, possible=MB) == verdict


def test_first_queries_hold_the_verdict_up_for_15_seconds_at_most():
    job = Job()
    assert [job.run(seconds, possible=MB, provisional=True) for seconds in (29, 1)] == ["idle", "rdma"]


@pytest.mark.parametrize(("by_ranks", "verdict"), [(4, "tcp_by_design"), (5, "tcp_fallback")])
def test_a_fallback_takes_the_ranks_own_tcp_for_half_of_the_time(by_ranks, verdict):
    job = Job(NO_RESOURCES)
    job.run(5, other=MB)
    assert job.run(by_ranks, MB) == verdict


@pytest.mark.parametrize(("tcp", "verdict"), [(15_300_000, "idle"), (15_360_000, "tcp_fallback")])
def test_a_job_that_ends_early_needs_15_mb_of_tcp(tcp, verdict):
    job = Job()
    job.run(1, tcp)
    job.tracker.finish(RESOURCES)
    assert job.tracker.verdict == verdict


@pytest.mark.parametrize(
    ("amount", "age", "circumstances", "verdict"),
    [
        (15 * MB, 10, NO_RESOURCES, "idle"),
        (16 * MB, 1200, NO_RESOURCES, "tcp_fallback"),
        (16 * MB, 1300, NO_RESOURCES, "idle"),
        (16 * MB, 10, RESOURCES, "idle"),
        (16 * MB, 10, Circumstances(tcp_is_expected=True), "tcp_by_design"),
    ],
)
def test_tcp_from_before_the_daemon_started(amount, age, circumstances, verdict):
    tracker = VerdictTracker()
    tracker.add_earlier_tcp(amount, age, circumstances)
    assert tracker.verdict == verdict


def test_tcp_waits_for_the_undecided_bytes_of_its_time_and_meets_only_its_own_rdma():
    tracker = VerdictTracker()
    tracker.add_rdma(RdmaUse(100, 110, 50 * MB, 50 * MB, 50 * MB))
    for now in range(101, 111):
        tracker.add_tcp(now, 1, Exchange(5 * MB), Exchange())
    assert not tracker.decide(3 * MB, 100, RESOURCES)
    assert tracker.is_deciding
    assert tracker.decide(3 * MB, 103, RESOURCES)
    assert tracker.verdict == "idle"
    assert tracker.decide(0, math.inf, RESOURCES)
    assert (tracker.verdict, tracker.figures.least_rdma_bytes) == ("mixed", pytest.approx(20 * MB))


def test_heavy_tcp_asks_for_quick_samples_and_then_for_queries():
    job = Job()
    job.run(1, MB)
    asked = [(job.tracker.is_close_to_verdict, job.tracker.wants_proof) for s in (3, 1, 25, 1) if job.run(s)]
    assert asked == [(True, True), (False, True), (False, True), (False, False)]


@pytest.mark.parametrize(("pending", "is_decided"), [(4 * MB, True), (6 * MB, False)])
def test_tcp_waits_only_for_undecided_bytes_that_are_a_twentieth_of_it(pending, is_decided):
    tracker = VerdictTracker()
    tracker.add_tcp(101, 1, Exchange(100 * MB), Exchange())
    assert tracker.decide(pending, 100, RESOURCES) == is_decided


def test_rdma_that_reaches_past_the_undecided_time_counts_in_proportion():
    tracker = VerdictTracker()
    tracker.add_rdma(RdmaUse(100, 110, 50 * MB, 50 * MB, 50 * MB))
    tracker.add_tcp(103, 3, Exchange(), Exchange())
    tracker.decide(MB, 103, RESOURCES)
    assert tracker.figures.least_rdma_bytes == pytest.approx(15 * MB)


def test_a_trickle_of_possible_rdma_is_quiet_time_however_far_apart_the_samples():
    assert Job().run(60, possible=12_700, every=5) == "idle"
