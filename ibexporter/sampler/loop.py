"""Decides when to sample, on a thread of its own, so that nothing a job or device does reaches a scrape.

A *sample* reads all that is due, and makes a snapshot. It is taken only as often as something needs one.
Between samples a *glance* reads the byte counters, so that no burst is missed, and looks for news.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ibexporter.config import Config
from ibexporter.model.readings import Pace
from ibexporter.model.snapshot import Snapshot
from ibexporter.sampler.workers import Source, Workers

log = logging.getLogger(__name__)

# Sampling more often would cost CPU time and firmware commands, and polling already catches bursts.
SHORTEST_PAUSE_SECONDS = 1.0
# This lets an ordinary sample end, and does not hold up an exit for a slow one.
STOP_TIMEOUT_SECONDS = 2


class LoopTarget(Protocol):
    """The loop drives a `Pipeline` through these, and so need not import the analysis."""

    pace: Pace

    def sample(self, now: float) -> Snapshot: ...
    def has_news(self, now: float) -> bool: ...
    def glance(self, is_checked: bool) -> None: ...
    def reconfigure(self, config: Config) -> None: ...


class SamplingLoop:
    def __init__(
        self,
        pipeline: LoopTarget,
        config: Config,
        publish: Callable[[Snapshot], None],
        needed_at: Callable[[], float],
    ) -> None:
        """`needed_at` says when the snapshots' readers want the next one."""
        self._pipeline = pipeline
        self._config = config
        self._publish = publish
        self._needed_at = needed_at
        self._new_configs: deque[Config] = deque(maxlen=1)
        self._pollers = Workers()  # A glance can hang, like any read.
        self._wake_up = threading.Event()
        self._rest: object = None  # Each rest has its own token, by which a late glance sees that it is over.
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def sample_now(self) -> None:
        self._wake_up.set()

    def reconfigure(self, config: Config) -> None:
        self._new_configs.append(config)
        self._wake_up.set()

    def stop(self, timeout_seconds: float | None = STOP_TIMEOUT_SECONDS) -> None:
        self._is_stopping = True
        self._wake_up.set()
        self._thread.join(timeout_seconds)
        self._pollers.close()

    def _run(self) -> None:
        due = time.monotonic()
        while not self._is_stopping:
            now = time.monotonic()
            # Counting from when it was due keeps the samples evenly spaced.
            start = due if 0 <= now - due < SHORTEST_PAUSE_SECONDS / 2 else now
            try:
                if self._new_configs:
                    self._config = self._new_configs.pop()
                    self._pipeline.reconfigure(self._config)
                self._publish(self._pipeline.sample(now))
                due = min(start + self._pipeline.pace.seconds, self._needed_at())
            except Exception:
                log.exception("sampling failed")
                due = now
            due = max(due, start + SHORTEST_PAUSE_SECONDS, time.monotonic() + SHORTEST_PAUSE_SECONDS / 4)
            self._rest_between(start, due)

    def _rest_between(self, start: float, end: float) -> None:
        self._wake_up.clear()
        if self._is_stopping or self._new_configs:
            return
        self._rest = rest = object()
        glances_per_second = round(1 / self._config.sampling.traffic_seconds)
        steps = round(end - start) * glances_per_second
        if steps > 1:
            times = [start + (end - start) * step / steps for step in range(1, steps)]
            glances = partial(self._glance, rest, times, glances_per_second)
            self._pollers.start(Source("glances"), glances, start)
            self._pollers.run_unwatched()
        self._wake_up.wait(end - time.monotonic())
        self._rest = None

    def _glance(self, rest: object, times: list[float], glances_per_second: int) -> None:
        step = times[1] - times[0] if len(times) > 1 else SHORTEST_PAUSE_SECONDS
        for number, at in enumerate(times, start=1):
            if (wait := at - time.monotonic()) < -step / 2:
                continue  # This glance would come too close to the next.
            time.sleep(max(wait, 0))
            if self._rest is not rest:
                return
            # Once a second, a glance also checks whether the jobs or the devices' users have changed.
            is_checked = number % glances_per_second == 0
            if is_checked and self._pipeline.has_news(at):
                self._wake_up.set()
                return
            self._pipeline.glance(is_checked)
