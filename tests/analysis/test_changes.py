"""What the debug log is told about each change of verdict, cause and finding."""

from ibexporter.analysis.job.changes import JobChange
from tests.support.simulation import GB, MB, Node


def changes_in(node, seconds):
    return [change for _ in range(seconds) if node.tick() for change in node.pipeline.analyzer.changes]


def test_a_fallback_comes_once_with_its_figures_and_its_causes_evidence():
    node = Node()
    node.job("A", "ucx", UCX_TLS="tcp", OMPI_MCA_pml="ucx")
    node.jobs["A"].tcp_rate = 100 * MB
    verdict, cause = changes_in(node, 20)
    assert (verdict.job_id, verdict.before, verdict.after) == ("A", "idle", "tcp_fallback")
    figures = verdict.figures
    assert 3.5 <= figures.heavy_tcp_seconds <= figures.seconds <= 5
    assert figures.tcp_bytes == 5 * 2 * 100 * MB  # Five readings each show both directions.
    assert figures.most_rdma_bytes == 0
    (shown,) = node.view("A").state.causes
    assert cause == JobChange("A", "cause", before="", after=shown.code, evidence=shown.evidence)


def test_a_job_that_leaves_tcp_loses_its_cause():
    node = Node()
    flow = node.flow("A", 0)
    node.jobs["A"].tcp_rate = 100 * MB
    (cause,) = node.run(25).view("A").state.causes
    flow.sends = 10 * GB
    verdict, gone, *_ = changes_in(node, 5)
    assert (verdict.before, verdict.after) == ("tcp_fallback", "mixed")
    assert GB < verdict.figures.least_rdma_bytes <= verdict.figures.most_rdma_bytes
    assert gone == JobChange("A", "cause", before=cause.code, after="")


def test_a_verdict_that_rests_on_no_traffic_has_no_figures():
    node = Node()
    node.job("A", nodes=1)
    assert [str(change) for change in changes_in(node, 5)] == ["job 'A': verdict idle -> local_only"]


def test_a_finding_comes_with_its_evidence_and_goes():
    node = Node()
    flow = node.flow("A", 0)
    (came,) = [change for _ in range(80) if node.tick(5) for change in node.pipeline.analyzer.changes]
    assert (came.subject, came.after) == ("finding", "never_connected")
    assert came.evidence
    flow.sends = flow.receives = GB
    assert JobChange("A", "finding", before="never_connected", after="") in changes_in(node, 15)


def test_a_jobs_text_cannot_forge_a_line():
    change = JobChange("A\nB", "cause", before="", after="ucx_tls", evidence="UCX_TLS=\n\x1b[2J")
    assert str(change).isprintable()


def test_the_pipeline_logs_a_fallback_with_its_figures_and_cause(caplog):
    caplog.set_level("DEBUG")
    node = Node()
    node.job("A", "mpi", OMPI_MCA_pml="ob1", OMPI_MCA_btl="tcp,self").tcp_rate = 100 * MB
    (cause,) = node.run(10).view("A").state.causes
    assert [line for line in caplog.messages if line.startswith("job ")] == [
        "job 'A': verdict idle -> tcp_fallback: "
        "in 4.1 s of traffic, TCP 1000000000 bytes (heavy for 4.1 s), RDMA 0 to 0 bytes",
        f"job 'A': cause none -> openmpi_forced_tcp: {cause.evidence!r}",
    ]
