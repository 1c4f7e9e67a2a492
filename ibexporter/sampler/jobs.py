"""Keeps the list of jobs, and decides when each is worth reading again."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

from msgspec.structs import replace

from ibexporter.analysis.job.profile import may_use_fabric
from ibexporter.kernel.procfs import read_cgroups
from ibexporter.model.networking import Socket
from ibexporter.model.observation import SourceStatus
from ibexporter.model.workload import JobReading
from ibexporter.sampler.inspection import Inspected, Inspection
from ibexporter.sampler.workers import Source, Workers
from ibexporter.schedulers.base import Found, Job

# With no sign of change, reading all jobs takes about this share of one core, but none waits over a minute.
ROUTINE_SHARE, LONGEST_PAUSE = 0.0005, 60
# A sign of change is followed at once; one that keeps coming, within this share and about this many seconds.
PROMPTED_SHARE, PROMPTED_PAUSE = 0.005, 5
LONGEST_COST = 3
CALM_SECONDS = 10
# Where nothing announces that a device was opened, this few processes are simply read every time.
FEW_PROCESSES = 32
# A job whose ID cannot be learnt in this time goes by its cgroup's name.
ID_PATIENCE = 3


@dataclass
class _Entry:
    job: Job
    reading: JobReading
    first_seen: float
    source: Source[Inspected] = field(default_factory=lambda: Source("processes"))
    young_since: float = -math.inf
    read_at: float = -math.inf
    is_empty: bool = False
    prompted: bool = False
    prompts: int = 0  # in a row
    # A node has many pods that have nothing to do with the fabric. They stay out of sight until one does.
    is_shown: bool = True

    def is_due(self, now: float, jobs: int) -> bool:
        cost = min(self.source.duration, LONGEST_COST)
        waited = now - self.read_at + 0.1
        if self.prompted:
            backed_off = cost * min((2 << self.prompts) - 1, 1 / PROMPTED_SHARE)
            return waited >= min(backed_off, max(PROMPTED_PAUSE, 20 * cost))
        # Nothing announces that a launcher has started ranks in a pod whose sockets are not watched.
        if (
            not self.is_shown
            and self.job.pods
            and self.job.pods.have_siblings
            and waited >= max(3, cost / PROMPTED_SHARE)
        ):
            return True
        # A young job is still starting its ranks.
        young = max(
            (now - max(self.first_seen, self.young_since)) / 2,
            min(50 * cost, max(PROMPTED_PAUSE / 2, 2 * cost)),
        )
        return waited >= min(cost * jobs / ROUTINE_SHARE, young, LONGEST_PAUSE)


class JobSampler:
    def __init__(self, find: Callable[[float], Found], inspection: Inspection, procfs: str) -> None:
        self._procfs = procfs
        self.find = find
        self._inspection = inspection
        self._source: Source[Found] = Source("jobs")
        self._entries: dict[tuple[str, str, int], _Entry] = {}
        self._errors = 0
        self.found: Found | None = None

    @property
    def may_have_jobs(self) -> bool:
        return self.found is None or bool(self._entries)

    @property
    def may_show_jobs(self) -> bool:
        return self.found is None or any(entry.is_shown for entry in self._entries.values())

    def start(self, workers: Workers, now: float) -> None:
        workers.start(self._source, partial(self.find, now), now)

    def collect(self, now: float) -> None:
        found = self._source.take()
        if found is None or found == self.found:
            return
        before, self._entries = self._entries, {}
        for job in found.jobs:
            key = (job.scheduler.name, job.name, job.run)
            blank = JobReading("", job.scheduler.name, job.run, predates=self.found is None)
            entry = self._entries[key] = before.get(key) or _Entry(
                job, blank, now, prompted=True, is_shown=not job.pods
            )
            entry.prompted |= entry.job != job
            if job.steps - entry.job.steps:  # as if it were a new job
                entry.young_since, entry.prompts = now, 0
            entry.job = job
        self.found = found

    def prompt(self, users_changed: bool, announced: bool, sockets: Collection[Socket]) -> None:
        """Marks the jobs that may have opened a device, or made one of these new sockets."""
        entries = self._entries.values()
        is_cheap = not announced and sum(len(entry.reading.processes) for entry in entries) <= FEW_PROCESSES
        uids, cgroups = {s.uid for s in sockets}, {s.cgroup for s in sockets}
        for entry in entries:
            reading = entry.reading
            if reading.cgroup_ids and not cgroups.isdisjoint(reading.cgroup_ids):
                entry.prompted = True
            elif sockets:
                entry.prompted |= reading.uid is None or any(p.uid in uids for p in reading.processes)
            entry.prompted |= users_changed
            if is_cheap and entry.source.duration < 0.05:
                entry.prompted, entry.prompts = True, 0

    def adopt(self, pids: set[int]) -> None:
        """Gives processes that have begun to use a device to their jobs, without waiting for those to be read."""
        entries = self._entries.values()
        for pid in pids.difference(*(entry.reading.pids for entry in entries)) if pids else ():
            paths = [PurePosixPath(path) for path in read_cgroups(self._procfs, pid)]
            above = tuple(str(parent) for path in paths for parent in (path, *path.parents[:-1]))
            for entry in entries:
                if any(cgroup.endswith(above) for cgroup in entry.job.cgroups):
                    entry.reading = replace(entry.reading, pids=(*entry.reading.pids, pid))

    def read_all_again(self) -> None:
        for entry in self._entries.values():
            entry.prompted, entry.prompts = True, 0

    def start_inspections(self, workers: Workers, now: float) -> None:
        for entry in self._entries.values():
            self._take(entry)
            if not entry.source.busy and entry.is_due(now, len(self._entries)):
                in_a_row = entry.prompted and now - entry.read_at < CALM_SECONDS
                entry.prompts = min(entry.prompts + 1, 8) if in_a_row else 0
                entry.prompted, entry.read_at = False, now
                workers.start(entry.source, partial(self._inspection.read, entry.job, entry.reading), now)

    def readings(self, now: float) -> list[JobReading]:
        readings = []
        for entry in self._entries.values():
            self._take(entry)
            if not entry.reading.id and (entry.reading.predates or now - entry.first_seen >= ID_PATIENCE):
                is_settled = not entry.source.busy or now - entry.first_seen >= ID_PATIENCE
                entry.reading = replace(entry.reading, id=entry.job.name if is_settled else "")
            if entry.source.is_stale(now) and entry.reading.obstacle != "processes_stuck":
                entry.reading = replace(entry.reading, obstacle="processes_stuck")
            if entry.reading.id and entry.is_shown and not entry.is_empty:
                readings.append(entry.reading)
        return readings

    def statuses(self, now: float) -> list[SourceStatus]:
        each = [entry.source.status(now) for entry in self._entries.values()]
        obstacles = [entry.reading.obstacle for entry in self._entries.values() if entry.reading.obstacle]
        error = next((status.error for status in each if status.error), obstacles[0] if obstacles else "")
        processes = SourceStatus(
            "processes",
            success=not error,
            stale=any(status.stale for status in each),
            duration=sum(status.duration for status in each),
            age=max((status.age for status in each), default=0),
            errors=self._errors,
            error=error,
        )
        return [self._source.status(now), processes]

    def _take(self, entry: _Entry) -> None:
        if not entry.source.busy:
            self._errors += entry.source.errors
            entry.source.errors = 0
        if result := entry.source.take():
            reading = result.reading
            entry.prompted |= result.postponed
            entry.is_empty = reading is None
            if reading and reading != entry.reading:
                self._errors += reading.obstacle == "inspector_unreachable"
                entry.reading = replace(reading, id=entry.reading.id or reading.id)
                entry.is_shown = entry.is_shown or may_use_fabric(reading.processes)
