"""Reads one network namespace's addresses and TCP sockets into a `NetworkReading`."""

import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Sequence

from ibexporter.kernel import netlink, sock_diag
from ibexporter.kernel.files import decode
from ibexporter.kernel.netlink import Netlink
from ibexporter.model.networking import Address, NetworkReading

# These numbers are from the kernel's headers for rtnetlink, interfaces and namespaces.
GET_LINK = 18
GET_ADDRESS = 22
LINK_NAME = 3
ADDRESS = 1
LOCAL_ADDRESS = 2
IPOIB_TYPE = 32
CLONE_NEWNET = 0x40000000

_LINK = struct.Struct("=2xHi8x")
_ADDRESS = struct.Struct("=xB2xi")


def parse_addresses(links: Iterable[bytes], addresses: Iterable[bytes]) -> dict[bytes, Address]:
    interfaces = {}
    for reply in (reply for reply in links if len(reply) >= _LINK.size):
        kind, index = _LINK.unpack_from(reply)
        name = netlink.attributes(reply, _LINK.size).get(LINK_NAME, b"")
        interfaces[index] = (decode(name.rstrip(b"\0")), kind == IPOIB_TYPE)
    found = {}
    for reply in (reply for reply in addresses if len(reply) >= _ADDRESS.size):
        prefix, index = _ADDRESS.unpack_from(reply)
        fields = netlink.attributes(reply, _ADDRESS.size)
        packed = fields.get(LOCAL_ADDRESS) or fields.get(ADDRESS, b"")
        if index in interfaces and len(packed) in (4, 16) and prefix <= 8 * len(packed):
            found[packed] = Address(*interfaces[index], ipaddress.ip_network((packed, prefix), strict=False))
    return found


def open_sockets() -> list[socket.socket]:
    """Opens the sockets that `Network` needs, in the caller's namespace."""
    return [
        netlink.open_socket(protocol) for protocol in (netlink.ROUTE, netlink.SOCK_DIAG, netlink.SOCK_DIAG)
    ]


def open_sockets_of(procfs: str, pid: int) -> list[socket.socket]:
    """Opens the sockets that `Network` needs, in a process's namespace. That takes CAP_SYS_ADMIN."""
    import ctypes
    from concurrent.futures import ThreadPoolExecutor

    def enter_and_open(namespace: int) -> list[socket.socket]:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET):
            code = ctypes.get_errno()
            raise OSError(code, os.strerror(code))
        return open_sockets()

    # Only a thread made for the purpose changes namespace, and it ends there.
    with open(f"{procfs}/{pid}/ns/net", "rb") as namespace, ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_open, namespace.fileno()).result()


class Network:
    def __init__(self, sockets: Sequence[socket.socket]) -> None:
        route, diagnostics, events = sockets
        self._route = Netlink(route)
        self._diagnostics = Netlink(diagnostics)
        self._events = sock_diag.CloseEvents(events)
        self._addresses: dict[bytes, Address] = {}
        self._sources: set[bytes] = set()
        self.size = 0  # The last dump had this many sockets, which sets its cost.

    def read(self, now: float, refresh_addresses: bool) -> NetworkReading:
        everything = sock_diag.dump_sockets(self._diagnostics)
        closed, overflowed = self._events.drain()
        self.size = len(everything)
        sources = {s.local for s in everything}
        if refresh_addresses or not sources <= self._sources:
            links = self._route.dump(GET_LINK, bytes(_LINK.size))
            self._addresses = parse_addresses(links, self._route.dump(GET_ADDRESS, bytes(_ADDRESS.size)))
            self._sources = sources
        listeners = [s for s in everything if s.listening]
        remotes = {s.remote for s in everything + closed}
        local = {remote for remote in remotes if remote in self._addresses or _is_loopback(remote)}
        return NetworkReading(
            time=now,
            addresses=self._addresses,
            sockets=[s for s in everything if not s.listening and s.remote not in local],
            listening_ports=frozenset(s.local_port for s in listeners),
            closed=[s for s in closed if s.remote not in local],
            overflowed=overflowed,
            listeners=listeners,
        )


def _is_loopback(address: bytes) -> bool:
    return len(address) == 4 and address[0] == 127
