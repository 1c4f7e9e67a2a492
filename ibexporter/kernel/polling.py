"""Reads counter files as seldom as they allow: each read is a firmware command."""

import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ibexporter.kernel.drivers import Driver
from ibexporter.kernel.files import PolledFile, list_directory
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.records import RX, TX

# How long a counter is still read at the faster pace after it last changed.
MOVING_SECONDS = 300
TIMESTAMP_GRAIN = 0.05


@dataclass(eq=False)
class Route:
    """One way to read a traffic counter: the sum of some files."""

    counter: Counter
    files: list[PolledFile]
    stuck: bool = False
    is_wide: bool = False

    def read(self, now: float) -> int | None:
        total = 0
        for file in self.files:
            value = file.count(now)
            if value is None:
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

    def __init__(self, routes: list[Route]) -> None:
        self.routes = routes
        self.counter = Counter(routes[0].counter.quantity, routes[0].counter.name)  # of the scaled value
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


def traffic_counters(port_path: str, driver: Driver, live: bool) -> dict[Quantity, TrafficCounter]:
    directories = ("counters", "counters_ext", "hw_counters")
    present = {f"{d}/{name}" for d in directories for name in list_directory(f"{port_path}/{d}")}
    # Only the 64-bit set of standard files has the unicast ones.
    standard_ceiling = None if "counters/unicast_xmit_packets" in present else counters.ceiling(32)
    fallbacks = {counters.BYTES: driver.bytes, counters.PACKETS: driver.packets}
    found = {}
    for pair, (standard, extended) in counters.TRAFFIC_FILES.items():
        scale = driver.word if pair is counters.BYTES else 1
        for direction, word in ((TX, "xmit"), (RX, "rcv")):
            choices: list[tuple[str, tuple[str, ...], int, int | None]] = [
                ("counters_ext", (extended.format(word),), scale, None),
                ("counters", (standard.format(word),), scale, standard_ceiling),
                *(
                    ("hw_counters", (f.sent, f.received)[direction], f.scale, None)
                    for f in fallbacks.get(pair, ())
                ),
            ]
            routes = [
                Route(
                    Counter(pair[direction], names[0], scale=unit, ceiling=top),
                    [PolledFile(f"{port_path}/{directory}/{name}", live) for name in names],
                )
                for directory, all_names, unit, top in choices
                if (names := [name for name in all_names if f"{directory}/{name}" in present])
            ]
            if routes:
                found[pair[direction]] = TrafficCounter(routes)
    return found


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


def hardware_files(owner_path: str, driver: Driver, of_device: bool = False) -> dict[Counter, str]:
    names = [name for name in list_directory(f"{owner_path}/hw_counters") if name != "lifespan"]
    # On mlx5, reading this one first fills the kernel's cache for the others.
    names.sort(key=lambda name: name != "rx_write_requests")
    return {driver.hardware_counter(name, of_device): f"{owner_path}/hw_counters/{name}" for name in names}


def device_files(device_path: str, driver: Driver, lanes: bool) -> dict[Counter, str]:
    """hfi1 keeps its one port's received lanes among the device's counters: either those, or the rest."""
    files = hardware_files(device_path, driver, of_device=True)
    return {counter: path for counter, path in files.items() if (counter.quantity.label == "vl") == lanes}
