"""Takes the devices' readings and what each job can access, and gives each job's use of the ports.

Each port has a ledger that divides its bytes. This module tells the ledgers who can have used their ports, and
sorts their results by job.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.job.port_use import JobPorts, JobPortUse
from ibexporter.analysis.link.history import PortHistory, Sweep
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.link.traffic import Interval
from ibexporter.analysis.rdma.ledger import Outcome, PortLedger
from ibexporter.analysis.rdma.owners import JobAccess, NodeProcesses, Owners, find_owners
from ibexporter.model.hardware import Device, DeviceReading, PortId, capacity
from ibexporter.model.profile import can_hide
from ibexporter.model.readings import Readings
from ibexporter.model.snapshot import PortTraffic
from ibexporter.model.usage import Usage, Watch
from ibexporter.model.workload import JobReading, Runtime


class _OwnerInputs(NamedTuple):
    """The arguments of `find_owners`, which runs again only when they change."""

    device: Device
    usage: Usage | None
    processes: NodeProcesses
    can_measure: bool
    counts_bytes: bool


class Attribution:
    def __init__(self) -> None:
        self._ledgers: dict[PortId, PortLedger] = {}
        self._processes = NodeProcesses()
        self._outsiders: Mapping[int, Runtime] = {}
        self._owners: dict[str, tuple[_OwnerInputs, Owners]] = {}  # The key is the device's name.
        # These two hold the fields of each running job's `JobPorts`.
        self._opened: dict[str, frozenset[PortId]] = {}
        self._undecided: dict[str, dict[PortId, int]] = {}
        # This outlasts an exception in `update`, so that bytes which a ledger has given out are never lost.
        self._use: defaultdict[str, JobPortUse] = defaultdict(JobPortUse)

    def follow(self, jobs: Collection[JobReading]) -> None:
        """Takes the running jobs, whenever one of them has changed."""
        # A process that is ending leaves its job's cgroup before it lets go of its device.
        users = {pid for inputs, _ in self._owners.values() if inputs.usage for pid in inputs.usage.users}
        running = {job.id for job in jobs}
        job_of = {pid: job for pid, job in self._processes.job_of.items() if pid in users and job in running}
        job_of |= {pid: job.id for job in jobs for pid in job.pids}
        self._processes = replace(self._processes, job_of=job_of)
        self._opened = {job.id: self._opened.get(job.id, frozenset()) for job in jobs}
        self._undecided = {job.id: self._undecided.get(job.id, {}) for job in jobs}

    def update(
        self, readings: Readings, devices: DeviceTable, accesses: Mapping[str, JobAccess]
    ) -> Mapping[str, JobPortUse]:
        """Returns a record for each running job, and for each ended job that has been given late bytes."""
        self._update_processes(accesses, readings.outsiders)
        for device in readings.devices:
            owners = self._owners_of(device)
            for port, interval, sweep in devices.update(device):
                self._update_port(port, interval, sweep, owners)
        if len(self._ledgers) != len(devices.ports):
            self._forget_all_but(devices.ports, readings.present)
        for job_id, undecided in self._undecided.items():
            since = min((self._ledgers[port].pending_since for port in undecided), default=math.inf)
            self._use[job_id].ports = JobPorts(self._opened[job_id], dict(undecided), since)
        use, self._use = self._use, defaultdict(JobPortUse)
        return use

    def traffic(self, port: PortHistory) -> PortTraffic:
        ledger = self._ledgers[port.id]
        return port.traffic(ledger.unattributed, ledger.pending)

    def watches(self) -> dict[str, Watch]:
        watches: dict[str, Watch] = {}
        for port, ledger in self._ledgers.items():
            if ledger.watch:
                other = watches.get(port.device)
                watches[port.device] = other | ledger.watch if other else ledger.watch
        return watches

    @property
    def is_waiting(self) -> bool:
        return any(ledger.is_waiting for ledger in self._ledgers.values())

    def sweeps(self) -> frozenset[str]:
        return frozenset(port.device for port, ledger in self._ledgers.items() if ledger.wants_sweep)

    def outsiders(self) -> frozenset[int]:
        """Returns the processes outside any job for which it matters whether they can hide."""
        return frozenset(
            pid
            for inputs, owners in self._owners.values()
            if inputs.usage and inputs.device.allows_hiding and owners.holders
            for pid in inputs.usage.users
            if pid and pid not in self._processes.job_of
        )

    def _update_processes(self, accesses: Mapping[str, JobAccess], outsiders: Mapping[int, Runtime]) -> None:
        if accesses != self._processes.jobs:
            self._processes = replace(self._processes, jobs=accesses)
        if outsiders is not self._outsiders:
            self._outsiders = outsiders
            plain = frozenset(pid for pid, runtime in outsiders.items() if not can_hide(runtime))
            hiding = frozenset(outsiders.keys() - plain)
            self._processes = replace(self._processes, plain_outsiders=plain, hiding_outsiders=hiding)

    def _owners_of(self, reading: DeviceReading) -> Owners:
        device = reading.device
        can_measure = reading.can_query and device.numbers_packets is not False
        counts_bytes = True
        for port in reading.ports:
            if port.bytes == (None, None) and port.link.active and not port.info.is_counted_elsewhere:
                counts_bytes = False
        inputs = _OwnerInputs(device, reading.usage, self._processes, can_measure, counts_bytes)
        if device.name not in self._owners or self._owners[device.name][0] != inputs:
            self._owners[device.name] = inputs, find_owners(*inputs)
        return self._owners[device.name][1]

    def _update_port(
        self, port: PortHistory, interval: Interval, sweep: Sweep | None, owners: Owners
    ) -> None:
        ledger = self._ledgers.get(port.id) or self._ledgers.setdefault(port.id, PortLedger())
        if port.reading.info.is_counted_elsewhere:
            return
        parts = [(interval, sweep, owners)]
        # The owners have changed within the interval, so its early part belongs to the earlier ones.
        if interval.split and owners is not ledger.owners:
            early, late = interval.parts()
            parts = [(early, None, ledger.owners), (late, sweep, owners)]
        for part, its_sweep, its_owners in parts:
            outcome = ledger.update(part, its_sweep, its_owners, port)
            self._note_owners(port.id, its_owners, outcome.undecided, its_sweep)
            self._sort_by_job(port, outcome)

    def _note_owners(self, port: PortId, owners: Owners, undecided_bytes: int, sweep: Sweep | None) -> None:
        for job_id, undecided in self._undecided.items():
            if (job_id in owners.holders) != (port in self._opened[job_id]):
                self._opened[job_id] ^= {port}
            if job_id in owners.measured or job_id in owners.unmeasured:
                undecided[port] = undecided_bytes
                if sweep:
                    self._use[job_id].errors.append((port, sweep.errors))
            elif port in undecided and not undecided_bytes:
                # A job that has let go of a port may own some of its bytes until all are decided.
                del undecided[port]

    def _sort_by_job(self, port: PortHistory, outcome: Outcome) -> None:
        for account, amount in outcome.credits:
            self._use[account.name].credits.append((port.id, account.kind, amount))
        for job_id, rate in outcome.rates.items():
            link, info = port.reading.link, port.reading.info
            self._use[job_id].rates.append((port.id, rate, link.rate or 0, capacity(link, info) or 0))
        for job_id, bounds in outcome.uses:
            self._use[job_id].bounds.append(bounds)
        for job_id, share in outcome.lanes:
            self._use[job_id].lanes.append((port.id, share))

    def _forget_all_but(self, ports: Collection[PortId], devices: Collection[str]) -> None:
        self._ledgers = {port: self._ledgers[port] for port in ports}
        self._owners = {name: found for name, found in self._owners.items() if name in devices}
        for job_id, undecided in self._undecided.items():
            self._opened[job_id] = self._opened[job_id].intersection(ports)
            self._undecided[job_id] = {port: amount for port, amount in undecided.items() if port in ports}
