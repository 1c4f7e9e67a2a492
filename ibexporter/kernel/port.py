"""Reads one port, each part at its own pace."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

from ibexporter.kernel import identity, polling
from ibexporter.kernel.drivers import Driver
from ibexporter.kernel.files import PolledFile, leading_number, list_directory
from ibexporter.kernel.lanes import Lanes
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.polling import CounterFiles, TrafficCounter
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.hardware import Device, Ipoib, Link, PortId, PortInfo, PortReading
from ibexporter.model.records import MaybePair

# Moving bytes prove that a link is up. While they stand still, its state is read this often.
IDLE_STATE_INTERVAL = 5
TABLES_INTERVAL = 600

_RATE = re.compile(r"(\d{1,5}(?:\.\d+)?) Gb/sec(?: \((\d{1,2})X ?(\w*))?", re.IGNORECASE)


@dataclass(frozen=True)
class Options:
    collectors: Collection[str]
    counter_interval: float
    quiet_interval: float
    clock: Callable[[], float]


class Timer:
    """Due once an interval. Samples come a little early or late, so it allows for that."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.next = -math.inf

    def due(self, now: float) -> bool:
        if now < self.next:
            return False
        self.next = now + self._interval - min(self._interval / 2, 0.5)
        return True

    def expire(self) -> None:
        self.next = -math.inf


@lru_cache(maxsize=64)
def parse_link(state: str, physical_state: str, rate: str) -> Link:
    states = leading_number(state), leading_number(physical_state)
    if match := _RATE.match(rate):
        return Link(
            *states, round(float(match[1]) * 125e6), int(match[2]) if match[2] else None, match[3] or ""
        )
    return Link(*states)


def _read_pair(sources: Sequence[TrafficCounter | None], now: float) -> MaybePair:
    sent, received = sources
    return sent.read(now) if sent else None, received.read(now) if received else None


class PortReader:
    def __init__(
        self, sysfs: Root, device_path: str, device: Device, number: int, driver: Driver, options: Options
    ) -> None:
        self._sysfs = sysfs
        self._device_path = device_path
        self._number = number
        self._driver = driver
        self._path = path = f"{device_path}/ports/{number}"
        self.id = PortId(device.name, str(number))
        self._link_files = [
            PolledFile(f"{path}/{name}", sysfs.live) for name in ("state", "phys_state", "rate")
        ]
        self._traffic = polling.traffic_counters(path, driver, sysfs.live)
        self._byte_counters = [self._traffic.pop(quantity, None) for quantity in counters.BYTES]
        hardware = polling.hardware_files(path, driver) if "hardware" in options.collectors else {}
        lane_files = polling.device_files(device_path, driver, lanes=True) if hardware else {}
        # Netlink can stand in for the second set, but not for the first.
        self._standard = CounterFiles(self._standard_files(device) | lane_files, sysfs.live)
        self._hardware = CounterFiles(hardware, sysfs.live)
        self._hardware_counter = cache(driver.hardware_counter)
        self._has_lane_files = any(counter.quantity.label == "vl" for counter in hardware)
        self._netlink_works = bool(hardware)
        self._lanes = Lanes(sysfs, path, number, options.collectors)
        self._ipoib_files: dict[str, list[PolledFile]] = {}

        self._sweeps, self._full_sweeps = Timer(options.counter_interval), Timer(options.quiet_interval)
        self._state_checks, self._table_reads = Timer(IDLE_STATE_INTERVAL), Timer(TABLES_INTERVAL)
        self._sweeps_done = 0
        self._moved_since_sweep = False

        self._device = device
        self._info = PortInfo()
        self._link = Link()
        self._bytes: MaybePair = (None, None)
        self._ipoib: Ipoib | None = None
        self._others: dict[str, Mapping[Counter, int]] = {}
        self._counters: Mapping[Counter, int] = {}
        self._saturated: tuple[str, ...] = ()
        self.moved = False

    def describe(self, device: Device) -> None:
        self._device = device
        self._info = identity.describe_port(self._sysfs.path, self._device_path, self._number, self._driver)
        self._lanes.connect(device, self._info, self._link.active)
        statistics = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")
        self._ipoib_files = {
            netdev: self._ipoib_files.get(netdev)
            or [PolledFile(f"{self._device_path}/device/net/{netdev}/statistics/{name}", self._sysfs.live)
                for name in statistics]
            for netdev in self._info.netdevs
            if self._info.is_infiniband
        }  # fmt: skip

    def refresh_tables(self) -> None:
        self._table_reads.expire()

    def read_counters(self, now: float, netlink: RdmaNetlink | None) -> None:
        """Whatever is due of the link's state and the slower counters."""
        sweep = self._sweeps.due(now)
        # A link that carries traffic again has come up, and should not wait for the next sweep.
        suspect = not self.moved or not self._link.active
        if (sweep or (suspect and self._state_checks.due(now))) and self._state_changed(now):
            sweep = True
        if sweep:
            # The second sweep is a full one too, to learn early which counters move.
            self._sweep(now, self._full_sweeps.due(now) or self._sweeps_done == 1, netlink)

    def read_traffic(self, now: float) -> None:
        latest = _read_pair(self._byte_counters, now)
        self.moved = latest != self._bytes
        if None in latest or None in self._bytes:
            self._note_saturation()
        if self.moved:
            self._bytes = latest
            self._moved_since_sweep = True
            self._ipoib = self._read_ipoib(now)

    @property
    def counts_bytes(self) -> bool:
        return None not in self._bytes

    def read_packets(self, now: float) -> MaybePair:
        return _read_pair([self._traffic.get(quantity) for quantity in counters.PACKETS], now)

    def reading(self, packets: MaybePair = (None, None)) -> PortReading:
        lanes_status = "available" if self._has_lane_files else self._lanes.status
        return PortReading(
            self.id, self._info, self._link, self._bytes, self._counters, self._saturated,
            self._lanes.tables, lanes_status, self._ipoib, packets,
        )  # fmt: skip

    def _standard_files(self, device: Device) -> dict[Counter, str]:
        # The physical function already exports the physical port's counters.
        if device.is_virtual_function and list_directory(f"{self._device_path}/device/physfn/infiniband"):
            return {}
        names = [name for name in list_directory(f"{self._path}/counters") if name in counters.STANDARD]
        return {counters.STANDARD[name]: f"{self._path}/counters/{name}" for name in names}

    def _state_changed(self, now: float) -> bool:
        state = leading_number(self._link_files[0].text(now))
        if state == self._link.state:
            return False
        if self._sweeps_done:
            # Files that fail while a link is down work again once it is up.
            for file in (*self._link_files, *self._standard.files.values()):
                file.retry()
        self._link = Link(state)
        self.describe(self._device)
        self._full_sweeps.expire()
        self._table_reads.expire()
        return True

    def _sweep(self, now: float, full: bool, netlink: RdmaNetlink | None) -> None:
        self._sweeps_done += 1
        if full:
            texts = [file.text(now) for file in self._link_files[1:]]
            self._link = parse_link(str(self._link.state), *texts)
        if self._info.is_infiniband and self._link.active and self._table_reads.due(now):
            self._lanes.read_tables()
        others = dict(self._others)
        if full or self._moved_since_sweep or not self.counts_bytes:
            others["traffic"] = self._read_other_traffic(now, full)
            others["lanes"] = self._lanes.read(self._info)
        self._moved_since_sweep = False
        changed = self._standard.sweep(now, full)
        others["netlink"] = self._read_netlink(netlink)
        if not others["netlink"]:
            changed |= self._hardware.sweep(now, full)
        if changed or others != self._others:
            self._others = others
            hardware = others["netlink"] or self._hardware.values
            self._counters = {**others["traffic"], **self._standard.values, **hardware, **others["lanes"]}
        self._note_saturation()

    def _read_other_traffic(self, now: float, full: bool) -> dict[Counter, int]:
        earlier = self._others.get("traffic", {})
        rare: tuple[Quantity, ...] = () if full else counters.MULTICAST
        values = {
            source.counter: earlier.get(source.counter) if quantity in rare else source.read(now)
            for quantity, source in self._traffic.items()
        }
        return {counter: value for counter, value in values.items() if value is not None}

    def _read_netlink(self, netlink: RdmaNetlink | None) -> dict[Counter, int]:
        if not netlink or not self._netlink_works:
            return {}
        try:
            statistics = netlink.statistics(self._number)
        except OSError:
            self._netlink_works = False
            return {}
        return {self._hardware_counter(name): value for name, value in statistics.items()}

    def _read_ipoib(self, now: float) -> Ipoib | None:
        if not self._ipoib_files:
            return None
        totals = [0, 0, 0, 0]
        for files in self._ipoib_files.values():
            for position, file in enumerate(files):
                totals[position] += file.count(now) or 0
        return Ipoib(*totals)

    def _note_saturation(self) -> None:
        sources = (*self._byte_counters, *self._traffic.values())
        self._saturated = tuple(name for source in sources if source and (name := source.stuck))
