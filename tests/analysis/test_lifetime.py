"""What is kept of a job's whole life."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.simulation import GB, MB, Node

FORCED = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}


def step(node, transport, seconds, rate=30 * MB, pause=1):
    """Returns every cause that was exported meanwhile."""
    if transport == "tcp":
        node.job("A", "mpi", **FORCED).tcp_rate = rate
    else:
        node.job("A", "verbs")
        node.flow("A", rate)
    causes = set()
    for second in range(seconds + pause):
        if second == seconds:
            node.job("A", "plain")  # only the batch script
        node.tick()
        causes |= {cause.code for cause in node.view("A").state.causes}
    return causes


def life(node):
    node.end_job("A")
    return node.run(3).view("A").life


@pytest.mark.parametrize("pause", [0, 1, 5])
def test_a_step_on_tcp_is_not_forgotten_after_one_on_rdma(pause):
    node = Node()
    assert step(node, "tcp", 11, pause=pause) | step(node, "rdma", 6, 7 * MB) == {"openmpi_forced_tcp"}
    whole = life(node)
    assert (whole.verdict, whole.causes[0].code) == ("tcp_fallback", "openmpi_forced_tcp")
    assert [each.verdict for each in whole.steps] == ["tcp_fallback", "rdma"]


def test_twelve_short_steps_on_tcp():
    node = Node()
    for number in range(12):
        step(node, "tcp", 2 + number % 2, 10 * MB)
    assert "tcp_fallback" in node.verdicts["A"]
    assert life(node).verdict == "tcp_fallback"


def test_a_moment_on_tcp_does_not_decide_for_a_long_job_on_rdma():
    node = Node()
    step(node, "tcp", 5)
    step(node, "rdma", 300, 10 * GB)
    whole = life(node)
    assert (whole.verdict, whole.steps[0].verdict) == ("rdma", "tcp_fallback")


@pytest.mark.parametrize(
    ("stack", "rate", "verdict"), [("mpi", 100 * MB, "tcp_fallback"), ("mpi", 1000, "idle")]
)
def test_a_restart_in_a_quiet_phase_reads_what_the_sockets_have_carried(stack, rate, verdict):
    node = Node()
    job = node.job("A", stack)
    job.tcp_rate = rate
    node.run(600)
    job.tcp_rate = 0
    node.restart()
    view = node.run(8).view("A")
    assert (view.state.verdict, view.state.is_partial) == (verdict, True)


def test_a_restart_does_not_take_an_rdma_jobs_start_up_for_a_fallback():
    node = Node()
    node.ucx("A")
    node.jobs["A"].tcp_rate = 10 * MB
    node.run(5).jobs["A"].tcp_rate = 0
    node.restart()
    node.run(20)
    assert "tcp_fallback" not in node.verdicts["A"]


@given(
    st.lists(
        st.tuples(st.sampled_from(["tcp", "rdma"]), st.integers(1, 9), st.integers(0, 3)),
        min_size=1,
        max_size=5,
    )
)
def test_every_second_is_under_one_verdict(steps):
    node = Node()
    for transport, seconds, pause in steps:
        step(node, transport, seconds, pause=pause)
    whole = life(node)
    assert sum(whole.seconds.values()) == pytest.approx(node.view("A").seconds)
    assert sum(seconds for *_, seconds in whole.fallback_seconds) == whole.seconds.get("tcp_fallback", 0)
