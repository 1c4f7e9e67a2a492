"""Ties each port's bytes to jobs."""

import math
from collections.abc import Callable, Collection, Mapping

from msgspec.structs import replace

from ibexporter.analysis.job.profile import can_hide
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.link.health import capacity
from ibexporter.analysis.link.history import PortHistory, Sweep
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.rdma.ledger import Outcome, PortLedger
from ibexporter.analysis.rdma.owners import NodeProcesses, Owners, find_owners
from ibexporter.model.hardware import Device, DeviceReading, PortId
from ibexporter.model.readings import Readings
from ibexporter.model.snapshot import PortTraffic
from ibexporter.model.usage import Usage, Watch
from ibexporter.model.workload import Runtime


class Attribution:
    def __init__(self) -> None:
        self._ledgers: dict[PortId, PortLedger] = {}
        self._population = NodeProcesses()
        self._outsiders: Mapping[int, Runtime] = {}
        # For each device: what its owners were last found from, and they.
        self._owners: dict[str, tuple[tuple[Device, Usage | None, NodeProcesses, bool, bool], Owners]] = {}

    def follow(self, jobs: Collection[JobTracker]) -> None:
        # A process that is ending leaves its job's cgroup before it lets go of its device.
        users = {pid for (_, usage, *_), _ in self._owners.values() if usage for pid in usage.users}
        running = {job.reading.id for job in jobs}
        job_of = {pid: job for pid, job in self._population.job_of.items() if pid in users and job in running}
        job_of |= {pid: job.reading.id for job in jobs for pid in job.reading.pids}
        self._population = replace(self._population, job_of=job_of)

    def update(
        self,
        observation: Readings,
        devices: DeviceTable,
        jobs: Mapping[str, JobTracker],
        for_credit: Callable[[str], JobTracker | None],
    ) -> None:
        """`for_credit` also finds jobs that have ended."""
        if (accesses := {job_id: job.claim() for job_id, job in jobs.items()}) != self._population.jobs:
            self._population = replace(self._population, jobs=accesses)
        if observation.outsiders is not self._outsiders:
            self._outsiders = observation.outsiders
            plain = frozenset(pid for pid, runtime in observation.outsiders.items() if not can_hide(runtime))
            hiding = frozenset(observation.outsiders.keys() - plain)
            self._population = replace(self._population, plain_outsiders=plain, hiding_outsiders=hiding)
        for device in observation.devices:
            owners = self._owners_of(device)
            for port, interval, sweep in devices.update(device):
                ledger = self._ledgers.get(port.id) or self._ledgers.setdefault(port.id, PortLedger())
                if port.reading.info.is_counted_elsewhere:
                    continue
                parts = [(interval, sweep, owners)]
                if interval.split and owners is not ledger.owners:
                    early, late = interval.parts()
                    parts = [(early, None, ledger.owners), (late, sweep, owners)]
                for part, its_sweep, its_owners in parts:
                    outcome = ledger.update(part, its_sweep, its_owners, port)
                    _tell(jobs, port.id, its_owners, outcome, its_sweep)
                    _credit(for_credit, port, outcome)
        if len(self._ledgers) != len(devices.ports):
            self._ledgers = {port_id: self._ledgers[port_id] for port_id in devices.ports}
            self._owners = {
                name: found for name, found in self._owners.items() if name in observation.present
            }
        for job in jobs.values():
            ledgers = (self._ledgers[port] for port in job.undecided if port in self._ledgers)
            job.pending_since = min((ledger.pending_since for ledger in ledgers), default=math.inf)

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
        """The processes outside any job for which it matters whether they can hide."""
        return frozenset(
            pid
            for (device, usage, *_), owners in self._owners.values()
            if usage and device.allows_hiding and owners.holders
            for pid in usage.users
            if pid and pid not in self._population.job_of
        )

    def _owners_of(self, reading: DeviceReading) -> Owners:
        device = reading.device
        can_measure = reading.can_query and device.numbers_packets is not False
        counts_bytes = True
        for port in reading.ports:
            if port.bytes == (None, None) and port.link.active and not port.info.is_counted_elsewhere:
                counts_bytes = False
        basis = (device, reading.usage, self._population, can_measure, counts_bytes)
        if device.name not in self._owners or self._owners[device.name][0] != basis:
            self._owners[device.name] = basis, find_owners(*basis)
        return self._owners[device.name][1]


def _credit(find_job: Callable[[str], JobTracker | None], port: PortHistory, outcome: Outcome) -> None:
    for account, amount in outcome.credits:
        if job := find_job(account.name):
            job.totals.credit(port.id, account.kind, amount)
    for job_id, rate in outcome.rates.items():
        if job := find_job(job_id):
            link, info = port.reading.link, port.reading.info
            job.totals.note_rate(port.id, rate, link.rate or 0, capacity(link, info) or 0)
    for job_id, use in outcome.uses:
        if job := find_job(job_id):
            job.verdicts.add_rdma(use)
    for job_id, share in outcome.lanes:
        if job := find_job(job_id):
            job.totals.credit_lanes(port.id, share)


def _tell(
    jobs: Mapping[str, JobTracker], port: PortId, owners: Owners, outcome: Outcome, sweep: Sweep | None
) -> None:
    for job_id, job in jobs.items():
        if (job_id in owners.holders) != (port in job.ports):
            job.ports ^= {port}
        if job_id in owners.measured or job_id in owners.unmeasured:
            job.undecided[port] = outcome.undecided
            if sweep:
                job.totals.count_errors(port, sweep.errors)
        elif port in job.undecided and not outcome.undecided:
            del job.undecided[port]
