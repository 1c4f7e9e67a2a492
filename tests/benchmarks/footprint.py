"""What the defaults cost on a busy node, and how long the commands take."""

import subprocess
import sys
import time
from pathlib import Path

from tests.benchmarks.harness import add_ports, cpu_seconds, megabytes, move, percentile, repeating, row
from tests.support import daemon
from tests.support import testbed as net
from tests.support.building import PROJECT
from tests.support.daemon import COMMAND, Daemon
from tests.support.processes import Processes
from tests.support.testbed import Bed, library_files
from tests.support.tree import SLURM_SCOPE, Tree
from tests.support.waiting import wait_for

RANKS = Path(__file__).with_name("ranks.py")
SETTLING_SECONDS, MEASURED_SECONDS = 45, 60
# As the units set it.
AS_A_SERVICE = ("env", "MALLOC_ARENA_MAX=1", "SSL_CERT_FILE=/dev/null")

WITH_QUEUE_PAIRS = """
import sys
from ibexporter.cli.main import main
from tests.support.queue_pairs import on_every_device
on_every_device([int(pid) for pid in sys.argv[1].split(",")])
sys.exit(main(sys.argv[5:]))  # after the owners and "python -m ibexporter"
"""
SCRAPER = """
import sys, time
from tests.benchmarks.harness import Client
client = Client(int(sys.argv[1]))
while True:
    client.seconds()
    time.sleep(15)
"""
PROBE = """
import sys, time
from tests.benchmarks.harness import Client
client = Client(int(sys.argv[1]), path="/-/healthy")
print(max((time.sleep(0.005), client.seconds())[1] for _ in range(4000)))
"""


def start_jobs(bed, ports, jobs):
    """32 ranks and 250 sockets each. Returns a PID of each job."""
    options = {"stdout": subprocess.PIPE, "env": {"PATH": net.SEARCH_PATH, **net.TWO_NODES}}
    for _ in range(1 + jobs // 4):
        bed.start([*bed.far, sys.executable, "-IS", RANKS, "far"], **options).stdout.readline()
    firsts = []
    for job in range(jobs):
        files = library_files(bed.directory, [*net.MPI, f"dev/infiniband/{ports[job].uverbs}"])
        parent = bed.start([*bed.inside, sys.executable, "-IS", RANKS, net.N2, 32, 250, *files], **options)
        pids = [int(parent.stdout.readline()) for _ in range(32)]
        for task, pid in enumerate(pids):
            bed.tree.cgroup(f"{SLURM_SCOPE}/job_{job}/step_0/user/task_{task}", pid)
        firsts.append(pids[0])
    return firsts


def measure(directory, ports, jobs, queue_pairs):
    directory.mkdir()
    with Bed(directory) as bed:
        busy = add_ports(bed.tree, ports)
        bed.enter_context(repeating(lambda: move(busy), every=0.9))
        firsts = start_jobs(bed, busy, jobs)
        flags, helpers, prefix = ("--path.inspector", "/run/inspector.sock"), [], AS_A_SERVICE
        if jobs:
            helpers = [bed.start([*bed.inside, *AS_A_SERVICE, *COMMAND, "inspector", *flags]).pid]
        if queue_pairs:
            # Two jobs share every port, so that all of the budget is wanted.
            owners = ",".join(str(firsts[n % 2]) for n in range(-(-queue_pairs // ports)))
            prefix += (sys.executable, "-c", WITH_QUEUE_PAIRS, owners)
        running = bed.start_daemon(*flags, prefix=prefix)
        wait_for(
            lambda: len(bed.scrape().find("ib_job_tcp_transmitted_bytes_total", peer="job")) == jobs,
            180,
            every=2,
        )
        bed.start([*bed.inside, sys.executable, "-c", SCRAPER, running.port], cwd=PROJECT)
        pids = [running.process.pid, *helpers]
        time.sleep(SETTLING_SECONDS)
        before = sum(map(cpu_seconds, pids))
        time.sleep(MEASURED_SECONDS)
        share = (sum(map(cpu_seconds, pids)) - before) / MEASURED_SECONDS
        memory = sum(map(megabytes, pids))
        stall = float(
            subprocess.check_output(
                [*bed.inside, sys.executable, "-c", PROBE, str(running.port)], cwd=PROJECT
            )
        )
        load = (
            f"{ports} ports, {jobs} jobs, {32 * jobs} ranks, {250 * jobs} sockets, {queue_pairs} queue pairs"
        )
        row(load, f"{share:.2%} of a core", f"{memory:.0f} MB", f"longest wait {stall * 1000:.0f} ms")


def footprint(directory):
    for number, load in enumerate(((9, 0, 0), (9, 4, 0), (90, 40, 10_000))):
        measure(directory / str(number), *load)


def commands(directory):
    def timed(label, action):
        seconds = []
        for _ in range(9):
            began = time.perf_counter()
            action()
            seconds.append(time.perf_counter() - began)
        row(label, f"{percentile(seconds, 0.5):.2f} s")

    def start_and_scrape():
        with Processes() as processes:
            Daemon(processes, *daemon.on(tree)).scrape()

    tree = Tree(directory)
    tree.slurm_job(1, tree.process(10, holds=add_ports(tree, 9)))
    with Processes() as processes:
        place = (*daemon.on(tree), "--path.socket", directory / "socket")
        Daemon(processes, *place)
        for command in (("job", 1), ("doctor",), ("top",)):
            timed(command[0], lambda command=command: daemon.run(*command, *place))
    timed("start to first scrape", start_and_scrape)
    timed("--help", lambda: daemon.run("--help"))
