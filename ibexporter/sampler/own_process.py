"""What the daemon itself costs."""

import os
import time

from ibexporter.kernel.files import PolledFile
from ibexporter.model.observation import OwnProcess


class OwnProcessReader:
    def __init__(self) -> None:
        self._started = time.time()
        self._memory = PolledFile("/proc/self/statm", live=True)

    def read(self, now: float) -> OwnProcess:
        pages = self._memory.text(now).split()[1:2] or ["0"]
        return OwnProcess(self._started, time.process_time(), int(pages[0]) * os.sysconf("SC_PAGE_SIZE"))
