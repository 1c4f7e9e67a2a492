"""Stands in for the sampler."""

import ipaddress
import random
import time

from ibexporter.analysis.analyzer import Analyzer
from ibexporter.config import Config
from ibexporter.demo.adapters import FULL_PACKET, STORAGE_RAIL, SimulatedAdapter
from ibexporter.demo.templates import NETWORK, SimulatedJob, running
from ibexporter.model.networking import Address, NetworkReading, Socket
from ibexporter.model.observation import Observation, OwnProcess, SourceStatus
from ibexporter.model.snapshot import JobView, Snapshot

# So that verdicts, peaks and health are there from the first scrape.
WARM_UP_SECONDS = 45
SUBNET = ipaddress.ip_network("198.51.100.0/24")
LOCAL, PEER = SUBNET[1].packed, SUBNET[2].packed


class DemoSampler:
    def __init__(self, config: Config, now: float, clock: float | None = None) -> None:
        self._analyzer = Analyzer(config.peers)
        self._adapters = [SimulatedAdapter(rail) for rail in range(STORAGE_RAIL + 1)]
        self._jobs: dict[int, SimulatedJob] = {}
        self._clock_offset = (time.time() if clock is None else clock) - now
        self._process = OwnProcess(now + self._clock_offset)
        self._time = now - WARM_UP_SECONDS - 1
        for ago in range(WARM_UP_SECONDS, 0, -1):
            self.sample(now - ago)

    @property
    def finished(self) -> list[JobView]:
        return self._analyzer.finished

    def sample_traffic(self, now: float, patience: float) -> None:
        """The simulation moves in whole samples."""

    def sample(self, now: float) -> Snapshot:
        seconds, self._time = now - self._time, now
        clock = now + self._clock_offset
        earlier = self._jobs
        self._jobs = {
            n: earlier.get(n) or SimulatedJob(n, template) for n, template in running(clock).items()
        }
        jobs = list(self._jobs.values())
        packets, ipoib_bytes = {}, 0
        for job in jobs:
            effort = job.pace(clock) * random.uniform(0.95, 1.05) * seconds if job.number in earlier else 0
            packets[job.number] = int(job.template.rdma_rate * effort / FULL_PACKET)
            job.sequence += packets[job.number]
            job.tcp_bytes += (tcp_bytes := int(job.template.tcp_rate * effort))
            ipoib_bytes += tcp_bytes
        sockets = [
            Socket(
                job.number,
                job.number,
                0,
                0,
                False,
                LOCAL,
                40000,
                PEER,
                40001,
                job.tcp_bytes,
                job.tcp_bytes,
                0,
            )
            for job in jobs
            if job.template.tcp_rate
        ]
        devices = [adapter.read(now, jobs, packets, ipoib_bytes) for adapter in self._adapters]
        names = [reading.device.name for reading in devices]
        return self._analyzer.update(
            Observation(
                time=now,
                wall_time=clock,
                devices=devices,
                present=frozenset(names),
                jobs=[job.reading for job in jobs],
                networks={
                    NETWORK: NetworkReading(
                        now, {LOCAL: Address("ib0", True, SUBNET)}, sockets, frozenset(), []
                    )
                },
                own_network=NETWORK,
                names={PEER: "gpu02-ib"},
                sources=[
                    *(SourceStatus("device", name) for name in names),
                    *map(SourceStatus, ("jobs", "sockets")),
                ],
                process=self._process,
                simulated=True,
            )
        )
