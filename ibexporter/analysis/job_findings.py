"""Has every job examined for findings, a few seconds apart."""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from ibexporter.analysis.attribution import Attribution
from ibexporter.analysis.failures import JobFailures
from ibexporter.analysis.job.finding_tracker import EVERY_SECONDS
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.link.loads import Count, Loads
from ibexporter.model.counters import PACKETS
from ibexporter.model.hardware import PortId
from ibexporter.model.port_load import FabricUse
from ibexporter.model.records import RX, TX, Pair
from ibexporter.model.snapshot import PortState
from ibexporter.model.usage import Outsider, Owner, Watch
from ibexporter.model.workload import JobActivity


class JobFindings:
    def __init__(self, devices: DeviceTable, attribution: Attribution, failures: JobFailures) -> None:
        self._devices = devices
        self._attribution = attribution
        self._failures = failures
        self._loads = Loads()
        self._due = -math.inf

    def update(
        self,
        now: float,
        jobs: Mapping[str, JobTracker],
        ports: Sequence[PortState],
        activities: Mapping[str, JobActivity] = {},
    ) -> None:
        if not jobs:
            self._loads = Loads()
        elif now >= self._due:
            self._due = now + EVERY_SECONDS - 0.5  # samples come a little early or late
            fabric = FabricUse(self._loads.update(now, self._counts(jobs)), self._devices.usages, len(jobs))
            for job_id, job in jobs.items():
                with self._failures.isolate(job_id):
                    job.examine(now, ports, fabric, activities.get(job_id))

    def watches(self, jobs: Mapping[str, JobTracker]) -> dict[str, Watch]:
        """What attribution wants queried, and the devices of jobs that may be stuck."""
        watches = self._attribution.watches()
        for device in {
            port.device for job in jobs.values() if job.findings.wants_states for port in job.undecided
        }:
            watches[device] = replace(watches.get(device, Watch()), wants_states=True)
        return watches

    def wanted_activities(self, jobs: Mapping[str, JobTracker]) -> frozenset[str]:
        return frozenset(job_id for job_id, job in jobs.items() if job.findings.wants_activity)

    def _counts(self, jobs: Mapping[str, JobTracker]) -> dict[PortId, Count]:
        owners: dict[PortId, dict[Owner, Pair]] = {port: {} for port in self._devices.ports}
        for job_id, job in jobs.items():
            for port_id, amount in job.totals.by_port(with_possible=False).items():
                owners.get(port_id, {})[job_id] = amount
        counts = {}
        for port_id, port in self._devices.ports.items():
            traffic = self._attribution.traffic(port)
            if storage := traffic.unattributed.get(Outsider.KERNEL.value):
                owners[port_id][Outsider.KERNEL] = storage
            packets = sum(
                value for counter, value in port.counters.values.items() if counter.quantity in PACKETS
            )
            counts[port_id] = Count(
                (traffic.bytes[TX] or 0, traffic.bytes[RX] or 0),
                owners[port_id],
                port.retry_rate,
                port.not_ready_rate,
                packets,
            )
        return counts
