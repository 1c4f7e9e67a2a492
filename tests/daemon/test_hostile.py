"""Clients and jobs that try to wear the daemon out, or to frame somebody else."""

import contextlib
import gc
import json
import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ibexporter.cli.main import COLLECTORS
from ibexporter.config import Config
from ibexporter.inspector.client import Inspector
from ibexporter.kernel.mounts import Root
from ibexporter.metrics.exposition import TEXT, Encoder
from ibexporter.model.workload import Process
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.jobs import inspection
from ibexporter.sampler.node import NodeSampler, Setup
from ibexporter.schedulers.base import FoundJobs, Job
from ibexporter.schedulers.slurm import SLURM
from tests.support import daemon
from tests.support import testbed as net
from tests.support.daemon import Daemon
from tests.support.testbed import Bed
from tests.support.tree import SLURM_SCOPE
from tests.support.waiting import wait_for

# What the packaged unit allows.
MEMORY_CAP = 512 << 20


@pytest.fixture
def running(tree, processes, sockets):
    tree.device()
    started = Daemon(processes, *daemon.on(tree), "--path.socket", sockets / "s")
    yield started
    assert started.stop() == 0
    assert "Traceback" not in started.log


def ask(path, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        with contextlib.suppress(OSError):
            connection.sendall(request)
        return json.loads(connection.makefile().readline())


def test_200_scrapers_at_once(running):
    with ThreadPoolExecutor(200) as pool:
        assert set(pool.map(lambda _: running.scrape().value("ib_devices"), range(400))) == {1}


def test_slow_and_half_open_clients_do_not_lock_a_scraper_out(running):
    with contextlib.ExitStack() as stack:
        for number in range(600):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", running.port)))
            client.sendall([b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 20][number % 3])
        assert running.scrape().value("ib_devices") == 1
        wait_for(lambda: len(os.listdir(f"/proc/{running.process.pid}/fd")) < 350)


@pytest.mark.parametrize(
    "start",
    [
        b"GET /",
        b"GET / HTTP/1.1\r\nA: ",
        b"POST /metrics HTTP/1.1\r\nHost: a\r\nContent-Length: 999999999\r\n\r\n",
        b"\x16\x03",
    ],
)
def test_an_oversized_http_request(running, start):
    with socket.create_connection(("127.0.0.1", running.port)) as client, pytest.raises(ConnectionError):
        client.sendall(start + b"a" * (64 << 20))
    assert running.scrape().value("ib_devices") == 1


def test_the_unix_socket_under_abuse(running, sockets):
    path = sockets / "s"
    for request in (b"a" * (1 << 20), b"{}\n", b"\xff\n", b"[" * 4000 + b"\n"):
        assert "malformed" in ask(path, request)["refusal"]
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(path))
        assert running.scrape().value("ib_devices") == 1
        # The silent ones are dropped, though they are still open on this side.
        wait_for(lambda: "overview" in ask(path, b'{"about": "overview"}\n'), every=0.5)


HOARDER = """
import resource, socket, struct, sys
count, first = map(int, sys.argv[1:])
resource.setrlimit(resource.RLIMIT_NOFILE, (count + 50, count + 50))
listener, kept = socket.create_server(("127.0.0.1", 0)), []
for _ in range(count // 2):
    kept.append(socket.create_connection(listener.getsockname(), source_address=(f"127.0.{first}.1", 0)))
    kept.append(listener.accept()[0])
    kept[-1].setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
print(flush=True)
sys.stdin.read()
"""


def test_a_hostile_job_neither_frames_nor_starves_its_neighbours(tmp_path):
    each = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 96, 4000)
    with Bed(tmp_path) as bed:
        bed.tree.device()
        bed.start_daemon(prefix=("prlimit", f"--data={MEMORY_CAP}"), jobs={"labels": ["name"]})
        forged = {
            "SLURM_JOB_ID": "2",
            "SLURM_JOB_NAME": 'x"} 1\nib_job_transport{job_id="2",verdict="tcp_fallback"} 1\n#',
            "SLURM_JOB_NODELIST": "n[1-2],"
            + ",".join(f"a{n}[1-999999999]b[1-999999999]" for n in range(2000)),
            **{f"PADDING{n}": "x" * 100_000 for n in range(15)},
        }
        hostile = bed.rank({"host": net.N2}, environment=forged, name="slurmstepd: [2.0]")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        hoarders = [
            bed.start([*bed.inside, sys.executable, "-IS", "-c", HOARDER, each, n], **pipes)
            for n in range(1, 2 + 100_000 // each)
        ]
        assert all(hoarder.stdout.readline() for hoarder in hoarders)
        task = f"{SLURM_SCOPE}/job_1/step_0/user/task_0"
        for number in range(3000):
            bed.tree.cgroup(f"{task}/slurmstepd.scope/job_{number % 50}/{'deep/' * (number // 50)}")
        bed.tree.cgroup(task, hostile.pid, *(hoarder.pid for hoarder in hoarders))
        hostile.go()

        bed.job(2)
        bed.job(3, {"host": net.N2})
        bed.verdict_becomes(3, "tcp_fallback")
        metrics = bed.verdict_becomes(1, "tcp_fallback")
        assert metrics.labels("ib_job_info", "job_id") == {"1", "2", "3"}
        assert (metrics.verdict(2), bed.tcp_bytes(2)) == ("idle", 0)
        assert metrics.value("process_resident_memory_bytes") < MEMORY_CAP / 2
        assert "Traceback" not in bed.daemon.log


def test_15_000_short_jobs_leave_memory_descriptors_and_series_flat(tree, monkeypatch):
    """Their processes are made up in memory: writing as many to disk would take minutes."""
    port, now, at_once = tree.device(), 1000, 30

    def find(now):
        return FoundJobs(
            tuple(Job(SLURM, str(n), n, pids=(n,)) for n in range(now * at_once, (now + 1) * at_once))
        )

    def read(self, versions):
        return [
            Process(pid, "app", 1000, sockets=(pid,), devices=(port.uverbs,) * (pid % at_once == 0))
            for pid in versions
        ]

    monkeypatch.setattr(Inspector, "read", read)
    monkeypatch.setattr(inspection, "read_status", lambda *_: None)
    monkeypatch.setattr(inspection, "MOST_READS_PER_USER", at_once)
    sampler = NodeSampler(
        Setup(Root(tree.sys), Root(tree.proc), COLLECTORS, Config(), clock=lambda: now), find
    )
    pipeline = Pipeline(sampler, Config())
    encoder, sizes, finished = Encoder(TEXT, ()), [], 0
    for now in range(1000, 1505):
        port.move(4000)
        sampler.read_timeout_seconds = 60
        snapshot = pipeline.sample(now)
        finished += len(pipeline.finished)
        if now % 100 == 0:
            series = encoder.encode(snapshot, compress=False).count(b"\n")
            gc.collect()
            sizes.append((sys.getallocatedblocks(), len(os.listdir("/proc/self/fd")), series))
    sampler.close()
    assert finished >= 15_000
    (memory, descriptors, series), last = sizes[1], sizes[-1]
    assert last[0] < memory + 2000  # One block kept for each job would be 12,000.
    assert last[1] <= descriptors
    assert last[2] == series
