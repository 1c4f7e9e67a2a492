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
from ibexporter.sampler.port import Options
from ibexporter.sampler.sockets import SocketSampler
from ibexporter.sampler.workers import Workers
from ibexporter.schedulers.base import Found, Place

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
        config, sampling = setup.config, setup.config.sampling
        options = Options(
            setup.collectors,
            sampling.counters_seconds,
            max(sampling.quiet_counters_seconds, sampling.counters_seconds),
            setup.clock,
            UmadHelper(setup.sysfs.path, setup.umad_socket),
        )
        tree = CgroupTree(setup.sysfs)
        inspector = Inspector(setup.procfs.path, setup.inspector_socket)
        inspection = Inspection(
            tree, Place(setup.procfs.path, config.jobs.pod_logs), inspector, config.exempt
        )
        if not find_jobs:
            finder = JobFinder(tree, setup.procfs.path, config.jobs.cgroup_patterns)
            find_jobs = finder.find if "jobs" in setup.collectors else lambda now: Found()
        self._workers = Workers()
        self._devices = DeviceSet(setup.sysfs, setup.procfs, config, options)
        self._jobs = JobSampler(find_jobs, inspection, setup.procfs.path)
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
        sockets.start(workers, now, jobs.may_have_jobs)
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
        ]
        return self._analyzer.update(
            Observation(
                time=now,
                wall_time=time.time(),
                devices=readings,
                present=devices.present,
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
