"""Takes the readings of one namespace's sockets, and adds each byte once to the account of the job that owns it.

A reading has a dump, which lists the open sockets, and a close event for each socket that has closed.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.tcp.exchange import Exchange
from ibexporter.analysis.tcp.peers import JobPeers, PeerContext
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.profile import Role
from ibexporter.model.records import RX, TX

# A dump can miss a socket, and a close event can come late. Remembering it for a while counts neither twice.
REMEMBER_SECONDS = 30
# A socket that only its cgroup names waits this long for its process to be read, since a rank's TCP counts for more.
ROLE_WAIT_SECONDS = 8
# Further interfaces count as `other`, which bounds a job's series.
MOST_INTERFACES = 16
# The kernel counts a byte for SYN and one for FIN, so a socket with no more has carried no data.
SYN_AND_FIN_BYTES = 2
# A socket that is shut down leaves the dumps, but its close event waits for its descriptor. This bounds the memory.
MOST_AWAITED_SOCKETS = 10_000


class TcpAccount:
    """One job's TCP traffic."""

    def __init__(self, predates: bool) -> None:
        self.predates = predates
        self.peers = JobPeers()
        self.earlier_rank_bytes = 0  # The ranks moved these to peers before the first dump.
        self.rank_bytes = 0  # The ranks have moved these to peers since the first dump.
        self.totals: dict[
            tuple[str, str], list[int]
        ] = {}  # The key is `job` or `external`, and the interface.
        self.kinds: dict[str, str] = {}  # The key is the interface.
        # This is the traffic to peers that the verdict has not yet taken.
        self.recent = {Role.RANK: Exchange(), Role.OTHER: Exchange()}

    def total(self, peer: str, interface: str, kind: str) -> list[int]:
        """Returns the bytes sent and received, as a list that the caller adds to."""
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


# A lookup gives a socket's job and, once its process has been read, that process's role.
Lookup = Callable[[Socket], tuple[TcpAccount | None, Role | None]]


class _Counters(NamedTuple):
    """The counters to which a connection's bytes are added."""

    total: list[int]
    exchange: Exchange | None  # This is None if the verdict leaves the connection out.


@dataclass(slots=True)
class Connection:
    socket: Socket
    first_seen: float
    last_seen: float
    # These three hold what has been counted, or what moved before the first dump.
    sent: int = 0
    received: int = 0
    segments: int = 0
    inherited: bool = False  # The socket was already open at the first dump.
    is_closed: bool = False
    earlier: int = 0  # Bytes from before the first dump wait here until the far end is known.
    account: TcpAccount | None = None
    role: Role | None = None
    counters: _Counters | None = None


class TcpLedger:
    """Each network namespace has one ledger."""

    def __init__(self) -> None:
        self._connections: dict[int, Connection] = {}
        self._time: float | None = None
        self._next_purge = -math.inf
        self._awaited: dict[int, None] = {}  # These forgotten sockets may yet close. The oldest is first.

    @property
    def connections(self) -> Collection[Connection]:
        return self._connections.values()

    def update(self, reading: NetworkReading, lookup: Lookup, context: PeerContext) -> list[Connection]:
        """Returns the connections that have just closed with no known owner."""
        now = reading.time
        is_first = self._time is None
        seconds, self._time = now - (self._time or now), now
        self._read_dump(reading, is_first)
        closed = self._read_close_events(reading, is_first)

        for connection in self._connections.values():
            socket = connection.socket
            has_moved = socket.sent > connection.sent or socket.received > connection.received
            # A process may load its stack after it has opened a socket.
            if not connection.counters and (
                connection.role is None or (has_moved and connection.role is not Role.RANK)
            ):
                has_moved |= self._find_owner(connection, lookup)
            if (has_moved or connection.earlier) and connection.account:
                counters = connection.counters or _counters_for(connection, connection.account, now, context)
                if counters:
                    _count(connection, connection.account, counters, seconds)

        if now >= self._next_purge:
            self._purge(now)
        return [
            c
            for c in closed
            if not (c.account or c.inherited) and c.socket.sent + c.socket.received > SYN_AND_FIN_BYTES
        ]

    def _read_dump(self, reading: NetworkReading, is_first: bool) -> None:
        now, connections = reading.time, self._connections
        for socket in reading.sockets:
            if connection := connections.get(socket.cookie):
                connection.socket, connection.last_seen = socket, now
            elif is_first:
                connections[socket.cookie] = Connection(
                    socket, now, now, socket.sent, socket.received, socket.segments, inherited=True
                )
            else:
                connections[socket.cookie] = Connection(socket, now, now)

    def _read_close_events(self, reading: NetworkReading, is_first: bool) -> list[Connection]:
        closed = []
        for final in reading.closed:
            if connection := self._connections.get(final.cookie):
                connection.socket, connection.is_closed = _with_final_counts(connection.socket, final), True
                closed.append(connection)
            elif final.cookie in self._awaited:
                del self._awaited[final.cookie]
            elif not is_first:
                closed.append(Connection(final, reading.time, reading.time))
        return closed

    def _purge(self, now: float) -> None:
        self._next_purge = now + REMEMBER_SECONDS / 3
        for cookie in [k for k, c in self._connections.items() if now - c.last_seen >= REMEMBER_SECONDS]:
            if not self._connections.pop(cookie).is_closed:
                self._awaited[cookie] = None
        if len(self._awaited) > MOST_AWAITED_SOCKETS:
            self._awaited = dict.fromkeys(list(self._awaited)[-MOST_AWAITED_SOCKETS:])

    @staticmethod
    def _find_owner(connection: Connection, lookup: Lookup) -> bool:
        """Returns whether its job has just become known."""
        account, role = lookup(connection.socket)
        is_newly_known = bool(account) and not connection.account
        if account and is_newly_known:
            connection.account = account
            if connection.inherited and not account.predates:
                connection.sent = connection.received = connection.segments = 0
            elif connection.inherited:
                connection.earlier = connection.sent + connection.received
        if role and account is connection.account:
            connection.role = role
        return is_newly_known


def _counters_for(
    connection: Connection, account: TcpAccount, now: float, context: PeerContext
) -> _Counters | None:
    """Returns None if it is too early to say where the connection's bytes belong."""
    socket, age = connection.socket, now - connection.first_seen
    uncounted = socket.sent + socket.received - connection.sent - connection.received
    if socket.sent + socket.received <= SYN_AND_FIN_BYTES or uncounted + connection.earlier <= 0:
        connection.earlier = 0
        return None
    is_peer = account.peers.includes(socket, age, uncounted, context)
    if is_peer is None or (is_peer and not connection.role and age < ROLE_WAIT_SECONDS):
        return None
    counts_for_verdict = is_peer and connection.role is not Role.LAUNCHER and not context.is_service(socket)
    counters = _Counters(
        account.total("job" if is_peer else "external", *context.interface_of(socket)),
        account.recent[connection.role or Role.OTHER] if counts_for_verdict else None,
    )
    # Only a rank's connection to a certain peer keeps its counters, because any other may yet prove to be one.
    if account.peers.addresses.get(socket.remote) and connection.role is Role.RANK:
        connection.counters = counters
    return counters


def _count(connection: Connection, account: TcpAccount, counters: _Counters, seconds: float) -> None:
    socket = connection.socket
    sent, received = socket.sent - connection.sent, socket.received - connection.received
    if sent < 0 or received < 0:
        sent, received = max(0, sent), max(0, received)
    # The kernel's count of segments has 32 bits.
    segments = (socket.segments - connection.segments) % (1 << 32)
    connection.sent += sent
    connection.received += received
    connection.segments = socket.segments
    total, exchange = counters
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
