"""The readers' pauses, back-offs and limits, on a clock that the test turns."""

import os
import stat
from types import SimpleNamespace

import pytest

from ibexporter.config import Config, Exempt, Kubernetes
from ibexporter.inspector import service
from ibexporter.inspector.client import Inspector
from ibexporter.inspector.keys import Subnet
from ibexporter.kernel.cgroups import CgroupTree
from ibexporter.kernel.mad import ALWAYS_ANSWERED
from ibexporter.kernel.mounts import Root
from ibexporter.model.workload import JobReading, Process
from ibexporter.sampler.jobs import inspection, names, sockets
from ibexporter.sampler.jobs.finder import JobFinder
from ibexporter.sampler.jobs.outsiders import OutsiderSampler
from ibexporter.sampler.jobs.pods import PodWatch
from ibexporter.sampler.ports.polling import CounterFiles, PolledFile
from ibexporter.sampler.queue_pairs.queries import Budget
from ibexporter.schedulers.base import Job
from ibexporter.schedulers.slurm import SLURM
from tests.support.tree import SLURM_SCOPE


class InlineWorkers:
    """Runs each read at once, and notes when it was asked for."""

    def __init__(self):
        self.times = []

    def start(self, source, read, now):
        self.times.append(now)
        source.run(read)


def finder_of(tree):
    procfs = str(tree.proc)
    return JobFinder(CgroupTree(Root(tree.sys)), procfs, Inspector(procfs, ""), PodWatch(Kubernetes()))


@pytest.mark.parametrize(("home", "seconds"), [(SLURM_SCOPE, 60), ("memory/lsf", 10)])
def test_a_second_home_is_searched_for_only_after_a_pause(tree, home, seconds):
    tree.cgroup(home)
    finder = finder_of(tree)
    finder.find(0)
    tree.cgroup("cpuset/torque/1.srv", 10)
    assert not finder.find(seconds - 0.1).jobs
    assert [job.name for job in finder.find(seconds).jobs] == ["1.srv"]


def test_a_glance_scans_the_processes_three_seconds_after_the_last_look(tree):
    tree.cgroup("system.slice")
    finder = finder_of(tree)
    finder.find(0)
    tree.process(9, "slurmstepd", uid=0, title="slurmstepd: [1.0]")
    assert not finder.has_news(2.9)
    assert finder.has_news(3)


def inspect(tree, inspector, config):
    """Returns a function that reads the one job of process 10."""
    reader = inspection.Inspection(CgroupTree(Root(tree.sys)), str(tree.proc), inspector, config)
    job = Job(SLURM, "1", 0, pids=(tree.process(10),))
    return lambda: reader.read(job, JobReading("1", "slurm", 0), is_thorough=True)


@pytest.mark.parametrize(("owner", "is_exempt"), [(0, True), (os.getuid() + 1, False)], ids=["root", "user"])
def test_a_marker_that_a_user_made_exempts_no_job(tree, monkeypatch, owner, is_exempt):
    read = inspect(tree, Inspector(str(tree.proc), ""), Config(exempt=Exempt(directory="/markers")))
    markers = {"/markers/1": SimpleNamespace(st_uid=owner)}
    monkeypatch.setattr(inspection, "os", SimpleNamespace(lstat=markers.get, getuid=os.getuid))
    assert read().reading.exempt == is_exempt


def test_a_users_fifth_read_at_once_is_postponed(tree, monkeypatch):
    postponed = []

    def start_another(wanted):
        postponed.append(read().postponed)
        return []

    # Each read starts the next before it returns, and counts as a thread of its own.
    threads = []
    read_job = inspect(tree, SimpleNamespace(read=start_another), Config())
    monkeypatch.setattr(inspection, "threading", SimpleNamespace(get_ident=lambda: len(threads)))

    def read():
        threads.append(None)
        result = read_job()
        threads.pop()
        return result

    assert not read().postponed
    assert postponed == [True, False, False, False]


@pytest.mark.parametrize(("name", "seconds"), [("node1", 3600), ("", 600)])
def test_a_name_is_kept_for_an_hour_and_its_absence_for_ten_minutes(monkeypatch, name, seconds):
    monkeypatch.setattr(names, "_look_up", lambda address: name)
    sampler, workers = names.NameSampler(), InlineWorkers()
    for now in range(0, seconds + 1, 60):
        sampler.start(workers, now, [bytes(4)])
        sampler.collect(now)
    assert workers.times == [0, seconds]


def test_a_new_process_outside_any_job_is_read_at_once_and_a_known_one_each_minute(tree):
    sampler, workers = OutsiderSampler(Inspector(str(tree.proc), "")), InlineWorkers()
    first, second = tree.process(10), tree.process(11)
    for now in range(61):
        sampler.start(workers, now, frozenset([first] if now < 5 else [first, second]))
    assert workers.times == [0, 5, 60]
    assert set(sampler.runtimes) == {first, second}


def test_a_namespace_that_cannot_be_opened_is_tried_every_thirty_seconds(monkeypatch):
    def refuse():
        raise PermissionError("simulated")

    monkeypatch.setattr(sockets, "open_sockets", refuse)
    sampler, workers = sockets.SocketSampler(SimpleNamespace(live=True), None, enabled=True), InlineWorkers()
    for now in range(61):
        sampler.start(workers, now, has_jobs=True, pause=0)
    assert workers.times == [0, 30, 60]


def test_a_file_is_broken_only_once_it_has_failed_twice_running(tmp_path):
    file = PolledFile(str(tmp_path / "absent"), live=False)
    assert (file.count(0), file.broken) == (None, False)
    assert (file.count(1), file.broken) == (None, True)


@pytest.mark.parametrize(("seconds", "value"), [(299, 333), (300, 22)])
def test_a_counter_that_moved_is_followed_for_five_minutes(tmp_path, seconds, value):
    path = tmp_path / "symbol_error"
    files = CounterFiles({"errors": str(path)}, live=False)
    for count in ("1", "22"):
        path.write_text(count)
        files.sweep(0, full=True)
    path.write_text("333")
    files.sweep(seconds, full=False)
    assert files.values == {"errors": value}


def test_a_quiet_hour_saves_up_only_three_seconds_of_queries():
    budget = Budget()
    for now in (1000, 4600):
        budget.refill(now, rate=200)
    assert budget.credit == 600


def test_a_class_that_falls_silent_is_asked_ever_more_seldom():
    subnet, mad_class, asked = Subnet(), next(iter(ALWAYS_ANSWERED)), []
    assert subnet.allows(mad_class, lambda *_: b"", 0)
    for now in range(0, 1500, 10):
        subnet.guard(lambda *_, now=now: asked.append(now), now)(mad_class, 0, 0)
    assert asked == [0, 60, 300, 1260]


def test_only_a_helpers_user_and_group_can_connect_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    with service.listen("helper.sock", "--path.inspector"):
        assert stat.S_IMODE(os.stat("helper.sock").st_mode) == 0o660


def test_a_namespace_is_let_go_soon_after_its_job_has_ended(monkeypatch):
    monkeypatch.setattr(sockets, "open_sockets", list)
    monkeypatch.setattr(sockets, "Network", lambda _: SimpleNamespace(read=lambda *_: None, size=0))
    inspector = SimpleNamespace(open_network=lambda pid: [])
    sampler = sockets.SocketSampler(SimpleNamespace(live=True), inspector, enabled=True)
    job = JobReading("1", "slurm", processes=(Process(10, network=7, sockets=(1,)),))
    sampler.follow([job], 0)
    sampler.start(InlineWorkers(), 0, has_jobs=True, pause=0)
    assert 7 in sampler.follow([], 1)
    assert sampler.follow([], sockets.LINGER_SECONDS) == []
