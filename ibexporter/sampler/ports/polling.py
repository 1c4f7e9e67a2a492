"""Takes the paths of counter files, and returns their values with as few reads as they allow.

Each read is a firmware command, so a file that fails or stands still is read seldom.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ibexporter.kernel.files import Attribute, decode, read_together
from ibexporter.model.counters import ALL_ONES, Counter, ceiling

# A counter that has moved is likely to move again, so it is read at the faster pace for this long.
MOVING_SECONDS = 300
# The kernel stamps files by a coarse clock, so a change can seem this much older than it is.
TIMESTAMP_GRAIN_SECONDS = 0.05
# A failing counter is tried ever more seldom, because on some adapters each failure writes to the kernel log.
RETRY_SECONDS = (0, 10, 60, 600, 3600)
# A device that does not answer reads as all ones.
ONLY_ALL_ONES = frozenset([ALL_ONES])
ALL_ONES_OF_ANY_WIDTH = frozenset([ALL_ONES, ceiling(32)])


@dataclass
class Failures:
    """Counts the failed reads of one device's counters since they were last reported."""

    count: int = 0


class PolledFile(Attribute):
    """This file is read ever more seldom while it fails."""

    __slots__ = ("_failures", "_in_a_row", "_retry_at")

    def __init__(self, path: str, live: bool, failures: Failures | None = None) -> None:
        super().__init__(path, live)
        self._failures = failures
        self._in_a_row = 0
        self._retry_at = 0.0

    @property
    def broken(self) -> bool:
        """Whether it has failed twice running: once may be a glitch."""
        return self._in_a_row > 1

    def retry(self) -> None:
        self._retry_at = 0.0

    def count(self, now: float, is_read: bool = False) -> int | None:
        if now < self._retry_at:
            return None
        try:
            value = int(self.content if is_read else self.read())
        except (OSError, ValueError):
            value = -1
        if 0 <= value <= ALL_ONES:
            self._in_a_row = 0
            return value
        self._fail(now)
        return None

    def text(self, now: float) -> str:
        if now < self._retry_at:
            return ""
        try:
            data = self.read()
        except OSError:
            self._fail(now)
            return ""
        self._in_a_row = 0
        return decode(data).strip()

    def _fail(self, now: float) -> None:
        self.close()
        self._retry_at = now + RETRY_SECONDS[min(self._in_a_row, len(RETRY_SECONDS) - 1)]
        self._in_a_row += 1
        if self._failures:
            self._failures.count += 1


class Route:
    """A route is one way to read a traffic counter: the sum of some files."""

    __slots__ = ("_ceiling", "_invalid_values", "_scale", "files", "name", "stuck")

    def __init__(self, counter: Counter, files: Sequence[PolledFile]) -> None:
        self.name = counter.name
        self.files = files
        self.stuck = False
        self._scale = int(counter.scale)
        self._ceiling = counter.ceiling
        # Dropping all ones loses nothing: a real count has passed that value by the next reading.
        self._invalid_values = ONLY_ALL_ONES if counter.ceiling else ALL_ONES_OF_ANY_WIDTH

    def read(self, now: float) -> int | None:
        total = 0
        for file in self.files:
            value = file.count(now)
            if value is None or value in self._invalid_values:
                return None
            total += value
        if self._ceiling:
            self.stuck = total == self._ceiling
            if total > self._ceiling:  # The counter is wider than it seemed.
                self._ceiling = None
        return None if self.stuck else total * self._scale

    def earlier(self, contents: Mapping[PolledFile, Sequence[bytes]], offset: int) -> Sequence[int]:
        """Returns the counts at the times when the files held these contents, or nothing if any is invalid."""
        try:
            columns = [list(map(int, contents[file])) for file in self.files]
        except (KeyError, ValueError):
            return ()
        if not all(map(ALL_ONES_OF_ANY_WIDTH.isdisjoint, columns)):
            return ()
        scale = self._scale
        totals = columns[0] if len(columns) == 1 else map(sum, zip(*columns, strict=True))
        return [total * scale + offset for total in totals]

    @property
    def useless(self) -> bool:
        return self.stuck or any(file.broken for file in self.files)


class TrafficCounter:
    """Reads the bytes or packets of one direction, by the first route that works."""

    __slots__ = ("_is_working", "_last", "_offset", "_route", "counter", "routes")

    def __init__(self, routes: Sequence[tuple[Counter, list[str]]], live: bool, failures: Failures) -> None:
        self.routes = [
            Route(counter, [PolledFile(path, live, failures) for path in paths]) for counter, paths in routes
        ]
        first = routes[0][0]
        self.counter = Counter(first.quantity, first.name)  # It has no scale, as `read` has applied that.
        self._route: Route | None = None
        self._offset = 0
        self._last: int | None = None
        self._is_working = False

    def read(self, now: float) -> int | None:
        value = self._route.read(now) if self._route else None
        if value is None and (not self._route or self._route.useless):
            value = self._switch(now)
        self._is_working = value is not None
        if value is None:
            return None
        self._last = value + self._offset
        if self._last < 0:  # The counter was reset after a change of route.
            self._last, self._offset = value, 0
        return self._last

    @property
    def working_files(self) -> Sequence[PolledFile]:
        return self._route.files if self._route and self._is_working else ()

    def earlier(self, contents: Mapping[PolledFile, Sequence[bytes]]) -> Sequence[int]:
        return self._route.earlier(contents, self._offset) if self._route else ()

    @property
    def source(self) -> str:
        return self._route.name if self._route else ""

    @property
    def stuck(self) -> str:
        """The name of the counter that is at its ceiling, if no other route stands in for it."""
        if self._route:
            return self._route.name if self._route.stuck else ""
        return next((route.name for route in self.routes if route.stuck), "")

    def _switch(self, now: float) -> int | None:
        for route in self.routes:
            if route is not self._route and (value := route.read(now)) is not None:
                self._route = route
                # Routes start from different numbers, and a jump would look like traffic.
                self._offset = 0 if self._last is None else self._last - value
                return value
        return None


class CounterFiles:
    """These counters mostly stand still. Between full sweeps, only those that moved lately are read."""

    def __init__(self, paths: Mapping[Counter, str], live: bool, failures: Failures | None = None) -> None:
        self._counters = list(paths)
        self.files = [PolledFile(path, live, failures) for path in paths.values()]
        self.values: dict[Counter, int] = {}
        # This holds when each file, by its position in `files`, last changed.
        self._moved: dict[int, float] = {}
        self._directories = set() if live else {os.path.dirname(path) for path in paths.values()}
        self._checked_at = 0.0

    def sweep(self, now: float, full: bool) -> bool:
        """Updates `values`, and returns whether they changed."""
        due: Iterable[int] = range(len(self.files))
        is_read = False
        if not full:
            due = self._moved = {
                index: when for index, when in self._moved.items() if now - when < MOVING_SECONDS
            }
        elif self._nothing_was_replaced() and len(self.values) == len(self.files):
            with contextlib.suppress(OSError):  # Reading them one by one will show which has failed.
                due, is_read = read_together(self.files), True
        has_changed = False
        for index in due:
            counter, value = self._counters[index], self.files[index].count(now, is_read)
            if value != self.values.get(counter):
                has_changed = True
                if counter in self.values:
                    self._moved[index] = now
                if value is None:
                    del self.values[counter]
                else:
                    self.values[counter] = value
        return has_changed

    def _nothing_was_replaced(self) -> bool:
        """Looks back to the last full sweep. In a captured tree, directories are cheaper to ask than files."""
        since, self._checked_at = self._checked_at, time.time() - TIMESTAMP_GRAIN_SECONDS
        try:
            for directory in self._directories:
                if os.stat(directory).st_ctime >= since:
                    return False
        except OSError:
            return False
        return True
