"""Learns which PBS job each of the MOM's tasks says it is, on threads of its own: reading a process can hang."""

from collections.abc import Collection
from functools import partial

from ibexporter.inspector.client import Inspector
from ibexporter.model.workload import KnownProcess
from ibexporter.sampler.workers import Source, Workers

PATIENCE = 0.2


class PbsTasks:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._workers = Workers()
        self._reads: dict[int, Source[str]] = {}
        self._known: dict[int, str] = {}

    def of(self, pids: Collection[int], now: float) -> dict[int, str]:
        """A task keeps its first claim."""
        self._reads = {pid: self._reads.get(pid) or Source("tasks") for pid in pids if pid not in self._known}
        for pid, source in self._reads.items():
            self._workers.start(source, partial(self._read, pid), now)
        self._workers.wait(PATIENCE)
        self._known = {
            pid: claim for pid in pids if (claim := self._known.get(pid) or self._reads[pid].take())
        }
        return self._known

    def _read(self, pid: int) -> str:
        runtimes = (process.runtime for process in self._inspector.read({pid: KnownProcess()}))
        return next((runtime.environment.get("PBS_JOBID", "") for runtime in runtimes if runtime), "")
