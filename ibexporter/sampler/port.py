"""Samples one port, each part at its own pace."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ibexporter.kernel import counter_files, identity
from ibexporter.kernel.drivers import Driver
from ibexporter.kernel.files import leading_number
from ibexporter.kernel.lanes import Lanes
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.hardware import Device, Ipoib, Link, PortId, PortInfo, PortReading
from ibexporter.model.records import MaybePair
from ibexporter.sampler.polling import CounterFiles, PolledFile, TrafficCounter
from ibexporter.sampler.timer import Timer

# Moving bytes prove that a link is up. While they stand still, its state is read this often.
IDLE_STATE_INTERVAL = 5
TABLES_INTERVAL = 600


@dataclass(frozen=True)
class Options:
    collectors: Collection[str]
    counter_interval: float
    quiet_interval: float
    clock: Callable[[], float]


@dataclass(frozen=True)
class Location:
    """Where a port's files are, and whose they are."""

    sysfs: Root
    device_path: str
    number: int
    driver: Driver

    @property
    def path(self) -> str:
        return f"{self.device_path}/ports/{self.number}"


class LinkFiles:
    def __init__(self, at: Location) -> None:
        self.files = [
            PolledFile(f"{at.path}/{name}", at.sysfs.live) for name in ("state", "phys_state", "rate")
        ]
        self.checks = Timer(IDLE_STATE_INTERVAL)
        self.link = Link()

    def state_changed(self, now: float) -> bool:
        state = leading_number(self.files[0].text(now))
        if state == self.link.state:
            return False
        self.link = Link(state)
        return True

    def read_details(self, now: float) -> None:
        self.link = identity.parse_link(str(self.link.state), *(file.text(now) for file in self.files[1:]))


class TrafficFiles:
    """Bytes, packets, and IPoIB's part of them."""

    def __init__(self, at: Location) -> None:
        self._at = at
        routes = counter_files.traffic_routes(at.path, at.driver)
        self._others = {quantity: TrafficCounter(ways, at.sysfs.live) for quantity, ways in routes.items()}
        self._byte_counters = [self._others.pop(quantity, None) for quantity in counters.BYTES]
        self._ipoib_files: dict[str, list[PolledFile]] = {}
        self.bytes: MaybePair = (None, None)
        self.ipoib: Ipoib | None = None
        self.saturated: tuple[str, ...] = ()
        self.moved = False

    @property
    def files(self) -> Iterator[PolledFile]:
        for counter in filter(None, (*self._byte_counters, *self._others.values())):
            yield from (file for route in counter.routes for file in route.files)

    def follow_ipoib(self, netdevs: Sequence[str]) -> None:
        at = self._at
        self._ipoib_files = {
            netdev: self._ipoib_files.get(netdev)
            or [PolledFile(path, at.sysfs.live) for path in counter_files.ipoib_files(at.device_path, netdev)]
            for netdev in netdevs
        }

    def read_bytes(self, now: float) -> None:
        latest = _read_pair(self._byte_counters, now)
        self.moved = latest != self.bytes
        if None in latest or None in self.bytes:
            self._note_saturation()
        if self.moved:
            self.bytes = latest
            self.ipoib = self._read_ipoib(now)

    def read_packets(self, now: float) -> MaybePair:
        return _read_pair([self._others.get(quantity) for quantity in counters.PACKETS], now)

    def read_others(self, now: float, full: bool, earlier: Mapping[Counter, int]) -> dict[Counter, int]:
        rare: tuple[Quantity, ...] = () if full else counters.MULTICAST
        values = {
            source.counter: earlier.get(source.counter) if quantity in rare else source.read(now)
            for quantity, source in self._others.items()
        }
        self._note_saturation()
        return {counter: value for counter, value in values.items() if value is not None}

    def _read_ipoib(self, now: float) -> Ipoib | None:
        rows = [[file.count(now) or 0 for file in files] for files in self._ipoib_files.values()]
        return Ipoib(*map(sum, zip(*rows, strict=True))) if rows else None

    def _note_saturation(self) -> None:
        sources = (*self._byte_counters, *self._others.values())
        self.saturated = tuple(name for source in sources if source and (name := source.stuck))


def _read_pair(sources: Sequence[TrafficCounter | None], now: float) -> MaybePair:
    sent, received = sources
    return sent.read(now) if sent else None, received.read(now) if received else None


class EventCounters:
    """Errors and events: the standard files, and the driver's own."""

    def __init__(self, at: Location, device: Device, with_hardware: bool) -> None:
        hardware = counter_files.hardware_files(at.path, at.driver) if with_hardware else {}
        lanes = counter_files.device_files(at.device_path, at.driver, lanes=True) if hardware else {}
        standard = counter_files.standard_files(at.device_path, at.path, device)
        self._number = at.number
        # Netlink can stand in for the second set, but not for the first.
        self.standard = CounterFiles(standard | lanes, at.sysfs.live)
        self._hardware = CounterFiles(hardware, at.sysfs.live)
        self._hardware_counter = cache(at.driver.hardware_counter)
        self._netlink_works = bool(hardware)
        self.has_lanes = any(counter.quantity.label == "vl" for counter in hardware)

    def sweep(self, now: float, full: bool, netlink: RdmaNetlink | None) -> dict[Counter, int]:
        self.standard.sweep(now, full)
        if not (hardware := self._ask(netlink)):
            self._hardware.sweep(now, full)
        return self.standard.values | (hardware or self._hardware.values)

    def _ask(self, netlink: RdmaNetlink | None) -> dict[Counter, int]:
        if not netlink or not self._netlink_works:
            return {}
        try:
            statistics = netlink.statistics(self._number)
        except OSError:
            self._netlink_works = False
            return {}
        return {self._hardware_counter(name): value for name, value in statistics.items()}


class SweepTimers:
    def __init__(self, options: Options) -> None:
        self.usual, self.full = Timer(options.counter_interval), Timer(options.quiet_interval)
        self.done = 0

    def is_full(self, now: float) -> bool:
        """Counts a sweep. The second is a full one too, to learn early which counters move."""
        self.done += 1
        return self.full.due(now) or self.done == 2


class PortSampler:
    def __init__(self, at: Location, device: Device, options: Options) -> None:
        self._at = at
        self._device = device
        self._info = PortInfo()
        self._link = LinkFiles(at)
        self.traffic = TrafficFiles(at)
        self._events = EventCounters(at, device, "hardware" in options.collectors)
        self._lanes = Lanes(at.sysfs, at.path, at.number, options.collectors)
        self._sweeps = SweepTimers(options)
        self.table_reads = Timer(TABLES_INTERVAL)
        self._bytes_at_sweep: MaybePair = (None, None)
        # Counters that only traffic can move, which an idle port is spared.
        self._with_traffic: dict[Counter, int] = {}
        self._counters: Mapping[Counter, int] = {}

    def describe(self, device: Device) -> None:
        at = self._at
        self._device = device
        self._info = identity.describe_port(at.sysfs.path, at.device_path, at.number, at.driver)
        self._lanes.connect(device, self._info, self._link.link.active)
        self.traffic.follow_ipoib(self._info.netdevs if self._info.is_infiniband else ())

    def read_counters(self, now: float, netlink: RdmaNetlink | None) -> None:
        """Whatever is due of the link's state and the slower counters."""
        sweep = self._sweeps.usual.due(now)
        # A link that carries traffic again has come up, and should not wait for the next sweep.
        suspect = not self.traffic.moved or not self._link.link.active
        if (sweep or (suspect and self._link.checks.due(now))) and self._link.state_changed(now):
            self._start_afresh()
            sweep = True
        if sweep:
            self._sweep(now, self._sweeps.is_full(now), netlink)

    def reading(self) -> PortReading:
        traffic = self.traffic
        return PortReading(
            PortId(self._device.name, str(self._at.number)),
            self._info,
            self._link.link,
            traffic.bytes,
            self._counters,
            traffic.saturated,
            self._lanes.tables,
            "available" if self._events.has_lanes else self._lanes.status,
            traffic.ipoib,
        )

    def _start_afresh(self) -> None:
        if self._sweeps.done:
            # Files that fail while a link is down work again once it is up.
            for file in (*self._link.files, *self._events.standard.files.values(), *self.traffic.files):
                file.retry()
        self.describe(self._device)
        self._sweeps.full.expire()
        self.table_reads.expire()

    def _sweep(self, now: float, full: bool, netlink: RdmaNetlink | None) -> None:
        traffic = self.traffic
        if full:
            self._link.read_details(now)
        if self._info.is_infiniband and self._link.link.active and self.table_reads.due(now):
            self._lanes.read_tables()
        if full or traffic.bytes != self._bytes_at_sweep or None in traffic.bytes:
            self._with_traffic = traffic.read_others(now, full, self._with_traffic) | self._lanes.read(
                self._info
            )
        self._bytes_at_sweep = traffic.bytes
        values = self._with_traffic | self._events.sweep(now, full, netlink)
        if values != self._counters:
            self._counters = values
