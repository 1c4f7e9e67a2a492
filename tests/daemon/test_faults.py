"""Reads that hang, things that vanish, and jobs that fight back."""

import contextlib
import os
import random
import shutil
import sys
import threading
import time

import pytest

from ibexporter.analysis.attribution import Attribution
from ibexporter.analysis.job.table import MOST_ENDED_JOBS
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.networks import Networks
from ibexporter.inspector.client import HelperUnreachable, Inspector
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model.workload import KnownProcess
from ibexporter.sampler.jobs import inspection
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.tree import MLX5_HARDWARE, SLURM_SCOPE, write
from tests.support.waiting import wait_for

SENT = "ib_port_data_transmitted_bytes_total"


def hang(path):
    """Opening a FIFO blocks until someone writes to it."""
    path.unlink()
    os.mkfifo(path)


def release(path, content=b"0\n"):
    fifo = path.rename(path.with_name("fifo"))
    path.write_bytes(content)
    with contextlib.suppress(OSError):
        os.close(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK))


def test_a_device_that_hangs_holds_up_nothing_and_recovers(tree, node):
    stuck, healthy = tree.device("mlx5_0"), tree.device("mlx5_1")
    node.tick()
    node.patience = 0.1
    hang(stuck.path / "counters/port_xmit_data")
    threads = threading.active_count()
    healthy.move(4000)
    metrics = wait_for(lambda: (m := node.tick(6, times=3)).value(SENT, device="mlx5_1") == 4000 and m)
    assert metrics.labels("ibexporter_source_stale", "device", source="device") == {"mlx5_0", "mlx5_1"}
    assert [metrics.value("ibexporter_source_stale", device=name) for name in ("mlx5_0", "mlx5_1")] == [1, 0]
    assert metrics.value(SENT, device="mlx5_0") is None
    assert threading.active_count() <= threads + 4

    release(stuck.path / "counters/port_xmit_data", b"100\n")
    metrics = wait_for(lambda: (m := node.tick()).value(SENT, device="mlx5_0") == 400 and m)
    assert metrics.value("ibexporter_source_stale", device="mlx5_0") == 0


def test_one_users_stuck_jobs_hold_up_nobody_elses_and_recover(tree, node):
    port = tree.device()
    node.tick()
    node.patience = 0.1
    threads = threading.active_count()
    for job in range(100, 140):
        tree.slurm_job(job, tree.process(job, uid=1000))
        hang(tree.proc / f"{job}/environ")
    tree.slurm_job(200, tree.process(200, uid=2000, holds=[port]))
    wait_for(lambda: node.tick(4).value("ib_job_port_info", job_id="200"))
    wait_for(lambda: len(node.tick(4).find("ib_job_unknown_reason", reason="processes_stuck")) == 40)
    assert node.tick().value("ibexporter_source_stale", source="processes") == 1
    wait_for(lambda: threading.active_count() <= threads + inspection.MOST_READS_PER_USER + 3)

    for job in range(100, 140):
        release(tree.proc / f"{job}/environ")
    wait_for(lambda: not node.tick(4).find("ib_job_unknown_reason", reason="processes_stuck"))


def test_with_reads_stuck_from_the_start_it_serves_and_stops(tree, processes):
    hang(tree.device("mlx5_0").path / "state")
    tree.device("mlx5_1")
    tree.slurm_job(1, tree.process(10))
    hang(tree.proc / "10/maps")
    running = Daemon(processes, *daemon.on(tree))
    wait_for(lambda: running.scrape().labels(SENT, "device") == {"mlx5_1"})
    assert running.stop() == 0


def test_jobs_processes_and_devices_that_vanish_mid_read(tree, node, caplog):
    stopping = threading.Event()

    def churn():
        for number in range(10**6):
            port = tree.device("churn0", hardware=MLX5_HARDWARE)
            tree.slurm_job(number, tree.process(10, holds=[port]))
            time.sleep(random.random() / 200)
            shutil.rmtree(tree.proc / "10")
            tree.end_slurm_job(number)
            tree.remove_device("churn0")
            if stopping.is_set():
                return

    steady = tree.device("mlx5_0")
    churning = threading.Thread(target=churn)
    churning.start()
    try:
        for step in range(1, 301):
            steady.move(4)
            assert node.tick().value(SENT, device="mlx5_0") == 4 * step
    finally:
        stopping.set()
        churning.join()
    assert not [record for record in caplog.records if record.exc_info]
    assert not node.tick(times=2).find("ib_job_info")


def test_a_job_holds_no_port_of_a_device_that_has_gone(tree, node):
    tree.slurm_job(1, tree.process(10, holds=[tree.device()]))
    assert node.tick().find("ib_job_port_info")
    tree.remove_device("mlx5_0")
    assert not node.tick().find("ib_job_port_info")


def test_a_reused_pid_inherits_nothing(tree, node):
    port = tree.device()
    tree.slurm_job(1, tree.process(10, holds=[port], mapped=["/libmpi.so.40"]), tree.process(11))
    assert node.sample().jobs[0].state.stacks == ("Open MPI",)
    tree.slurm_job(1, 11)
    tree.slurm_job(2, tree.process(10, started=99))
    node.sample()
    port.move(4000)
    assert not node.tick().find("ib_job_rdma_transmitted_bytes_total")
    assert node.snapshot.jobs[1].state.stacks == ()


def test_a_pid_that_is_reused_during_a_read_is_dropped(tree):
    tree.process(10, environment={"UCX_TLS": "tcp"})
    hang(tree.proc / "10/maps")
    results = []
    reading = threading.Thread(
        target=lambda: results.append(ProcessReader(str(tree.proc)).read_all({10: KnownProcess()}))
    )
    reading.start()
    with open(tree.proc / "10/maps", "w"):
        write(tree.proc / "10", {"stat": f"10 (other) S 1 {'0 ' * 15}1 0 99 4096"})
    reading.join()
    assert results == [[]]


def test_a_step_of_the_wall_clock_changes_no_rate_or_lifetime(tree, node, monkeypatch):
    port = tree.device()
    tree.slurm_job(1, tree.process(10, holds=[port]))
    node.tick()
    for step in (86_400, -86_400, 0):
        monkeypatch.setattr(time, "time", lambda step=step: 1.8e9 + step)
        port.move(4000)
        metrics = node.tick()
        if step > 0:
            tree.end_slurm_job(1)
    assert metrics.value("ib_port_transmitted_peak_bytes_per_second") == 4000
    assert metrics.value("ib_job_rdma_transmitted_bytes_total") == 8000


@pytest.mark.needs("prlimit")
def test_with_few_descriptors_every_counter_is_still_read(tree, processes):
    ports = [tree.device(f"mlx5_{n}", hardware=MLX5_HARDWARE) for n in range(16)]
    running = Daemon(processes, *daemon.on(tree), command=("prlimit", "--nofile=64", *daemon.COMMAND))
    ports[-1].move(4000)
    metrics = wait_for(lambda: (m := running.scrape()).total(SENT) == 4000 and m)
    assert len(metrics.find("ib_out_of_buffer_drops_total")) == 16


def test_an_inspector_that_is_away_is_reported_and_found_again(tree, processes, sockets):
    tree.slurm_job(1, tree.process(10, environment={"SLURM_JOB_NUM_NODES": 1}))
    flags = ("--path.inspector", sockets / "inspector")
    running = Daemon(processes, *daemon.on(tree), *flags)
    assert running.scrape().labels("ib_job_unknown_reason", "reason") == {"inspector_unreachable"}
    processes.start([*daemon.COMMAND, "inspector", *daemon.on(tree), *flags])
    wait_for(lambda: running.scrape().verdict(1) == "local_only")


def test_series_are_capped(tree, node):
    for job in range(1100):
        tree.slurm_job(job, 10)
    tree.process(10)
    metrics = wait_for(lambda: len((m := node.tick(4)).find("ib_job_info")) == 1024 and m)
    assert metrics.value("ibexporter_jobs_over_limit") == 76
    shutil.rmtree(tree.cgroups / SLURM_SCOPE)
    assert len(node.tick().find("ib_job_first_seen_timestamp_seconds")) == MOST_ENDED_JOBS


@pytest.mark.parametrize("method", ["socket.socket.accept", "threading.Thread.start"])
def test_the_inspector_outlives_running_out_of_descriptors_or_threads(tree, processes, sockets, method):
    failing = f"""if True:
        import runpy, socket, threading
        errors, works = [OSError(24, "") if "accept" in "{method}" else RuntimeError()] * 3, {method}
        def fail_at_first(self):
            if errors:
                raise errors.pop()
            return works(self)
        {method} = fail_at_first
        runpy.run_module("ibexporter", run_name="__main__")
    """
    tree.process(10)
    path = sockets / "inspector"
    processes.start([sys.executable, "-c", failing, "inspector", *daemon.on(tree), "--path.inspector", path])

    def read():
        with contextlib.suppress(HelperUnreachable):
            return Inspector("", str(path)).read({10: KnownProcess()})

    assert [process.pid for process in wait_for(read)] == [10]


@pytest.mark.parametrize(
    ("part", "method"),
    [
        (Attribution, "follow"),
        (Attribution, "update"),
        (Networks, "update"),
        (Attribution, "traffic"),
    ],
)
def test_an_exception_in_a_sample_loses_no_job_and_leaves_none_running(tree, node, monkeypatch, part, method):
    ports = {job: tree.device(f"mlx5_{job}") for job in (1, 2, 3)}
    for job, port in ports.items():
        tree.slurm_job(job, tree.process(job + 10, holds=[port]))
    node.tick()
    for port in ports.values():
        port.move(4000)
    node.tick()
    tree.end_slurm_job(1)
    tree.end_slurm_job(2)
    tree.slurm_job(0, tree.process(10))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(part, method, lambda *_: 1 / 0)
        node.tick()
    announced = [job.state.id for _ in range(6) if node.tick() for job in node.pipeline.finished]
    metrics = node.tick()
    assert (metrics.labels("ib_job_info", "job_id"), announced) == ({"0", "3"}, ["1", "2"])
    assert [s.value for s in metrics.find("ib_job_rdma_transmitted_bytes_total")] == [4000] * 3
    assert node.tick(400).labels("ib_job_first_seen_timestamp_seconds", "job_id") == {"0", "3"}


@pytest.mark.parametrize("method", ["set_reading", "add_port_use", "decide", "examine", "view"])
def test_an_exception_in_one_jobs_analysis_costs_that_job_alone(tree, node, monkeypatch, caplog, method):
    ports = {job: tree.device(f"mlx5_{job}") for job in (1, 2)}
    for job, port in ports.items():
        tree.slurm_job(job, tree.process(job + 10, holds=[port]))
    working = getattr(JobTracker, method)

    def failing(job, *arguments):
        return 1 / 0 if job.reading.id == "1" else working(job, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(JobTracker, method, failing)
        node.tick()
        ports[2].move(4000)
        metrics = node.tick(times=12)
    assert [s.labels["job_id"] for s in metrics.find("ib_job_unknown_reason", reason="analysis_failed")] == [
        "1"
    ]
    assert [s.value for s in metrics.find("ib_job_rdma_transmitted_bytes_total", job_id="2")] == [4000]
    assert [s.value for s in metrics.find("ibexporter_source_errors_total", source="analysis")] == [1]
    assert [r.exc_info[0] for r in caplog.records if "job '1'" in r.getMessage()] == [ZeroDivisionError]

    metrics = node.tick(times=20)
    assert not metrics.find("ib_job_unknown_reason", reason="analysis_failed")
    assert [s.value for s in metrics.find("ibexporter_source_success", source="analysis")] == [1]


def test_a_device_that_hangs_between_samples_holds_up_nothing_and_recovers(tree, node):
    stuck, healthy = tree.device("mlx5_0"), tree.device("mlx5_1")
    node.tick()
    node.patience = 0.1
    with stuck_glance(node, stuck.path / "counters/port_xmit_data"):
        healthy.move(4000)
        node.pass_second()
        metrics = wait_for(lambda: (m := node.tick(6, times=3)).value(SENT, device="mlx5_1") == 4000 and m)
        assert (metrics.value("ibexporter_source_stale", device="mlx5_0"), node.pause) == (1, 1)
    wait_for(lambda: node.tick().value(SENT, device="mlx5_0") == 400)


@contextlib.contextmanager
def stuck_glance(node, path):
    hang(path)
    glancing = threading.Thread(target=node.sampler.glance, args=(True,))
    glancing.start()
    with open(path, "w") as fifo:  # this returns once the glance has opened it, and is waiting to read
        yield
        path.unlink()
        path.write_text("100\n")
        fifo.write("0\n")
    glancing.join()
