"""Takes the kernel's lists of a device's resources, and sums them up as the processes and modules that use it.

The requests made here cost no firmware command. Listings, which do, are handed in by the caller.
"""

import collections
from collections.abc import Callable, Iterable
from functools import cache
from typing import Protocol

from msgspec.structs import replace

from ibexporter.kernel.rdma_netlink import Creators
from ibexporter.model.usage import QueuePair, Resources, Usage

# These modules connect without rdma_cm, so only a listing shows their queue pairs.
UNANNOUNCED_MODULES = frozenset({"ib_srp", "ib_srpt", "smc"})


class Tracking(Protocol):
    """These are the methods by which `RdmaNetlink` reports a device's resources."""

    def resources(self) -> Resources: ...
    def creators(self) -> Creators: ...
    def kernel_connections(self) -> list[QueuePair]: ...
    def queue_pairs(self) -> list[QueuePair]: ...
    def queue_pair(self, port: int, number: int) -> QueuePair: ...


class DeviceUsers:
    def __init__(self, tracking: Tracking, process_of: Callable[[int], int]) -> None:
        self._tracking = tracking
        self._process_of = cache(process_of)
        self._domains: dict[int, int] = {}
        self._holders: frozenset[int] = frozenset()
        self._connections: dict[int, QueuePair] = {}
        self._listed: dict[int, QueuePair] = {}
        self.resources: Resources | None = None
        self.usage: Usage | None = None
        self.has_unannounced_modules = False

    @property
    def pairs(self) -> Iterable[QueuePair]:
        """The kernel's connections are always known, and other queue pairs only from the last listing."""
        return (self._listed | self._connections).values()

    def forget(self, pair: QueuePair) -> None:
        """Drops a queue pair that has gone. Another may have taken its place, which the counts would not show."""
        self._listed.pop(pair.number, None)
        self.resources = None

    def refresh(self, jobs_changed: bool) -> bool:
        """Returns whether anything has changed. Raises OSError."""
        resources = self._tracking.resources()
        has_same_counts = resources == self.resources
        if has_same_counts and not (jobs_changed and self._domains):
            return False
        creators = self._tracking.creators()
        # Ranks that replace their like between two samples leave the counts as they were, but not the numbers.
        if has_same_counts and creators.domains.keys() == self._domains.keys():
            return False
        self._connections = {pair.number: pair for pair in self._tracking.kernel_connections()}
        self._process_of.cache_clear()
        # A thread that has ended is no longer named, but what it made is still its process's.
        self._domains = {
            number: self._process(thread) or self._domains.get(number, 0)
            for number, thread in creators.domains.items()
        }
        self._holders = frozenset(map(self._process, creators.contexts)).union(self._domains.values()) - {0}
        self.has_unannounced_modules = not UNANNOUNCED_MODULES.isdisjoint(creators.modules)
        self.resources = resources
        self._summarise()
        return True

    def take_listing(self, listed: Iterable[QueuePair]) -> list[QueuePair]:
        # IPoIB is known by its interfaces' counters, and the kernel's datagrams are management traffic.
        pairs = [
            self.with_process(pair)
            for pair in listed
            if not pair.kernel_owner or (pair.connected and pair.kernel_owner != "ib_ipoib")
        ]
        self._listed = {pair.number: pair for pair in pairs if pair.number not in self._connections}
        self._summarise()
        return pairs

    def with_process(self, pair: QueuePair) -> QueuePair:
        """Returns the queue pair with its creator given as a process. The kernel names a thread."""
        if pair.kernel_owner:
            return pair
        return replace(pair, creator=self._domains.get(pair.domain) or self._process(pair.creator))

    def _process(self, thread: int) -> int:
        return self._process_of(thread) if thread else 0

    def _summarise(self) -> None:
        counts = collections.Counter(pair.creator for pair in self._listed.values() if not pair.kernel_owner)
        modules = frozenset(pair.kernel_owner for pair in self.pairs) - {""}
        states = collections.Counter(
            (p.creator, p.state) for p in self._listed.values() if not p.kernel_owner
        )
        self.usage = Usage(
            self._holders,
            {pid: counts[pid] for pid in self._domains.values()},
            modules,
            frozenset((*key, number) for key, number in states.items()),
        )
