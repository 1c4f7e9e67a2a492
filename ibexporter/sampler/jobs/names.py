"""Takes the few addresses that carry a job's traffic, and keeps their host names from reverse lookups."""

import ipaddress
import socket
from collections.abc import Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from ibexporter.kernel.files import as_text
from ibexporter.model.readings import SourceStatus
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers

# A large job's lookups are spread over several samples, to spare the name server.
LOOKUPS_PER_SAMPLE = 16
# Each lookup that is under way holds a thread, and a dead name server must not take them all.
MOST_LOOKUPS = 64
# This limit bounds the cache's memory. Beyond it, the newer half is kept.
MOST_NAMES = 20_000
# Names seldom change, but a lookup that found none may have failed only for the moment.
NAME_SECONDS = 3600
NO_NAME_SECONDS = 600
# Dropping expired names goes through the whole cache, so it is not done at every sample.
PURGE_SECONDS = 60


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
        self._purges = Timer()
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
            self._expiry[address] = now + (NAME_SECONDS if name else NO_NAME_SECONDS)
        if self._purges.has_run_out(now) or len(self.names) > MOST_NAMES:
            self._purges.restart(now, PURGE_SECONDS)
            fresh = [(address, until) for address, until in self._expiry.items() if until > now]
            self._expiry = dict(fresh[-MOST_NAMES // 2 :] if len(fresh) > MOST_NAMES else fresh)
            self.names = {address: self.names[address] for address in self._expiry}

    def status(self, now: float) -> SourceStatus:
        oldest = next(iter(self._lookups.values()), self._last)
        return replace(oldest.status(now), age=0)  # Names are read on demand, so they have no age.
