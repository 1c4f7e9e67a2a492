"""Ports alone, beside node_exporter in the same run."""

import contextlib
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks import peer
from tests.benchmarks.harness import (
    AS_A_SERVICE,
    Client,
    Meter,
    ReadCounter,
    add_ports,
    add_services,
    megabytes,
    move,
    percentile,
    repeating,
    row,
)
from tests.support.daemon import COMMAND, Daemon
from tests.support.monitoring import free_port
from tests.support.processes import Processes
from tests.support.scrape import answers, fetch
from tests.support.tree import Tree
from tests.support.waiting import wait_for

SIZES = (1, 9, 128)
EVERY_SECOND = "sampling: {counters_seconds: 1, quiet_counters_seconds: 1}"


@contextlib.contextmanager
def both(directory, ports, config=""):
    """Yields a client and the PID of each, ours first. Each has a tree of its own, with the same counters."""
    trees = [Tree(directory / name) for name in ("ours", "peer")]
    all_ports = [port for tree in trees for port in add_ports(tree, ports)]
    add_services(trees[0])
    (directory / "config.yml").write_text(config)
    with Processes() as processes, repeating(lambda: move(all_ports), every=0.9):
        flags = (
            "--path.sysfs",
            trees[0].sys,
            *(("--config.file", directory / "config.yml") if config else ()),
        )
        ours = Daemon(processes, *flags, command=(*AS_A_SERVICE, *COMMAND))
        port = free_port()
        other = processes.start(peer.command(trees[1], port), stderr=subprocess.DEVNULL)
        url = f"http://127.0.0.1:{port}/metrics"
        wait_for(lambda: answers(url))
        assert fetch(url).read().count(b"\nnode_infiniband_port_data_received") == ports
        yield [Client(ours.port), Client(port)], [ours.process.pid, other.pid]


def comparison(label, ours, theirs, unit="ms", scale=1000):
    return label, f"{ours * scale:.3g} {unit}", f"{theirs * scale:.3g} {unit}", f"{theirs / ours:.2f}x"


def _scraped(directory, ports, config, every, settling, seconds):
    """What each costs, its memory, and its median scrape."""
    with both(directory, ports, config) as (clients, pids):
        times = []
        with repeating(lambda: times.append([client.seconds() for client in clients]), every):
            time.sleep(settling)
            meters, unsettled = [Meter(pid) for pid in pids], len(times)
            time.sleep(seconds)
            costs = [meter.read() for meter in meters]
        medians = [percentile(column, 0.5) for column in zip(*times[unsettled:], strict=True)]
        return costs, [megabytes(pid) for pid in pids], medians


def _at_defaults(directory):
    costs, memory, medians = _scraped(directory, 9, "", every=15, settling=20, seconds=120)
    return [
        comparison("defaults, 9 ports: CPU", *(cost.share for cost in costs), "% of a core", 100),
        comparison("defaults, 9 ports: wake-ups", *(cost.wake_ups for cost in costs), "a second", 1),
        comparison("defaults, 9 ports: memory", *memory, "MB", 1),
        comparison("defaults, 9 ports: scrape", *medians),
    ]


def defaults(directory):
    for cells in _at_defaults(directory):
        row(*cells)


def freshness(directory):
    """Every counter is read, and scraped, each second."""
    for ports in SIZES:
        costs, _, medians = _scraped(
            directory / str(ports), ports, EVERY_SECOND, every=1, settling=5.5, seconds=30
        )
        row(
            *comparison(
                f"equal freshness, {ports} ports: CPU", *(cost.share for cost in costs), "ms a second"
            )
        )
        row(*comparison(f"equal freshness, {ports} ports: first scrape after a refresh", *medians))


def main_table(directory):
    """To save time, the pair at their defaults runs while the others take their turns."""
    peer.command(Tree(directory), 0)
    row("Work", "ibexporter", "node_exporter", "Ratio")
    with ThreadPoolExecutor() as background:
        at_defaults = background.submit(_at_defaults, directory / "defaults")
        freshness(directory)
        for cells in at_defaults.result():
            row(*cells)


def scrapes(directory):
    """Those that follow one another at once, and those that come when none is expected."""
    for ports in SIZES:
        with both(directory / str(ports), ports) as (clients, _):
            time.sleep(5)
            times = [(time.sleep(pause), [c.seconds() for c in clients])[1] for pause in (6, 4.5, 3) * 2]
            medians = (percentile(column, 0.5) for column in zip(*times[1:], strict=True))
            row(*comparison(f"{ports} ports, unexpected", *medians))
            repeated = [[client.seconds() for _ in range(2000 // ports + 100)] for client in clients]
            for share in (0.5, 0.99):
                slowest = (percentile(times, share) for times in repeated)
                row(*comparison(f"{ports} ports, repeated, p{share * 100:.0f}", *slowest))


def reads(directory):
    with both(directory, 9) as (clients, _), repeating(lambda: [c.seconds() for c in clients], every=15):
        time.sleep(65)
        counters = [ReadCounter(Tree(directory / name)) for name in ("ours", "peer")]
        time.sleep(120)
        row(
            *comparison("9 busy ports, reads a minute for each", *(c.read() / 2 / 9 for c in counters), "", 1)
        )
