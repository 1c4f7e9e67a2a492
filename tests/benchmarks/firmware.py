"""Runs the daemon with **simulated** RDMA netlink: `python -m tests.benchmarks.firmware PLAN ARGUMENTS...`.

Only the socket is replaced, so requests are built and replies parsed as on a real node. Making the replies is counted
as the daemon's CPU, in place of the kernel's work.
"""

import json
import mmap
import os
import struct
import sys

from ibexporter.cli.main import main
from ibexporter.kernel import mounts, netlink
from ibexporter.kernel import rdma_netlink as rdma
from ibexporter.sampler.ports import device
from tests.support.queue_pairs import attribute

# Of the queue pairs of each owner, this many move.
BUSY_PAIRS = 32
FIRST_PAIR = 100
U32 = struct.Struct("=I")


def fields(values):
    return b"".join(attribute(kind, value) for kind, value in values.items())


def table(kind, *rows):
    return attribute(kind | 0x8000, b"".join(attribute(kind + 1 | 0x8000, row) for row in rows))


class Adapter:
    def __init__(self, packets_file, owners):
        """`owners` has a PID, or a module's name, and a number of queue pairs for each."""
        self._packets_file, self._packets = os.open(packets_file, os.O_RDONLY), 0
        self._pairs, self._domains, self._connections = [], [], []
        for domain, (owner, count) in enumerate(owners, start=1):
            named = {rdma.KERNEL_NAME if isinstance(owner, str) else rdma.PID: owner, rdma.PDN: domain}
            self._domains.append(fields(named))
            for at in range(count):
                number = {rdma.PORT_INDEX: 1, rdma.QPN: FIRST_PAIR + len(self._pairs), 22: 7}
                state = {25: b"\0", rdma.QP_TYPE: b"\x02", rdma.QP_STATE: b"\x03"}
                share = (at < BUSY_PAIRS) / min(count, BUSY_PAIRS) / len(owners)
                self._pairs.append((fields(number | state | named), share))
                self._connections += [fields(number | named)] * isinstance(owner, str)
        counts = {"pd": len(owners), "cq": 1, "qp": len(self._pairs), "cm_id": 0, "mr": 1, "ctx": len(owners)}
        rows = (
            fields({rdma.SUMMARY_NAME: k, rdma.SUMMARY_COUNT: struct.pack("=Q", n)})
            for k, n in counts.items()
        )
        self._summary = table(rdma.SUMMARY, *rows)

    def pair(self, at):
        U32.pack_into(queries, 0, U32.unpack_from(queries)[0] + 1)
        known, share = self._pairs[at]
        sequence = int(self._packets * share) % (1 << 24)
        return known + struct.pack("=HHIHHI", 8, rdma.RQ_PSN, sequence, 8, rdma.SQ_PSN, sequence)

    def ask(self, kind, request):
        if kind == rdma.RES_QP_GET:
            return self.pair(U32.unpack_from(request, len(request) - 4)[0] - FIRST_PAIR)
        if self._pairs:
            self._packets = int(os.pread(self._packets_file, 64, 0))
        return self._summary

    def dump(self, kind):
        if kind == rdma.RES_QP_GET:
            return [table(rdma.QP_TABLE, self.pair(at)) for at in range(len(self._pairs))]
        rows = {
            rdma.RES_PD_GET: (rdma.PD_TABLE, self._domains),
            rdma.RES_CM_ID_GET: (rdma.CM_ID_TABLE, self._connections),
        }
        kind, rows = rows.get(kind, (0, ()))
        return [table(kind, row) for row in rows]


class Socket:
    def send(self, request):
        _, kind, flags, sequence, _ = netlink.HEADER.unpack_from(request)
        adapter = adapters[U32.unpack_from(request, 20)[0]] if kind != rdma.GET else None
        if kind == rdma.STAT_GET:  # so that the files are read, as the peer reads them
            replies = [(netlink.ERROR, struct.pack("=i", -95))]
        elif flags & netlink.DUMP:
            names = (
                fields({rdma.DEV_INDEX: at, rdma.DEV_NAME: name}) for at, name in enumerate(plan["devices"])
            )
            replies = [
                *((kind, r) for r in (adapter.dump(kind) if adapter else names)),
                (netlink.DONE, bytes(4)),
            ]
        else:
            replies = [(kind, adapter.ask(kind, request))]
        self._waiting = [
            netlink.HEADER.pack(16 + len(r), of, 0, sequence, 0) + r for of, r in reversed(replies)
        ]

    def recv(self, size):
        return self._waiting.pop()

    def close(self):
        pass


class AsIfLive(mounts.Root):
    live = True


if __name__ == "__main__":
    plan = json.loads(sys.argv[1])
    queries = mmap.mmap(os.open(plan["queries"], os.O_RDWR), 4)
    adapters = [Adapter(*described) for described in plan["devices"].values()]
    real_socket, real_init = netlink.open_socket, device.DeviceSampler.__init__
    netlink.open_socket = lambda protocol: Socket() if protocol == netlink.RDMA else real_socket(protocol)
    device.DeviceSampler.__init__ = lambda self, sysfs, *more: real_init(self, AsIfLive(sysfs.path), *more)
    sys.exit(main(sys.argv[5:]))  # after the plan and "python -m ibexporter"
