"""Stands in for the sampler of one node of the demo cluster."""

import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ibexporter.config import Config
from ibexporter.demo import gpu_node
from ibexporter.demo.adapter import SimulatedAdapter
from ibexporter.demo.flows import Flow, FlowKind
from ibexporter.demo.simulation import LOCAL, PEER, Simulation
from ibexporter.demo.templates import GB, TEMPLATES, WARM_UP_SECONDS, Template, running
from ibexporter.model.counters import Counter
from ibexporter.model.profile import can_hide
from ibexporter.model.readings import OwnProcess, Readings, ReadRequests, SourceStatus
from ibexporter.model.snapshot import Snapshot
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import Hints, Runtime


def node_name(index: int) -> str:
    return f"gpu{index + 1:02}"


class DemoSampler(Simulation):
    """The first node has a sick link."""

    def __init__(self, config: Config, began: float, index: int = 0, cluster_size: int = 1) -> None:
        super().__init__(index, config, began - WARM_UP_SECONDS - 1, node_name(index))
        self._began, self._index, self._cluster_size = began, index, cluster_size
        self._clock_offset = time.time() - time.monotonic()
        self._process = OwnProcess(self.now + self._clock_offset)
        half = next(nodes for template in TEMPLATES[1:] if index in (nodes := template.nodes(cluster_size)))
        peer = next((node for node in half if node != index), index + 1)
        self.names = {LOCAL: f"{node_name(index)}-ib", PEER: f"{node_name(peer)}-ib"}
        self._flows: dict[str, list[Flow]] = {}
        for rail in range(gpu_node.STORAGE_RAIL + 1):
            adapter = self.plug_in(*gpu_node.describe(index, rail, self._is_sick(rail)))
            adapter.lanes = gpu_node.LANES
            if adapter.info.is_infiniband:
                adapter.tables = gpu_node.TABLES
        storage = Flow(
            Outsider.KERNEL,
            GB,
            4 * GB,
            pairs=64,
            phases=(12, 4),
            lane=gpu_node.STORAGE_PRIORITY,
            held_up=0.003,
        )
        self.start_flow(storage, gpu_node.STORAGE_RAIL)
        self._ipoib = self.start_flow(Flow(Outsider.KERNEL, kind=FlowKind.IPOIB, message=2044, jitter=0))

    def warm_up(self) -> Iterator[Snapshot]:
        return (self.sample(self._began - ago) for ago in range(WARM_UP_SECONDS, 0, -1))

    def sample(self, now: float) -> Snapshot:
        return self.pipeline.sample(now)

    def read(self, now: float, requests: ReadRequests) -> Readings:
        readings, seconds = super().read(now, requests), now - self._began
        due = {job: t for job, t in running(seconds) if self._index in t.nodes(self._cluster_size)}
        for job_id in self.jobs.keys() - due.keys():
            self.end_job(job_id)
            del self._flows[job_id]
        for job_id, template in due.items():
            if job_id not in self.jobs:
                self._start(job_id, template)
            if seconds >= template.stalls:
                for flow in self._flows[job_id]:
                    flow.sends = flow.receives = 0
        self._ipoib.sends = self._ipoib.receives = sum(job.tcp_rate for job in self.jobs.values())
        return readings

    def observe(self, seconds: float) -> Readings:
        devices = (SourceStatus("device", adapter.device.name) for adapter in self.adapters)
        return replace(
            super().observe(seconds),
            wall_time=self.now + self._clock_offset,
            sources=[*devices, *map(SourceStatus, ("jobs", "sockets"))],
            process=self._process,
        )

    def slow_counters(self, adapter: SimulatedAdapter) -> Mapping[Counter, int]:
        uptime = int(self.now - self._began) + WARM_UP_SECONDS
        return gpu_node.slow_counters(adapter, self._is_sick(self.adapters.index(adapter)), uptime)

    def _is_sick(self, rail: int) -> bool:
        return (self._index, rail) == (0, gpu_node.SICK_RAIL)

    def _start(self, job_id: str, template: Template) -> None:
        index = TEMPLATES.index(template)
        files = {file: True for adapter in self.adapters for file in adapter.device.files}
        runtime = Runtime(template.settings, template.mapped, device_files=files)
        nodes = template.nodes(self._cluster_size)
        # A demo of one node shows that node of a larger cluster.
        count = 1 if template.is_single_node else max(len(nodes), 2)
        names = f"gpu[{nodes[0] + 1:02}-{nodes[0] + count:02}]"
        hints = Hints(count, (names,), template.name, "simulated", "gpu")
        job = self.start_job(job_id, runtime, hints, 2000 + index, f"user{index}", template.ranks)
        job.tcp_rate = template.tcp_rate
        rate = template.rate_on(self._index, self._cluster_size)
        kind = FlowKind.HIDDEN if can_hide(runtime) else FlowKind.CONNECTED
        self._flows[job_id] = [
            self.start_flow(
                Flow(
                    job_id,
                    rate,
                    rate,
                    kind,
                    pairs=8,
                    jitter=template.jitter,
                    lane=template.lane,
                    held_up=template.held_up,
                ),
                rail,
            )
            for rail in template.rails
        ]
