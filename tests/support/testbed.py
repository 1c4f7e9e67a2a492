"""The fast test bed: a made-up sysfs, with real processes and sockets in network namespaces of its own.

n1: the daemon and the jobs      far side: n2 and storage
eth0  192.0.2.1, 2001:db8::1     .2 and ::2 are named n2, .9 is named storage, .3 is named fast.n2.net
ib0   198.51.100.1               .2 and .9 have no names; ib0 is the first adapter's interface
eth1  203.0.113.1                .2 has no name
"""

import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import yaml

from tests.support.daemon import COMMAND, Daemon
from tests.support.processes import Processes
from tests.support.scrape import OPENMETRICS, Metrics
from tests.support.tree import Tree, write
from tests.support.waiting import wait_for

RANK = Path(__file__).with_name("rank.py")
N2, N2_FAST, N2_V6, STORAGE = "192.0.2.2", "192.0.2.3", "2001:db8::2", "192.0.2.9"
N2_FABRIC, STORAGE_FABRIC, N2_UNNAMED = "198.51.100.2", "198.51.100.9", "203.0.113.2"
TWO_NODES = {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
ONE_NODE = {"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_NUM_NODES": "1"}
MPI = ("ompi/libmpi.so.40",)
NCCL = ("torch/libtorch_cpu.so", "torch/libnccl.so.2", "shm/nccl-a1b2c3")

HOSTS = (
    f"127.0.0.1 localhost\n192.0.2.1 n1\n{N2} n2.lab\n{N2_V6} n2\n{N2_FAST} fast.n2.net\n{STORAGE} storage\n"
)
SETUP = """set -e
mount -t tmpfs none /run; mount --bind "$1/hosts" /etc/hosts; mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
ip netns add far; ip link set lo up; ip -n far link set lo up
link() {
    ip link add $1 type veth peer name $1 netns far; ip link set $1 up; ip -n far link set $1 up
    ip address add $2.1/24 dev $1
    for last in 2 3 9; do ip -n far address add $2.$last/24 dev $1; done
}
link eth0 192.0.2; link ib0 198.51.100; link eth1 203.0.113
ip address add 2001:db8::1/64 dev eth0 nodad; ip -n far address add 2001:db8::2/64 dev eth0 nodad
echo ready; read line
"""
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
FETCH = """
import sys, urllib.request
for url in sys.stdin:
    body = urllib.request.urlopen(urllib.request.Request(url.strip(), headers={"Accept": sys.argv[1]})).read()
    sys.stdout.write(body.decode()); sys.stdout.flush()
"""


class Rank:
    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def go(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def counted(self):
        return json.loads(self.process.stdout.readline())


def library_files(directory, names):
    write(directory, {name: b"\0" for name in names if not (directory / name).exists()})
    return [str(directory / name) for name in names]


def start_rank(processes, directory, maps=(), environment=None, prefix=(), **plan):
    plan["maps"] = library_files(directory, maps)
    command = [*prefix, sys.executable, "-IS", RANK, json.dumps(plan)]
    environment = {"PATH": SEARCH_PATH, **(environment or {})}
    return Rank(processes.start(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE))


class Bed(Processes):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.tree = Tree(directory / "node")
        self.socket = "/run/ibexporter.sock"  # in the bed's own /run
        self._stopping = threading.Event()
        self._busy_ports = []

    def __enter__(self):
        if not all(shutil.which(tool, path=SEARCH_PATH) for tool in ("unshare", "nsenter", "ip")):
            pytest.skip("needs unshare, nsenter and ip")
        write(self.directory, {"hosts": HOSTS, "nsswitch.conf": "hosts: files"})
        command = ["unshare", "-Urnm", "sh", "-c", SETUP, "sh", self.directory]
        holder = self.start(command, env={"PATH": SEARCH_PATH}, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if holder.stdout.readline() != "ready\n":
            self.close()
            pytest.skip("needs user namespaces")
        self.inside = (
            "nsenter",
            "--preserve-credentials",
            "-U",
            "-m",
            "-n",
            f"--wd={os.getcwd()}",
            "-t",
            str(holder.pid),
        )
        self.far = (*self.inside, "nsenter", "--net=/run/netns/far")
        for side in (self.inside, self.far):
            start_rank(self, self.directory, prefix=side, serve=True)
        command = [*self.inside, sys.executable, "-IS", "-c", FETCH, OPENMETRICS]
        self._fetcher = self.start(
            command, env={"PATH": SEARCH_PATH}, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        mover = threading.Thread(target=self._move_ports)
        mover.start()
        self.callback(mover.join)
        self.callback(self._stopping.set)
        return self

    def start_daemon(self, *arguments, prefix=(), **config):
        (self.directory / "config.yml").write_text(yaml.safe_dump(config))
        flags = (
            "--path.sysfs",
            self.tree.sys,
            "--config.file",
            self.directory / "config.yml",
            "--path.socket",
            self.socket,
        )
        self.daemon = Daemon(self, *flags, *arguments, command=(*self.inside, *prefix, *COMMAND))
        return self.daemon

    def rank(self, *flows, maps=MPI, environment=TWO_NODES, holds=None, prefix=(), **plan):
        if holds:
            plan["opens"] = library_files(self.directory, [f"dev/infiniband/{holds.uverbs}"])
        return start_rank(
            self, self.directory, maps, environment, (*self.inside, *prefix), flows=flows, **plan
        )

    def job(self, job_id, *flows, **options):
        """A Slurm job of one rank, whose flows start once the daemon has seen it."""
        rank = self.rank(*flows, **options)
        self.tree.slurm_job(job_id, rank.pid)
        wait_for(lambda: self.scrape().verdict(job_id), every=0.3)
        rank.go()
        return rank

    def keep_busy(self, port, step=None):
        self._busy_ports.append(step or (lambda: port.move(20_000_000)))

    def _move_ports(self):
        while not self._stopping.wait(0.1):
            for step in list(self._busy_ports):
                step()

    def scrape(self):
        self._fetcher.stdin.write(f"{self.daemon.url}/metrics\n")
        self._fetcher.stdin.flush()
        lines = [""]
        while lines[-1] != "# EOF\n":
            lines.append(self._fetcher.stdout.readline())
            assert lines[-1], f"the daemon does not answer:\n{self.daemon.log}"
        return Metrics("".join(lines))

    def verdict_becomes(self, job_id, verdict):
        return wait_for(lambda: (metrics := self.scrape()).verdict(job_id) == verdict and metrics, every=0.3)

    def tcp_bytes(self, job_id, direction="transmitted", **labels):
        return self.scrape().total(f"ib_job_tcp_{direction}_bytes_total", job_id=str(job_id), **labels)
