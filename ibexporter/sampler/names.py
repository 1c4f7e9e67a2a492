"""Looks up the names of the few addresses that carry a job's traffic."""

import ipaddress
import socket
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ibexporter.kernel.files import as_text
from ibexporter.model.observation import SourceStatus
from ibexporter.sampler.workers import Source, Workers

LOOKUPS_PER_SAMPLE = 16
MOST_NAMES = 20_000
NAME_LIFETIME, NO_NAME_LIFETIME = 3600, 600


def _look_up(addresses: Sequence[bytes]) -> dict[bytes, str]:
    names = {}
    for address in addresses:
        try:
            names[address] = as_text(
                socket.getnameinfo((str(ipaddress.ip_address(address)), 0), socket.NI_NAMEREQD)[0]
            )
        except (OSError, UnicodeError):
            names[address] = ""
    return names


class NameSampler:
    def __init__(self) -> None:
        self._source: Source[dict[bytes, str]] = Source("names")
        self._expiry: dict[bytes, float] = {}
        self._next_purge = 0.0
        self.names: dict[bytes, str] = {}

    def start(self, workers: Workers, now: float, wanted: Sequence[bytes]) -> None:
        self.collect(now)
        if missing := [address for address in wanted if address not in self.names][:LOOKUPS_PER_SAMPLE]:
            workers.start(self._source, partial(_look_up, missing), now)

    def collect(self, now: float) -> None:
        for address, name in (self._source.take() or {}).items():
            self.names[address] = name
            self._expiry[address] = now + (NAME_LIFETIME if name else NO_NAME_LIFETIME)
        if now >= self._next_purge or len(self.names) > MOST_NAMES:
            self._next_purge = now + NO_NAME_LIFETIME / 10
            fresh = [(address, until) for address, until in self._expiry.items() if until > now]
            self._expiry = dict(fresh[-MOST_NAMES // 2 :] if len(fresh) > MOST_NAMES else fresh)
            self.names = {address: self.names[address] for address in self._expiry}

    def status(self, now: float) -> SourceStatus:
        return replace(self._source.status(now), age=0)  # it is read on demand
