"""Reads the whole node: the analysis's `ReadRequests` go in, and `Readings` come out."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ibexporter.config import Config
from ibexporter.inspector.client import Inspector, UmadHelper
from ibexporter.kernel.cgroups import CgroupTree
from ibexporter.kernel.mounts import Root
from ibexporter.model.readings import Pace, Readings, ReadRequests
from ibexporter.sampler.jobs.activities import ActivitySampler
from ibexporter.sampler.jobs.finder import JobFinder
from ibexporter.sampler.jobs.inspection import Inspection
from ibexporter.sampler.jobs.job_list import JobSampler
from ibexporter.sampler.jobs.names import NameSampler
from ibexporter.sampler.jobs.outsiders import OutsiderSampler
from ibexporter.sampler.jobs.pods import PodWatch
from ibexporter.sampler.jobs.sockets import SocketSampler
from ibexporter.sampler.loop import SHORTEST_PAUSE_SECONDS
from ibexporter.sampler.own_process import OwnProcessReader
from ibexporter.sampler.ports.devices import DeviceSet
from ibexporter.sampler.ports.port import Options
from ibexporter.sampler.workers import Workers
from ibexporter.schedulers.base import FoundJobs

# A sample waits this long for each group of reads. One that takes longer is handed in with a later sample.
READ_TIMEOUT_SECONDS = 0.4
# The first sample has every file to open, and there is nothing to show until it is done.
FIRST_READ_TIMEOUT_SECONDS = 3
# With no jobs only the ports' counters change, and their bytes are polled between samples.
IDLE_PAUSE_SECONDS = 15
# Nothing announces that a pod or cgroup has become a job, so this trades CPU time against seeing it late.
UNSHOWN_JOBS_PAUSE_SECONDS = 3


@dataclass(frozen=True)
class Setup:
    sysfs: Root
    procfs: Root
    collectors: Collection[str]
    config: Config
    inspector_socket: str = ""
    umad_socket: str = ""
    clock: Callable[[], float] = time.monotonic


class NodeSampler:
    def __init__(self, setup: Setup, find_jobs: Callable[[float], FoundJobs] | None = None) -> None:
        self._setup, config = setup, setup.config
        self._sampling = config.sampling
        self._umad = UmadHelper(setup.sysfs.path, setup.umad_socket)
        self._tree = CgroupTree(setup.sysfs)
        inspector = self._inspector = Inspector(setup.procfs.path, setup.inspector_socket)
        self._inspection = Inspection(self._tree, setup.procfs.path, inspector, config)
        self._pods = PodWatch(config.kubernetes)
        self._workers = Workers()
        self._devices = DeviceSet(setup.sysfs, setup.procfs, config, self._options(config))
        self._finder = None if find_jobs else self._make_finder(config)
        self._jobs = JobSampler(find_jobs or self._find, self._inspection, setup.procfs.path)
        self._sockets = SocketSampler(setup.procfs, inspector, "tcp" in setup.collectors)
        self._names = NameSampler()
        self._outsiders = OutsiderSampler(inspector)
        self._activities = ActivitySampler(inspector)
        self._own_process = OwnProcessReader()
        self.read_timeout_seconds: float = FIRST_READ_TIMEOUT_SECONDS  # This holds for the next sample only.

    def reconfigure(self, config: Config) -> None:
        """This must be called between two samples. Everything that has been counted stays."""
        if config.kubernetes != self._pods.settings:
            self._pods = self._pods.succeeded_by(config.kubernetes)
        self._sampling = config.sampling
        self._devices.reconfigure(config, self._options(config))
        self._inspection.settings, self._finder = config, self._make_finder(config)
        self._jobs.read_all_again()

    def pace(self, now: float, requests: ReadRequests) -> Pace:
        if requests.names:
            return Pace(SHORTEST_PAUSE_SECONDS, "peers' names are being looked up")
        if self._jobs.needs_frequent_samples(now):
            return Pace(SHORTEST_PAUSE_SECONDS, "a job is starting or changing")
        if self._devices.needs_frequent_samples(now):
            return Pace(SHORTEST_PAUSE_SECONDS, "a device is changing or still being read")
        limits = {
            "nothing asks for more": IDLE_PAUSE_SECONDS,
            "sampling.counters_seconds says so": self._sampling.counters_seconds,
            "queue pairs are followed" if requests.watches else "jobs are analysed": requests.pause,
        }
        if self._jobs.has_unshown_jobs:
            limits["a pod or cgroup may yet become a job"] = UNSHOWN_JOBS_PAUSE_SECONDS
        reason = min(limits, key=limits.__getitem__)
        return Pace(max(SHORTEST_PAUSE_SECONDS, limits[reason]), reason)

    def has_news(self, now: float) -> bool:
        """Whether a job, a step or a user of a device has come or gone since the last sample."""
        if self._finder and self._finder.has_news(now):
            return True
        return self._jobs.may_have_jobs and self._devices.have_users_changed()

    def glance(self, is_checked: bool) -> None:
        self._devices.glance(is_checked)

    def read(self, now: float, requests: ReadRequests) -> Readings:
        timeout, self.read_timeout_seconds = self.read_timeout_seconds, READ_TIMEOUT_SECONDS
        workers, devices, jobs, sockets = self._workers, self._devices, self._jobs, self._sockets
        readings = devices.collect()  # Reads that outlasted the last sample come first.
        jobs.collect(now)
        # The ports' users are surveyed only while there are jobs, and a job's first bytes need that survey.
        finds_jobs_first = not jobs.may_have_jobs
        if finds_jobs_first:
            jobs.start(workers, now)
            workers.wait(timeout)
            jobs.collect(now)
        devices.start(workers, now, requests, jobs.may_have_jobs, jobs.needs_frequent_samples(now))
        socket_pause = 0 if jobs.needs_frequent_samples(now) else requests.socket_pause
        if not finds_jobs_first:
            jobs.start(workers, now)
        sockets.start(workers, now, jobs.may_show_jobs, socket_pause)
        self._outsiders.start(workers, now, requests.outsiders)
        self._activities.start(workers, now, jobs.members(requests.activities))
        self._names.start(workers, now, requests.names)
        workers.wait(timeout)
        readings += devices.collect()
        jobs.collect(now)
        fresh = sockets.collect()
        self._outsiders.collect()
        self._names.collect(now)

        # What was just seen tells which jobs' processes are worth a look before it is attributed.
        jobs.prompt(devices.users_changed, devices.announces_users, sockets.new_sockets, sockets.is_open)
        jobs.adopt(devices.new_users)
        devices.users_changed, devices.new_users, sockets.new_sockets = False, set(), []
        jobs.start_inspections(workers, now)
        workers.wait(timeout)
        job_readings = jobs.readings(now)
        found = jobs.found or FoundJobs()
        networks = {network: fresh.get(network) for network in sockets.follow(job_readings, now)}

        sources = [
            *devices.statuses(now),
            *jobs.statuses(now),
            *sockets.statuses(now),
            self._names.status(now),
            *self._pods.statuses(any(job.pods for job in job_readings)),
        ]
        return Readings(
            time=now,
            wall_time=time.time(),
            devices=readings,
            present=devices.present,
            excluded=devices.excluded,
            jobs=job_readings,
            outsiders=self._outsiders.runtimes,
            activities=self._activities.collect(),
            networks=networks,
            own_network=sockets.own_network,
            names=self._names.names,
            sources=sources,
            unrecognised=found.unrecognised,
            jobs_over_limit=found.over_limit,
            process=self._own_process.read(),
        )

    def read_sockets_next(self) -> None:
        """Has the next sample read the sockets, however many there are."""
        self._sockets.hurry()

    def close(self) -> None:
        self._workers.close()
        self._pods.close()

    def _options(self, config: Config) -> Options:
        sampling, setup = config.sampling, self._setup
        usual, quiet = sampling.counters_seconds, sampling.quiet_counters_seconds
        return Options(
            setup.collectors, sampling.traffic_seconds, usual, max(quiet, usual), setup.clock, self._umad
        )

    def _make_finder(self, config: Config) -> JobFinder | None:
        if "jobs" not in self._setup.collectors:
            return None
        return JobFinder(
            self._tree, self._setup.procfs.path, self._inspector, self._pods, config.jobs.cgroup_patterns
        )

    def _find(self, now: float) -> FoundJobs:
        return self._finder.find(now) if self._finder else FoundJobs()
