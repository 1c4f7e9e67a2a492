"""Joins a sampler to the analysis: readings go one way, requests go back, and snapshots come out."""

import logging
from typing import Protocol

from msgspec.structs import replace

from ibexporter.analysis.analyzer import Analyzer
from ibexporter.config import Config
from ibexporter.model.readings import Pace, Readings, ReadRequests
from ibexporter.model.snapshot import JobView, Snapshot

log = logging.getLogger(__name__)


class Sampler(Protocol):
    """Readings come from the real node, from a simulated one or from a recording."""

    def read(self, now: float, requests: ReadRequests) -> Readings: ...
    def pace(self, now: float, requests: ReadRequests) -> Pace: ...
    def has_news(self, now: float) -> bool: ...
    def glance(self, is_checked: bool) -> None: ...
    def reconfigure(self, config: Config) -> None: ...


class Pipeline:
    def __init__(self, sampler: Sampler, config: Config, node: str = "") -> None:
        """`node` names the node that is sampled, if that is not this host."""
        self.sampler = sampler
        self.analyzer = Analyzer(config.peers)
        self.snapshot = Snapshot()
        self.pace = Pace(0, "")
        self._node = node

    @property
    def finished(self) -> list[JobView]:
        """The jobs whose totals became final in the last sample."""
        return self.analyzer.finished

    def sample(self, now: float) -> Snapshot:
        snapshot = self.analyzer.update(self.sampler.read(now, self.analyzer.wants))
        self.snapshot = replace(snapshot, node=self._node) if self._node else snapshot
        for job_id, error in self.analyzer.failures.new.items():
            log.error("cannot analyse job %r", job_id, exc_info=error)
        for change in self.analyzer.changes:
            log.debug("%s", change)
        pace = self.sampler.pace(now, self.analyzer.wants)
        if pace != self.pace:
            log.debug("sampling every %g s, because %s", pace.seconds, pace.reason)
        self.pace = pace
        return self.snapshot

    def has_news(self, now: float) -> bool:
        return self.sampler.has_news(now)

    def glance(self, is_checked: bool) -> None:
        self.sampler.glance(is_checked)

    def reconfigure(self, config: Config) -> None:
        self.sampler.reconfigure(config)
        self.analyzer.reconfigure(config.peers)
