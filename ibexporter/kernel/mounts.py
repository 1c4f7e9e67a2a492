"""Tells a live kernel file system from a captured copy of one."""

import os
from functools import cached_property

from ibexporter.kernel.files import read_text
from ibexporter.model.records import Record


class Mount(Record, frozen=True):
    device: str
    path: str
    type: str


def mounts() -> list[Mount]:
    lines = read_text("/proc/self/mountinfo", limit=1 << 24).split("\n")
    rows = [line.split(" ") for line in lines if " - " in line]
    return [Mount(row[2], row[4], row[row.index("-", 6) + 1]) for row in rows]


class Root:
    """Where sysfs or procfs is found."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)

    @cached_property
    def live(self) -> bool:
        number = os.stat(self.path).st_dev
        device = f"{os.major(number)}:{os.minor(number)}"
        return any(mount.device == device and mount.type in ("sysfs", "proc") for mount in mounts())
