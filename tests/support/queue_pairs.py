"""Stands in for RDMA netlink with replies in the kernel's layout, for more queue pairs than the lab can hold."""

import struct

from ibexporter.kernel import rdma_netlink
from ibexporter.model.usage import Resources
from ibexporter.sampler import device
from ibexporter.sampler.queries import QueryPolicy


def attribute(kind, value):
    return struct.pack("=HH", len(value) + 4, kind) + value + bytes(-len(value) % 4)


def listing(pids, qp_type=2):
    """One queue pair for each of `pids`, with every attribute that the kernel sends."""

    def entry(number, pid):
        numbers = {3: 1, 21: number, 22: number, 23: 5, 24: 6, 28: pid, 60: 9}
        fields = b"".join(attribute(kind, struct.pack("=I", value)) for kind, value in numbers.items())
        return attribute(
            20 | 0x8000,
            fields + attribute(25, b"\0") + attribute(26, bytes([qp_type])) + attribute(27, b"\x03"),
        )

    return [attribute(19 | 0x8000, entry(number, pid)) for number, pid in enumerate(pids, start=17)]


class SimulatedNetlink:
    """A queue pair for each of `pids`. None of them moves."""

    has_parent = False

    def __init__(self, pids):
        self._pids, self._replies = pids, listing(pids)

    def statistics(self, port):
        raise OSError("not simulated")

    def resources(self):
        return Resources(len(self._pids), 1, 1)

    def creators(self):
        return rdma_netlink.Creators(set(self._pids), {pid: pid for pid in self._pids}, ())

    def kernel_connections(self):
        return []

    def queue_pairs(self):
        return rdma_netlink.parse_queue_pairs(self._replies)

    def queue_pair(self, port, number):
        return rdma_netlink.parse_queue_pairs([self._replies[number - 17]])[0]


def on_every_device(pids):
    original = device.DeviceSampler.__init__

    def with_netlink(reader, *arguments):
        original(reader, *arguments)
        reader._netlink = SimulatedNetlink(pids)
        reader._policy = QueryPolicy(reader._netlink, lambda thread: thread)

    device.DeviceSampler.__init__ = with_netlink
