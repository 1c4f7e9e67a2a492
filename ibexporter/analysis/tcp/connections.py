"""Counts each socket's bytes once, for the job that owns it."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.job.profile import Role
from ibexporter.analysis.tcp.exchange import Exchange
from ibexporter.analysis.tcp.peers import JobPeers, PeerContext
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.records import RX, TX

# A dump can miss a socket, and a close event can come late. Remembering it for a while counts neither twice.
REMEMBER_SECONDS = 30
# How long a socket that only its cgroup names may wait for its process to be read.
ROLE_PATIENCE = 8
MOST_INTERFACES = 16
# The kernel counts a byte for each.
SYN_AND_FIN_BYTES = 2
# A socket that is shut down leaves the dumps, but its close event waits for its descriptor. This many are awaited.
MOST_AWAITED = 10_000


class TcpAccount:
    """One job's TCP traffic."""

    def __init__(self, predates: bool) -> None:
        self.predates = predates
        self.peers = JobPeers()
        self.earlier_rank_bytes = 0  # to its other nodes, before the first dump
        self.rank_bytes = 0  # since then
        self.totals: dict[tuple[str, str], list[int]] = {}  # by peer and interface
        self.kinds: dict[str, str] = {}  # of each interface
        # To the job's other nodes, since the verdict last looked.
        self.recent = {Role.RANK: Exchange(), Role.OTHER: Exchange()}

    def total(self, peer: str, interface: str, kind: str) -> list[int]:
        """The bytes sent and received, to add to."""
        if interface not in self.kinds and len(self.kinds) >= MOST_INTERFACES:
            interface = "other"
        self.kinds[interface] = kind
        return self.totals.setdefault((peer, interface), [0, 0])

    @property
    def peer_bytes(self) -> int:
        return sum(sum(total) for (peer, _), total in self.totals.items() if peer == "job")

    @property
    def external_bytes(self) -> int:
        return sum(map(sum, self.totals.values())) - self.peer_bytes

    def take_recent(self, role: Role) -> Exchange:
        taken = self.recent[role].take()
        if role is Role.RANK:
            self.rank_bytes += taken.bytes
        return taken


# Gives a socket's job and, once its process has been read, that process's role.
Lookup = Callable[[Socket], tuple[TcpAccount | None, Role | None]]


class _Route(NamedTuple):
    total: list[int]
    exchange: Exchange | None  # if the verdict counts it


@dataclass(slots=True)
class Connection:
    socket: Socket
    first_seen: float
    last_seen: float
    # What has been counted, or what moved before the first dump.
    sent: int = 0
    received: int = 0
    segments: int = 0
    inherited: bool = False
    is_closed: bool = False
    earlier: int = 0  # bytes from before the first dump, until it is known whether they went to a peer
    account: TcpAccount | None = None
    role: Role | None = None
    route: _Route | None = None


class TcpLedger:
    """For one network namespace."""

    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._time: float | None = None
        self._next_purge = -math.inf
        self._awaited: dict[int, None] = {}  # The cookies of forgotten sockets, oldest first.

    @property
    def connections(self) -> Collection[Connection]:
        return self._connections.values()

    def update(self, reading: NetworkReading, lookup: Lookup, around: PeerContext) -> list[Connection]:
        """Returns the connections that have just closed with no known owner."""
        now = reading.time
        is_first = self._time is None
        seconds, self._time = now - (self._time or now), now
        connections = self._connections
        for socket in reading.sockets:
            connection = connections.get(socket.cookie)
            if connection:
                connection.socket, connection.last_seen = socket, now
            elif is_first:
                connections[socket.cookie] = Connection(
                    socket, now, now, socket.sent, socket.received, socket.segments, True
                )
            else:
                connections[socket.cookie] = Connection(socket, now, now)
        closed = []
        for final in reading.closed:
            if connection := connections.get(final.cookie):
                connection.socket, connection.is_closed = _with_final_counts(connection.socket, final), True
                closed.append(connection)
            elif final.cookie in self._awaited:
                del self._awaited[final.cookie]
            elif not is_first:
                closed.append(Connection(final, now, now))

        for connection in connections.values():
            socket = connection.socket
            has_moved = socket.sent > connection.sent or socket.received > connection.received
            # A process may load its stack after it has opened a socket.
            if not connection.route and (
                connection.role is None or (has_moved and connection.role is not Role.RANK)
            ):
                has_moved |= self._find_owner(connection, lookup)
            if (has_moved or connection.earlier) and connection.account:
                route = connection.route or _route(connection, connection.account, now, around)
                if route:
                    _count(connection, connection.account, route, seconds)

        if now >= self._next_purge:
            self._purge(now)
        return [
            c
            for c in closed
            if not (c.account or c.inherited) and c.socket.sent + c.socket.received > SYN_AND_FIN_BYTES
        ]

    def _purge(self, now: float) -> None:
        self._next_purge = now + REMEMBER_SECONDS / 3
        for cookie in [k for k, c in self._connections.items() if now - c.last_seen >= REMEMBER_SECONDS]:
            if not self._connections.pop(cookie).is_closed:
                self._awaited[cookie] = None
        if len(self._awaited) > MOST_AWAITED:
            self._awaited = dict.fromkeys(list(self._awaited)[-MOST_AWAITED:])

    @staticmethod
    def _find_owner(connection: Connection, lookup: Lookup) -> bool:
        """Returns whether its job has just become known."""
        account, role = lookup(connection.socket)
        is_news = bool(account) and not connection.account
        if account and is_news:
            connection.account = account
            if connection.inherited and not account.predates:
                connection.sent = connection.received = connection.segments = 0
            elif connection.inherited:
                connection.earlier = connection.sent + connection.received
        if role and account is connection.account:
            connection.role = role
        return is_news


def _route(connection: Connection, account: TcpAccount, now: float, around: PeerContext) -> _Route | None:
    """Where a connection's bytes belong. None if it is too early to say."""
    socket, age = connection.socket, now - connection.first_seen
    if socket.sent + socket.received <= max(
        SYN_AND_FIN_BYTES, connection.sent + connection.received - connection.earlier
    ):
        connection.earlier = 0
        return None  # nothing new, or only SYN and FIN
    is_peer = account.peers.includes(
        socket, age, socket.sent + socket.received - connection.sent - connection.received, around
    )
    if is_peer is None or (is_peer and not connection.role and age < ROLE_PATIENCE):
        return None
    is_judged = is_peer and connection.role is not Role.LAUNCHER and not around.is_service(socket)
    route = _Route(
        account.total("job" if is_peer else "external", *around.interface_of(socket)),
        account.recent[connection.role or Role.OTHER] if is_judged else None,
    )
    # Anything less may yet turn out to be this.
    if account.peers.addresses.get(socket.remote) and connection.role is Role.RANK:
        connection.route = route
    return route


def _count(connection: Connection, account: TcpAccount, route: _Route, seconds: float) -> None:
    socket = connection.socket
    sent, received = socket.sent - connection.sent, socket.received - connection.received
    if sent < 0 or received < 0:
        sent, received = max(0, sent), max(0, received)
    segments = (socket.segments - connection.segments) % (1 << 32)
    connection.sent += sent
    connection.received += received
    connection.segments = socket.segments
    total, exchange = route
    total[TX] += sent
    total[RX] += received
    if connection.earlier:
        if exchange is account.recent[Role.RANK]:
            account.earlier_rank_bytes += connection.earlier
        connection.earlier = 0
    if exchange:
        exchange.count(sent + received, segments, seconds)


def _with_final_counts(last: Socket, final: Socket) -> Socket:
    """A close event names no owner, and after an abortive close its counts are zero."""
    if final.sent + final.received <= last.sent + last.received:
        return last
    return replace(last, sent=final.sent, received=final.received, segments=final.segments)
