"""Reads the daemon's own start time, CPU time and resident memory."""

import os
import time

from ibexporter.kernel.files import Attribute
from ibexporter.model.readings import OwnProcess


class OwnProcessReader:
    def __init__(self) -> None:
        self._started = time.time()
        self._memory = Attribute("/proc/self/statm", live=True)

    def read(self) -> OwnProcess:
        pages = int(self._memory.read().split()[1])
        return OwnProcess(self._started, time.process_time(), pages * os.sysconf("SC_PAGE_SIZE"))
