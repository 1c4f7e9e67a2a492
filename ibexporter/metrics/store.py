"""Holds the latest snapshot, and has its encoding ready by the time a scraper is expected."""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from ibexporter.metrics.exposition import OPENMETRICS, TEXT, Encoder, Format
from ibexporter.model.snapshot import Snapshot

MOST_SCRAPERS = 16
# A snapshot is served for a second. This leaves half as much again for a scraper that comes early.
LOOKAHEAD_SECONDS = 1.5
# One that is overdue is waited for this long, as is the second scrape of one whose rhythm is not known.
PATIENCE_SECONDS = 65


class Variant(NamedTuple):
    form: Format
    compressed: bool


@dataclass
class _Scraper:
    last: float
    interval: float = 0

    def is_expected(self, now: float) -> bool:
        return -LOOKAHEAD_SECONDS < now - (self.last + self.interval) < PATIENCE_SECONDS


@dataclass
class _Served:
    snapshot: Snapshot
    bodies: dict[Variant, bytes] = field(default_factory=dict)


class Store:
    """Written by the sampler's thread and read by the event loop."""

    def __init__(self, job_labels: tuple[str, ...]) -> None:
        self.show_labels(job_labels)
        self._encoding = threading.Lock()
        self._served = _Served(Snapshot())
        self._scrapers: dict[tuple[object, Variant], _Scraper] = {}
        self._published_at = 0.0

    def show_labels(self, job_labels: tuple[str, ...]) -> None:
        self.job_labels = job_labels
        self._encoders = {form: Encoder(form, job_labels) for form in (TEXT, OPENMETRICS)}

    @property
    def snapshot(self) -> Snapshot:
        return self._served.snapshot

    @property
    def age(self) -> float:
        """Of the snapshot, in seconds."""
        return time.monotonic() - self._published_at

    def publish(self, snapshot: Snapshot) -> None:
        served, now = _Served(snapshot), time.monotonic()
        for (_, variant), scraper in list(self._scrapers.items()):
            if scraper.is_expected(now):
                self._encode(served, variant)
        self._served, self._published_at = served, now

    def ready_body(self, variant: Variant, client: object) -> bytes | None:
        """The body if it is already encoded. The client is noted, to be expected next time."""
        now = time.monotonic()
        if scraper := self._scrapers.get((client, variant)):
            scraper.interval, scraper.last = now - scraper.last, now
        else:
            if len(self._scrapers) >= MOST_SCRAPERS:
                del self._scrapers[min(self._scrapers, key=lambda key: self._scrapers[key].last)]
            self._scrapers[client, variant] = _Scraper(now)
        return self._served.bodies.get(variant)

    def body(self, variant: Variant) -> bytes:
        """Encodes it if need be, which on a very large node takes too long for the event loop."""
        return self._encode(self._served, variant)

    def _encode(self, served: _Served, variant: Variant) -> bytes:
        with self._encoding:
            if variant not in served.bodies:
                served.bodies[variant] = self._encoders[variant.form].encode(
                    served.snapshot, variant.compressed
                )
            return served.bodies[variant]
