"""Decides whether the far end of a job's socket is another of its nodes."""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping

from ibexporter import config
from ibexporter.model.hostlist import HostList
from ibexporter.model.networking import Address, Socket
from ibexporter.model.records import Record

# Storage, databases, dashboards, schedulers and PyTorch's rendezvous. Ports below 1024 are services too.
SERVICE_PORTS = frozenset({
    1191, 2049, 2379, 3128, 3306, 5432, 6006, 6379, 6443, 6817, 6818, 7480, 8000, 8020, 8080, 8443, 8787, 8888,
    9000, 9090, 9092, 9100, 9200, 9866, 11211, 20048, 20049, 27017, 29400, 29500,
})  # fmt: skip
# A download sends requests back, but never a twentieth as many bytes.
TWO_WAY_BYTES, TWO_WAY_RATIO = 4096, 20
# How long a socket's bytes may wait for a name, or for the answer that would make it two-way.
NAME_PATIENCE, ANSWER_PATIENCE = 10, 3
MOST_PEERS = 50_000


class Site:
    """What the operator has said about the network."""

    def __init__(self, settings: config.Peers) -> None:
        self._subnets = [ipaddress.ip_network(subnet, strict=False) for subnet in settings.subnets]
        self._templates = [template.lower().split("{node}") for template in settings.name_templates]
        self._service_ports = SERVICE_PORTS.union(settings.service_ports)

    def is_service(self, port: int) -> bool:
        return port < 1024 or port in self._service_ports

    def in_subnets(self, address: bytes) -> bool:
        return any(ipaddress.ip_address(address) in subnet for subnet in self._subnets)

    def node_names(self, host: str) -> Iterator[str]:
        """The nodes that a host name may belong to: `n02-ib0.example.org` and `ib-n02` are `n02`."""
        host = host.lower()
        short = host.partition(".")[0]
        yield short
        yield re.sub(r"^(?:ib|hsn|opa|roce)\d*-|-[a-z]+\d*$", "", short)
        for prefix, suffix in self._templates:
            for name in (host, short):
                if name.startswith(prefix) and name.endswith(suffix):
                    yield name[len(prefix) : len(name) - len(suffix)]


class Surroundings(Record, frozen=True):
    """What is known of the network at one reading."""

    site: Site
    names: Mapping[bytes, str]
    addresses: Mapping[bytes, Address]
    fabric_interfaces: Collection[str]
    listening_ports: Collection[int]
    lookups: dict[bytes, int]  # filled in with the addresses that need a name, and their bytes

    def accepted(self, socket: Socket) -> bool:
        return socket.local_port in self.listening_ports

    def interface_of(self, socket: Socket) -> tuple[str, str]:
        """The name and kind of the interface that has the socket's address."""
        local = self.addresses.get(socket.local)
        if not local:
            return "unknown", "ethernet"
        if local.is_ipoib:
            return local.interface, "ipoib"
        return local.interface, "roce" if local.interface in self.fabric_interfaces else "ethernet"

    def is_service(self, socket: Socket) -> bool:
        return self.site.is_service(socket.local_port if self.accepted(socket) else socket.remote_port)


class Peers:
    """One job's."""

    def __init__(self) -> None:
        self.addresses: dict[bytes, None] = {}
        self.single_node = False
        self._hosts = HostList(())
        self._strangers: set[bytes] = set()

    def set_hosts(self, hosts: HostList) -> None:
        self._hosts = hosts
        self._strangers = set()

    def includes(self, socket: Socket, age: float, around: Surroundings) -> bool | None:
        """Whether the socket leads to a node of the job. None if it is too early to say."""
        remote = socket.remote
        if remote in self.addresses:
            return True
        on_fabric = False
        if not around.is_service(socket):
            if around.site.in_subnets(remote):
                return self._add(remote)
            if not self.single_node:
                on_fabric = _on_fabric_subnet(socket, around)
                if around.accepted(socket) or (on_fabric and _is_two_way(socket)):
                    return self._add(remote)
        if self._hosts and not self.single_node and remote not in self._strangers:
            if remote not in around.names:
                around.lookups[remote] = around.lookups.get(remote, 0) + socket.sent + socket.received
                return None if age < NAME_PATIENCE else False
            if any(name in self._hosts for name in around.site.node_names(around.names[remote])):
                return self._add(remote)
            if around.names[remote] and len(self._strangers) < MOST_PEERS:
                self._strangers.add(remote)
        return None if on_fabric and age < ANSWER_PATIENCE else False

    def _add(self, address: bytes) -> bool:
        if len(self.addresses) < MOST_PEERS:
            self.addresses[address] = None
        return True


def _on_fabric_subnet(socket: Socket, around: Surroundings) -> bool:
    if around.interface_of(socket)[1] == "ethernet":
        return False
    return ipaddress.ip_address(socket.remote) in around.addresses[socket.local].subnet


def _is_two_way(socket: Socket) -> bool:
    less, more = sorted((socket.sent, socket.received))
    return less >= TWO_WAY_BYTES and less * TWO_WAY_RATIO >= more
