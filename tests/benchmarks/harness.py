"""Busy ports, a quick client, and what a process costs."""

import contextlib
import random
import re
import socket
import threading
import time
from pathlib import Path

from tests.support.tree import MLX5_HARDWARE, Tree

# What Prometheus 2.42 sends.
HEADERS = (
    "Accept: application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    "text/plain;version=0.0.4;q=0.5,*/*;q=0.1\r\nAccept-Encoding: gzip\r\nUser-Agent: Prometheus/2.42.0\r\n"
    "X-Prometheus-Scrape-Timeout-Seconds: 10"
)
MOVING = ("port_xmit_packets", "port_rcv_packets", "unicast_xmit_packets", "unicast_rcv_packets")


def add_ports(tree: Tree, count):
    """ConnectX-7 ports, with the same 46 counter files as the real ones."""
    ports = [tree.device(f"mlx5_{n}", hardware=MLX5_HARDWARE, pci=f"0000:{n:02x}:00.0") for n in range(count)]
    for port in ports:
        port.sent, port.received = random.randrange(10**14, 10**15) * 4, random.randrange(10**14, 10**15) * 4
    return ports


@contextlib.contextmanager
def repeating(step, every):
    stopping = threading.Event()

    def run():
        while not stopping.wait(every):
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


def cpu_seconds(pid):
    """From the process's CPU clock, which is exact to the nanosecond and covers every thread."""
    return time.clock_gettime(~pid << 3 | 2)


def megabytes(pid, field="VmRSS"):
    text = Path(f"/proc/{pid}/{'smaps_rollup' if field == 'Pss' else 'status'}").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", text)[1]) * 1024 / 1e6


def percentile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
