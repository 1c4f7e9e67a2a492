"""Slurm jobs in the lab, and what they and the exporter each counted."""

import json
import queue
import shlex
import subprocess
import threading
import time
import uuid

from tests.lab.image import SUITE
from tests.support.processes import Processes
from tests.support.waiting import wait_for

VERBS = (
    "export OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi OMPI_MCA_btl=self FI_PROVIDER=verbs,ofi_rxm FI_UNIVERSE_SIZE=4"
    " FI_OFI_RXM_MSG_TX_SIZE=128 FI_OFI_RXM_MSG_RX_SIZE=128 FI_OFI_RXM_USE_SRX=0"
)
UNLIMITED = "ulimit -l unlimited"


class Job:
    """Its tasks print lines of JSON, which arrive here with the time that they did."""

    def __init__(self, lab, process, stop_file):
        self._lab, self._process, self._stop_file = lab, process, stop_file
        self._lines = queue.Queue()
        self.events, self.other_output = [], []
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        for line in self._process.stdout:
            self._lines.put((time.monotonic(), line))
        self._lines.put((0, None))

    def wait_for(self, key, count=1):
        while len(found := [event for event in self.events if key in event]) < count:
            at, line = self._lines.get(timeout=90)
            assert line is not None, f"the job ended without {key!r}:\n{''.join(self.other_output)}"
            if line.startswith("{"):
                self.events.append(json.loads(line) | {"at": at})
            else:
                self.other_output.append(line)
        return found

    @property
    def id(self):
        return self.wait_for("job")[0]["job"]

    def stop(self):
        self._stop_file.touch()

    def wait(self):
        """Until the exporters have seen it end."""
        self._process.wait(timeout=300)
        for node in self._lab.nodes:
            wait_for(lambda node=node: not node.scrape().verdict(self.id), every=0.5)

    def verdict_becomes(self, verdict, nodes=None):
        """The time at which the last node said so."""
        for node in nodes or self._lab.nodes:
            wait_for(lambda node=node: node.scrape().verdict(self.id) == verdict, seconds=90, every=0.5)
        return time.monotonic()

    def report(self, node):
        return json.loads(node.attempt(f"ibexporter job {self.id} --json").stdout)


class Jobs(Processes):
    def __init__(self, lab):
        super().__init__()
        self._lab = lab

    def cancel_all(self):
        self._lab.n1.run("scancel --partition lab; while squeue -h | grep -q .; do sleep 0.5; done")

    def submit(self, command, setup="", nodes=2, user="user1", tasks=2):
        """Runs `command` as each task. `{stop}` in it becomes a file that `Job.stop` makes."""
        stop_file = self._lab.share / f"stop-{uuid.uuid4().hex}"
        command = command.replace("{stop}", f"/lab/{stop_file.name}")
        announce = """echo "{\\"job\\": \\"$SLURM_JOB_ID\\"}\""""
        task = f"bash -c {shlex.quote(f'{announce}; exec {command}')}"
        # sid's Slurm has no working PMIx plugin, so only the perftest cases run there.
        launch = f"srun {'--mpi=none' if SUITE == 'sid' else ''} -N{nodes} -n{tasks} {task}"
        ssh = self._lab.n1.ssh(f"{setup}\n{launch}", user)
        process = self.start(ssh, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return Job(self._lab, process, stop_file)

    def mpi(self, setup="", arguments="", **options):
        return self.submit(
            f"python3 /lab/exchange.py --seconds 280 --until {{stop}} {arguments}", setup, **options
        )


def settled(node):
    """A scrape in which no bytes are still waiting for an owner."""
    time.sleep(2)
    return wait_for(
        lambda: (m := node.scrape()) and not m.find("ib_pending_transmitted_bytes") and m, every=1
    )


def error(measured, truth):
    return measured / truth - 1


def run_reports(lab, script, user="user1"):
    """The script's result, and the reports of its `{run}`. They go to files, because srun mixes long lines."""
    output = f"/tmp/reports-{uuid.uuid4().hex}"
    result = lab.n1.attempt(script.replace("{run}", f"ibexporter run --json --output {output}"), user)
    lines = "".join(lab.run_everywhere(f"cat {output} || true")).splitlines()
    return result, [json.loads(line) for line in lines]
