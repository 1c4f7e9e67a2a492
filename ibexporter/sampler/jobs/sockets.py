"""Takes the jobs' readings, and returns the TCP sockets of each network namespace that a job uses."""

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
from ibexporter.sampler.timer import EARLY_SECONDS, Timer
from ibexporter.sampler.workers import Source, Workers

# Each namespace costs open netlink sockets, and a dump of its own at each sample.
MOST_NAMESPACES = 128
# A dump's cost grows with its sockets, and so does the pause after it. The pause stays at the usual longest
# from 1,000 to 30,000 sockets, so that a fallback is still seen within ten seconds.
SOCKETS_PER_SECOND = 330
USUAL_LONGEST_PAUSE_SECONDS = 3
MOST_SOCKETS_PER_SECOND = 10_000
# A pause is cut by this much, because samples come a little early or late.
PAUSE_ALLOWANCE_SECONDS = 0.2
# A failed dump is tried again soon. A namespace that could not be opened will probably fail again.
DUMP_RETRY_SECONDS = 1
RETRY_SECONDS = 30
# A namespace's addresses seldom change, so most dumps leave them out.
ADDRESS_SECONDS = 60
# The close events of a job's last sockets come after the job has gone.
LINGER_SECONDS = 4


def _pause_seconds(sockets: int) -> float:
    usual = min(sockets / SOCKETS_PER_SECOND, USUAL_LONGEST_PAUSE_SECONDS)
    return max(usual, sockets / MOST_SOCKETS_PER_SECOND)


@dataclass
class _NamespaceWatch:
    open: Callable[[], Sequence[socket.socket]]
    source: Source[NetworkReading] = field(default_factory=lambda: Source("sockets"))
    address_reads: Timer = field(default_factory=lambda: Timer(ADDRESS_SECONDS))
    network: Network | None = None
    read_at: float = -math.inf
    next_read: float = -math.inf
    needed_at: float = 0
    has_worked: bool = False
    cookies: set[int] = field(default_factory=set)

    def works(self, now: float) -> bool:
        return not self.source.is_stale(now) and (self.has_worked or not self.source.error)

    def read(self, now: float) -> NetworkReading:
        self.read_at = now
        # This time stands only if the read below raises.
        self.next_read = now + (DUMP_RETRY_SECONDS if self.network else RETRY_SECONDS)
        self.network = self.network or Network(self.open())
        reading = self.network.read(now, self.address_reads.due(now))
        self.has_worked = True
        self.next_read = now + _pause_seconds(self.network.size) - PAUSE_ALLOWANCE_SECONDS
        return reading


class SocketSampler:
    def __init__(self, procfs: Root, inspector: Inspector, enabled: bool) -> None:
        self._enabled = enabled and procfs.live
        self._inspector = inspector
        self._watches: dict[int, _NamespaceWatch] = {}
        self._errors = 0
        self._jobs: Sequence[JobReading] = ()
        self._pid_by_namespace: dict[int, int] = {}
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
            self._pid_by_namespace = {
                p.network: p.pid for job in jobs for p in job.processes if p.sockets and p.network
            }
            self._pid_by_namespace.pop(self.own_network, None)
        for network, pid in self._pid_by_namespace.items():
            self._need(network, partial(self._inspector.open_network, pid), now)
        if jobs:
            self._need(self.own_network, open_sockets, now)
        # An open netlink socket keeps its namespace alive.
        self._watches = {
            network: watch
            for network, watch in self._watches.items()
            if now - watch.needed_at < LINGER_SECONDS or watch.source.busy
        }
        return [network for network, watch in self._watches.items() if watch.works(now)]

    def hurry(self) -> None:
        """Makes the next sample read every open namespace, however many sockets it has."""
        for watch in self._watches.values():
            if watch.network:
                watch.next_read = watch.read_at = -math.inf

    def start(self, workers: Workers, now: float, has_jobs: bool, pause: float) -> None:
        """Sockets that were read less than `pause` seconds ago can wait."""
        if has_jobs:
            self._need(self.own_network, open_sockets, now)
        for watch in self._watches.values():
            if now >= max(watch.next_read, watch.read_at + pause - EARLY_SECONDS):
                workers.start(watch.source, partial(watch.read, now), now)

    def collect(self) -> dict[int, NetworkReading]:
        readings = {}
        for network, watch in self._watches.items():
            if reading := watch.source.take():
                readings[network] = reading
                if reading.overflowed:
                    self._errors += 1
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
            self._errors += watch.source.take_errors()
        own = self._watches.get(self.own_network)
        status = own.source.status(now) if own else SourceStatus("sockets")
        return [replace(status, errors=self._errors)]

    def _need(self, network: int, opener: Callable[[], Sequence[socket.socket]], now: float) -> None:
        if self._enabled and (network in self._watches or len(self._watches) < MOST_NAMESPACES):
            watch = self._watches.get(network) or self._watches.setdefault(network, _NamespaceWatch(opener))
            watch.open, watch.needed_at = opener, now
