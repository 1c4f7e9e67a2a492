"""Reads a device's byte counters between samples, and hands those *glances* to the next sample.

After a second's sleep the caches are cold, and every step costs several times as much. So a glance only keeps what the
files hold, and the next sample makes numbers of them all at once.
"""

import math
import operator
import threading
from collections.abc import Callable, Sequence
from itertools import compress

from ibexporter.kernel.files import Attribute
from ibexporter.model.hardware import Glances
from ibexporter.sampler.ports.polling import TrafficCounter

NO_GLANCES = Glances()

# These are one port's counters of bytes sent and received.
ByteCounters = Sequence[TrafficCounter | None]


class ByteCounterPoller:
    """Glances come from a thread of their own. Whoever else reads the device holds `lock`."""

    __slots__ = ("_clock", "_files", "_knows_users", "_ports", "_rows", "lock")

    def __init__(self, clock: Callable[[], float]) -> None:
        self.lock = threading.Lock()
        self._clock = clock
        self.follow((), knows_users=False)

    def follow(self, ports: Sequence[ByteCounters], knows_users: bool) -> None:
        """Forgets the glances so far, and sets which counters the next ones read."""
        self._ports, self._knows_users = ports, knows_users
        self._files = [
            file for port in ports for counter in port if counter for file in counter.working_files
        ]
        # A row is a glance's start, the files' contents, its end, and whether it checked for new users.
        self._rows: list[tuple[float, list[bytes], float, bool]] = []

    def glance(self, is_checked: bool) -> None:
        if self.lock.acquire(blocking=False):
            try:
                self._rows.append(
                    (self._clock(), [*map(Attribute.read, self._files)], self._clock(), is_checked)
                )
            except OSError:
                self._files = []  # The next sample will find out which has failed.
            finally:
                self.lock.release()

    def take(self, before: float) -> list[Glances]:
        """Returns each port's glances that began before this time."""
        rows = [row for row in self._rows if row[0] < before]
        if not rows or not self._files:
            return [NO_GLANCES] * len(self._ports)
        times, contents, ends, are_checked = zip(*rows, strict=True)
        durations = list(map(operator.sub, ends, times))
        checked_at = max(compress(times, are_checked), default=-math.inf) if self._knows_users else -math.inf
        columns = dict(zip(self._files, zip(*contents, strict=True), strict=True))
        return [
            Glances(times, durations, [c.earlier(columns) if c else () for c in port], checked_at)
            for port in self._ports
        ]
