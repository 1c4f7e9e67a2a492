"""A job's end, its return, and an exception in the middle of a sample."""

import math

import pytest
from msgspec.structs import replace

from ibexporter.analysis.job.lifetime import Lifetime
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.rdma.ledger import PortLedger
from ibexporter.model.hardware import DOWN
from ibexporter.model.snapshot import Finding, JobState
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import Hints, Runtime
from tests.support.simulation import GB, MB, Node

CAUSE = Finding("undetermined", evidence="", fix="", actor="user")


def test_an_exception_at_one_port_loses_none_of_the_bytes_of_the_port_before(monkeypatch):
    node = Node(rails=2)
    node.flow("A", GB)
    node.run(5)
    working = PortLedger.update

    def failing(ledger, interval, sweep, owners, port):
        return 1 / 0 if port.id.device == "hca1" else working(ledger, interval, sweep, owners, port)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(PortLedger, "update", failing)
        node.tick()
    node.rest(10)
    assert node.given("A") + node.unattributed("no_job") == pytest.approx(node.carried, abs=100)


def test_a_job_ends_even_if_its_last_verdict_fails(monkeypatch):
    node = Node()
    node.flow("A", GB)
    node.run(3).end_job("A")
    monkeypatch.setattr(JobTracker, "decide", lambda *_, **__: 1 / 0)
    (state,) = [view.state for _ in range(6) if node.tick() for view in node.finished]
    assert (state.ended, state.ports, state.unknown_reason) == (True, (), "analysis_failed")


def test_an_ended_job_is_final_after_3_seconds_and_forgotten_after_5_minutes():
    node = Node()
    node.job("A")
    node.run(2).end_job("A")
    assert [len(node.finished) for _ in range(5) if node.tick()] == [0, 0, 0, 1, 0]
    assert [job.seconds for job in node.tick(295).jobs] == [2]
    assert not node.tick().jobs


def test_a_steps_verdict_stays_for_a_minute_unless_the_next_step_has_its_own():
    node = Node()
    node.job("A", "mpi").tcp_rate = 100 * MB
    node.run(6).job("A", "plain")
    node.run(2).tick(59)
    assert node.verdict("A") == "tcp_fallback"
    assert node.run(1).verdict("A") == "idle"


def test_the_pause_between_samples_follows_the_jobs():
    node = Node()

    def pause():
        return node.pipeline.analyzer.wants.pause

    assert pause() == math.inf
    job = node.job("A", "mpi")
    assert node.run(2) and pause() == 3
    job.tcp_rate = 100 * MB
    assert node.run(1) and pause() == 0
    assert node.run(5) and pause() == 5


def test_a_view_has_the_rates_and_times_of_the_jobs_traffic():
    node = Node()
    job = node.job("A", "mpi")
    node.run(4)
    job.tcp_rate = 10 * MB
    (row,) = node.run(9).view("A").tcp
    assert row.rates == (10 * MB, 10 * MB)
    job.tcp_rate = 0
    view = node.run(7).view("A")
    assert (view.seconds, view.first_traffic_after, view.quiet_seconds) == (19, 4, 7)
    assert view.tcp[0].rates == (0, 0)


def test_a_long_list_of_steps_drops_the_mildest_and_keeps_a_fallback():
    node = Node()
    node.job("A", "mpi").tcp_rate = 100 * MB
    node.run(6)
    for _ in range(102):
        node.job("A", "mpi")
        node.tick()
    life = node.view("A").life
    assert (len(life.steps), life.steps_left_out, life.steps[0].verdict) == (101, 2, "tcp_fallback")


@pytest.mark.parametrize(("ended", "causes"), [(False, (CAUSE,)), (True, ())])
def test_a_fallback_that_has_had_no_time_yet_counts_with_its_cause_only_while_the_job_runs(ended, causes):
    lifetime = Lifetime()
    lifetime.count(100, Verdict.RDMA, (), is_deciding=False)
    state = JobState("A", "slurm", 0, ended=ended, verdict=Verdict.TCP_FALLBACK, causes=(CAUSE,))
    life = lifetime.life(state, 0, 0)
    assert (life.verdict, life.causes) == ("rdma" if ended else "tcp_fallback", causes)


def test_a_job_that_is_requeued_between_two_samples_starts_with_no_verdict():
    node = Node()
    job = node.job("A", "mpi")
    job.tcp_rate = 100 * MB
    assert node.run(6).verdict("A") == "tcp_fallback"
    job.tcp_rate, job.reading = 0, replace(job.reading, run=job.reading.run + 1)
    assert node.run(1).verdict("A") == "idle"


def test_a_link_that_fails_before_the_fallback_is_the_cause_if_the_start_showed_none():
    node = Node()
    job = node.job("A", "verbs")
    node.run(2)
    node.adapters[0].link = replace(node.adapters[0].link, state=DOWN)
    job.tcp_rate = 100 * MB
    assert node.run(20).view("A").state.causes[0].code == "no_active_port"


def test_tcp_by_design_names_a_faster_choice():
    node = Node()
    runtime = Runtime(
        {}, ("/opt/torch/libtorch_cpu.so", "/opt/torch/libnccl.so.2"), threads=("gloo_tcp_loop",)
    )
    node.start_job("A", runtime, Hints(2, ("gpu[01-02]",))).tcp_rate = 100 * MB
    state = node.run(10).view("A").state
    assert (state.verdict, [cause.code for cause in state.causes]) == ("tcp_by_design", ["gloo_backend"])
