"""Takes one sample of the whole node."""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ibexporter.analysis.analyzer import Analyzer
from ibexporter.config import Config
from ibexporter.inspector.client import Inspector, UmadHelper
from ibexporter.kernel.cgroups import CgroupTree
from ibexporter.kernel.mounts import Root
from ibexporter.model.readings import Readings
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.sampler.jobs.activities import ActivitySampler
from ibexporter.sampler.jobs.finder import JobFinder
from ibexporter.sampler.jobs.inspection import Inspection
from ibexporter.sampler.jobs.job_list import JobSampler
from ibexporter.sampler.jobs.names import NameSampler
from ibexporter.sampler.jobs.outsiders import OutsiderSampler
from ibexporter.sampler.jobs.pods import PodWatch
from ibexporter.sampler.jobs.sockets import SocketSampler
from ibexporter.sampler.loop import SHORTEST_PAUSE
from ibexporter.sampler.own_process import OwnProcessReader
from ibexporter.sampler.ports.devices import DeviceSet
from ibexporter.sampler.ports.port import Options
from ibexporter.sampler.workers import Workers
from ibexporter.schedulers.base import FoundJobs

log = logging.getLogger(__name__)

# How long a sample waits for its reads. The first has everything to open, and nothing to show meanwhile.
PATIENCE, FIRST_PATIENCE = 0.4, 3
# The longest time between two samples: with no jobs, and with pods or cgroups that may yet become one.
IDLE_PAUSE, UNSEEN_JOBS_PAUSE = 15, 3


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
        self._analyzer = Analyzer(config.peers)
        self._patience: float = FIRST_PATIENCE

    @property
    def finished(self) -> list[JobView]:
        return self._analyzer.finished

    def reconfigure(self, config: Config) -> None:
        """Between two samples. Everything that has been counted stays."""
        if config.kubernetes != self._pods.settings:
            self._pods = self._pods.succeeded_by(config.kubernetes)
        self._sampling = config.sampling
        self._devices.reconfigure(config, self._options(config))
        self._inspection.settings, self._finder = config, self._make_finder(config)
        self._jobs.read_all_again()
        self._analyzer.reconfigure(config.peers)

    def pause(self, now: float) -> float:
        """How long the next sample can wait, if glances find no news."""
        wants = self._analyzer.wants
        if wants.names or self._jobs.wants_haste(now) or self._devices.wants_haste(now):
            return SHORTEST_PAUSE
        pause = UNSEEN_JOBS_PAUSE if self._jobs.has_unshown_jobs else IDLE_PAUSE
        return max(SHORTEST_PAUSE, min(pause, wants.pause, self._sampling.counters_seconds))

    def has_news(self, now: float) -> bool:
        """Whether a job, a step or a user of a device has come or gone since the last sample."""
        if self._finder and self._finder.has_news(now):
            return True
        return self._jobs.may_have_jobs and self._devices.have_users_changed()

    def glance(self, is_checked: bool) -> None:
        self._devices.glance(is_checked)

    def sample(self, now: float, patience: float | None = None) -> Snapshot:
        patience, self._patience = patience or self._patience, PATIENCE
        workers, devices, jobs, sockets = self._workers, self._devices, self._jobs, self._sockets
        wants = self._analyzer.wants
        readings = devices.collect()  # those that outlasted the last sample come first
        jobs.collect(now)
        # The ports' users are surveyed only while there are jobs, and a job's first bytes need that survey.
        finds_jobs_first = not jobs.may_have_jobs
        if finds_jobs_first:
            jobs.start(workers, now)
            workers.wait(patience)
            jobs.collect(now)
        devices.start(workers, now, wants, jobs.may_have_jobs, jobs.wants_haste(now))
        socket_pause = 0 if jobs.wants_haste(now) else wants.socket_pause
        if not finds_jobs_first:
            jobs.start(workers, now)
        sockets.start(workers, now, jobs.may_show_jobs, socket_pause)
        self._outsiders.start(workers, now, wants.outsiders)
        self._activities.start(workers, now, jobs.members(wants.activities))
        self._names.start(workers, now, wants.names)
        workers.wait(patience)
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
        workers.wait(patience)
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
        snapshot = self._analyzer.update(
            Readings(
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
        )
        for job_id, error in self._analyzer.failures.new.items():
            log.error("cannot analyse job %r", job_id, exc_info=error)
        return snapshot

    def hurry(self) -> None:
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
