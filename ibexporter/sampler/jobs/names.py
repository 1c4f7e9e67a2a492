"""Looks up the names of the few addresses that carry a job's traffic."""

import ipaddress
import socket
from collections.abc import Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from ibexporter.kernel.files import as_text
from ibexporter.model.readings import SourceStatus
from ibexporter.sampler.workers import Source, Workers

LOOKUPS_PER_SAMPLE = 16
MOST_LOOKUPS = 64  # under way at once
MOST_NAMES = 20_000
NAME_LIFETIME, NO_NAME_LIFETIME = 3600, 600


def _look_up(address: bytes) -> str:
    try:
        return as_text(socket.getnameinfo((str(ipaddress.ip_address(address)), 0), socket.NI_NAMEREQD)[0])
    except (OSError, UnicodeError):
        return ""


class NameSampler:
    """Each address is looked up by itself, so that one whose name server is dead holds up no other."""

    def __init__(self) -> None:
        self._lookups: dict[bytes, Source[str]] = {}
        self._last: Source[str] = Source("names")
        self._expiry: dict[bytes, float] = {}
        self._next_purge = 0.0
        self.names: dict[bytes, str] = {}

    def start(self, workers: Workers, now: float, wanted: Sequence[bytes]) -> None:
        self.collect(now)
        missing = (
            address for address in wanted if address not in self.names and address not in self._lookups
        )
        for address in islice(missing, min(LOOKUPS_PER_SAMPLE, MOST_LOOKUPS - len(self._lookups))):
            self._lookups[address] = Source("names")
            workers.start(self._lookups[address], partial(_look_up, address), now)

    def collect(self, now: float) -> None:
        for address in [address for address, source in self._lookups.items() if not source.busy]:
            self._last = self._lookups.pop(address)
            name = self.names[address] = self._last.take() or ""
            self._expiry[address] = now + (NAME_LIFETIME if name else NO_NAME_LIFETIME)
        if now >= self._next_purge or len(self.names) > MOST_NAMES:
            self._next_purge = now + NO_NAME_LIFETIME / 10
            fresh = [(address, until) for address, until in self._expiry.items() if until > now]
            self._expiry = dict(fresh[-MOST_NAMES // 2 :] if len(fresh) > MOST_NAMES else fresh)
            self.names = {address: self.names[address] for address in self._expiry}

    def status(self, now: float) -> SourceStatus:
        oldest = next(iter(self._lookups.values()), self._last)
        return replace(oldest.status(now), age=0)  # it is read on demand
