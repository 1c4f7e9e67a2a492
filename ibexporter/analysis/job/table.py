"""Takes the jobs of each sample, and keeps a tracker for each until a while after its end.

Each step of a sample passes through here to the trackers, so that an exception in one job costs that job alone.
A job is in `running` or among the ended at all times, so that an exception elsewhere loses none.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from ibexporter.analysis.failures import JobFailures
from ibexporter.analysis.job.explanation import NodeState
from ibexporter.analysis.job.port_use import JobPortUse
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.job.verdict import VerdictFigures
from ibexporter.analysis.rdma.owners import JobAccess
from ibexporter.model.readings import Readings
from ibexporter.model.snapshot import JobView
from ibexporter.model.verdicts import Verdict

# An ended job's counters stay this long for the last scrape, and its report for an epilog.
LINGER_SECONDS = 300
# This bounds the series and the memory that a node with many short jobs takes.
MOST_ENDED_JOBS = 256
# A job's last bytes arrive a little after it has gone, so its totals are final only this much later.
FINISHING_SECONDS = 3


class JobTable:
    def __init__(self, failures: JobFailures) -> None:
        self.running: dict[str, JobTracker] = {}
        self.has_changed = False  # A job has come, gone or been read anew. The caller resets this.
        self._ended: dict[str, JobTracker] = {}  # The oldest comes first.
        self._finishing: dict[str, JobTracker] = {}  # These have ended, but their totals are not yet final.
        self._final_views: dict[str, JobView] = {}
        self._failures = failures

    @property
    def has_finishing(self) -> bool:
        return bool(self._finishing)

    def update(self, readings: Readings) -> None:
        self._failures.start_sample(readings.time, self.running.keys() | self._ended.keys())
        # Of two readings with one ID, the first counts.
        by_id = {reading.id: reading for reading in reversed(readings.jobs)}
        for job_id in [job_id for job_id in self.running if job_id not in by_id]:
            self._ended[job_id] = self._finishing[job_id] = self.running.pop(job_id)
            self.has_changed = True
        for job_id, reading in reversed(by_id.items()):
            is_new = job_id not in self.running
            if is_new:
                requeued = self._take_ended(job_id)
                self.running[job_id] = requeued or JobTracker(reading, readings.time, readings.wall_time)
            job = self.running[job_id]
            if is_new or job.reading is not reading:
                self.has_changed = True
                with self._failures.isolate(job_id):
                    job.set_reading(reading, readings.time)

    def accesses(self) -> dict[str, JobAccess]:
        return {job_id: job.access() for job_id, job in self.running.items()}

    def add_port_use(self, port_use: Mapping[str, JobPortUse]) -> None:
        for job_id, use in port_use.items():
            # A job that has ended may still be given bytes, and then its view is built again.
            self._final_views.pop(job_id, None)
            if job := self._find(job_id):
                with self._failures.isolate(job_id):
                    job.add_port_use(use)

    def decide(self, node: NodeState) -> None:
        for job_id, job in self._finishing.items():
            if job.ended_at is None:
                with self._failures.isolate(job_id):
                    job.end(node)
        for job_id, job in self.running.items():
            with self._failures.isolate(job_id):
                job.decide(node)

    def forget_old(self, now: float) -> None:
        while self._ended:
            job_id, job = next(iter(self._ended.items()))
            if len(self._ended) <= MOST_ENDED_JOBS and now - (job.ended_at or now) < LINGER_SECONDS:
                break
            del self._ended[job_id]
            self._final_views.pop(job_id, None)

    def views(self, now: float) -> list[JobView]:
        views = [self._view(job, now) for job in self.running.values()]
        for job_id, job in self._ended.items():
            views.append(self._final_views.get(job_id) or self._view(job, now))
        return views

    def take_finished(self, now: float) -> list[JobView]:
        """Returns each ended job once, when its totals are final."""
        finished = []
        for job_id, job in list(self._finishing.items()):
            if now - (job.ended_at or 0) >= FINISHING_SECONDS:
                del self._finishing[job_id]
                finished.append(self._view(job, now))
                if job_id in self._ended:
                    self._final_views[job_id] = finished[-1]
        return finished

    def figures_of(self, job_id: str) -> VerdictFigures | None:
        job = self._find(job_id)
        return job.figures if job and not self._failures.is_failing(job_id) else None

    def _find(self, job_id: str) -> JobTracker | None:
        return self.running.get(job_id) or self._ended.get(job_id)

    def _take_ended(self, job_id: str) -> JobTracker | None:
        """A requeued job carries on its counters, which must not fall."""
        self._finishing.pop(job_id, None)
        self._final_views.pop(job_id, None)
        return self._ended.pop(job_id, None)

    def _view(self, job: JobTracker, now: float) -> JobView:
        view = None
        with self._failures.isolate(job.reading.id):
            view = job.view(now)
        if view and not self._failures.is_failing(job.reading.id):
            return view
        state = replace(job.state, verdict=Verdict.UNKNOWN, unknown_reason="analysis_failed", causes=())
        return replace(view, state=state) if view else JobView(state)
