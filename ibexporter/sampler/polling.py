"""Reads counter files as seldom as they allow: each read is a firmware command."""

import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ibexporter.kernel.files import Attribute, decode
from ibexporter.model.counters import Counter, ceiling

# How long a counter is still read at the faster pace after it last changed.
MOVING_SECONDS = 300
TIMESTAMP_GRAIN = 0.05
# Seconds before a failing counter is tried again. On some adapters each failure writes to the kernel log.
RETRY_DELAYS = (0, 10, 60, 600, 3600)


class PolledFile(Attribute):
    """Read rarely once it fails."""

    __slots__ = ("_data", "_failures", "_retry_at", "_value", "errors")

    def __init__(self, path: str, live: bool) -> None:
        super().__init__(path, live)
        self._failures = self._value = self.errors = 0
        self._data: bytes | None = None
        self._retry_at = 0.0

    @property
    def broken(self) -> bool:
        """Whether it has failed twice running: once may be a glitch."""
        return self._failures > 1

    def retry(self) -> None:
        self._retry_at = 0.0

    def count(self, now: float, unreplaced: bool = False) -> int | None:
        if now < self._retry_at:
            return None
        try:
            data = self.read(unreplaced)
            value = self._value if data == self._data else int(data)
        except (OSError, ValueError):
            value = -1
        if not 0 <= value < 2**64:
            self.errors += 1
            self._fail(now)
            return None
        self._data, self._value, self._failures = data, value, 0
        return value

    def text(self, now: float) -> str:
        if now < self._retry_at:
            return ""
        try:
            data = self.read()
        except OSError:
            self._fail(now)
            return ""
        self._failures = 0
        return decode(data).strip()

    def _fail(self, now: float) -> None:
        self.close()
        self._retry_at = now + RETRY_DELAYS[min(self._failures, len(RETRY_DELAYS) - 1)]
        self._failures += 1


def take_errors(files: Iterable[PolledFile]) -> int:
    """Failed reads of counters, since this was last called."""
    total = 0
    for file in files:
        if file.errors:
            total, file.errors = total + file.errors, 0
    return total


@dataclass(eq=False)
class Route:
    """One way to read a traffic counter: the sum of some files."""

    counter: Counter
    files: list[PolledFile]
    stuck: bool = False
    is_wide: bool = False

    @cached_property
    def rubbish(self) -> tuple[int, ...]:
        """A device that does not answer reads as all ones. A real count passes that value at the next reading."""
        return (ceiling(64),) if self.counter.ceiling else (ceiling(64), ceiling(32))

    def read(self, now: float) -> int | None:
        total = 0
        for file in self.files:
            value = file.count(now)
            if value is None or value in self.rubbish:
                return None
            total += value
        if self.counter.ceiling and not self.is_wide:
            self.is_wide = total > self.counter.ceiling
            self.stuck = total == self.counter.ceiling
        return None if self.stuck else total * int(self.counter.scale)

    @property
    def useless(self) -> bool:
        return self.stuck or any(file.broken for file in self.files)


class TrafficCounter:
    """Bytes or packets in one direction, by the first route that works."""

    def __init__(self, routes: Sequence[tuple[Counter, list[str]]], live: bool) -> None:
        self.routes = [
            Route(counter, [PolledFile(path, live) for path in paths]) for counter, paths in routes
        ]
        first = self.routes[0].counter
        self.counter = Counter(first.quantity, first.name)  # of the scaled value
        self._route: Route | None = None
        self._offset = 0
        self._last: int | None = None

    def read(self, now: float) -> int | None:
        value = self._route.read(now) if self._route else None
        if value is None and (not self._route or self._route.useless):
            value = self._switch(now)
        if value is None:
            return None
        self._last = value + self._offset
        if self._last < 0:  # reset, after a switch
            self._last, self._offset = value, 0
        return self._last

    @property
    def source(self) -> str:
        return self._route.counter.name if self._route else ""

    @property
    def stuck(self) -> str:
        """The name of the counter that is at its ceiling, if no other route stands in for it."""
        if self._route:
            return self._route.counter.name if self._route.stuck else ""
        return next((route.counter.name for route in self.routes if route.stuck), "")

    def _switch(self, now: float) -> int | None:
        for route in self.routes:
            if route is not self._route and (value := route.read(now)) is not None:
                self._route = route
                # Routes start from different numbers, and a jump would look like traffic.
                self._offset = 0 if self._last is None else self._last - value
                return value
        return None


class CounterFiles:
    """Counters that mostly stand still. Between full sweeps, only those that moved lately are read."""

    def __init__(self, paths: Mapping[Counter, str], live: bool) -> None:
        self.files = {counter: PolledFile(path, live) for counter, path in paths.items()}
        self.values: dict[Counter, int] = {}
        self._moved: dict[Counter, float] = {}
        self._directories = set() if live else {os.path.dirname(path) for path in paths.values()}
        self._checked_at = 0.0

    def sweep(self, now: float, full: bool) -> bool:
        """Updates `values`, and returns whether they changed."""
        self._moved = {counter: at for counter, at in self._moved.items() if now - at < MOVING_SECONDS}
        due: Iterable[tuple[Counter, PolledFile]]
        due = self.files.items() if full else [(counter, self.files[counter]) for counter in self._moved]
        changed = False
        values, unreplaced = self.values, full and self._nothing_was_replaced()
        for counter, file in due:
            value = file.count(now, unreplaced)
            if value != values.get(counter):
                changed = True
                if counter in values:
                    self._moved[counter] = now
                if value is None:
                    del values[counter]
                else:
                    values[counter] = value
        return changed

    def _nothing_was_replaced(self) -> bool:
        """Since the last full sweep. In a captured tree, asking each directory is cheaper than each file."""
        since, self._checked_at = self._checked_at, time.time() - TIMESTAMP_GRAIN
        try:
            return all(os.stat(directory).st_ctime < since for directory in self._directories)
        except OSError:
            return False
