"""Takes the processes that PBS's node daemon has started, and returns the PBS_JOBID in each one's environment.

Reading a process can hang, so the reads run on threads of their own.
"""

from collections.abc import Collection
from functools import partial

from ibexporter.inspector.client import Inspector
from ibexporter.model.workload import KnownProcess
from ibexporter.sampler.workers import Source, Workers

# This wait is part of finding the jobs, so it must be shorter than a sample's wait for that.
WAIT_SECONDS = 0.2


class PbsTasks:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._workers = Workers()
        self._reads: dict[int, Source[str]] = {}
        self._known: dict[int, str] = {}

    def job_ids(self, pids: Collection[int], now: float) -> dict[int, str]:
        """A task keeps the first ID that it showed."""
        self._reads = {pid: self._reads.get(pid) or Source("tasks") for pid in pids if pid not in self._known}
        for pid, source in self._reads.items():
            self._workers.start(source, partial(self._read, pid), now)
        self._workers.wait(WAIT_SECONDS)
        self._known = {
            pid: job_id for pid in pids if (job_id := self._known.get(pid) or self._reads[pid].take())
        }
        return self._known

    def _read(self, pid: int) -> str:
        runtimes = (process.runtime for process in self._inspector.read({pid: KnownProcess()}))
        return next((runtime.environment.get("PBS_JOBID", "") for runtime in runtimes if runtime), "")
