"""Stands in for the sampler."""

import random
import time
from collections.abc import Mapping

from msgspec.structs import replace

from ibexporter.analysis.job.profile import can_hide
from ibexporter.config import Config
from ibexporter.demo import gpu_node
from ibexporter.demo.adapter import SimulatedAdapter
from ibexporter.demo.flows import Flow, Kind
from ibexporter.demo.simulation import Simulation
from ibexporter.demo.templates import GB, TEMPLATES, Template, running
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import PortReading, Tables
from ibexporter.model.observation import Observation, OwnProcess, SourceStatus
from ibexporter.model.snapshot import Snapshot
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import Hints, Runtime

# So that verdicts, peaks and health are there from the first scrape.
WARM_UP_SECONDS = 45


class DemoSampler(Simulation):
    def __init__(self, config: Config, now: float, clock: float | None = None) -> None:
        super().__init__(random.getrandbits(32), config, now - WARM_UP_SECONDS - 1)
        self._began = self.now
        self._clock_offset = (time.time() if clock is None else clock) - now
        self._process = OwnProcess(now + self._clock_offset)
        for rail in range(gpu_node.STORAGE_RAIL + 1):
            self.plug_in(*gpu_node.describe(rail))
        self.start_flow(Flow(Outsider.KERNEL, GB, 4 * GB, pairs=64, phases=(12, 4)), gpu_node.STORAGE_RAIL)
        self._ipoib = self.start_flow(Flow(Outsider.KERNEL, kind=Kind.IPOIB, message=2044, jitter=0))
        for ago in range(WARM_UP_SECONDS, 0, -1):
            self.sample(now - ago)

    def sample_traffic(self, now: float, patience: float) -> None:
        """The simulation moves in whole samples."""

    def sample(self, now: float) -> Snapshot:
        snapshot = self.tick(now - self.now)
        due = running(now + self._clock_offset)
        for job_id in self.jobs.keys() - due.keys():
            self.end_job(job_id)
        for job_id in sorted(due.keys() - self.jobs.keys()):
            self._start(job_id, due[job_id])
        self._ipoib.sends = self._ipoib.receives = sum(job.tcp_rate for job in self.jobs.values())
        return snapshot

    def observe(self, seconds: float) -> Observation:
        devices = (SourceStatus("device", adapter.device.name) for adapter in self.adapters)
        return replace(
            super().observe(seconds),
            wall_time=self.now + self._clock_offset,
            sources=[*devices, *map(SourceStatus, ("jobs", "sockets"))],
            process=self._process,
        )

    def slow_counters(self, adapter: SimulatedAdapter) -> Mapping[Counter, int]:
        return gpu_node.slow_counters(
            self.adapters.index(adapter), adapter.carrier, int(self.now - self._began)
        )

    def read_port(self, adapter: SimulatedAdapter, slow_counters: Mapping[Counter, int]) -> PortReading:
        tables = gpu_node.TABLES if adapter.info.is_infiniband else Tables()
        return replace(adapter.port(slow_counters), tables=tables, lanes_status="available")

    def _start(self, job_id: str, template: Template) -> None:
        index = TEMPLATES.index(template)
        files = {file: True for adapter in self.adapters for file in adapter.device.files}
        runtime = Runtime(template.settings, template.mapped, device_files=files)
        hints = Hints(template.nodes, (f"gpu[01-{template.nodes:02}]",), template.name, "simulated", "gpu")
        self.start_job(job_id, runtime, hints, 2000 + index, f"user{index}").tcp_rate = template.tcp_rate
        kind = Kind.HIDDEN if can_hide(runtime) else Kind.CONNECTED
        for rail in template.rails:
            rate = template.rdma_rate
            self.start_flow(Flow(job_id, rate, rate, kind, pairs=8, jitter=0.5, lane=template.lane), rail)
