"""Takes a request for one device, and returns a reading of its ports, its users and its queue pairs."""

import contextlib
import math
import os
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace

from ibexporter.kernel import counter_files, identity, procfs, switchdev
from ibexporter.kernel.drivers import UNKNOWN
from ibexporter.kernel.files import list_directory, list_numbers
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, DeviceReading, Glances
from ibexporter.model.records import Record
from ibexporter.model.usage import Usage, Watch
from ibexporter.sampler.ports import planes
from ibexporter.sampler.ports.byte_poller import NO_GLANCES, ByteCounterPoller
from ibexporter.sampler.ports.polling import CounterFiles, Failures
from ibexporter.sampler.ports.port import Options, PortSampler, SweepTimers
from ibexporter.sampler.ports.port_files import Location
from ibexporter.sampler.queue_pairs.queries import QueryPolicy
from ibexporter.sampler.timer import Timer

# A description seldom changes without a udev event. With no jobs, an old one matters even less.
DESCRIPTION_SECONDS = 120
IDLE_DESCRIPTION_SECONDS = 600
# A new device's ports, verbs file and interfaces appear a moment after it does.
SETTLING_SECONDS = 2


class DeviceRequest(Record, frozen=True):
    count_users: bool = False
    watches: Mapping[str, Watch] = {}
    queue_pairs_per_second: float = 0
    refresh_tables: bool = False
    sweep: bool = False
    # This stays true for some seconds after a change.
    jobs_changed: bool = False


class DeviceSampler:
    def __init__(self, sysfs: Root, procfs_path: str, name: str, options: Options) -> None:
        self._sysfs = sysfs
        self._procfs = procfs_path
        self._name = name
        self._path = f"{sysfs.path}/class/infiniband/{name}"
        self._options = options
        self._descriptions = Timer(DESCRIPTION_SECONDS)
        self._sweeps = SweepTimers(options)
        self._settled_at = math.inf
        self._layout: object = None
        self._driver = UNKNOWN
        self._device = Device(name)
        self._ports: list[PortSampler] = []
        # This holds the ports that were listed, and the uplinks found among them.
        self._uplinks: tuple[list[int], dict[int, str]] = ([], {})
        # Whether every port shows the whole device's bytes. It is None until traffic has shown that.
        self._ports_repeat: bool | None = False
        self._failures = Failures()
        self._files = CounterFiles({}, live=False)
        self._counters: Mapping[Counter, int] = {}
        self._netlink: RdmaNetlink | None = None
        self._policy: QueryPolicy | None = None
        self._usage: Usage | None = None
        self.byte_poller = ByteCounterPoller(options.clock)

    def describe_again(self) -> None:
        self._descriptions.expire()

    def retime(self, options: Options) -> None:
        self._options = options
        for timers in (self._sweeps, *(port.sweeps for port in self._ports)):
            timers.retime(options)

    def have_users_changed(self) -> bool:
        if not self.byte_poller.lock.acquire(blocking=False):
            return False
        try:
            return bool(self._usage and self._policy and self._policy.is_out_of_date())
        finally:
            self.byte_poller.lock.release()

    def read(self, now: float, request: DeviceRequest) -> DeviceReading:
        with self.byte_poller.lock:
            # A glance that is only a moment old would make a false peak.
            taken = self.byte_poller.take(before=self._options.clock() - self._options.traffic_seconds / 2)
            glances = dict(zip(self._ports, taken, strict=False))
            self._read_counters(now, request)
            # Bytes, packets and sequence numbers are compared, so they are read together and last.
            reading = self._read_bytes(now, glances)
            knows_users = bool(self._usage) or not request.count_users
            self.byte_poller.follow([port.traffic.byte_counters for port in self._ports], knows_users)
            if not self._policy:
                return reading
            return self._policy.complete(
                reading,
                request.watches,
                request.queue_pairs_per_second,
                lambda: [port.traffic.read_packets(now) for port in self._ports],
            )

    def _read_counters(self, now: float, request: DeviceRequest) -> None:
        self._descriptions.retime(DESCRIPTION_SECONDS if request.count_users else IDLE_DESCRIPTION_SECONDS)
        if self._descriptions.due(now) or now >= self._settled_at:
            self._describe(now)
        self._usage = (
            self._policy.survey(request.jobs_changed) if self._policy and request.count_users else None
        )
        sweeps = self._sweeps
        if self._files.files and sweeps.usual.due(now) and self._files.sweep(now, sweeps.full.due(now)):
            self._counters = dict(self._files.values)
        for port in self._ports:
            if request.refresh_tables:
                port.lanes.table_reads.expire()
            if request.sweep:
                port.sweeps.usual.expire()
            port.read_counters(now, self._netlink)

    def _read_bytes(self, now: float, glances: Mapping[PortSampler, Glances]) -> DeviceReading:
        began = self._options.clock()
        for port in self._ports:
            port.traffic.read_bytes(now)
        duration = self._options.clock() - began
        if self._ports_repeat is None:
            self._ports_repeat = planes.repeat_bytes(self._ports, now)
            if self._ports_repeat:
                for port in self._ports[1:]:
                    port.leave_counting_to_another()
        ports = tuple(port.reading(glances.get(port, NO_GLANCES)) for port in self._ports)
        if self._ports_repeat:
            ports = planes.as_one_link(ports)
        failed_reads, self._failures.count = self._failures.count, 0
        return DeviceReading(
            began, self._device, ports, self._counters, self._usage, duration, failed_reads=failed_reads
        )

    def _describe(self, now: float) -> None:
        self._settled_at = now + SETTLING_SECONDS if self._layout is None else math.inf
        self._driver = identity.identify_driver(self._path)
        device = identity.describe_device(self._sysfs.path, self._name, self._driver, self._sysfs.live)
        # A function that is being removed loses its links in sysfs first, and must not then look physical.
        self._device = replace(
            device,
            is_virtual_function=device.is_virtual_function or self._device.is_virtual_function,
            has_failover=device.has_failover or self._device.has_failover,
        )
        if self._sysfs.live and not self._netlink and "netlink" in self._options.collectors:
            try:
                self._netlink = RdmaNetlink(self._device.name)
                self._policy = QueryPolicy(self._netlink, partial(_process_of, self._procfs))
            except OSError:
                self._netlink = None
        is_view = (self._netlink and self._netlink.has_parent) or identity.is_plane_view(self._path)
        # Reading a management port's counters can fail, and each failure writes to the kernel log.
        listed = [] if is_view or device.is_management else list_numbers(f"{self._path}/ports")
        is_switchdev = switchdev.is_on(self._path, self._driver, listed)
        numbers = self._find_uplinks(listed) if is_switchdev else dict.fromkeys(listed, "")
        directories = [
            f"ports/{n}/{name}" for n in numbers for name in ("counters", "counters_ext", "hw_counters")
        ]
        layout = hash(
            (
                self._driver.name,
                *numbers.items(),
                *(tuple(list_directory(f"{self._path}/{d}")) for d in directories),
            )
        )
        if layout != self._layout:
            self._layout = layout
            self._ports = [
                PortSampler(
                    Location(self._sysfs, self._path, number, self._driver, self._failures, uplink),
                    self._device,
                    self._options,
                )
                for number, uplink in numbers.items()
            ]
            may_repeat = len(numbers) > 1 and (is_switchdev or self._driver.repeats_bytes)
            self._ports_repeat = None if may_repeat else False
            if "hardware" in self._options.collectors:
                self._files = CounterFiles(
                    counter_files.device_files(self._path, self._driver, lanes=False),
                    self._sysfs.live,
                    self._failures,
                )
        for port in self._ports:
            port.describe(self._device)

    def _find_uplinks(self, listed: list[int]) -> dict[int, str]:
        """Returns the uplinks with their interfaces, if known. Hundreds of ports may be asked, so it is cached."""
        known = self._uplinks[1] if self._uplinks[0] == listed else {}
        if known and all(
            os.path.exists(f"{self._sysfs.path}/class/net/{name}") and name for name in known.values()
        ):
            return known
        found: dict[int, str] = {}
        with contextlib.suppress(OSError):
            found = switchdev.named_uplinks(
                self._sysfs.path, self._netlink.interfaces() if self._netlink else {}
            )
        if not found:
            # A plane that fails looks like a port that never was one, so those that were seen are kept.
            likely = {*switchdev.likely_uplinks(self._path, listed), *known}
            found = dict.fromkeys(sorted(likely - {listed[0]}) or likely, "")
        self._uplinks = listed, found
        return found


def _process_of(procfs_path: str, thread: int) -> int:
    """This is no method, as a reference back to the sampler would keep a lost device's files open."""
    status = procfs.read_status(procfs_path, thread)
    return status.pid if status else thread
