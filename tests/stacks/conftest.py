import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import daemon
from tests.support.testbed import SEARCH_PATH, TWO_NODES, Bed
from tests.support.waiting import wait_for

# The stacks look for interfaces in sysfs. A fix may edit the site's file, so it gets a copy.
# They pick any address, so n2 keeps one on each network. On eth1, which has neither names nor an adapter,
# it would be a peer only in the runs where it happens to connect first.
SETUP = """
ip link delete eth1
for last in 3 9; do
    ip -n far address delete 192.0.2.$last/24 dev eth0; ip -n far address delete 198.51.100.$last/24 dev ib0
done
mount -t sysfs none /sys
mount -t tmpfs none /dev/shm
if [ -d /etc/openmpi ]; then cp -r /etc/openmpi /run; mount --bind /run/openmpi /etc/openmpi; fi
"""
UNSETTLED = (None, "idle", "unknown")
MESSAGE_BYTES = 1 << 18  # as in mpi_rank.py


def namespace(pid, kind):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/{kind}")


class Cluster:
    """Runs one job at a time on the two sides of a bed."""

    def __init__(self, bed, home):
        self.bed, self.home = bed, home
        self._ids = itertools.count(1)

    def _sharing(self, kind):
        """The processes in one of the bed's namespaces. Launchers detach theirs, so parents do not tell."""
        own = namespace(self.bed.daemon.process.pid, kind)
        assert own not in (None, namespace("self", kind))
        return {int(p.name) for p in Path("/proc").glob("[0-9]*") if namespace(p.name, kind) == own}

    def _bytes(self):
        """What n1 has sent to itself, and to others."""
        rows = Path(f"/proc/{self.bed.daemon.process.pid}/net/dev").read_text().splitlines()[2:]
        sent = {row.split()[0]: int(row.split()[9]) for row in rows}
        return sent.pop("lo:"), sum(sent.values())

    def _check_shared_memory(self):
        """While messages go to n2, those between n1's two ranks do not cross its loopback."""
        own, others = self._bytes()
        wait_for(lambda: self._bytes()[1] - others > 4 * MESSAGE_BYTES, seconds=60)
        assert self._bytes()[0] - own < MESSAGE_BYTES, "the ranks on one node talk over TCP"

    def run(self, *lines, on_shared_memory=False):
        """The report on a job script once it has a verdict."""
        job_id, others = next(self._ids), self._sharing("user")
        script = "\n".join(["hostname n1", *lines])
        print(f"job {job_id}:\n{script}", flush=True)
        launcher = self.bed.start(
            [*self.bed.inside, "unshare", "--uts", "bash", "-ec", f"cd\n{script}"],
            env={"PATH": SEARCH_PATH, "HOME": str(self.home), "TMPDIR": "/dev/shm", **TWO_NODES},
        )

        def has_verdict():
            self.bed.tree.slurm_job(job_id, *self._sharing("net") - others)
            assert launcher.poll() is None, "the job has ended"
            return self.bed.scrape().verdict(job_id) not in UNSETTLED

        try:
            wait_for(has_verdict, seconds=180, every=0.5)
            arguments = ("job", job_id, "--json", "--path.socket", self.bed.socket)
            report = json.loads(daemon.run(*arguments, prefix=self.bed.inside).stdout)
            print(report["verdict"], *report["causes"], sep="\n")
            if on_shared_memory:
                self._check_shared_memory()
            return report
        finally:
            wait_for(lambda: not self._end(self._sharing("user") - others))
            self.bed.tree.end_slurm_job(job_id)

    def _end(self, pids):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return [pid for pid in pids if namespace(pid, "net")]  # zombies have none


@pytest.fixture
def cluster(tmp_path):
    with Bed(tmp_path) as bed:
        subprocess.run([*bed.inside, "sh", "-ec", SETUP], env={"PATH": SEARCH_PATH}, check=True)
        port = bed.tree.device(netdev="ib0")
        # The stacks find no device file, so the daemon is shown the same: a node without ib_uverbs.
        shutil.rmtree(port.device_path / "device/infiniband_verbs")
        bed.start_daemon()
        (tmp_path / "home").mkdir()
        yield Cluster(bed, tmp_path / "home")
