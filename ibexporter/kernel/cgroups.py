"""Walks the cgroup tree, v1 and v2 alike, to find the processes in and below a job's cgroups."""

import contextlib
import os
import re
from collections.abc import Iterable
from itertools import islice

from ibexporter.kernel.files import read_text
from ibexporter.kernel.mounts import Root, mounts
from ibexporter.model.records import Record

# A job can make any number of cgroups and processes, so these limit the work for one job.
# The cgroups nearest its top are read first, so deep nesting hides none of the scheduler's own.
MOST_CGROUPS = 2048
MOST_PROCESSES = 4096
# Looking up a path is most of a stamp's cost. Keeping a directory open saves that, but uses a descriptor.
MOST_OPEN_DIRECTORIES = 8


class Members(Record, frozen=True):
    pids: tuple[int, ...] = ()
    # These are the scheduler's own processes inside the job's cgroup.
    supervisors: tuple[int, ...] = ()
    # sock_diag names a socket's cgroup by these IDs. Only a live v2 tree has them.
    cgroup_ids: frozenset[int] = frozenset()
    # Each process has here the name of the cgroup just below the job's that it is in.
    branches: dict[int, str] = {}
    is_cut_short: bool = False


def subdirectories(path: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(path) as entries:
            return list(islice((e for e in entries if e.is_dir(follow_symlinks=False)), 4 * MOST_CGROUPS))
    except OSError:
        return []


class Stamps:
    """Tells cheaply whether directories have gained or lost subdirectories.

    A cgroup's times stand still, so there one that comes as another goes is not noticed.
    """

    def __init__(self) -> None:
        self._directories: list[int | str] = []
        self._stamps: list[object] = []

    def __del__(self) -> None:
        for directory in self._directories[:MOST_OPEN_DIRECTORIES]:
            if isinstance(directory, int):
                os.close(directory)

    def add(self, path: str) -> None:
        directory: int | str = path
        if len(self._directories) < MOST_OPEN_DIRECTORIES:
            with contextlib.suppress(OSError):
                directory = os.open(path, os.O_PATH)
        self._directories.append(directory)
        self._stamps.append(_stamp(directory))

    def hold(self) -> bool:
        return list(map(_stamp, self._directories)) == self._stamps


def _stamp(directory: int | str) -> object:
    try:
        status = os.stat(directory)
    except OSError:
        return None
    return status.st_ino, status.st_nlink, status.st_mtime_ns


def _read_pids(cgroup: str) -> list[int]:
    lines = read_text(f"{cgroup}/cgroup.procs", limit=8 * MOST_PROCESSES).split()
    # A process in another PID namespace is listed as 0.
    return [int(line) for line in lines if line.isdecimal() and len(line) < 10 and line != "0"]


def frozen_pids(cgroups: Iterable[str]) -> set[int]:
    """The frozen processes in and below some cgroups. Slurm freezes a part of each step, and not the job."""
    pids: set[int] = set()
    for top in cgroups:
        queue = [top]
        for path in queue:
            is_frozen_in_v2 = "frozen 1" in read_text(f"{path}/cgroup.events")
            if is_frozen_in_v2 or read_text(f"{path}/freezer.state") in ("FREEZING", "FROZEN"):
                pids.update(_read_pids(path))
            queue += [entry.path for entry in subdirectories(path)[: MOST_CGROUPS - len(queue)]]
    return pids


class CgroupTree:
    def __init__(self, sysfs: Root) -> None:
        self.roots = [f"{sysfs.path}/fs/cgroup"]
        self._unified: tuple[str, ...] = ()
        if sysfs.live:
            found = [mount for mount in mounts() if mount.type in ("cgroup", "cgroup2", "cpuset")]
            inside = {mount.device for mount in found if f"{mount.path}/".startswith(f"{self.roots[0]}/")}
            # Old Torque and LSF sites mount theirs elsewhere, such as /dev/cpuset.
            self.roots += {mount.device: mount.path for mount in found if mount.device not in inside}.values()
            self._unified = tuple(f"{mount.path}/" for mount in found if mount.type == "cgroup2")

    def members(self, cgroups: Iterable[str], supervisor_cgroup: re.Pattern[str]) -> Members:
        """The processes in and below some cgroups, each once."""
        pids: dict[int, str] = {}
        is_cut_short = False
        supervisors: set[int] = set()
        ids = set()
        for top in cgroups:
            try:
                queue = [(top, os.stat(top).st_ino)]
            except OSError:
                continue
            for path, inode in queue:
                if supervisor_cgroup.fullmatch(path, len(top)):
                    supervisors.update(_read_pids(path))
                    continue
                if len(pids) < MOST_PROCESSES:
                    pids |= dict.fromkeys(_read_pids(path), path[len(top) + 1 :].partition("/")[0])
                if path.startswith(self._unified):
                    ids.add(inode)
                if room := MOST_CGROUPS - len(queue):
                    queue += [(entry.path, entry.inode()) for entry in subdirectories(path)[:room]]
            if len(queue) >= MOST_CGROUPS or len(pids) >= MOST_PROCESSES:
                is_cut_short = True
        kept = tuple(sorted(pids)[:MOST_PROCESSES])
        return Members(kept, tuple(sorted(supervisors)), frozenset(ids), pids, is_cut_short)
