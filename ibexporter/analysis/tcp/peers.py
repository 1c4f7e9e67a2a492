"""Decides whether the far end of a job's socket is another of its nodes."""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping

from ibexporter import config
from ibexporter.model.hostlist import HostList
from ibexporter.model.networking import Address, Socket
from ibexporter.model.records import Record
from ibexporter.model.workload import Pods

# Storage, databases, dashboards, schedulers and PyTorch's rendezvous. Ports below 1024 are services too.
SERVICE_PORTS = frozenset({
    1191, 2049, 2379, 3128, 3306, 5432, 6006, 6379, 6443, 6817, 6818, 7480, 8000, 8020, 8080, 8443, 8787, 8888,
    9000, 9090, 9092, 9100, 9200, 9866, 11211, 20048, 20049, 27017, 29400, 29500, 50051,
})  # fmt: skip
# A download sends requests back, but never a twentieth as many bytes.
TWO_WAY_BYTES, TWO_WAY_RATIO = 4096, 20
# How long a socket's bytes may wait for a name, or for the answer that would make it two-way.
NAME_PATIENCE, ANSWER_PATIENCE = 5, 3
# Two-way traffic that keeps up this part of the link's rate for this long is no client's conversation.
BULK_SHARE, BULK_SECONDS = 0.002, 2
MOST_PEERS = 50_000
# Ranks listen where the kernel puts them, or from 1024 up under Open MPI. Servers choose their ports.
KERNELS_PORTS, OPEN_MPI_PORTS = range(32768, 65536), range(1024, 1280)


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


class PeerContext(Record, frozen=True):
    """What is known of the network at one reading."""

    time: float
    site: Site
    names: Mapping[bytes, str]
    addresses: Mapping[bytes, Address]
    fabric_interfaces: Mapping[str, float]  # with their links' rates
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

    def name_of(self, address: bytes, amount: int) -> str | None:
        """None until it has been looked up. The addresses that carry most bytes go first."""
        if address not in self.names:
            self.lookups[address] = self.lookups.get(address, 0) + amount
        return self.names.get(address)

    def is_service(self, socket: Socket) -> bool:
        return self.site.is_service(self.listening_port(socket))

    def listening_port(self, socket: Socket) -> int:
        return socket.local_port if self.accepted(socket) else socket.remote_port


class JobPeers:
    """One job's."""

    def __init__(self) -> None:
        self.addresses: dict[bytes, bool] = {}  # with whether a name could no longer rule it out
        self.spans_nodes: bool | None = None  # as the job says
        self.pods: Pods | None = None
        self._hosts = HostList(())
        self._strangers: set[bytes] = set()
        # For each address: whether connections were accepted from it, made to it, or both.
        self._ways: dict[bytes, set[bool]] = {}
        self._bulk = self._bulk_at = 0.0

    @property
    def is_single_node(self) -> bool:
        """Traffic to a peer counts for more than what the job's environment says."""
        return self.spans_nodes is False and not self.addresses

    def set_hosts(self, hosts: HostList) -> None:
        self._hosts = hosts
        self._strangers = set()

    def includes(self, socket: Socket, age: float, fresh: int, around: PeerContext) -> bool | None:
        """Whether the socket, with `fresh` bytes uncounted, leads to a node of the job. None if too early to say."""
        remote, is_service = socket.remote, around.is_service(socket)
        if self.addresses.get(remote):
            return True
        if not is_service and around.site.in_subnets(remote):
            return self._add(remote, is_final=True)
        if remote in self._strangers:
            return False
        is_named = True
        if self._hosts and self.spans_nodes is not False:
            name, own_name = (around.name_of(address, fresh) for address in (remote, socket.local))
            if name and self._lists(name, around):
                return self._add(remote, is_final=True)
            is_named = name is not None and own_name is not None
            if not is_named and age < NAME_PATIENCE:
                return None
            # A list says nothing of a network on which this very node has a name that is not in it.
            if name and not (own_name and not self._lists(own_name, around)):
                self.addresses.pop(remote, None)
                if len(self._strangers) < MOST_PEERS:
                    self._strangers.add(remote)
                return False
        if is_service:
            return remote in self.addresses
        behaves = remote in self.addresses or self._behaves_as_peer(socket, age, fresh, around)
        return self._add(remote, is_final=is_named) if behaves else behaves

    def is_known(self, socket: Socket, around: PeerContext) -> bool | None:
        """Like `includes`, but it learns nothing from the socket. None until the address has been looked up."""
        remote = socket.remote
        if remote in self.addresses or (not around.is_service(socket) and around.site.in_subnets(remote)):
            return True
        if not self._hosts or self.spans_nodes is False:
            return False
        name = around.name_of(remote, socket.sent + socket.received)
        return None if name is None else self._lists(name, around)

    def excludes(self, socket: Socket, around: PeerContext) -> bool:
        """Whether the far end is known to be none of the job's nodes."""
        if socket.remote in self.addresses:
            return False
        if self.spans_nodes is False:
            return True
        name, own_name = (around.names.get(address, "") for address in (socket.remote, socket.local))
        return bool(name) and self._lists(own_name, around) and not self._lists(name, around)

    def _lists(self, name: str, around: PeerContext) -> bool:
        return any(node in self._hosts for node in around.site.node_names(name))

    def _behaves_as_peer(self, socket: Socket, age: float, fresh: int, around: PeerContext) -> bool | None:
        """Servers have clients, so accepting a connection is not enough."""
        accepted, local = around.accepted(socket), around.addresses.get(socket.local)
        ways = self._ways.setdefault(socket.remote, set()) if len(self._ways) < MOST_PEERS else set()
        ways.add(accepted)
        is_mutual = len(ways) == 2
        if self.pods:
            # Pods have no node list, and their networks are routed, so only the port says what a connection is.
            are_several = self.spans_nodes or (
                self.spans_nodes is None and (self.pods.have_siblings or is_mutual)
            )
            return bool(are_several) and _is_a_ranks(around.listening_port(socket), self.pods)
        if is_mutual and self.spans_nodes is not False:
            return True
        on_fabric = around.interface_of(socket)[1] != "ethernet"
        if not local or ipaddress.ip_address(socket.remote) not in local.subnet:
            return False
        is_likely = (
            (on_fabric or accepted)
            if self.spans_nodes
            else on_fabric and not accepted and self.spans_nodes is None
        )
        if not is_mutual and not _is_two_way(socket):
            return None if is_likely and age < ANSWER_PATIENCE else False
        link_rate = around.fabric_interfaces.get(local.interface) if on_fabric else None
        return is_likely or bool(link_rate and self._is_bulk(around.time, fresh, link_rate))

    def _is_bulk(self, now: float, fresh: int, link_rate: float) -> bool:
        """Over all of the job's connections that ask."""
        rate = BULK_SHARE * link_rate
        seconds, self._bulk_at = min(now - self._bulk_at, BULK_SECONDS + 1), now
        self._bulk = max(0, self._bulk - rate * seconds) + fresh
        return self._bulk > rate * (seconds + BULK_SECONDS)

    def _add(self, address: bytes, is_final: bool) -> bool:
        if len(self.addresses) < MOST_PEERS:
            self.addresses[address] = is_final
        return True


def _is_a_ranks(port: int, pods: Pods) -> bool:
    return (port in KERNELS_PORTS or port in OPEN_MPI_PORTS) and port not in pods.service_ports


def _is_two_way(socket: Socket) -> bool:
    less, more = sorted((socket.sent, socket.received))
    return less >= TWO_WAY_BYTES and less * TWO_WAY_RATIO >= more
