"""Replies of RDMA netlink, in the kernel's layout."""

import struct


def attribute(kind, value):
    if not isinstance(value, bytes):
        value = value.encode() + b"\0" if isinstance(value, str) else struct.pack("=I", value)
    return struct.pack("=HH", len(value) + 4, kind) + value + bytes(-len(value) % 4)


def listing(pids, qp_type=2):
    """One queue pair for each of `pids`, with every attribute that the kernel sends."""

    def entry(number, pid):
        numbers = {3: 1, 21: number, 22: number, 23: 5, 24: 6, 28: pid, 60: 9}
        fields = b"".join(attribute(kind, value) for kind, value in numbers.items())
        return attribute(
            20 | 0x8000,
            fields + attribute(25, b"\0") + attribute(26, bytes([qp_type])) + attribute(27, b"\x03"),
        )

    return [attribute(19 | 0x8000, entry(number, pid)) for number, pid in enumerate(pids, start=17)]
