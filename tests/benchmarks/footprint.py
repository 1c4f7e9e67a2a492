"""What the defaults cost on a node with jobs, the inspector included, and what a job feels of that."""

import contextlib
import json
import os
import struct
import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks import peer
from tests.benchmarks.harness import (
    AS_A_SERVICE,
    Meter,
    ReadCounter,
    add_ports,
    add_services,
    megabytes,
    move,
    repeating,
    row,
    shared_once,
)
from tests.support import testbed as net
from tests.support.building import PROJECT
from tests.support.daemon import COMMAND
from tests.support.rank import SERVER_PORTS
from tests.support.testbed import Bed, library_files
from tests.support.tree import SLURM_SCOPE, Tree
from tests.support.waiting import wait_for

HERE = Path(__file__).parent
# A minute holds one of everything that the daemon does with jobs on the node, but for describing the devices.
SETTLING_SECONDS, MEASURED_SECONDS = 65, 60
LUSTRE = ("ko2iblnd", 64)
PEER_PORT = 9100  # in the bed's own network
SCRAPER = """
import sys, time
from tests.benchmarks.harness import Client, repeating
clients = [Client(int(port)) for port in sys.argv[1:]]
with repeating(lambda: [client.seconds() for client in clients], every=15):
    time.sleep(3600)
"""
# Fixed work, in steps of a few microseconds. What it takes beyond its own CPU time is what others took from it.
LOOP = """
import sys, time
began, own = time.perf_counter(), time.thread_time()
last, longest = began, 0
for _ in range(int(sys.argv[1])):
    sum(range(200))
    now = time.perf_counter()
    longest, last = max(longest, now - last), now
print((last - began) / (time.thread_time() - own) - 1, longest, last - began)
"""


class Node(Bed):
    """Busy ports, with the daemon, its inspector and the peer."""

    def add_ports(self, count):
        self.ports = add_ports(self.tree, count)
        self.users = {port: [] for port in self.ports}
        add_services(self.tree)
        self.enter_context(repeating(lambda: move(self.ports), every=0.9))

    def start_ranks(self, **plan):
        """Returns their parent, which passes its input on to them, and their PIDs."""
        plan |= {"host": net.N2, "library": library_files(self.directory, net.MPI)[0]}
        parent = self.start(
            [*self.inside, sys.executable, "-IS", HERE / "ranks.py", json.dumps(plan)],
            env={"PATH": net.SEARCH_PATH, **net.TWO_NODES},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        return parent, [int(parent.stdout.readline()) for _ in range(plan["ranks"])]

    def schedule(self, job, pids):
        """All at once, as it takes too long to write so many cgroups one by one."""
        for task, pid in enumerate(pids):
            self.tree.cgroup(f"../staged/step_0/user/task_{task}", pid)
        (self.tree.cgroups.parent / "staged").rename(self.tree.cgroups / SLURM_SCOPE / f"job_{job}")

    def add_jobs(self, count, queue_pairs, per_port):
        """Each has 32 ranks and 250 sockets."""
        for _ in range(1 + count // 4):
            self.start(
                [*self.far, sys.executable, "-IS", HERE / "ranks.py"], stdout=subprocess.PIPE
            ).stdout.readline()
        for job in range(count):
            port = self.ports[job // per_port]
            (device,) = library_files(self.directory, [f"dev/infiniband/{port.uverbs}"])
            _, pids = self.start_ranks(ranks=32, sockets=250, device=device)
            self.schedule(job, pids)
            self.users[port].append((pids[0], queue_pairs // count or 32))
        for port in self.ports[: count // 4 * 4 // per_port : 4 // per_port] if queue_pairs else ():
            self.users[port].append(LUSTRE)

    def start_exporters(self):
        (self.directory / "queries").write_bytes(bytes(4))
        devices = {
            port.device_path.name: (str(port.path / "counters/port_xmit_packets"), users)
            for port, users in self.users.items()
        }
        plan = json.dumps({"devices": devices, "queries": str(self.directory / "queries")})
        flags = ("--path.inspector", "/run/inspector.sock")
        inspector = self.start([*self.inside, *AS_A_SERVICE, *COMMAND, "inspector", *flags])
        peers_tree = Tree(self.directory / "peer")
        add_ports(peers_tree, len(self.ports))
        other = self.start([*self.inside, *peer.command(peers_tree, PEER_PORT)], stderr=subprocess.DEVNULL)
        running = self.start_daemon(
            *flags, prefix=(*AS_A_SERVICE, sys.executable, "-m", "tests.benchmarks.firmware", plan)
        )
        self.ours, self.peers = [running.process.pid, inspector.pid], [other.pid]

    def keep_scraping(self):
        self.start([*self.inside, sys.executable, "-c", SCRAPER, self.daemon.port, PEER_PORT], cwd=PROJECT)

    @property
    def queries(self):
        return struct.unpack("=I", (self.directory / "queries").read_bytes())[0]


@contextlib.contextmanager
def steady(directory, ports, jobs, queue_pairs=0, per_port=1):
    directory.mkdir()
    with Node(directory) as node:
        node.add_ports(ports)
        node.add_jobs(jobs, queue_pairs, per_port)
        node.start_exporters()
        sent = "ib_job_tcp_transmitted_bytes_total"
        wait_for(lambda: len(node.scrape().find(sent, peer="job")) == jobs, 180, every=2)
        node.keep_scraping()
        time.sleep(SETTLING_SECONDS)
        yield node


def _with_jobs(directory, times):
    row(
        "Load",
        "CPU",
        "Wake-ups a second",
        "Memory",
        "Firmware commands a minute",
        "node_exporter, ports alone",
    )
    loads = {
        "": (0, 1),
        f", {5000 * times} queue pairs and Lustre": (5000 * times, 1),
    }
    if times == 1:
        loads[", the same with all on one port"] = (5000, 4)
    for number, (label, load) in enumerate(loads.items()):
        with steady(directory / str(number), 9 * times, 4 * times, *load) as node:
            reads, queries = ReadCounter(node.tree), node.queries
            ours, theirs = Meter(*node.ours), Meter(*node.peers)
            time.sleep(MEASURED_SECONDS)
            cost, peer_cost, queries = ours.read(), theirs.read(), node.queries - queries
            memory = f"{sum(map(megabytes, node.ours)):.0f} MB, or {shared_once(node.ours):.0f} with shared pages once"
            assert len(node.scrape().labels("ib_job_port_info", "job_id")) == 4 * times
            row(
                f"{9 * times} ports, {4 * times} jobs, {128 * times} ranks, {1000 * times} sockets{label}",
                f"{cost.share:.2%}",
                f"{cost.wake_ups:.1f}",
                memory,
                f"{reads.read()} reads and {queries} queries",
                f"{peer_cost.share:.2%}",
            )


def jobs(directory):
    _with_jobs(directory, 1)


def _starting(directory, times):
    row("A job that falls back as it starts", "CPU in its first 30 s", "In its first minute", "Verdict after")
    loads = {
        f"{8 * times} ranks with 20,000 maps, 10,000 descriptors and 500 threads each": {
            "ranks": 8 * times,
            "maps": 20_000,
            "descriptors": 10_000,
            # Linux's default allows 32,768 tasks in all.
            "threads": min(500, 28_000 // (8 * times)),
        },
        f"{256 * times} ranks with 1,500 maps each": {"ranks": 256 * times, "maps": 1500},
    }
    for number, (label, plan) in enumerate(loads.items()):
        (directory / str(number)).mkdir()
        with Node(directory / str(number)) as node:
            node.add_ports(9)
            parent, pids = node.start_ranks(sockets=8, talks=SERVER_PORTS["sink"], **plan)
            node.start_exporters()
            time.sleep(5)
            node.schedule(1, pids)
            meter, began = Meter(*node.ours), time.monotonic()
            time.sleep(1.5)  # ranks connect a moment after they start
            print("!" * 8, file=parent.stdin, flush=True)
            talking = time.monotonic()
            wait_for(lambda node=node: node.scrape().verdict(1) == "tcp_fallback", 180, every=0.5)
            after = time.monotonic() - talking
            shares = [
                (time.sleep(max(0, began + s - time.monotonic())), meter.read().share)[1] for s in (30, 60)
            ]
            label = label.replace("500 threads", f"{plan.get('threads')} threads")
            row(label, *(f"{share:.1%}" for share in shares), f"{after:.1f} s")


def large_ranks(directory):
    _starting(directory, 1)


def ten_times(directory):
    for name, measure in (("jobs", _with_jobs), ("ranks", _starting)):
        (directory / name).mkdir()
        measure(directory / name, 10)


def _pin(pids, cores):
    for pid in pids:
        for thread in os.listdir(f"/proc/{pid}/task"):
            os.sched_setaffinity(int(thread), cores)


def _loop(core, steps):
    command = ["taskset", "-c", str(core), sys.executable, "-IS", "-c", LOOP, str(steps)]
    return tuple(map(float, subprocess.check_output(command).split()))


def felt(directory):
    """Everything else is kept off the loop's core."""
    everywhere = os.sched_getaffinity(0)
    core = max(everywhere)
    steps = int(10**6 * MEASURED_SECONDS / _loop(core, 10**6)[-1])
    row("On the loop's core", "Slower by", "Longest interruption", "Wake-ups a second")
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(_pin, [os.getpid()], everywhere)
        _pin([os.getpid()], everywhere - {core})
        for count in (0, 4):
            with steady(directory / str(count), 9, count) as node:
                beside = {f"ibexporter, {count} jobs": node.ours}
                for label, pids in (
                    beside if count else {"nothing": [], "node_exporter": node.peers} | beside
                ).items():
                    _pin(pids, {core})
                    meter = Meter(*pids)
                    slower, longest, _ = _loop(core, steps)
                    row(label, f"{slower:.2%}", f"{longest * 1000:.1f} ms", f"{meter.read().wake_ups:.1f}")
                    _pin(pids, everywhere - {core})
