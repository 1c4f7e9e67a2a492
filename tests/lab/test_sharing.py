"""Jobs that share one port, each against its own count."""

import itertools
import time

import pytest

from tests.lab.jobs import UNLIMITED, VERBS, error, settled
from tests.lab.wire import Wire

SECONDS = 30
KIB = 1024
DIRECTIONS = ("transmitted", "received")
# Soft-RoCE's IP, UDP and InfiniBand headers.
HEADERS = 44
# Each job's messages a second.
TWO, FOUR = (80, 15), (40, 28, 18, 12)


class Run:
    """Starts the jobs' traffic together, and gives each node's counters before and after."""

    def __init__(self, lab, jobs):
        self.lab, self.jobs = lab, jobs
        self.start_file = lab.share / f"start-{time.monotonic_ns()}"
        self.started = []

    def mpi(self, pause, more=""):
        arguments = f"--start /lab/{self.start_file.name} --pause {pause} {more}"
        self.started.append(self.jobs.mpi(f"{UNLIMITED}; {VERBS}", arguments))
        return self.started[-1]

    def perftest(self, test, size, per_second, client="n1"):
        port = 18600 + len(self.started)
        script = f"sh /lab/perftest.sh {test} {port} {size} {per_second * SECONDS} {per_second}"
        self.started.append(self.jobs.submit(f"{script} /lab/{self.start_file.name} {client}", UNLIMITED))
        return self.started[-1]

    def go(self, seconds=SECONDS):
        self.before = {node: node.scrape() for node in self.lab.nodes}
        for job in self.started:
            job.wait_for("ready", 2)
        time.sleep(3)
        self.start_file.touch()
        time.sleep(seconds)
        for job in self.started:
            job.stop()
        self.counted = {job: job.wait_for("bytes", 2)[0]["bytes"] for job in self.started}
        for job in self.started:
            job.wait()
        self.after = {node: settled(node) for node in self.lab.nodes}

    def advance(self, node, name, **labels):
        return self.after[node].total(name, **labels) - self.before[node].total(name, **labels)

    def given(self, node, job, direction):
        return self.advance(node, f"ib_job_rdma_{direction}_bytes_total", job_id=job.id)

    def attributed(self, node):
        """The share of the port's bytes that jobs were given. The rest must all be accounted for."""
        port = jobs = 0
        for direction in DIRECTIONS:
            moved = self.advance(node, f"ib_port_data_{direction}_bytes_total")
            given = sum(self.given(node, job, direction) for job in self.started)
            rest = (f"ib_unattributed_{direction}_bytes_total", f"ib_pending_{direction}_bytes")
            assert given + sum(self.advance(node, name) for name in rest) == moved
            port, jobs = port + moved, jobs + given
        return jobs / port

    def check(self, figure, flows):
        """`flows` gives the nodes and directions in which each job's data went."""
        errors = [
            error(self.given(node, job, d), self.counted[job])
            for job in self.started
            for node, d in flows(job)
        ]
        attributed = min(map(self.attributed, self.lab.nodes))
        shares = "/".join(
            f"{100 * count / sum(self.counted.values()):.0f}" for count in self.counted.values()
        )
        figure(
            f"shares {shares}: off by {min(errors):+.1%} to {max(errors):+.1%}; {attributed:.1%} attributed"
        )
        assert max(map(abs, errors)) < 0.05
        assert attributed >= 0.9


@pytest.fixture
def run(lab, jobs):
    return Run(lab, jobs)


def exhaustive(*values, name):
    return pytest.param(*values, id=name, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    "pauses", [pytest.param((0, 0.06), id="two"), exhaustive((0.03, 0.06, 0.1, 0.15), name="four")]
)
def test_steady_mpi_jobs(lab, run, figure, pauses):
    """Nothing shows whose the handshakes' short packets are, so a light job gets little more than its least."""
    for pause in pauses:
        run.mpi(pause)
    run.go()
    heaviest = max(run.started, key=run.counted.get)
    errors = []
    for node, job, direction in itertools.product(lab.nodes, run.started, DIRECTIONS):
        given, truth = run.given(node, job, direction), run.counted[job]
        possible = run.advance(node, f"ib_job_rdma_{direction}_possible_bytes_total", job_id=job.id)
        errors.append(error(given, truth))
        assert given < 1.05 * truth
        assert given + possible * (job is not heaviest) > 0.95 * truth
    attributed = min(map(run.attributed, lab.nodes))
    figure(f"off by {min(errors):+.1%} to {max(errors):+.1%}; {attributed:.1%} attributed")
    assert attributed >= 0.9


@pytest.mark.exhaustive
def test_mpi_jobs_with_compute_phases(lab, run, figure):
    run.mpi(0, "--burst 150 --compute 1.5")
    run.mpi(0.02, "--burst 40 --size 262000")
    run.go(seconds=60)
    run.check(figure, lambda job: [(node, direction) for node in lab.nodes for direction in DIRECTIONS])


@pytest.mark.parametrize(
    ("test", "rates"),
    [
        exhaustive("read", FOUR, name="read-four"),
        exhaustive("read", TWO, name="read-two"),
        *(exhaustive(test, TWO, name=f"{test}-two") for test in ("write", "send")),
        *(exhaustive(test, FOUR, name=f"{test}-four") for test in ("write", "send")),
    ],
)
def test_perftest(lab, run, figure, test, rates):
    for rate in rates:
        run.perftest(test, 64 * KIB, rate)
    run.go()
    sender, receiver = (lab.n2, lab.n1) if test == "read" else (lab.n1, lab.n2)
    run.check(figure, lambda job: [(sender, "transmitted"), (receiver, "received")])


def check_nobody_gets_too_much(lab, run, figure, on_the_wire):
    """`on_the_wire` has each job's sending node, and its bytes from there and back."""
    worst = 0
    for job, (sender, forth, back) in on_the_wire.items():
        for node in lab.nodes:
            for direction, truth in zip(
                DIRECTIONS, (forth, back) if node is sender else (back, forth), strict=True
            ):
                worst = max(worst, run.given(node, job, direction) / truth)
    figure(
        f"at most {worst:.2f} times its own bytes; {1 - min(map(run.attributed, lab.nodes)):.1%} stayed shared"
    )
    assert worst <= 1.1


def wire(run, job, size):
    """The bytes of a job's data packets, and of an acknowledgement or request for each message."""
    messages = run.counted[job] // size
    return run.counted[job] + messages * -(-size // 4096) * HEADERS, messages * (HEADERS + 4)


@pytest.mark.exhaustive
def test_tiny_beside_large_messages(lab, run, figure):
    tiny, large = run.perftest("write", 64, 200), run.perftest("write", KIB * KIB, 6)
    run.go()
    on_the_wire = {tiny: (lab.n1, *wire(run, tiny, 64)), large: (lab.n1, *wire(run, large, KIB * KIB))}
    check_nobody_gets_too_much(lab, run, figure, on_the_wire)


@pytest.mark.exhaustive
def test_read_beside_write(lab, run, figure):
    reading, writing = run.perftest("read", 64 * KIB, 30), run.perftest("write", 64 * KIB, 60)
    run.go()
    on_the_wire = {
        reading: (lab.n2, *wire(run, reading, 64 * KIB)),
        writing: (lab.n1, *wire(run, writing, 64 * KIB)),
    }
    check_nobody_gets_too_much(lab, run, figure, on_the_wire)


ROW = "{:.1%} of the port, given {:.1%} and possibly {:.1%} more"
MIXES = {
    "steady": ["--size 8", "--size 10000", f"--size {KIB * KIB}"],
    "phases": ["--size 8 --burst 400", "--size 10000 --burst 800", f"--size {KIB * KIB} --burst 15"],
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("mix", MIXES)
def test_three_mpi_jobs_with_messages_from_8_bytes_to_a_mebibyte(lab, run, figure, mix):
    for arguments in MIXES[mix]:
        run.mpi(0, arguments)
    wire = Wire(lab)
    wire.learn(run.started)
    run.go(seconds=60)
    wire.stop()
    rows = []
    for node, other in (lab.nodes, lab.nodes[::-1]):
        for direction, receiver in zip(DIRECTIONS, (other, node), strict=True):
            port = run.advance(node, f"ib_port_data_{direction}_bytes_total")
            for job in run.started:
                truth = wire.received(receiver, job)
                possible = run.advance(node, f"ib_job_rdma_{direction}_possible_bytes_total", job_id=job.id)
                rows.append((truth / port, run.given(node, job, direction) / truth, possible / truth))
            figure(f"{node.name} {direction}: " + "; ".join(map(ROW.format, *zip(*rows[-3:], strict=True))))
    for of_port, given, possible in rows:
        assert given <= 1.1
        # Connection set-up and the first exchange are before or outside the count on the wire.
        assert given + possible >= 0.99
        # A lighter job's estimate depends on how its phases happen to fall, so it is reported and not asserted.
        assert given >= 0.9 or of_port < 0.5 or mix == "steady"
    assert max(of_port for of_port, _, _ in rows) >= 0.5 or mix == "steady"
    assert min(map(run.attributed, lab.nodes)) > 0.5
