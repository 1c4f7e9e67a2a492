"""Takes one sample of the whole node."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ibexporter.analysis.analyzer import Analyzer
from ibexporter.config import Config
from ibexporter.inspector.client import Inspector, UmadHelper
from ibexporter.kernel.cgroups import CgroupTree
from ibexporter.kernel.mounts import Root
from ibexporter.model.hardware import DeviceReading
from ibexporter.model.observation import Observation
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.sampler.devices import DeviceSet
from ibexporter.sampler.finder import JobFinder
from ibexporter.sampler.inspection import Inspection
from ibexporter.sampler.jobs import JobSampler
from ibexporter.sampler.names import NameSampler
from ibexporter.sampler.outsiders import OutsiderSampler
from ibexporter.sampler.own_process import OwnProcessReader
from ibexporter.sampler.pods import PodWatch
from ibexporter.sampler.port import Options
from ibexporter.sampler.sockets import SocketSampler
from ibexporter.sampler.workers import Workers
from ibexporter.schedulers.base import Found

# How long a sample waits for its reads. The first has everything to open, and nothing to show meanwhile.
PATIENCE, FIRST_PATIENCE = 0.4, 3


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
    def __init__(self, setup: Setup, find_jobs: Callable[[float], Found] | None = None) -> None:
        self._setup, config = setup, setup.config
        self._umad = UmadHelper(setup.sysfs.path, setup.umad_socket)
        self._tree = CgroupTree(setup.sysfs)
        inspector = self._inspector = Inspector(setup.procfs.path, setup.inspector_socket)
        self._inspection = Inspection(self._tree, setup.procfs.path, inspector, config)
        self._pods = PodWatch(config.kubernetes)
        self._workers = Workers()
        self._devices = DeviceSet(setup.sysfs, setup.procfs, config, self._options(config))
        self._jobs = JobSampler(find_jobs or self._finder(config), self._inspection, setup.procfs.path)
        self._sockets = SocketSampler(setup.procfs, inspector, "tcp" in setup.collectors)
        self._names = NameSampler()
        self._outsiders = OutsiderSampler(inspector)
        self._own_process = OwnProcessReader()
        self._analyzer = Analyzer(config.peers)
        self._readings: list[DeviceReading] = []
        self._patience: float = FIRST_PATIENCE

    @property
    def finished(self) -> list[JobView]:
        return self._analyzer.finished

    def reconfigure(self, config: Config) -> None:
        """Between two samples. Everything that has been counted stays."""
        if config.kubernetes != self._pods.settings:
            self._pods = self._pods.succeeded_by(config.kubernetes)
        self._devices.reconfigure(config, self._options(config))
        self._inspection.settings, self._jobs.find = config, self._finder(config)
        self._jobs.read_all_again()
        self._analyzer.reconfigure(config.peers)

    def sample_traffic(self, now: float, patience: float) -> None:
        """Between samples: the byte counters alone, for finer peaks."""
        self._readings += self._devices.collect()
        self._devices.start_traffic(self._workers, now)
        self._workers.wait(patience)

    def sample(self, now: float, patience: float | None = None) -> Snapshot:
        patience, self._patience = patience or self._patience, PATIENCE
        workers, devices, jobs, sockets = self._workers, self._devices, self._jobs, self._sockets
        wants = self._analyzer.wants
        # Reads that outlasted the last sample come first.
        readings, self._readings = self._readings + devices.collect(), []
        jobs.collect(now)
        devices.start(workers, now, wants, jobs.may_have_jobs)
        jobs.start(workers, now)
        sockets.start(workers, now, jobs.may_show_jobs)
        self._outsiders.start(workers, now, wants.outsiders)
        self._names.start(workers, now, wants.names)
        workers.wait(patience)
        readings += devices.collect()
        jobs.collect(now)
        fresh = sockets.collect()
        self._outsiders.collect()
        self._names.collect(now)

        # What was just seen tells which jobs' processes are worth a look before it is attributed.
        jobs.prompt(devices.users_changed, devices.announces_users, sockets.new_sockets)
        jobs.adopt(devices.new_users)
        devices.users_changed, devices.new_users, sockets.new_sockets = False, set(), []
        jobs.start_inspections(workers, now)
        workers.wait(patience)
        job_readings = jobs.readings(now)
        found = jobs.found or Found()
        networks = {network: fresh.get(network) for network in sockets.follow(job_readings, now)}

        sources = [
            *devices.statuses(now),
            *jobs.statuses(now),
            *sockets.statuses(now),
            self._names.status(now),
            *self._pods.statuses(any(job.pods for job in job_readings)),
        ]
        return self._analyzer.update(
            Observation(
                time=now,
                wall_time=time.time(),
                devices=readings,
                present=devices.present,
                excluded=devices.excluded,
                jobs=job_readings,
                outsiders=self._outsiders.runtimes,
                networks=networks,
                own_network=sockets.own_network,
                names=self._names.names,
                sources=sources,
                unrecognised=found.unrecognised,
                jobs_over_limit=found.over_limit,
                process=self._own_process.read(),
            )
        )

    def hurry(self) -> None:
        """Has the next sample read the sockets, however many there are."""
        self._sockets.hurry()

    def close(self) -> None:
        self._workers.close()
        self._pods.close()

    def _options(self, config: Config) -> Options:
        usual, quiet = config.sampling.counters_seconds, config.sampling.quiet_counters_seconds
        return Options(self._setup.collectors, usual, max(quiet, usual), self._setup.clock, self._umad)

    def _finder(self, config: Config) -> Callable[[float], Found]:
        if "jobs" not in self._setup.collectors:
            return lambda now: Found()
        return JobFinder(
            self._tree, self._setup.procfs.path, self._inspector, self._pods, config.jobs.cgroup_patterns
        ).find
