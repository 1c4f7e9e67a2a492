"""The real command, as a user runs it."""

import re
import subprocess
import sys
import threading

from tests.support.scrape import scrape
from tests.support.waiting import wait_for

COMMAND = (sys.executable, "-m", "ibexporter")


def run(*arguments, prefix=(), **options):
    command = list(map(str, (*prefix, *COMMAND, *arguments)))
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def on(tree):
    return "--path.sysfs", tree.sys, "--path.procfs", tree.proc


class Daemon:
    def __init__(self, processes, *arguments, command=COMMAND, address="127.0.0.1:0", **options):
        self.process = processes.start(
            [*command, *arguments, "--web.listen-address", address], stderr=subprocess.PIPE, **options
        )
        self.log = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        wait_for(lambda: "is serving" in self.log or not self._reader.is_alive())
        serving = re.search(r"is serving (\w+://(\S+):(\d+))/", self.log)
        assert serving, self.log
        self.url, self.address, self.port = serving[1], f"{serving[2]}:{serving[3]}", int(serving[3])

    def _read(self):
        for line in self.process.stderr:
            self.log += line

    def scrape(self):
        return scrape(self.url)

    def stop(self):
        self.process.terminate()
        status = self.process.wait(timeout=60)
        self._reader.join()
        return status
