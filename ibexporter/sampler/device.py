"""Samples one device: its ports, who has it open and, within a budget, its queue pairs."""

import math
from collections.abc import Mapping

from msgspec.structs import replace

from ibexporter.kernel import counter_files, identity, procfs
from ibexporter.kernel.drivers import UNKNOWN
from ibexporter.kernel.files import list_directory
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, DeviceReading
from ibexporter.model.records import Record
from ibexporter.model.usage import QueuePair, Usage
from ibexporter.sampler.polling import CounterFiles
from ibexporter.sampler.port import Location, Options, PortSampler
from ibexporter.sampler.timer import Timer

DESCRIPTION_INTERVAL = 120
# A new device's ports, verbs file and interfaces appear a moment after it does.
SETTLING_SECONDS = 2
# How many seconds' budget may be saved up, so that a few listings can follow each other.
BUDGET_SECONDS = 3


class Request(Record, frozen=True):
    count_users: bool = False
    list_queue_pairs: bool = False
    queue_pairs_per_second: float = 0  # this device's part of the budget
    refresh_tables: bool = False


class DeviceSampler:
    def __init__(self, sysfs: Root, procfs_path: str, name: str, options: Options) -> None:
        self._sysfs = sysfs
        self._procfs = procfs_path
        self._name = name
        self._path = f"{sysfs.path}/class/infiniband/{name}"
        self._options = options
        self._descriptions = Timer(DESCRIPTION_INTERVAL)
        self._sweeps, self._full_sweeps = Timer(options.counter_interval), Timer(options.quiet_interval)
        self._layout: object = None
        self._driver = UNKNOWN
        self._device = Device(name)
        self._ports: list[PortSampler] = []
        self._files = CounterFiles({}, live=False)
        self._counters: Mapping[Counter, int] = {}
        self._netlink: RdmaNetlink | None = None

        self._usage: Usage | None = None
        self._domains: dict[int, int] = {}
        self._processes: dict[int, int] = {}
        self._listing_outdated = self._moved_since_listing = False
        self._rate = self._credit = 0.0
        self._credited_at = self._wanted_at = -math.inf

    def describe_again(self) -> None:
        self._descriptions.expire()

    def needs_budget(self, now: float) -> bool:
        return now - self._wanted_at < BUDGET_SECONDS

    def read(self, now: float, request: Request) -> DeviceReading:
        self._rate = request.queue_pairs_per_second
        if self._descriptions.due(now):
            self._describe(now)
        for port in self._ports:
            if request.refresh_tables:
                port.table_reads.expire()
            port.read_counters(now, self._netlink)
        if self._files.files and self._sweeps.due(now) and self._files.sweep(now, self._full_sweeps.due(now)):
            self._counters = dict(self._files.values)
        if request.count_users:
            self._count_users()
        else:
            self._usage = None

        # Bytes, packets and sequence numbers are compared, so they are read together and last.
        reading = self.read_traffic(now)
        if not self._usage:
            return reading
        count = self._usage.resources.queue_pairs
        wanted = self._listing_outdated or (request.list_queue_pairs and self._moved_since_listing)
        if not self._afford(now, count, wanted):
            return reading
        ports = tuple(replace(port.reading(), packets=port.traffic.read_packets(now)) for port in self._ports)
        queue_pairs = self._list_queue_pairs()
        return replace(
            reading,
            ports=ports,
            queue_pairs=queue_pairs,
            listing_seconds=self._options.clock() - reading.time,
        )

    def read_traffic(self, now: float) -> DeviceReading:
        """The byte counters alone."""
        read_at = self._options.clock()
        for port in self._ports:
            port.traffic.read_bytes(now)
            self._moved_since_listing |= port.traffic.moved or None in port.traffic.bytes
        period = self._usage.resources.queue_pairs / self._rate if self._usage and self._rate else math.inf
        ports = tuple(port.reading() for port in self._ports)
        return DeviceReading(read_at, self._device, ports, self._counters, self._usage, listing_period=period)

    def _describe(self, now: float) -> None:
        if self._layout is None:
            self._descriptions.next = now + SETTLING_SECONDS
        self._driver = identity.identify_driver(self._path)
        self._device = identity.describe_device(self._sysfs.path, self._name, self._driver)
        if self._sysfs.live and not self._netlink and "netlink" in self._options.collectors:
            try:
                self._netlink = RdmaNetlink(self._device.name)
            except OSError:
                self._netlink = None
        is_view = (self._netlink and self._netlink.has_parent) or identity.is_plane_view(self._path)
        numbers = [] if is_view else identity.own_ports(self._path, self._driver)
        directories = [
            f"ports/{n}/{name}" for n in numbers for name in ("counters", "counters_ext", "hw_counters")
        ]
        layout = hash(
            (self._driver.name, *numbers, *(tuple(list_directory(f"{self._path}/{d}")) for d in directories))
        )
        if layout != self._layout:
            self._layout = layout
            self._ports = [
                PortSampler(
                    Location(self._sysfs, self._path, number, self._driver), self._device, self._options
                )
                for number in numbers
            ]
            if "hardware" in self._options.collectors:
                self._files = CounterFiles(
                    counter_files.device_files(self._path, self._driver, lanes=False), self._sysfs.live
                )
        for port in self._ports:
            port.describe(self._device)

    def _count_users(self) -> None:
        if not self._netlink:
            return
        try:
            resources = self._netlink.resources()
            if self._usage and resources == self._usage.resources:
                return
            threads, self._domains = self._netlink.creators()
        except OSError:
            self._usage = None
            return
        self._processes = {}
        self._usage = Usage(resources, frozenset(map(self._process_of, threads)))
        self._listing_outdated = True

    def _afford(self, now: float, count: int, wanted: bool) -> bool:
        """Credit is earned before it is spent, so the rate holds however many queue pairs there are."""
        earned = self._rate * min(now - self._credited_at, BUDGET_SECONDS)
        self._credit = min(self._credit + earned, max(count, self._rate * BUDGET_SECONDS))
        self._credited_at = now
        if wanted:
            self._wanted_at = now
        if not wanted or not self._rate or self._credit < count:
            return False
        self._credit -= count
        return True

    def _list_queue_pairs(self) -> list[QueuePair] | None:
        assert self._netlink
        try:
            listed = self._netlink.queue_pairs()
        except OSError:  # one queue pair that is being destroyed can fail the whole dump
            return None
        self._listing_outdated = self._moved_since_listing = False
        return [
            replace(pair, creator=self._process_of(pair.creator or self._domains.get(pair.domain, 0)))
            for pair in listed
        ]

    def _process_of(self, thread: int) -> int:
        if thread and thread not in self._processes:
            status = procfs.read_status(self._procfs, thread)
            self._processes[thread] = status.pid if status else thread
        return self._processes.get(thread, 0)
