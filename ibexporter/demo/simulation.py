"""A simulated node on a virtual clock. It stands in for the sampler, and its readings go to the real analysis."""

import ipaddress
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from ibexporter import config
from ibexporter.demo.adapter import RETRIES, Carrier, SimulatedAdapter
from ibexporter.demo.flows import Flow
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, DeviceReading, Link, PortInfo, PortReading
from ibexporter.model.networking import Address, NetworkReading, Socket
from ibexporter.model.readings import Pace, Readings, ReadRequests
from ibexporter.model.snapshot import JobView, Snapshot
from ibexporter.model.usage import Outsider
from ibexporter.model.workload import Activity, Hints, JobActivity, JobReading, Process, Runtime
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.queue_pairs.queries import QueryPolicy
from ibexporter.sampler.timer import Timer

NETWORK = 1
SUBNET = ipaddress.ip_network("198.51.100.0/24")
LOCAL = SUBNET[1].packed
PEER = SUBNET[2].packed
SERVICE_PID = 1
# The real sampler reads the slow counters this often by default.
SWEEP_SECONDS = 15
# An Ethernet frame of 1500 bytes carries this much, with TCP timestamps.
TCP_SEGMENT_BYTES = 1448

VERBS = ("/usr/lib/libibverbs.so.1", "/usr/lib/libmlx5.so.1")
MPI = ("/opt/ompi/libmpi.so.40", "sm_segment")
UCX = (*MPI, "/opt/ucx/libucp.so.0", "/opt/ucx/libuct_ib.so.0", *VERBS)
PYTORCH = ("/opt/torch/libtorch_cpu.so", "/opt/torch/libnccl.so.2", "nccl-")


@dataclass(eq=False)
class SimulatedJob:
    reading: JobReading
    # To its other nodes, in bytes a second each way, and in messages of this size.
    tcp_rate: float = 0
    tcp_message: int = 1 << 16
    tcp_bytes: int = 0
    tcp_segments: int = 0
    # Of each rank, as procfs gives it: R to compute or spin, S to sleep, T when stopped.
    state: str = "R"
    is_frozen: bool = False
    io_rate: float = 0  # bytes a second, to or from files, by the first rank
    cpu_seconds: float = 0
    io_bytes: int = 0

    def run(self, seconds: float) -> None:
        if self.state == "R" and not self.is_frozen:
            self.cpu_seconds += seconds
        self.io_bytes += int(self.io_rate * seconds)

    def activity(self, now: float) -> JobActivity:
        activities = []
        for rank, process in enumerate(self.reading.processes):
            io_bytes = self.io_bytes if rank == 0 else 0
            activities.append(
                Activity(process.pid, process.started, self.state, self.cpu_seconds, io_bytes, self.is_frozen)
            )
        return JobActivity(now, tuple(activities))

    def socket(self, seconds: float) -> Socket:
        moved, pid = int(self.tcp_rate * seconds), self.reading.pids[0]
        self.tcp_bytes += moved
        self.tcp_segments += 2 * round(
            moved / self.tcp_message * math.ceil(self.tcp_message / TCP_SEGMENT_BYTES)
        )
        return Socket(
            cookie=pid,
            inode=pid,
            uid=0,
            cgroup=0,
            listening=False,
            local=LOCAL,
            local_port=40000,
            remote=PEER,
            remote_port=40001,
            sent=self.tcp_bytes,
            received=self.tcp_bytes,
            segments=self.tcp_segments,
        )


@dataclass
class _SampledAdapter:
    """An adapter, and what the sampler would keep of it."""

    adapter: SimulatedAdapter
    policy: QueryPolicy
    sweeps: Timer = field(default_factory=lambda: Timer(SWEEP_SECONDS))
    slow_counters: Mapping[Counter, int] = field(default_factory=dict)
    unfinished: DeviceReading | None = None
    jobs_changed: bool = False  # since its last reading


class Simulation:
    def __init__(
        self, seed: int = 0, settings: config.Config | None = None, now: float = 1000, node: str = ""
    ) -> None:
        self._settings = settings or config.Config()
        self.pipeline = Pipeline(self, self._settings, node)
        self._requests = ReadRequests()
        self._sampled: list[_SampledAdapter] = []
        self._pids = count(SERVICE_PID + 1)
        self.chance = random.Random(seed)
        self.now = now
        self.jobs: dict[str, SimulatedJob] = {}
        self.service = Runtime(mapped=VERBS)  # what the one process outside any job runs
        self.names = {LOCAL: "gpu01-ib", PEER: "gpu02-ib"}

    @property
    def snapshot(self) -> Snapshot:
        return self.pipeline.snapshot

    @property
    def adapters(self) -> list[SimulatedAdapter]:
        return [sampled.adapter for sampled in self._sampled]

    @property
    def finished(self) -> list[JobView]:
        return self.pipeline.finished

    def plug_in(self, device: Device, info: PortInfo, link: Link) -> SimulatedAdapter:
        adapter = SimulatedAdapter(device, info, link, Carrier(info, self.now))
        self._sampled.append(_SampledAdapter(adapter, QueryPolicy(adapter, lambda thread: thread)))
        return adapter

    def unplug(self, adapter: SimulatedAdapter) -> None:
        self._sampled = [sampled for sampled in self._sampled if sampled.adapter is not adapter]

    def start_job(
        self,
        job_id: str,
        runtime: Runtime,
        hints: Hints,
        uid: int = 1000,
        user: str = "",
        ranks: int = 1,
        adapters: Sequence[SimulatedAdapter] = (),
    ) -> SimulatedJob:
        """A job that is running gets new ranks. They open `adapters`, or else all, as NCCL and UCX do."""
        self.end_job(job_id)
        pid = next(self._pids)
        adapters = adapters or self.adapters
        files = tuple(file for adapter in adapters for file in adapter.device.files)
        rank = Process(
            pid,
            "app",
            uid,
            network=NETWORK,
            sockets=(pid,),
            devices=files if VERBS[0] in runtime.mapped else (),
            runtime=runtime,
        )
        processes = (rank, *(replace(rank, pid=next(self._pids), sockets=()) for _ in range(ranks - 1)))
        pids = tuple(process.pid for process in processes)
        reading = JobReading(job_id, "slurm", uid=uid, user=user, hints=hints, pids=pids, processes=processes)
        self.jobs[job_id] = SimulatedJob(reading)
        if rank.devices:
            for adapter in adapters:
                adapter.holders.add(pid)
        for sampled in self._sampled:
            sampled.jobs_changed = True
        return self.jobs[job_id]

    def end_job(self, job_id: str) -> None:
        if job := self.jobs.pop(job_id, None):
            for adapter in self.adapters:
                adapter.stop(lambda flow: flow.owner == job_id)
                adapter.holders -= set(job.reading.pids)

    def start_flow(self, flow: Flow, rail: int = 0) -> Flow:
        if isinstance(flow.owner, str):
            pid = self.jobs[flow.owner].reading.pids[0]
        elif flow.owner is Outsider.NO_JOB:
            pid = SERVICE_PID
        else:
            pid = 0
        self.adapters[rail].start(flow, pid, self.chance)
        return flow

    def slow_counters(self, adapter: SimulatedAdapter) -> Mapping[Counter, int]:
        return {RETRIES: int(adapter.carrier.retries)} | adapter.lane_counters()

    def read_port(self, adapter: SimulatedAdapter, slow_counters: Mapping[Counter, int]) -> PortReading:
        return adapter.port(slow_counters)

    def observe(self, seconds: float) -> Readings:
        self.now += seconds
        devices = [reading for sampled in self._sampled if (reading := self._read(sampled))]
        for job in self.jobs.values():
            job.run(seconds)
        wanted = self._requests.activities
        sockets = [job.socket(seconds) for job in self.jobs.values() if job.tcp_rate or job.tcp_bytes]
        network = NetworkReading(self.now, {LOCAL: Address("ib0", True, SUBNET)}, sockets, frozenset(), [])
        return Readings(
            time=self.now,
            wall_time=self.now,
            devices=devices,
            present=frozenset(adapter.device.name for adapter in self.adapters),
            jobs=[job.reading for job in self.jobs.values()],
            activities={
                job_id: job.activity(self.now) for job_id, job in self.jobs.items() if job_id in wanted
            },
            outsiders=dict.fromkeys(self._requests.outsiders & {SERVICE_PID}, self.service),
            networks={NETWORK: network},
            own_network=NETWORK,
            names=self.names,
            simulated=True,
        )

    def tick(self, seconds: float = 1) -> Snapshot:
        return self.pipeline.sample(self.now + seconds)

    def read(self, now: float, requests: ReadRequests) -> Readings:
        self._requests = requests
        return self.observe(now - self.now)

    def pace(self, now: float, requests: ReadRequests) -> Pace:
        return Pace(1, "the node is simulated")

    def has_news(self, now: float) -> bool:
        return False

    def glance(self, is_checked: bool) -> None:
        """The simulation moves in whole samples."""

    def reconfigure(self, config: config.Config) -> None:
        """The simulation keeps the budget that it started with."""

    def _read(self, sampled: _SampledAdapter) -> DeviceReading | None:
        """A reading that takes longer than a sample is handed in late."""
        adapter, watches = sampled.adapter, self._requests.watches
        if not sampled.unfinished:
            adapter.carrier.advance(self.now, adapter.link)
            if adapter.device.name in self._requests.sweeps:
                sampled.sweeps.expire()
            if sampled.sweeps.due(self.now):
                sampled.slow_counters = self.slow_counters(adapter)
            usage = (
                sampled.policy.survey(sampled.jobs_changed)
                if self.snapshot.jobs or self.jobs or adapter.device.name in watches
                else None
            )
            sampled.jobs_changed = False
            port = self.read_port(adapter, sampled.slow_counters)
            reading = DeviceReading(self.now, adapter.device, (port,), usage=usage)
            budget = self._settings.sampling.queue_pairs_per_second
            sampled.unfinished = sampled.policy.complete(reading, watches, budget, adapter.packets)
            adapter.carrier.count()
        if adapter.carrier.now > self.now + 1:
            return None
        reading, sampled.unfinished = sampled.unfinished, None
        return reading
