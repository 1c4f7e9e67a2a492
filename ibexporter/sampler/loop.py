"""Samples on a steady beat, on a thread of its own, so that nothing a job or device does reaches a scrape."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ibexporter.config import Config
from ibexporter.model.snapshot import JobView, Snapshot

log = logging.getLogger(__name__)

INTERVAL = 1.0


class Sampler(Protocol):
    @property
    def finished(self) -> list[JobView]: ...
    def sample(self, now: float) -> Snapshot: ...
    def sample_traffic(self, now: float, patience: float) -> None: ...
    def reconfigure(self, config: Config) -> None: ...


class SamplingLoop:
    def __init__(self, sampler: Sampler, traffic_seconds: float, publish: Callable[[Snapshot], None]) -> None:
        self._sampler = sampler
        self._beats = round(INTERVAL / traffic_seconds)  # in each interval
        self._publish = publish
        self._configs: deque[Config] = deque(maxlen=1)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def reconfigure(self, config: Config) -> None:
        """It takes effect with the next sample."""
        self._configs.append(config)

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        origin, step = time.monotonic(), INTERVAL / self._beats
        beat = next_full = 0
        while True:
            now = time.monotonic()
            try:
                if self._configs and beat >= next_full:
                    config = self._configs.pop()
                    self._beats = round(INTERVAL / config.sampling.traffic_seconds)
                    origin, step, beat, next_full = now, INTERVAL / self._beats, 0, 0
                    self._sampler.reconfigure(config)
                if beat >= next_full:
                    next_full = (beat // self._beats + 1) * self._beats
                    self._publish(self._sampler.sample(now))
                else:
                    self._sampler.sample_traffic(now, step / 2)
            except Exception:
                log.exception("sampling failed")
            # Beats that were missed are skipped, and one that would come too soon after a late one too.
            beat = max(beat + 1, math.ceil((max(time.monotonic(), now + step / 2) - origin) / step))
            if self._stopping.wait(origin + beat * step - time.monotonic()):
                return
