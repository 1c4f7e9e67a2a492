"""Holds the latest snapshot. It learns when each scraper comes, and has a fresh encoding ready by then."""

import math
import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ibexporter.metrics.exposition import OPENMETRICS, TEXT, Encoder, Format
from ibexporter.model.snapshot import Snapshot

# A node has a few scrapers at most. The limit keeps other clients from growing the table.
MOST_SCRAPERS = 16
# A sample starts this long before a scraper is expected, so that it is encoded when the scraper comes.
LEAD_SECONDS = 0.3
# A snapshot is served as it is up to this age, which is a second between samples plus the lead.
FRESH_SECONDS = 1.3
# A scraper that is this much overdue is no longer expected, so one that has gone causes no samples.
OVERDUE_SECONDS = 1
# The page and `top` ask each second. After a request, samples are taken at full pace for this long.
VIEWER_SECONDS = 3


class Variant(NamedTuple):
    form: Format
    compressed: bool


@dataclass
class _Scraper:
    last: float
    interval: float = math.inf

    def next_after(self, time: float, now: float) -> float:
        """Returns when the first scrape from `time` on is expected, or infinity if none is."""
        expected = self.last + self.interval
        if expected < now - OVERDUE_SECONDS:
            return math.inf
        return expected if expected >= time else time + (expected - time) % self.interval


@dataclass
class _Served:
    snapshot: Snapshot
    bodies: dict[Variant, bytes] = field(default_factory=dict)


class Store:
    """The sampler's thread publishes to it, and the event loop reads it."""

    def __init__(self, job_labels: tuple[str, ...]) -> None:
        self.show_labels(job_labels)
        self._encoding = threading.Lock()
        self._served = _Served(Snapshot())
        self._scrapers: dict[tuple[object, Variant], _Scraper] = {}
        self._published_at = self._viewed_at = -math.inf

    def show_labels(self, job_labels: tuple[str, ...]) -> None:
        self.job_labels = job_labels
        self._encoders = {form: Encoder(form, job_labels) for form in (TEXT, OPENMETRICS)}

    @property
    def snapshot(self) -> Snapshot:
        return self._served.snapshot

    @property
    def age(self) -> float:
        """The snapshot's age in seconds."""
        return time.monotonic() - self._published_at

    def publish(self, snapshot: Snapshot) -> None:
        served, now = _Served(snapshot), time.monotonic()
        for (_, variant), scraper in list(self._scrapers.items()):
            if scraper.next_after(now - OVERDUE_SECONDS, now) <= now + FRESH_SECONDS:
                self._encode(served, variant)
        self._served, self._published_at = served, now

    def needed_at(self) -> float:
        """Returns when the next snapshot should be taken."""
        now, stale_at = time.monotonic(), self._published_at + FRESH_SECONDS
        if now - self._viewed_at < VIEWER_SECONDS:
            return now
        scrapes = [scraper.next_after(stale_at, now) for scraper in list(self._scrapers.values())]
        return min(scrapes, default=math.inf) - LEAD_SECONDS

    def note_viewer(self) -> None:
        self._viewed_at = time.monotonic()

    def note_scraper(self, variant: Variant, client: object) -> None:
        now = time.monotonic()
        if scraper := self._scrapers.get((client, variant)):
            scraper.interval, scraper.last = max(now - scraper.last, 0.001), now
        else:
            if len(self._scrapers) >= MOST_SCRAPERS:
                del self._scrapers[min(self._scrapers, key=lambda key: self._scrapers[key].last)]
            self._scrapers[client, variant] = _Scraper(now)

    def ready_body(self, variant: Variant) -> bytes | None:
        return self._served.bodies.get(variant)

    def body(self, variant: Variant) -> bytes:
        """Encodes the snapshot if need be, which on a very large node takes too long for the event loop."""
        return self._encode(self._served, variant)

    def _encode(self, served: _Served, variant: Variant) -> bytes:
        with self._encoding:
            if variant not in served.bodies:
                served.bodies[variant] = self._encoders[variant.form].encode(
                    served.snapshot, variant.compressed
                )
            return served.bodies[variant]
