"""Takes a port's place in sysfs, and reads its three groups of files: the link, the traffic and the events."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from ibexporter.kernel import counter_files, identity, netdevs
from ibexporter.kernel.drivers import CONTROLS, Driver
from ibexporter.kernel.files import leading_number
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model import counters
from ibexporter.model.counters import Counter, Quantity
from ibexporter.model.hardware import Device, Ipoib, Link, PortInfo
from ibexporter.model.records import TX, MaybePair
from ibexporter.sampler.ports.polling import CounterFiles, Failures, PolledFile, TrafficCounter
from ibexporter.sampler.timer import Timer

# Moving bytes prove that a link is up. While they stand still, its state is read this often.
IDLE_STATE_SECONDS = 5


@dataclass(frozen=True)
class Location:
    """Says where a port's files are, and whose they are."""

    sysfs: Root
    device_path: str
    number: int
    driver: Driver
    failures: Failures
    # This names the port's interface where sysfs does not.
    uplink: str = ""

    @property
    def path(self) -> str:
        return f"{self.device_path}/ports/{self.number}"


class LinkFiles:
    def __init__(self, location: Location) -> None:
        self._location = location
        self.files = [
            PolledFile(f"{location.path}/{name}", location.sysfs.live)
            for name in ("state", "phys_state", "rate")
        ]
        self.checks = Timer(IDLE_STATE_SECONDS)
        self.link = Link()

    def state_changed(self, now: float) -> bool:
        state = leading_number(self.files[0].text(now))
        if state == self.link.state:
            return False
        self.link = Link(state)
        return True

    def read_details(self, now: float, info: PortInfo) -> None:
        _, physical_state, rate = self.files
        link = identity.parse_link(str(self.link.state), physical_state.text(now), rate.text(now))
        netdev = "" if info.is_infiniband else "".join(info.netdevs[:1])
        self.link = netdevs.correct_link(
            self._location.sysfs.path, link, netdev, self._location.driver.guesses_rate
        )


class TrafficFiles:
    """Reads bytes, packets, and IPoIB's part of them."""

    def __init__(self, location: Location) -> None:
        self._location = location
        routes = counter_files.traffic_routes(location.path, location.driver)
        self._others = {
            quantity: TrafficCounter(ways, location.sysfs.live, location.failures)
            for quantity, ways in routes.items()
        }
        self.byte_counters = [self._others.pop(quantity, None) for quantity in counters.BYTES]
        self._ipoib_files: dict[str, list[PolledFile]] = {}
        self.bytes: MaybePair = (None, None)
        self.ipoib: Ipoib | None = None
        self.saturated: tuple[str, ...] = ()
        self.moved = False

    @property
    def files(self) -> Iterator[PolledFile]:
        for counter in filter(None, (*self.byte_counters, *self._others.values())):
            yield from (file for route in counter.routes for file in route.files)

    def follow_ipoib(self, interfaces: Sequence[str]) -> None:
        location = self._location
        self._ipoib_files = {
            netdev: self._ipoib_files.get(netdev)
            or [
                PolledFile(path, location.sysfs.live)
                for path in counter_files.ipoib_files(location.device_path, netdev)
            ]
            for netdev in interfaces
        }

    def read_bytes(self, now: float) -> None:
        latest = _read_pair(self.byte_counters, now)
        self.moved = latest != self.bytes
        if None in latest or None in self.bytes:
            self._note_saturation()
        if self.moved:
            self.bytes = latest
            self.read_ipoib(now)

    @property
    def refresh_seconds(self) -> float:
        sent = self.byte_counters[TX]
        return 1 if sent and sent.source in self._location.driver.refreshed else 0

    def stop_counting(self) -> None:
        self.byte_counters = [None, None]
        self._others = {}
        self.bytes = (None, None)

    def read_packets(self, now: float) -> MaybePair:
        return _read_pair(map(self._others.get, counters.PACKETS), now)

    def read_others(self, now: float, full: bool, earlier: Mapping[Counter, int]) -> dict[Counter, int]:
        rare: tuple[Quantity, ...] = () if full else counters.MULTICAST
        values = {
            source.counter: earlier.get(source.counter) if quantity in rare else source.read(now)
            for quantity, source in self._others.items()
        }
        found = {counter: value for counter, value in values.items() if value is not None}
        if self.saturated or len(found) < len(values):
            self._note_saturation()
        return found

    def read_ipoib(self, now: float) -> None:
        if not self._ipoib_files:
            self.ipoib = None
            return
        rows = [[file.count(now) or 0 for file in files] for files in self._ipoib_files.values()]
        self.ipoib = Ipoib(*map(sum, zip(*rows, strict=True)))

    def _note_saturation(self) -> None:
        sources = (*self.byte_counters, *self._others.values())
        self.saturated = tuple(name for source in sources if source and (name := source.stuck))


def _read_pair(sources: Iterable[TrafficCounter | None], now: float) -> MaybePair:
    sent, received = sources
    return sent.read(now) if sent else None, received.read(now) if received else None


class EventCounters:
    """Reads errors and events from the standard files and the driver's own."""

    def __init__(self, location: Location, device: Device, with_hardware: bool) -> None:
        hardware = counter_files.hardware_files(location.path, location.driver) if with_hardware else {}
        lanes = (
            counter_files.device_files(location.device_path, location.driver, lanes=True) if hardware else {}
        )
        standard = counter_files.standard_files(location.device_path, location.path, device)
        self._number = location.number
        # Netlink can stand in for the second set, but not for the first.
        self.standard = CounterFiles(standard | lanes, location.sysfs.live, location.failures)
        self._hardware = CounterFiles(hardware, location.sysfs.live, location.failures)
        self._hardware_counter = cache(location.driver.hardware_counter)
        self._netlink_works = bool(hardware)
        self.has_lanes = any(counter.quantity.label == "vl" for counter in hardware)

    def sweep(self, now: float, full: bool, netlink: RdmaNetlink | None) -> dict[Counter, int]:
        self.standard.sweep(now, full)
        if not (hardware := self._read_by_netlink(netlink)):
            self._hardware.sweep(now, full)
        return self.standard.values | (hardware or self._hardware.values)

    def _read_by_netlink(self, netlink: RdmaNetlink | None) -> dict[Counter, int]:
        if not netlink or not self._netlink_works:
            return {}
        try:
            statistics = netlink.statistics(self._number)
        except OSError:
            self._netlink_works = False
            return {}
        return {
            self._hardware_counter(name): value for name, value in statistics.items() if name not in CONTROLS
        }
