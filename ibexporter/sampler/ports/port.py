"""Reads one port's link, bytes and counters, each at its own pace, and returns them as a `PortReading`.

A *sweep* reads the counters that have lately moved. A *full* sweep reads them all.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from ibexporter.inspector.client import UmadHelper
from ibexporter.kernel import identity
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model.counters import TRANSMIT_WAIT, WIDE_TRANSMIT_WAIT, Counter
from ibexporter.model.hardware import Device, Glances, PortId, PortInfo, PortReading
from ibexporter.model.records import MaybePair
from ibexporter.sampler.ports.lanes import Lanes
from ibexporter.sampler.ports.polling import CounterFiles
from ibexporter.sampler.ports.port_files import EventCounters, LinkFiles, Location, TrafficFiles
from ibexporter.sampler.timer import Timer


@dataclass(frozen=True)
class Options:
    collectors: Collection[str]
    traffic_seconds: float
    counters_seconds: float
    quiet_counters_seconds: float
    clock: Callable[[], float]
    umad: UmadHelper


class SweepTimers:
    def __init__(self, options: Options) -> None:
        self.usual = Timer(options.counters_seconds)
        self.full = Timer(options.quiet_counters_seconds)
        self.done = 0

    def retime(self, options: Options) -> None:
        self.usual.retime(options.counters_seconds)
        self.full.retime(options.quiet_counters_seconds)

    def is_full(self, now: float) -> bool:
        """Counts a sweep. The second is a full one too, to learn early which counters move."""
        self.done += 1
        return self.full.due(now) or self.done == 2


class TransmitWait:
    """Once the port has given its 64-bit counter, that replaces the 32-bit one for good."""

    def __init__(self) -> None:
        self._narrow: int | None = None
        self._offset: int | None = None

    def choose(self, values: dict[Counter, int]) -> None:
        if (wide := values.get(WIDE_TRANSMIT_WAIT)) is not None:
            if self._offset is None:  # A jump would look like congestion.
                self._offset = 0 if self._narrow is None else self._narrow - wide
            if wide + self._offset < 0:  # The counter was reset.
                self._offset = 0
            values[WIDE_TRANSMIT_WAIT] = wide + self._offset
        if self._offset is None:
            self._narrow = values.get(TRANSMIT_WAIT)
        else:
            values.pop(TRANSMIT_WAIT, None)


class PortSampler:
    def __init__(self, location: Location, device: Device, options: Options) -> None:
        self._location = location
        self._device = device
        self._id = PortId(device.name, str(location.number))
        self._info = PortInfo()
        self._link = LinkFiles(location)
        self.traffic = TrafficFiles(location)
        self._events = EventCounters(location, device, "hardware" in options.collectors)
        self.lanes = Lanes(location.sysfs, location.path, location.number, options.collectors, options.umad)
        self._wait = TransmitWait()
        self.sweeps = SweepTimers(options)
        self._bytes_at_sweep: MaybePair = (None, None)
        # Only traffic can move these counters, so they are not read on an idle port.
        self._with_traffic: dict[Counter, int] = {}
        self._counters: Mapping[Counter, int] = {}

    def describe(self, device: Device) -> None:
        location = self._location
        self._device = device
        info = identity.describe_port(
            location.sysfs.path, location.device_path, location.number, location.driver, location.uplink
        )
        self._info = replace(info, is_counted_elsewhere=self._info.is_counted_elsewhere)
        self._complete_info()
        self.lanes.connect(device, self._info, self._link.link.active)
        self.traffic.follow_ipoib(self._info.netdevs if self._info.is_infiniband else ())

    def leave_counting_to_another(self) -> None:
        self._info = replace(self._info, is_counted_elsewhere=True)
        self.traffic.stop_counting()
        self._events.standard = CounterFiles({}, live=False)
        self._counters = {}

    def read_counters(self, now: float, netlink: RdmaNetlink | None) -> None:
        """Reads whatever is due of the link's state and the slower counters."""
        sweep = self.sweeps.usual.due(now)
        # A link that carries traffic again has come up, and should not wait for the next sweep.
        may_have_changed = not self.traffic.moved or not self._link.link.active
        if (sweep or (may_have_changed and self._link.checks.due(now))) and self._link.state_changed(now):
            self._after_link_change()
            sweep = True
        if sweep:
            self._sweep(now, self.sweeps.is_full(now), netlink)

    def reading(self, glances: Glances) -> PortReading:
        traffic = self.traffic
        return PortReading(
            id=self._id,
            info=self._info,
            link=self._link.link,
            bytes=traffic.bytes,
            counters=self._counters,
            saturated=traffic.saturated,
            tables=self.lanes.tables,
            lanes_status="available" if self._events.has_lanes else self.lanes.status,
            ipoib=traffic.ipoib,
            glances=glances,
        )

    def _after_link_change(self) -> None:
        if self.sweeps.done:
            # Files that fail while a link is down work again once it is up.
            for file in (*self._link.files, *self._events.standard.files, *self.traffic.files):
                file.retry()
        self.describe(self._device)
        self.sweeps.full.expire()
        self.lanes.table_reads.expire()

    def _sweep(self, now: float, full: bool, netlink: RdmaNetlink | None) -> None:
        traffic = self.traffic
        if full:
            self._link.read_details(now, self._info)
        if self._info.is_infiniband and self._link.link.active:
            self.lanes.read_own_tables(now)
        events = self._events.sweep(now, full, netlink)
        # Lanes are compared with the bytes, which are read next.
        if full or traffic.moved or traffic.bytes != self._bytes_at_sweep or None in traffic.bytes:
            self._with_traffic = traffic.read_others(now, full, self._with_traffic) | self.lanes.read()
            self._complete_info()
        else:
            # If IPoIB moves while the port stands still, the port does not count it.
            traffic.read_ipoib(now)
        self._bytes_at_sweep = traffic.bytes
        values = self._with_traffic | events
        self._wait.choose(values)
        if values != self._counters:
            self._counters = values

    def _complete_info(self) -> None:
        mtu = self.lanes.tables.mtu or self._info.mtu
        refresh = self.traffic.refresh_seconds
        if (mtu, refresh) != (self._info.mtu, self._info.refresh_seconds):
            self._info = replace(self._info, mtu=mtu, refresh_seconds=refresh)
