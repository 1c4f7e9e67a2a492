"""Takes the processes outside any job that use a device, and returns their libraries and settings.

Those tell the analysis whether such a process can have queue pairs that the kernel does not list.
"""

from collections.abc import Mapping, Sequence
from functools import partial

from ibexporter.inspector.client import Inspector
from ibexporter.model.workload import KnownProcess, Process, Runtime
from ibexporter.sampler.timer import Timer
from ibexporter.sampler.workers import Source, Workers

# A node usually has few such processes, and the limit bounds the cost where it has many.
MOST_OUTSIDERS = 256
# A new process is read at once. A known one is read again only in case it has loaded another library.
REREAD_SECONDS = 60


class OutsiderSampler:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._source: Source[list[Process]] = Source("outsiders")
        self._asked: frozenset[int] = frozenset()
        self._rereads = Timer(REREAD_SECONDS)
        self.runtimes: Mapping[int, Runtime] = {}

    def start(self, workers: Workers, now: float, pids: frozenset[int]) -> None:
        self.collect()
        if pids and not self._source.busy and (self._rereads.due(now) or not pids <= self._asked):
            self._asked = pids
            workers.start(self._source, partial(self._read, sorted(pids)[:MOST_OUTSIDERS]), now)

    def collect(self) -> None:
        if (processes := self._source.take()) is not None:
            self.runtimes = {process.pid: process.runtime for process in processes if process.runtime}

    def _read(self, pids: Sequence[int]) -> list[Process]:
        return self._inspector.read(dict.fromkeys(pids, KnownProcess()))
