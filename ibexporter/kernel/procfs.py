"""Reads from procfs what any user may learn of any process. Only `read_title` can block on the process."""

import re
from collections.abc import Collection

from ibexporter.kernel.files import list_numbers, read_text
from ibexporter.model.records import Record

_FIELD = re.compile(r"\n(Name|Tgid|PPid|Uid|Gid|Groups|VmData|CapEff):[ \t]*(.*)")


class Status(Record, frozen=True):
    pid: int  # This is the process's, also when a thread was asked about.
    name: str
    parent: int
    uid: int
    groups: frozenset[int]
    heap_bytes: int = 0
    capabilities: int = 0  # This is the mask of the effective ones.


def read_status(procfs: str, pid: int) -> Status | None:
    fields = dict(_FIELD.findall("\n" + read_text(f"{procfs}/{pid}/status")))
    try:
        groups = fields.get("Gid", "").split()[:1] + fields.get("Groups", "").split()
        return Status(
            pid=int(fields.get("Tgid", pid)),
            name=fields.get("Name", ""),
            parent=int(fields.get("PPid", 0)),
            uid=int(fields["Uid"].split()[0]),
            groups=frozenset(map(int, groups)),
            heap_bytes=int(fields.get("VmData", "0").split()[0]) * 1024,
            capabilities=int(fields.get("CapEff", "0"), 16),
        )
    except (LookupError, ValueError):
        return None


def read_title(procfs: str, pid: int) -> str:
    return read_text(f"{procfs}/{pid}/cmdline", limit=256).replace("\0", " ").strip()


def read_cgroups(procfs: str, pid: int) -> list[str]:
    """Its path in each hierarchy. From inside a container, only the end of it shows."""
    lines = read_text(f"{procfs}/{pid}/cgroup").splitlines()
    return [re.sub(r"^(/\.\.)+", "", line.split(":", 2)[-1]) for line in lines]


class ProcessTable:
    """Every process on the node. Each is read when it is new, and once more in case it had yet to exec."""

    def __init__(self, procfs: str) -> None:
        self._procfs = procfs
        self._young: set[int] = set()
        self.processes: dict[int, Status] = {}

    def refresh(self) -> None:
        pids = list_numbers(self._procfs)
        known = self.processes
        processes = {}
        for pid in pids:
            is_settled = pid in known and pid not in self._young
            if status := known[pid] if is_settled else read_status(self._procfs, pid):
                processes[pid] = status
        self.processes = processes
        self._young = self.processes.keys() - known.keys()
        # An orphan has a new parent, and the old one's number may be reused.
        self._young.update(
            pid for pid, s in self.processes.items() if s.parent and s.parent not in self.processes
        )

    def descendants(self, roots: Collection[int]) -> list[int]:
        children: dict[int, list[int]] = {}
        for pid, status in self.processes.items():
            children.setdefault(status.parent, []).append(pid)
        found: list[int] = []
        waiting = list(roots)
        while waiting:
            below = children.pop(waiting.pop(), [])
            found += below
            waiting += below
        return sorted(found)
