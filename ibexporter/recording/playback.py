"""Runs a recording through the analysis: a `RecordingReader` goes in, and snapshots and jobs' reports come out."""

import logging
import math
from collections import deque

from ibexporter.config import Config
from ibexporter.errors import UsageError
from ibexporter.model.readings import Pace, Readings, ReadRequests
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.pipeline import Pipeline
from ibexporter.recording.file_format import RecordingReader
from ibexporter.views.node.answers import JobReport, report_on
from ibexporter.views.node.recent_rates import KEPT_SAMPLES

log = logging.getLogger(__name__)


class RecordedSampler:
    """Gives the readings that it was handed. What the analysis requests now cannot change what was read then."""

    def __init__(self) -> None:
        self.readings = Readings(0, 0)

    def read(self, now: float, requests: ReadRequests) -> Readings:
        return self.readings

    def pace(self, now: float, requests: ReadRequests) -> Pace:
        return Pace(1, "the recording was made so")

    def has_news(self, now: float) -> bool:
        return False

    def glance(self, is_checked: bool) -> None:
        """The readings already hold what was polled between them."""

    def reconfigure(self, config: Config) -> None:
        """A recording has the configuration that it was made with."""


class Playback(Pipeline):
    """Plays the whole recording as it is made. After that, each sample gives the last snapshot again."""

    def __init__(self, reader: RecordingReader) -> None:
        recorded, header = RecordedSampler(), reader.header
        super().__init__(recorded, Config(peers=header.peers), header.node)
        self.reports: dict[
            str, JobReport
        ] = {}  # This keeps the jobs that ended long before the recording did.
        self.recent: deque[Snapshot] = deque(maxlen=KEPT_SAMPLES)
        earlier = -math.inf
        for number, readings in enumerate(reader.samples(), start=1):
            if not earlier <= readings.time < math.inf:
                raise UsageError(f"the recording is damaged: sample {number} is out of order")
            recorded.readings, earlier = readings, readings.time
            log.debug("sample %d", number)
            try:
                snapshot = super().sample(readings.time)
            except Exception as error:
                log.debug("the analysis failed", exc_info=True)
                raise UsageError(
                    f"cannot analyse sample {number}: {error!r}. Either the recording is damaged, or this is a "
                    "fault in ibexporter, which --log.level=debug traces"
                ) from None
            self.recent.append(snapshot)
            for job in snapshot.jobs:
                if job.state.uid is not None or not header.own_jobs_only:
                    self.reports[job.state.id] = report_on(job, snapshot)

    @property
    def finished(self) -> list[JobView]:
        """No job ends while the last snapshot is served."""
        return []

    def sample(self, now: float) -> Snapshot:
        return self.snapshot
