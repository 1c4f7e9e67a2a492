"""Stands between a sampler and the analysis, and writes down each `Readings` that passes."""

from msgspec.structs import replace

from ibexporter.config import Config
from ibexporter.model.readings import Pace, Readings, ReadRequests
from ibexporter.model.workload import JobReading
from ibexporter.pipeline import Sampler
from ibexporter.recording.file_format import RecordingWriter


class Recorder:
    def __init__(self, sampler: Sampler, writer: RecordingWriter, uid: int) -> None:
        """Unless `uid` is root's, only that user's jobs are recorded."""
        self._sampler = sampler
        self._writer = writer
        self._uid = uid
        self._placeholders: dict[str, JobReading] = {}
        # The sampling loop carries on after an exception, so the caller must look here.
        self.failure: Exception | None = None

    def read(self, now: float, requests: ReadRequests) -> Readings:
        readings = self._sampler.read(now, requests)
        if self._uid:
            # This comes before the analysis, so that its requests fit the jobs that a replay will see.
            readings = self._without_other_users(readings)
        if not self.failure and not self._writer.is_full:
            try:
                self._writer.add(readings)
            except Exception as error:
                self.failure = error
        return readings

    def pace(self, now: float, requests: ReadRequests) -> Pace:
        return self._sampler.pace(now, requests)

    def has_news(self, now: float) -> bool:
        return self._sampler.has_news(now)

    def glance(self, is_checked: bool) -> None:
        self._sampler.glance(is_checked)

    def reconfigure(self, config: Config) -> None:
        raise NotImplementedError("a recording has one configuration")

    def _without_other_users(self, readings: Readings) -> Readings:
        own = {job.id for job in readings.jobs if job.uid == self._uid}
        jobs = [job if job.uid == self._uid else self._placeholder(job) for job in readings.jobs]
        activities = {job_id: activity for job_id, activity in readings.activities.items() if job_id in own}
        return replace(readings, jobs=jobs, activities=activities)

    def _placeholder(self, job: JobReading) -> JobReading:
        """Another's job stays as one that cannot be read. Without it, its traffic could pass for the user's."""
        fresh = JobReading(
            job.id,
            job.scheduler,
            job.run,
            pids=job.pids,
            cgroup_ids=job.cgroup_ids,
            predates=job.predates,
            obstacle="no_permission",
        )
        if self._placeholders.get(job.id) != fresh:
            self._placeholders[job.id] = fresh
        return self._placeholders[job.id]
