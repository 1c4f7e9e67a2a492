"""Takes the command that `ibexporter run` has started, and returns its descendants as one job."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ibexporter.kernel.procfs import ProcessTable
from ibexporter.model.workload import Hints
from ibexporter.schedulers.base import FoundJobs, Job, Scheduler
from ibexporter.schedulers.slurm import SLURM

HOST_OPTIONS = ("-H", "-host", "--host", "-hosts", "--hosts")


class CommandFinder:
    def __init__(
        self, procfs: str, root: int, name: str, arguments: Sequence[str], is_slurm_task: bool
    ) -> None:
        self._table = ProcessTable(procfs)
        self._root = root
        self._name = name
        host_lists = tuple(
            re.sub(r":\d+", "", value) for option, value in pairwise(arguments) if option in HOST_OPTIONS
        )

        def hints(environment: Mapping[str, str]) -> Hints:
            # mpirun may use fewer nodes than the allocation has, so there the ranks' own count decides.
            allocation = SLURM.hints(environment)
            return Hints(allocation.nodes if is_slurm_task else None, allocation.host_lists + host_lists)

        self._scheduler = Scheduler("command", re.compile(""), hints=hints)
        self.is_running = False

    def find(self, now: float) -> FoundJobs:
        self._table.refresh()
        if not self.is_running:
            return FoundJobs()
        return FoundJobs(
            (Job(self._scheduler, self._name, 0, pids=tuple(self._table.descendants([self._root]))),)
        )
