"""Takes the jobs that the analysis asks about, and returns each process's state, CPU time and file I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ibexporter.inspector.client import Inspector
from ibexporter.kernel.cgroups import frozen_pids
from ibexporter.model.workload import ACTIVITY_SECONDS, JobActivity
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers


@dataclass
class _JobActivityReads:
    # Each job has its own source, so that one whose processes are stuck holds up no other.
    source: Source[JobActivity] = field(default_factory=lambda: Source("activity"))
    timer: Timer = field(default_factory=Timer)
    latest: JobActivity | None = None


class ActivitySampler:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._entries: dict[str, _JobActivityReads] = {}

    def start(
        self, workers: Workers, now: float, jobs: Mapping[str, tuple[Sequence[int], Sequence[str]]]
    ) -> None:
        """`jobs` has the processes and the cgroups of each job that is wanted."""
        self._entries = {
            job_id: entry for job_id, entry in self._entries.items() if job_id in jobs or entry.source.busy
        }
        for job_id, (pids, cgroups) in jobs.items():
            entry = self._entries.setdefault(job_id, _JobActivityReads())
            if entry.timer.has_run_out(now):
                entry.timer.restart(now, ACTIVITY_SECONDS)
                workers.start(entry.source, partial(self._read, now, pids, cgroups), now)

    def collect(self) -> dict[str, JobActivity]:
        for entry in self._entries.values():
            entry.latest = entry.source.take() or entry.latest
        return {job_id: entry.latest for job_id, entry in self._entries.items() if entry.latest}

    def _read(self, now: float, pids: Sequence[int], cgroups: Sequence[str]) -> JobActivity:
        frozen = frozen_pids(cgroups)
        activities = self._inspector.activities(pids)
        return JobActivity(now, tuple(replace(each, is_frozen=each.pid in frozen) for each in activities))
