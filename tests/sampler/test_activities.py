"""Reading what a job's processes are doing."""

import contextlib
import os
import signal
import socket
import sys
import threading
from subprocess import PIPE

import msgspec
import pytest

from ibexporter.inspector.client import FIRST_READ_BYTES, HelperUnreachable, Inspector
from ibexporter.inspector.protocol import Reply
from ibexporter.model.workload import Activity
from ibexporter.sampler.jobs.activities import ActivitySampler
from ibexporter.sampler.workers import Workers
from tests.support import daemon
from tests.support.tree import SLURM_SCOPE, write
from tests.support.waiting import wait_for


@pytest.fixture
def workers():
    with contextlib.closing(Workers()) as made:
        yield made


def test_a_real_process_through_the_inspector(processes, sockets):
    script = (
        "import os; os.write(os.open(os.devnull, os.O_WRONLY), bytes(50_000_000)); print(flush=True); input()"
    )
    writer = processes.start([sys.executable, "-c", script], stdin=PIPE, stdout=PIPE)
    processes.start([*daemon.COMMAND, "inspector", "--path.inspector", sockets / "inspector"])
    writer.stdout.readline()
    os.kill(writer.pid, signal.SIGSTOP)

    def read_once_stopped():
        with contextlib.suppress(HelperUnreachable):
            activities = Inspector("", str(sockets / "inspector")).activities([writer.pid, 2**31 - 1])
            return activities[0].state == "T" and activities

    (activity,) = wait_for(read_once_stopped)
    assert 50_000_000 <= activity.io_bytes < 60_000_000


def test_a_name_that_looks_like_more_fields(tree):
    stat = f"10 (a) T (b) R 1 {'0 ' * 9}250 50 {'0 ' * 6}77 4096"
    write(tree.proc, {"10/stat": stat, "10/io": "rchar: 3\nwchar: 4\nwrite_bytes: 9", "11/stat": "11 (cut"})
    assert Inspector(str(tree.proc), "").activities([10, 11, 12]) == [Activity(10, 77, "R", 3, 7)]


@pytest.mark.parametrize(
    ("file", "text", "is_frozen"),
    [
        ("cgroup.events", "populated 1\nfrozen 1", True),
        ("cgroup.events", "populated 1\nfrozen 0", False),
        ("freezer.state", "FROZEN", True),
        ("freezer.state", "THAWED", False),
    ],
)
def test_a_frozen_step(tree, workers, file, text, is_frozen):
    tree.slurm_job(1, tree.process(10))
    job = tree.cgroups / SLURM_SCOPE / "job_1"
    write(job / "step_0/user/task_0", {file: text})
    sampler = ActivitySampler(Inspector(str(tree.proc), ""))
    sampler.start(workers, 0, {"1": ([10], [str(job)])})
    workers.wait(60)
    assert [each.is_frozen for each in sampler.collect()["1"].processes] == [is_frozen]


def test_a_stuck_job_holds_up_no_other_and_takes_one_thread(workers):
    released, asked = threading.Event(), []

    class Stuck:
        def activities(self, pids):
            asked.extend(pids)
            if pids == [10]:
                released.wait()
            return []

    sampler = ActivitySampler(Stuck())
    try:
        for now in (0, 100):
            sampler.start(workers, now, {"stuck": ([10], []), "other": ([20], [])})
            wait_for(
                lambda now=now: workers.wait(0.05) or [a.time for a in sampler.collect().values()] == [now]
            )
        assert sorted(asked) == [10, 20, 20]
    finally:
        released.set()


def test_the_ports_users_are_surveyed_in_a_jobs_first_sample(tree, node):
    tree.device()
    node.tick(times=3)
    device = node.sampler._devices._devices["mlx5_0"].sampler
    read, surveys = device.read, []
    device.read = lambda now, request: surveys.append(request.count_users) or read(now, request)
    node.tick()
    tree.slurm_job(1, tree.process(10))
    assert node.tick(5).labels("ib_job_info", "job_id") == {"1"}
    assert surveys == [False, True]


def test_a_reply_that_takes_several_reads_arrives_whole(sockets):
    activities = [Activity(pid, 1, "R", 0) for pid in range(1, 3000)]
    reply = msgspec.json.encode(Reply(activities=activities))
    assert len(reply) > FIRST_READ_BYTES

    def answer():
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            request.read()
            connection.sendall(reply)

    with socket.create_server(str(sockets / "inspector"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=answer, daemon=True).start()
        assert Inspector("/proc", listener.getsockname()).activities([1]) == activities
