"""Catches an exception in one job's analysis, and gives the failing jobs and the analysis's status as a source."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ibexporter.model.readings import SourceStatus

# Some steps do not run in every sample, so a failure counts until each has had its turn again.
FAILURE_SECONDS = 15


class JobFailures:
    def __init__(self) -> None:
        self.new: dict[str, Exception] = {}  # These jobs failed for the first time in this sample.
        self._failed_at: dict[str, float] = {}
        self._now = 0.0
        self._count = 0

    def start_sample(self, now: float, job_ids: Collection[str]) -> None:
        self._now, self.new = now, {}
        self._failed_at = {job_id: at for job_id, at in self._failed_at.items() if job_id in job_ids}

    @contextmanager
    def isolate(self, job_id: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if job_id not in self._failed_at:
                self.new[job_id] = error
                self._count += 1
            self._failed_at[job_id] = self._now

    def is_failing(self, job_id: str) -> bool:
        return self._now - self._failed_at.get(job_id, -math.inf) < FAILURE_SECONDS

    def status(self) -> SourceStatus:
        error = "analysis_failed" if any(map(self.is_failing, self._failed_at)) else ""
        return SourceStatus("analysis", success=not error, errors=self._count, error=error)
