"""Busy ports, a quick client, and what a process costs."""

import contextlib
import ctypes
import os
import random
import re
import socket
import struct
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.tree import MLX5_HARDWARE, SLURM_SCOPE, Tree

# What Prometheus 2.42 sends.
HEADERS = (
    "Accept: application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    "text/plain;version=0.0.4;q=0.5,*/*;q=0.1\r\nAccept-Encoding: gzip\r\nUser-Agent: Prometheus/2.42.0\r\n"
    "X-Prometheus-Scrape-Timeout-Seconds: 10"
)
# As the units set it.
AS_A_SERVICE = ("env", "MALLOC_ARENA_MAX=1", "SSL_CERT_FILE=/dev/null")
IN_ACCESS = 1
MOVING = ("port_xmit_packets", "port_rcv_packets", "unicast_xmit_packets", "unicast_rcv_packets")


def add_ports(tree: Tree, count):
    """ConnectX-7 ports, with the same 46 counter files as the real ones."""
    ports = [tree.device(f"mlx5_{n}", hardware=MLX5_HARDWARE, pci=f"0000:{n:02x}:00.0") for n in range(count)]
    for port in ports:
        port.sent, port.received = random.randrange(10**14, 10**15) * 4, random.randrange(10**14, 10**15) * 4
    return ports


def add_services(tree: Tree):
    """The cgroups of a Slurm node with no job."""
    for path in (*(f"system.slice/{n}.service" for n in range(60)), "user.slice", f"{SLURM_SCOPE}/system"):
        tree.cgroup(path)


@contextlib.contextmanager
def repeating(step, every):
    """On a steady beat, as Prometheus scrapes."""
    stopping, began = threading.Event(), time.monotonic()

    def run():
        while not stopping.wait(every - (time.monotonic() - began) % every):
            step()

    step()
    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def move(ports):
    for port in ports:
        port.move(random.randrange(10**9, 4 * 10**9) * 4)
        port.counters(**dict.fromkeys(MOVING, port.sent // 4100), port_xmit_wait=port.sent // 10**6 % 2**31)
        port.hardware(rx_write_requests=port.sent // 10**6 % 2**32, rx_read_requests=port.sent // 10**7)


class Client:
    """Keeps its connection, as Prometheus does, and adds as little time of its own as it can."""

    def __init__(self, port, source="127.0.0.1", path="/metrics"):
        self._socket = socket.create_connection(("127.0.0.1", port), source_address=(source, 0))
        self._request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n{HEADERS}\r\n\r\n".encode()

    def seconds(self):
        began = time.perf_counter()
        self._socket.sendall(self._request)
        data = self._socket.recv(1 << 20)
        start = data.index(b"\r\n\r\n") + 4
        length = re.search(rb"Content-Length: (\d+)", data[:start])
        while len(data) < start + int(length[1]) if length else not data.endswith(b"\r\n0\r\n\r\n"):
            data += self._socket.recv(1 << 20)
        assert data.startswith(b"HTTP/1.1 200")
        return time.perf_counter() - began


class Cost(NamedTuple):
    share: float  # of one core
    wake_ups: float  # a second


class Meter:
    """What some processes cost from now on, with all their threads."""

    def __init__(self, *pids):
        self._pids = pids
        self._began, self._cpu, self._sleeps = time.monotonic(), self._cpu_seconds(), self._sleeps_by_thread()

    def read(self):
        seconds = time.monotonic() - self._began
        sleeps = sum(n - self._sleeps.get(thread, 0) for thread, n in self._sleeps_by_thread().items())
        return Cost((self._cpu_seconds() - self._cpu) / seconds, sleeps / seconds)

    def _cpu_seconds(self):
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in self._pids)  # exact to the nanosecond

    def _sleeps_by_thread(self):
        sleeps = {}
        for path in (path for pid in self._pids for path in Path(f"/proc/{pid}/task").iterdir()):
            with contextlib.suppress(OSError):
                sleeps[path] = _field(path / "status", "voluntary_ctxt_switches")
        return sleeps


class ReadCounter:
    """Counts, by inotify, the reads under `ports/`. On hardware each can cost a firmware command."""

    def __init__(self, tree):
        libc = ctypes.CDLL(None)
        self._watch, self._count = libc.inotify_init1(os.O_NONBLOCK), 0
        for name in ("", "counters", "hw_counters", "pkeys"):
            for path in tree.sys.glob(f"class/infiniband/*/ports/1/{name}"):
                libc.inotify_add_watch(self._watch, bytes(path), IN_ACCESS)
        self._draining = contextlib.ExitStack()
        self._draining.enter_context(repeating(self._drain, every=2))

    def read(self):
        self._draining.close()
        self._drain()
        os.close(self._watch)
        return self._count

    def _drain(self):
        with contextlib.suppress(BlockingIOError):
            events, offset = os.read(self._watch, 1 << 22), 0
            while offset < len(events):
                _, mask, _, length = struct.unpack_from("iIII", events, offset)
                self._count += mask == IN_ACCESS  # not of a directory
                offset += 16 + length


def _field(path, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(path).read_text(), re.MULTILINE)[1])


def megabytes(pid):
    """Resident."""
    return _field(f"/proc/{pid}/status", "VmRSS") * 1024 / 1e6


def shared_once(pids):
    """The same for several processes, with the pages of a file that they all map counted once."""
    files, total = {}, 0
    for pid in pids:
        for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text()):
            resident, own = (
                int(re.search(rf"\n{name}:\s+(\d+)", mapping)[1]) for name in ("Rss", "Anonymous")
            )
            part = tuple(mapping.split()[1:5])
            files[part], total = max(files.get(part, 0), resident - own), total + own
    return (total + sum(files.values())) * 1024 / 1e6


def percentile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
