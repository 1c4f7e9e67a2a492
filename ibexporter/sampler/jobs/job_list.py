"""Takes the jobs that were found, decides when to read each again, and returns their latest readings.

A job is *prompted* when something suggests that its processes have changed, such as a new step, socket or
user of a device. The pause between its readings is a multiple of their cost, and far shorter once it is prompted.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath

from msgspec.structs import replace

from ibexporter.kernel.procfs import read_cgroups
from ibexporter.model.networking import Socket
from ibexporter.model.profile import may_use_fabric
from ibexporter.model.readings import SourceStatus
from ibexporter.model.workload import JobReading, Process
from ibexporter.sampler.jobs.inspection import Inspected, Inspection
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers
from ibexporter.schedulers.base import FoundJobs, Job

# With no sign of change, reading all jobs takes about this share of one core, but none waits over a minute.
ROUTINE_SHARE = 0.0005
LONGEST_PAUSE_SECONDS = 60
# A job is read at once when it is prompted. If that keeps happening, the pause doubles until reading it
# takes this share of one core, or until the pause is this long.
PROMPTED_SHARE = 0.005
PROMPTED_PAUSE_SECONDS = 5
# A very costly job waits longer than that, so that reading it never takes more than this share.
LARGEST_SHARE = 0.05
# After this many doublings the pause has passed what PROMPTED_SHARE allows, so counting stops.
MOST_DOUBLINGS = 8
# A reading that took longer was probably stuck, which says nothing of the next one's cost.
LONGEST_COST_SECONDS = 3
# A young job is still starting its ranks. It is read ever more seldom, but at first within this time.
YOUNG_PAUSE_SECONDS = 10
# Nothing announces that a launcher has started ranks in a pod whose sockets are not watched.
UNSHOWN_POD_SECONDS = 3
# A pause is cut by this much, because samples come a little early or late.
PAUSE_ALLOWANCE_SECONDS = 0.1
# Looking again at descriptors that were files is costly, so it is done this seldom unless a socket is missed.
THOROUGH_SECONDS = 300
# This limit bounds the memory for new sockets that wait for a job's next reading.
MOST_SOUGHT_SOCKETS = 10_000
# One change is often followed by more, so a job counts as changing for this long after each.
CALM_SECONDS = 10
# Where nothing announces that a device was opened, jobs this small and quick are simply read at every sample.
FEW_PROCESSES = 32
QUICK_READ_SECONDS = 0.05
# A job stays out of the metrics until it has an ID, so after this time it goes by its cgroup's name.
ID_WAIT_SECONDS = 3


class _SocketSearch:
    """Checks that a reading finds the job's new sockets. One may have replaced a file that readings skip."""

    def __init__(self) -> None:
        self.waiting: list[Socket] = []
        self._sought: list[Socket] = []
        self._missing: list[Socket] = []
        self._thorough_reads = Timer()

    def begin(self, now: float) -> bool:
        """Returns whether this reading should be thorough."""
        is_thorough = self._thorough_reads.has_run_out(now)
        if is_thorough:
            self._thorough_reads.restart(now, THOROUGH_SECONDS)
        self._sought = [] if is_thorough else self.waiting
        self.waiting = []
        return is_thorough

    def end(self, processes: Collection[Process]) -> None:
        if any(process.known.file_runs for process in processes):
            found = {inode for process in processes for inode in process.sockets}
            self._missing = [socket for socket in self._sought if socket.inode not in found]

    def make_next_thorough(self) -> None:
        self._thorough_reads.expire()

    def has_missed(self, is_open: Callable[[Socket], bool]) -> bool:
        missing, self._missing = self._missing, []
        return any(socket.inode and is_open(socket) for socket in missing)


@dataclass
class _ListedJob:
    job: Job
    reading: JobReading
    first_seen: float
    source: Source[Inspected] = field(default_factory=lambda: Source("processes"))
    young_since: float = -math.inf
    read_at: float = -math.inf
    is_empty: bool = False
    prompted: bool = False
    prompts_in_a_row: int = 0
    # A node has many pods that have nothing to do with the fabric. They stay out of sight until one does.
    is_shown: bool = True
    search: _SocketSearch = field(default_factory=_SocketSearch)

    def is_due(self, now: float, jobs: int) -> bool:
        cost = min(self.source.duration, LONGEST_COST_SECONDS)
        waited = now - self.read_at + PAUSE_ALLOWANCE_SECONDS
        if self.prompted:
            backed_off = cost * min(2 ** (self.prompts_in_a_row + 1) - 1, 1 / PROMPTED_SHARE)
            return waited >= min(backed_off, max(PROMPTED_PAUSE_SECONDS, cost / LARGEST_SHARE))
        may_start_ranks = not self.is_shown and self.job.pods and self.job.pods.have_siblings
        if may_start_ranks and waited >= max(UNSHOWN_POD_SECONDS, cost / PROMPTED_SHARE):
            return True
        age = now - max(self.first_seen, self.young_since)
        young_pause = max(age / 2, min(cost / PROMPTED_SHARE, YOUNG_PAUSE_SECONDS))
        return waited >= min(cost * jobs / ROUTINE_SHARE, young_pause, LONGEST_PAUSE_SECONDS)


class JobSampler:
    def __init__(self, find: Callable[[float], FoundJobs], inspection: Inspection, procfs: str) -> None:
        self._procfs = procfs
        self._find = find
        self._inspection = inspection
        self._source: Source[FoundJobs] = Source("jobs")
        self._entries: dict[tuple[str, str, int], _ListedJob] = {}
        self._errors = 0
        self._changed_at = -math.inf
        self.found: FoundJobs | None = None

    @property
    def may_have_jobs(self) -> bool:
        return self.found is None or bool(self._entries)

    @property
    def may_show_jobs(self) -> bool:
        return self.found is None or any(entry.is_shown for entry in self._entries.values())

    @property
    def has_unshown_jobs(self) -> bool:
        """Whether there are jobs, but none is shown. Kubernetes always has some that are not."""
        entries = self._entries.values()
        return bool(entries) and not any(entry.is_shown and not entry.is_empty for entry in entries)

    def needs_frequent_samples(self, now: float) -> bool:
        """Whether some job has lately come, gone or shown a sign of change, or is still being read."""
        is_reading = self._source.busy or any(entry.source.busy for entry in self._entries.values())
        return is_reading or now - self._changed_at < CALM_SECONDS

    def start(self, workers: Workers, now: float) -> None:
        workers.start(self._source, partial(self._find, now), now)

    def collect(self, now: float) -> None:
        found = self._source.take()
        if found is None or found == self.found:
            return
        if found.jobs or self._entries:
            self._changed_at = now
        before, self._entries = self._entries, {}
        for job in found.jobs:
            key = (job.scheduler.name, job.name, job.run)
            blank = JobReading("", job.scheduler.name, job.run, predates=self.found is None)
            entry = self._entries[key] = before.get(key) or _ListedJob(
                job, blank, now, prompted=True, is_shown=not job.pods
            )
            entry.prompted |= entry.job != job
            if job.steps - entry.job.steps:  # A new step is followed as closely as a new job.
                entry.young_since, entry.prompts_in_a_row = now, 0
            entry.job = job
        self.found = found

    def prompt(
        self,
        users_changed: bool,
        announced: bool,
        sockets: Collection[Socket],
        is_open: Callable[[Socket], bool],
    ) -> None:
        """Marks the jobs that may have opened a device, or made one of these new sockets."""
        entries = self._entries.values()
        is_cheap = not announced and sum(len(entry.reading.processes) for entry in entries) <= FEW_PROCESSES
        for entry in entries:
            own = _may_be_own(entry.reading, sockets) if sockets else []
            entry.search.waiting = [*entry.search.waiting, *own][-MOST_SOUGHT_SOCKETS:]
            if entry.search.has_missed(is_open) or (users_changed and not announced):
                entry.search.make_next_thorough()
                entry.prompted = True
            entry.prompted |= bool(own) or users_changed
            if is_cheap and entry.source.duration < QUICK_READ_SECONDS:
                entry.prompted, entry.prompts_in_a_row = True, 0

    def adopt(self, pids: set[int]) -> None:
        """Gives processes that have begun to use a device to their jobs, without waiting for those to be read."""
        if not pids:
            return
        entries = self._entries.values()
        for pid in pids.difference(*(entry.reading.pids for entry in entries)):
            paths = [PurePosixPath(path) for path in read_cgroups(self._procfs, pid)]
            above = tuple(str(parent) for path in paths for parent in (path, *path.parents[:-1]))
            for entry in entries:
                if any(cgroup.endswith(above) for cgroup in entry.job.cgroups):
                    entry.reading = replace(entry.reading, pids=(*entry.reading.pids, pid))

    def read_all_again(self) -> None:
        for entry in self._entries.values():
            entry.prompted, entry.prompts_in_a_row = True, 0

    def start_inspections(self, workers: Workers, now: float) -> None:
        for entry in self._entries.values():
            self._take(entry)
            if entry.prompted:
                self._changed_at = now
            if not entry.source.busy and entry.is_due(now, len(self._entries)):
                in_a_row = entry.prompted and now - entry.read_at < CALM_SECONDS
                entry.prompts_in_a_row = min(entry.prompts_in_a_row + 1, MOST_DOUBLINGS) if in_a_row else 0
                entry.prompted, entry.read_at = False, now
                read = partial(self._inspection.read, entry.job, entry.reading, entry.search.begin(now))
                workers.start(entry.source, read, now)

    def readings(self, now: float) -> list[JobReading]:
        readings = []
        for entry in self._entries.values():
            self._take(entry)
            if not entry.reading.id:
                # A job that is older than the daemon has had its time to show an ID, so one reading is enough.
                was_read = entry.reading.predates and not entry.source.busy
                if was_read or now - entry.first_seen >= ID_WAIT_SECONDS:
                    entry.reading = replace(entry.reading, id=entry.job.name)
            if entry.source.is_stale(now) and entry.reading.obstacle != "processes_stuck":
                entry.reading = replace(entry.reading, obstacle="processes_stuck")
            if entry.reading.id and entry.is_shown and not entry.is_empty:
                readings.append(entry.reading)
        return readings

    def members(self, job_ids: Collection[str]) -> dict[str, tuple[tuple[int, ...], tuple[str, ...]]]:
        """Returns the processes and the cgroups of these jobs."""
        return {
            entry.reading.id: (entry.reading.pids, entry.job.cgroups)
            for entry in self._entries.values()
            if entry.reading.id in job_ids and not entry.is_empty
        }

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

    def _take(self, entry: _ListedJob) -> None:
        self._errors += entry.source.take_errors()
        if result := entry.source.take():
            reading = result.reading
            entry.prompted |= result.postponed
            entry.is_empty = reading is None
            entry.search.end(reading.processes if reading else ())
            if reading and reading != entry.reading:
                if reading.obstacle == "inspector_unreachable":
                    self._errors += 1
                entry.reading = replace(reading, id=entry.reading.id or reading.id)
                entry.is_shown = entry.is_shown or may_use_fabric(reading.processes)


def _may_be_own(job: JobReading, sockets: Collection[Socket]) -> list[Socket]:
    uids = {process.uid for process in job.processes}
    return [s for s in sockets if s.cgroup in job.cgroup_ids or s.uid in uids or job.uid is None]
