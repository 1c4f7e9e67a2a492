"""Counts RoCE packets on the lab's fabric, which gives each job's bytes as its port counts them."""

import json
import socket
import struct
import threading
from collections import Counter

EVERY_PROTOCOL, SO_RCVBUFFORCE, SOL_PACKET, PACKET_STATISTICS = 3, 33, 263, 6
ROCE_PORT = 4791
# Of Ethernet, IPv4, UDP and InfiniBand's transport header: type, length, destination, port, queue pair.
HEADERS = struct.Struct(">12xH2xH12x4s2xH8xI")


class Wire:
    def __init__(self, lab):
        self._lab = lab
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(EVERY_PROTOCOL))
        self._socket.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 1 << 29)
        self._socket.bind((f"{lab.n1.name}-fabric", 0))
        self._socket.settimeout(0.5)
        self._bytes, self._jobs = Counter(), {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._count, daemon=True)
        self._thread.start()

    def learn(self, jobs):
        """Which queue pairs are whose, while the jobs run."""
        for node in self._lab.nodes:
            ranks = {e["pid"]: job for job in jobs for e in job.wait_for("pid", 2) if e["node"] == node.name}
            for pair in json.loads(node.run("rdma -j resource show qp")):
                self._jobs[socket.inet_aton(node.fabric_address), pair["lqpn"]] = ranks.get(pair.get("pid"))

    def stop(self):
        self._stopping.set()
        self._thread.join()
        with self._socket:
            _, dropped = struct.unpack("II", self._socket.getsockopt(SOL_PACKET, PACKET_STATISTICS, 8))
        assert not dropped

    def received(self, node, job):
        address = socket.inet_aton(node.fabric_address)
        return sum(n for to, n in self._bytes.items() if to[0] == address and self._jobs.get(to) is job)

    def _count(self):
        while True:
            try:
                frame = self._socket.recv(HEADERS.size)
            except TimeoutError:
                if self._stopping.is_set():
                    return
                continue
            kind, length, destination, port, pair = HEADERS.unpack(frame.ljust(HEADERS.size))
            if (kind, port) == (0x800, ROCE_PORT):
                self._bytes[destination, pair & 0xFFFFFF] += length
