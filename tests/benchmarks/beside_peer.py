"""Beside node_exporter, with only its infiniband collector on, in the same run."""

import contextlib
import ctypes
import os
import struct
import subprocess
import time
from functools import cache

from tests.benchmarks.harness import (
    Client,
    add_ports,
    cpu_seconds,
    megabytes,
    move,
    percentile,
    repeating,
    row,
)
from tests.lab import image
from tests.support import daemon
from tests.support.building import output
from tests.support.daemon import Daemon
from tests.support.monitoring import free_port
from tests.support.processes import Processes
from tests.support.scrape import answers, fetch
from tests.support.tree import Tree
from tests.support.waiting import wait_for

SIZES = (1, 9, 128)
EVERY_SECOND = "sampling: {counters_seconds: 1, quiet_counters_seconds: 1}"
IN_ACCESS = 1


@cache
def peer_command():
    """The installed one or, with PEER=sid, the newest that Debian has."""
    command = ["prometheus-node-exporter"]
    if os.environ.get("PEER") == "sid":
        root = image.CACHE / "node-exporter"
        if not root.exists():
            sources, options = image.mirror_arguments("sid")
            output(
                "mmdebstrap",
                "--quiet",
                "--variant=extract",
                *options,
                f"--include={command[0]}",
                "sid",
                root,
                *sources,
            )
        libraries = next(root.glob("usr/lib/*-linux-gnu"))
        command = [
            next(libraries.glob("ld-linux*")),
            "--library-path",
            libraries,
            root / "usr/bin" / command[0],
        ]
    print(output(*command, "--version", stderr=subprocess.STDOUT).partition(" (")[0])
    return command


@contextlib.contextmanager
def both(directory, ports, config=""):
    """Yields the port and PID of each, ours first. Each has a tree of its own, with the same counters."""
    trees = [Tree(directory / f"{name}{ports}") for name in ("ours", "peer")]
    all_ports = [port for tree in trees for port in add_ports(tree, ports)]
    (directory / "config.yml").write_text(config)
    with Processes() as processes, repeating(lambda: move(all_ports), every=0.9):
        ours = Daemon(processes, *daemon.on(trees[0]), "--config.file", directory / "config.yml")
        port = free_port()
        flags = ("--collector.disable-defaults", "--collector.infiniband", "--web.disable-exporter-metrics")
        place = (f"--path.sysfs={trees[1].sys}", f"--web.listen-address=127.0.0.1:{port}")
        peer = processes.start([*peer_command(), *flags, *place], stderr=subprocess.DEVNULL)
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/metrics"))
        assert (
            fetch(f"http://127.0.0.1:{port}/metrics").read().count(b"\nnode_infiniband_port_data_received")
            == ports
        )
        time.sleep(3)
        yield (ours.port, ours.process.pid), (port, peer.pid)


def compare(label, ours, peer, unit="ms", scale=1000):
    row(label, f"{ours * scale:.3g} {unit}", f"{peer * scale:.3g} {unit}", f"{peer / ours:.1f}x")


def scrapes(directory):
    for ports in SIZES:
        with both(directory, ports) as servers:
            clients = [Client(port) for port, _ in servers]
            # Each follows a pause, in which the counters have moved and ours has refreshed them.
            first = [[(time.sleep(0.67), client.seconds())[1] for client in clients] for _ in range(16)]
            compare(
                f"{ports} ports, first after a refresh",
                *(percentile(times, 0.5) for times in zip(*first[1:], strict=True)),
            )
            rounds = [
                [[client.seconds() for _ in range(400 // ports + 40)] for client in clients] for _ in range(5)
            ]
            repeated = [
                [seconds for batch in batches for seconds in batch[1:]]
                for batches in zip(*rounds, strict=True)
            ]
            for share in (0.5, 0.99):
                compare(
                    f"{ports} ports, repeated, p{share * 100:.0f}",
                    *(percentile(times, share) for times in repeated),
                )


def early(directory):
    """A scraper that comes before ours expects it has to wait for the encoding."""
    for ports in SIZES:
        with both(directory, ports) as servers:
            clients = [Client(port) for port, _ in servers]
            times = []
            for pause in (4, 1.1) * 6:
                time.sleep(pause)
                times.append([client.seconds() for client in clients])
            medians = (percentile(column, 0.5) for column in zip(*times[3::2], strict=True))
            compare(f"{ports} ports, an early scrape", *medians)


def cpu(directory, seconds=20):
    for ports in SIZES:
        with both(directory, ports, EVERY_SECOND) as servers:
            clients = [Client(port) for port, _ in servers]
            with repeating(lambda clients=clients: [client.seconds() for client in clients], every=1):
                time.sleep(3)
                before = [cpu_seconds(pid) for _, pid in servers]
                time.sleep(seconds)
                used = [
                    (cpu_seconds(pid) - start) / seconds
                    for (_, pid), start in zip(servers, before, strict=True)
                ]
            compare(f"{ports} ports, CPU for each refresh and scrape", *used)
            compare(f"{ports} ports, memory", *(megabytes(pid) for _, pid in servers), "MB", 1)


def reads(directory, minutes=2):
    """Counted by inotify, under `ports/`, where each read reaches the driver."""
    libc = ctypes.CDLL(None)
    with both(directory, 9) as servers:
        clients = [Client(port) for port, _ in servers]
        time.sleep(60)
        watches, counts = [libc.inotify_init1(os.O_NONBLOCK) for _ in servers], [0, 0]
        for watch, name in zip(watches, ("ours9", "peer9"), strict=True):
            for pattern in ("", "counters", "hw_counters", "pkeys"):
                for path in directory.glob(f"{name}/sys/class/infiniband/*/ports/1/{pattern}"):
                    libc.inotify_add_watch(watch, bytes(path), IN_ACCESS)
        for _ in range(4 * minutes):
            for client in clients:
                client.seconds()
            time.sleep(15)
            for side, watch in enumerate(watches):
                events, offset = os.read(watch, 1 << 22), 0
                while offset < len(events):
                    _, mask, _, length = struct.unpack_from("iIII", events, offset)
                    counts[side] += mask == IN_ACCESS  # not of a directory
                    offset += 16 + length
        compare("9 busy ports, reads a minute for each", *(count / minutes / 9 for count in counts), "", 1)
