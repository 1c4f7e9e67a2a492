"""Keeps a sampler for each device in sysfs, starts their reads, and collects the readings."""

import os
from dataclasses import dataclass
from functools import partial

from ibexporter.config import Config
from ibexporter.kernel.files import as_text
from ibexporter.kernel.hotplug import Hotplug, list_devices
from ibexporter.kernel.mounts import Root
from ibexporter.model.hardware import DeviceReading
from ibexporter.model.readings import ReadRequests, SourceStatus
from ibexporter.model.usage import Usage
from ibexporter.sampler.ports.byte_poller import ByteCounterPoller
from ibexporter.sampler.ports.device import SETTLING_SECONDS, DeviceRequest, DeviceSampler
from ibexporter.sampler.ports.port import Options
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers

# While a job asks for a partition key that seems absent, the tables are read again this often.
TABLES_SECONDS = 30
# A read that outlasts its sample is handed in with the next. After one, samples follow closely for this long.
SLOW_DEVICE_SECONDS = 90


@dataclass
class _SampledDevice:
    inode: int
    sampler: DeviceSampler
    source: Source[DeviceReading]
    usage: Usage | None = None
    bytes: object = None
    was_moving: bool = False


class DeviceSet:
    def __init__(self, sysfs: Root, procfs: Root, config: Config, options: Options) -> None:
        self._sysfs = sysfs
        self._procfs = procfs
        self._selection = config.devices
        self._budget = config.sampling.queue_pairs_per_second
        self._options = options
        self._hotplug = Hotplug(sysfs)
        self._listing: Source[dict[str, int]] = Source("devices")
        self._listed: dict[str, int] = {}
        self._devices: dict[str, _SampledDevice] = {}
        self._table_reads = Timer(TABLES_SECONDS)
        self._pollers: list[ByteCounterPoller] = []
        self._frequent_until = 0.0
        self.present: frozenset[str] = frozenset()
        self.excluded: frozenset[str] = frozenset()
        # Whether the last readings suggest that some process has opened or closed a device.
        self.users_changed = False
        self.new_users: set[int] = set()

    def reconfigure(self, config: Config, options: Options) -> None:
        self._selection = config.devices
        self._budget = config.sampling.queue_pairs_per_second
        self._options = options
        for device in self._devices.values():
            device.sampler.retime(options)
        self._follow(self._listed or {entry: device.inode for entry, device in self._devices.items()})

    @property
    def announces_users(self) -> bool:
        return all(device.usage for device in self._devices.values())

    def start(
        self, workers: Workers, now: float, wants: ReadRequests, has_jobs: bool, jobs_changed: bool
    ) -> None:
        # Listing asks nothing of any driver, so it cannot get stuck.
        self._listing.asked_at = now
        self._listing.run(partial(list_devices, self._sysfs))
        if (listed := self._listing.take()) is not None and listed != self._listed:
            self._follow(listed)
            self._frequent_until = max(self._frequent_until, now + SETTLING_SECONDS + 1)
        if self._hotplug.happened():
            for device in self._devices.values():
                device.sampler.describe_again()
        refresh_tables = wants.tables and self._table_reads.due(now)
        for name, device in self._devices.items():
            request = DeviceRequest(
                count_users=has_jobs or name in wants.watches,
                watches=wants.watches,
                queue_pairs_per_second=self._budget,
                refresh_tables=refresh_tables,
                sweep=name in wants.sweeps,
                jobs_changed=jobs_changed,
            )
            workers.start(device.source, partial(device.sampler.read, now, request), now)

    def have_users_changed(self) -> bool:
        return any(device.sampler.have_users_changed() for device in self._devices.values())

    def glance(self, is_checked: bool) -> None:
        for byte_poller in self._pollers:
            byte_poller.glance(is_checked)

    def needs_frequent_samples(self, now: float) -> bool:
        """Whether a device has lately come, gone or been slow to answer."""
        if any(device.source.busy for device in self._devices.values()):
            self._frequent_until = now + SLOW_DEVICE_SECONDS
        return now < self._frequent_until

    def collect(self) -> list[DeviceReading]:
        readings = []
        for device in self._devices.values():
            if reading := device.source.take():
                readings.append(reading)
                device.source.errors += reading.failed_reads
                counts = [port.bytes for port in reading.ports]
                is_moving = device.bytes is not None and counts != device.bytes
                if reading.usage:
                    self.users_changed |= reading.usage != device.usage
                elif is_moving and not device.was_moving:
                    # Without netlink, the only sign of a new user is that traffic starts.
                    self.users_changed = True
                if reading.usage and reading.usage is not device.usage:
                    known_users = device.usage.users if device.usage else {}
                    self.new_users |= reading.usage.users.keys() - known_users
                device.usage, device.bytes, device.was_moving = reading.usage, counts, is_moving
        return readings

    def statuses(self, now: float) -> list[SourceStatus]:
        return [self._listing.status(now), *(device.source.status(now) for device in self._devices.values())]

    def _follow(self, listed: dict[str, int]) -> None:
        self._listed = listed
        before, devices = self._devices, {}
        for entry, inode in sorted(listed.items()):
            name = as_text(entry)
            if not self._selection.wants(name):
                continue
            if name in before and before[name].inode == inode:
                devices[name] = before[name]
            elif not os.path.isdir(f"{self._sysfs.path}/class/infiniband/{entry}"):
                self._listed = {}  # The link dangles, so the next sample must look again.
            else:
                sampler = DeviceSampler(self._sysfs, self._procfs.path, entry, self._options)
                devices[name] = _SampledDevice(inode, sampler, Source("device", name))
        self._devices = devices  # This is one step, because glances come from another thread.
        self._pollers = [device.sampler.byte_poller for device in devices.values()]
        self.present = frozenset(devices)
        self.excluded = frozenset(name for name in map(as_text, listed) if not self._selection.wants(name))
