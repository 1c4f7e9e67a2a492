"""A network namespace's addresses and TCP sockets."""

import ipaddress

from ibexporter.model.records import Record


class Socket(Record, frozen=True, gc=False):
    cookie: int
    inode: int  # 0 once no process has it open
    uid: int
    cgroup: int  # 0 if the kernel does not say
    listening: bool
    local: bytes  # 4 bytes for IPv4, also on an IPv6 socket
    local_port: int
    remote: bytes
    remote_port: int
    sent: int
    received: int
    segments: int  # with data, in both directions


class Address(Record, frozen=True):
    interface: str
    is_ipoib: bool
    subnet: ipaddress.IPv4Network | ipaddress.IPv6Network


class NetworkReading(Record, frozen=True):
    time: float
    addresses: dict[bytes, Address]
    sockets: list[Socket]  # those that leave the node
    listening_ports: frozenset[int]
    closed: list[Socket]
    overflowed: bool = False
    listeners: list[Socket] = []
