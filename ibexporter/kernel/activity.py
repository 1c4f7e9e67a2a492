"""Reads what processes are doing. Their I/O shows only to their owner or a privileged reader."""

import re
from collections.abc import Iterable

from ibexporter.kernel.files import read_text
from ibexporter.model.workload import TICKS_PER_SECOND, Activity

# These count what passes through read() and write(). The counters of block devices would miss Lustre and NFS.
_IO_BYTES = re.compile(r"^[rw]char: ([0-9]+)$", re.MULTILINE)


def read_activities(procfs: str, pids: Iterable[int]) -> list[Activity]:
    """Leaves out the processes that no longer exist."""
    return [activity for pid in pids if (activity := _read(procfs, pid))]


def _read(procfs: str, pid: int) -> Activity | None:
    fields = read_text(f"{procfs}/{pid}/stat").rpartition(")")[2].split()
    try:
        state, cpu_ticks, started = fields[0], int(fields[11]) + int(fields[12]), int(fields[19])
    except (IndexError, ValueError):
        return None
    io_bytes = sum(map(int, _IO_BYTES.findall(read_text(f"{procfs}/{pid}/io"))))
    return Activity(pid, started, state, cpu_ticks / TICKS_PER_SECOND, io_bytes)
