"""Watches the TCP sockets of each network namespace that a job uses, and only while there are jobs."""

import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ibexporter.inspector.client import Inspector
from ibexporter.kernel.mounts import Root
from ibexporter.kernel.network import Network, open_sockets
from ibexporter.kernel.processes import namespace_of
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.readings import SourceStatus
from ibexporter.model.workload import JobReading
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers

MOST_NAMESPACES = 128
# A dump's cost grows with its sockets. Up to 30,000 of them, a fallback is still seen within ten seconds.
SOCKETS_PER_SECOND, USUAL_LONGEST_PAUSE, MOST_SOCKETS_PER_SECOND = 330, 3, 10_000
RETRY_SECONDS = 30
ADDRESS_LIFETIME = 60
# Close events of a job's last sockets come after the job has gone.
AFTERMATH_SECONDS = 4


def _pause(sockets: int) -> float:
    return max(min(sockets / SOCKETS_PER_SECOND, USUAL_LONGEST_PAUSE), sockets / MOST_SOCKETS_PER_SECOND)


@dataclass
class _Watch:
    open: Callable[[], Sequence[socket.socket]]
    source: Source[NetworkReading] = field(default_factory=lambda: Source("sockets"))
    address_reads: Timer = field(default_factory=lambda: Timer(ADDRESS_LIFETIME))
    network: Network | None = None
    read_at: float = -math.inf
    next_read: float = -math.inf
    needed_at: float = 0
    has_worked: bool = False
    cookies: set[int] = field(default_factory=set)

    def works(self, now: float) -> bool:
        return not self.source.is_stale(now) and (self.has_worked or not self.source.error)

    def read(self, now: float) -> NetworkReading:
        self.read_at, self.next_read = now, now + (1 if self.network else RETRY_SECONDS)
        self.network = self.network or Network(self.open())
        reading = self.network.read(now, self.address_reads.due(now))
        self.has_worked = True
        self.next_read = now + _pause(self.network.size) - 0.2  # samples come a little early or late
        return reading


class SocketSampler:
    def __init__(self, procfs: Root, inspector: Inspector, enabled: bool) -> None:
        self._enabled = enabled and procfs.live
        self._inspector = inspector
        self._watches: dict[int, _Watch] = {}
        self._errors = 0
        self._jobs: Sequence[JobReading] = ()
        self._foreign: dict[int, int] = {}  # a process in each namespace
        self.own_network = namespace_of("/proc/self/ns/net")
        self.new_sockets: list[Socket] = []

    def follow(self, jobs: Sequence[JobReading], now: float) -> list[int]:
        """Watches the namespaces that these jobs use. Returns those that can be read, or are yet to be tried."""
        if len(jobs) != len(self._jobs) or any(
            new is not old for new, old in zip(jobs, self._jobs, strict=True)
        ):
            if len(jobs) < len(self._jobs):
                self.hurry()
            self._jobs = jobs
            self._foreign = {
                p.network: p.pid for job in jobs for p in job.processes if p.sockets and p.network
            }
            self._foreign.pop(self.own_network, None)
        for network, pid in self._foreign.items():
            self._need(network, partial(self._inspector.open_network, pid), now)
        if jobs:
            self._need(self.own_network, open_sockets, now)
        # An open netlink socket keeps its namespace alive.
        self._watches = {
            n: w for n, w in self._watches.items() if now - w.needed_at < AFTERMATH_SECONDS or w.source.busy
        }
        return [network for network, watch in self._watches.items() if watch.works(now)]

    def hurry(self) -> None:
        for watch in self._watches.values():
            if watch.network:
                watch.next_read = watch.read_at = -math.inf

    def start(self, workers: Workers, now: float, has_jobs: bool, pause: float) -> None:
        """Sockets that were read less than `pause` seconds ago can wait."""
        if has_jobs:
            self._need(self.own_network, open_sockets, now)
        for watch in self._watches.values():
            if now >= max(
                watch.next_read, watch.read_at + pause - 0.5
            ):  # samples come a little early or late
                workers.start(watch.source, partial(watch.read, now), now)

    def collect(self) -> dict[int, NetworkReading]:
        readings = {}
        for network, watch in self._watches.items():
            if reading := watch.source.take():
                readings[network] = reading
                self._errors += reading.overflowed
                before, watch.cookies = watch.cookies, {s.cookie for s in reading.sockets}
                if not watch.cookies <= before:
                    self.new_sockets += [s for s in reading.sockets if s.cookie not in before]
        return readings

    def is_open(self, wanted: Socket) -> bool:
        return any(wanted.cookie in watch.cookies for watch in self._watches.values())

    def statuses(self, now: float) -> list[SourceStatus]:
        if not self._enabled:
            return []
        for watch in self._watches.values():
            if not watch.source.busy:
                self._errors += watch.source.errors
                watch.source.errors = 0
        own = self._watches.get(self.own_network)
        status = own.source.status(now) if own else SourceStatus("sockets")
        return [replace(status, errors=self._errors)]

    def _need(self, network: int, opener: Callable[[], Sequence[socket.socket]], now: float) -> None:
        if self._enabled and (network in self._watches or len(self._watches) < MOST_NAMESPACES):
            watch = self._watches.get(network) or self._watches.setdefault(network, _Watch(opener))
            watch.open, watch.needed_at = opener, now
