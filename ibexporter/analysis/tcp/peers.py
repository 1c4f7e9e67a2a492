"""Takes a job's socket, and gives whether its far end is a peer, which is another of the job's nodes.

The site's subnets decide first, then the job's node list, and last the way in which the connection is used.
"""

import ipaddress
import re
from collections.abc import Collection, Iterator, Mapping

from ibexporter import config
from ibexporter.model.hostlist import HostList
from ibexporter.model.networking import Address, Socket
from ibexporter.model.records import Record
from ibexporter.model.workload import Pods

# Storage, databases, dashboards, schedulers and PyTorch's rendezvous use these, and never a job's own messages.
SERVICE_PORTS = frozenset({
    1191, 2049, 2379, 3128, 3306, 5432, 6006, 6379, 6443, 6817, 6818, 7480, 8000, 8020, 8080, 8443, 8787, 8888,
    9000, 9090, 9092, 9100, 9200, 9866, 11211, 20048, 20049, 27017, 29400, 29500, 50051,
})  # fmt: skip
# Only a privileged service can listen below this port.
FIRST_UNPRIVILEGED_PORT = 1024
# Traffic is two-way from this much in the lesser direction, which is more than a single request takes.
TWO_WAY_BYTES = 4096
# A download sends requests back, but never a twentieth as many bytes.
TWO_WAY_RATIO = 20
# A socket's bytes wait this long for a name. A longer wait would suit a slow resolver, and delay verdicts.
NAME_WAIT_SECONDS = 5
# A socket's bytes wait this long for the answer that would make it two-way. This too delays verdicts.
ANSWER_WAIT_SECONDS = 3
# Two-way traffic at this share of the link's rate is more than a client exchanges with a server.
BULK_SHARE = 0.002
# Bulk traffic must be worth this long at that share, so that one burst is not enough.
BULK_SECONDS = 2
# This bounds the memory that a job with many clients can take.
MOST_PEERS = 50_000
# Most ranks listen where the kernel puts them, whereas servers choose their ports.
EPHEMERAL_PORTS = range(32768, 65536)
# Open MPI's ranks take the first free port from 1024 up.
OPEN_MPI_PORTS = range(1024, 1280)


class Site:
    """What the operator has said about the network."""

    def __init__(self, settings: config.Peers) -> None:
        self._subnets = [ipaddress.ip_network(subnet, strict=False) for subnet in settings.subnets]
        self._templates = [template.lower().split("{node}") for template in settings.name_templates]
        self._service_ports = SERVICE_PORTS.union(settings.service_ports)

    def is_service(self, port: int) -> bool:
        return port < FIRST_UNPRIVILEGED_PORT or port in self._service_ports

    def in_subnets(self, address: bytes) -> bool:
        return any(ipaddress.ip_address(address) in subnet for subnet in self._subnets)

    def node_names(self, host: str) -> Iterator[str]:
        """Yields the nodes that a host name may belong to: `n02-ib0.example.org` and `ib-n02` are `n02`."""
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
    fabric_interfaces: Mapping[str, float]  # Each value is the link's rate.
    listening_ports: Collection[int]
    lookups: dict[bytes, int]  # `name_of` adds the addresses that need a name, with their bytes.

    def accepted(self, socket: Socket) -> bool:
        return socket.local_port in self.listening_ports

    def interface_of(self, socket: Socket) -> tuple[str, str]:
        """Returns the name and kind of the interface that has the socket's address."""
        local = self.addresses.get(socket.local)
        if not local:
            return "unknown", "ethernet"
        if local.is_ipoib:
            return local.interface, "ipoib"
        return local.interface, "roce" if local.interface in self.fabric_interfaces else "ethernet"

    def name_of(self, address: bytes, amount: int) -> str | None:
        """Returns None until the address has been looked up. The addresses that carry most bytes go first."""
        if address not in self.names:
            self.lookups[address] = self.lookups.get(address, 0) + amount
        return self.names.get(address)

    def is_service(self, socket: Socket) -> bool:
        return self.site.is_service(self.listening_port(socket))

    def listening_port(self, socket: Socket) -> int:
        return socket.local_port if self.accepted(socket) else socket.remote_port


class JobPeers:
    """What one job's sockets have shown about which addresses are its peers'."""

    def __init__(self) -> None:
        self.addresses: dict[bytes, bool] = {}  # A value is true once no name can take the address out.
        self.spans_nodes: bool | None = None  # This is only what the job says.
        self.pods: Pods | None = None
        self._hosts = HostList(())
        self._non_peers: set[bytes] = set()
        # An address has True here if a connection was accepted from it, and False if one was made to it.
        self._directions: dict[bytes, set[bool]] = {}
        self._bulk_bytes = 0.0
        self._bulk_at = 0.0

    @property
    def is_single_node(self) -> bool:
        """Traffic to a peer counts for more than what the job's environment says."""
        return self.spans_nodes is False and not self.addresses

    def set_hosts(self, hosts: HostList) -> None:
        self._hosts = hosts
        self._non_peers = set()

    def includes(self, socket: Socket, age: float, new_bytes: int, context: PeerContext) -> bool | None:
        """Returns whether the socket leads to a peer, or None if it is too early to say."""
        remote, is_service = socket.remote, context.is_service(socket)
        if self.addresses.get(remote):
            return True
        if not is_service and context.site.in_subnets(remote):
            return self._add(remote, is_final=True)
        if remote in self._non_peers:
            return False
        is_named = True
        if self._hosts and self.spans_nodes is not False:
            name, own_name = (context.name_of(address, new_bytes) for address in (remote, socket.local))
            if name and self._is_in_node_list(name, context):
                return self._add(remote, is_final=True)
            is_named = name is not None and own_name is not None
            if not is_named and age < NAME_WAIT_SECONDS:
                return None
            # A list says nothing of a network on which this very node has a name that is not in it.
            if name and (not own_name or self._is_in_node_list(own_name, context)):
                self.addresses.pop(remote, None)
                if len(self._non_peers) < MOST_PEERS:
                    self._non_peers.add(remote)
                return False
        if is_service:
            return remote in self.addresses
        behaves = remote in self.addresses or self._behaves_as_peer(socket, age, new_bytes, context)
        return self._add(remote, is_final=is_named) if behaves else behaves

    def is_known(self, socket: Socket, context: PeerContext) -> bool | None:
        """Answers as `includes` does, but goes by addresses and names alone, and remembers nothing."""
        remote = socket.remote
        if remote in self.addresses or (not context.is_service(socket) and context.site.in_subnets(remote)):
            return True
        if not self._hosts or self.spans_nodes is False:
            return False
        name = context.name_of(remote, socket.sent + socket.received)
        return None if name is None else self._is_in_node_list(name, context)

    def excludes(self, socket: Socket, context: PeerContext) -> bool:
        """Whether the far end is known to be none of the job's nodes."""
        if socket.remote in self.addresses:
            return False
        if self.spans_nodes is False:
            return True
        name, own_name = (context.names.get(address, "") for address in (socket.remote, socket.local))
        return (
            bool(name)
            and self._is_in_node_list(own_name, context)
            and not self._is_in_node_list(name, context)
        )

    def _is_in_node_list(self, name: str, context: PeerContext) -> bool:
        return any(node in self._hosts for node in context.site.node_names(name))

    def _behaves_as_peer(
        self, socket: Socket, age: float, new_bytes: int, context: PeerContext
    ) -> bool | None:
        """Servers have clients, so accepting a connection is not enough."""
        accepted, local = context.accepted(socket), context.addresses.get(socket.local)
        directions = (
            self._directions.setdefault(socket.remote, set()) if len(self._directions) < MOST_PEERS else set()
        )
        directions.add(accepted)
        is_mutual = len(directions) == 2
        if self.pods:
            # Pods have no node list, and their networks are routed, so only the port says what a connection is.
            are_several = self.spans_nodes or (
                self.spans_nodes is None and (self.pods.have_siblings or is_mutual)
            )
            return bool(are_several) and _is_ranks_port(context.listening_port(socket), self.pods)
        if is_mutual and self.spans_nodes is not False:
            return True
        on_fabric = context.interface_of(socket)[1] != "ethernet"
        if not local or ipaddress.ip_address(socket.remote) not in local.subnet:
            return False
        if self.spans_nodes:
            is_likely = on_fabric or accepted
        else:
            is_likely = on_fabric and not accepted and self.spans_nodes is None
        if not is_mutual and not _is_two_way(socket):
            return None if is_likely and age < ANSWER_WAIT_SECONDS else False
        link_rate = context.fabric_interfaces.get(local.interface) if on_fabric else None
        return is_likely or bool(link_rate and self._is_bulk(context.time, new_bytes, link_rate))

    def _is_bulk(self, now: float, new_bytes: int, link_rate: float) -> bool:
        """All of the job's doubtful connections fill one bucket, which drains at the bulk rate."""
        rate = BULK_SHARE * link_rate
        seconds, self._bulk_at = min(now - self._bulk_at, BULK_SECONDS + 1), now
        self._bulk_bytes = max(0, self._bulk_bytes - rate * seconds) + new_bytes
        return self._bulk_bytes > rate * (seconds + BULK_SECONDS)

    def _add(self, address: bytes, is_final: bool) -> bool:
        if len(self.addresses) < MOST_PEERS:
            self.addresses[address] = is_final
        return True


def _is_ranks_port(port: int, pods: Pods) -> bool:
    return (port in EPHEMERAL_PORTS or port in OPEN_MPI_PORTS) and port not in pods.service_ports


def _is_two_way(socket: Socket) -> bool:
    less, more = sorted((socket.sent, socket.received))
    return less >= TWO_WAY_BYTES and less * TWO_WAY_RATIO >= more
