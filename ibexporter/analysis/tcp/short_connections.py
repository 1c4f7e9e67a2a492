"""Takes the connections that closed before their owner could be read, and adds their bytes to the likely job.

The kernel's close event has a socket's addresses, ports and final counts, but no user, inode or cgroup.
Such bytes go to a job's totals and never to its verdict, because their owner is inferred.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ibexporter.analysis.tcp.connections import Connection, Lookup, TcpAccount
from ibexporter.analysis.tcp.peers import NAME_WAIT_SECONDS, PeerContext
from ibexporter.model.networking import NetworkReading, Socket
from ibexporter.model.records import RX, TX

# A connection that stays open for less than a calm node's pause between readings can be missed.
SHORT_SECONDS = 5
# One short connection may be a job's start-up. This many show that it keeps making them.
LEAST_SIGHTINGS = 2
# Bytes wait this long for an owner, and a sighting counts this long. A calm node is read 24 times in it.
MEMORY_SECONDS = 120
# This bounds the memory that a server with many clients can take.
MOST_FLOWS = 4096

# A flow's ends are the local and remote address, the listening end's port, and whether that end is local.
_Ends = tuple[bytes, bytes, int, bool]


def _ends(socket: Socket, context: PeerContext) -> _Ends:
    return socket.local, socket.remote, context.listening_port(socket), context.accepted(socket)


@dataclass(slots=True)
class _Flow:
    """The connections between one pair of ends."""

    socket: Socket
    closed_at: float
    waiting: list[Connection] = field(default_factory=list)
    user: TcpAccount | None = None  # This is the first job that was seen to use the flow.
    is_shared: bool = False
    sightings: dict[int, float] = field(
        default_factory=dict
    )  # Each short one's cookie gives when it was seen.


class ShortConnections:
    """Each network namespace has one of these."""

    def __init__(self, is_host_namespace: bool) -> None:
        self._is_host_namespace = is_host_namespace
        self._flows: dict[_Ends, _Flow] = {}
        self._jobs: Collection[TcpAccount] = ()
        self._listeners: list[Socket] = []

    def update(
        self,
        reading: NetworkReading,
        unowned: Collection[Connection],
        connections: Collection[Connection],
        jobs: Collection[TcpAccount],
        lookup: Lookup,
        context: PeerContext,
    ) -> None:
        """`unowned` have just closed, `connections` were lately seen open, and `jobs` use this namespace."""
        now = reading.time
        have_jobs_changed, self._jobs = jobs != self._jobs, jobs
        # A port can pass from one job to another between two readings.
        listeners, self._listeners = self._listeners + reading.listeners, reading.listeners
        self._collect(unowned, context)
        if not self._flows:
            return
        self._note_users(connections, context)
        owners: dict[int, set[TcpAccount | None]] = {}
        for listener in listeners:
            owners.setdefault(listener.local_port, set()).add(lookup(listener)[0])
        # A pod's namespace is its own. One where something else listens is not.
        is_private = (
            not self._is_host_namespace and len(jobs) == 1 and all(None not in o for o in owners.values())
        )
        for (_, _, port, is_accepted), flow in self._flows.items():
            flow.waiting = [c for c in flow.waiting if not c.account and now - c.last_seen < MEMORY_SECONDS]
            if not flow.waiting:
                continue
            if is_accepted:
                owner = _only(owners.get(port, ()))
            elif have_jobs_changed or flow.is_shared:  # The bytes may be those of a job that has gone.
                owner, flow.waiting = None, []
            else:
                owner = _only(jobs) if is_private else _usual_user(flow, jobs, context)
            if owner:
                _add_to_account(flow, owner, context)
        self._flows = {ends: f for ends, f in self._flows.items() if now - f.closed_at < MEMORY_SECONDS}

    def _collect(self, unowned: Iterable[Connection], context: PeerContext) -> None:
        unseen: dict[_Ends, Connection] = {}
        for connection in unowned:
            socket = connection.socket
            ends = _ends(socket, context)
            if ends not in self._flows and len(self._flows) >= MOST_FLOWS:
                continue
            flow = self._flows.setdefault(ends, _Flow(socket, context.time))
            flow.closed_at = context.time
            # The ledger may yet find the owner of one that a dump has seen. The rest are kept as one sum.
            total = connection if socket.inode or socket.cgroup else unseen.setdefault(ends, connection)
            if total is connection:
                flow.waiting.append(connection)
            else:
                sent, received = total.socket.sent + socket.sent, total.socket.received + socket.received
                total.socket = replace(total.socket, sent=sent, received=received)

    def _note_users(self, connections: Collection[Connection], context: PeerContext) -> None:
        """Notes who else uses each flow's ends."""
        remotes = {flow.socket.remote for flow in self._flows.values()}
        seen: dict[_Ends, list[Connection]] = {}
        for connection in connections:
            if connection.socket.remote in remotes:
                seen.setdefault(_ends(connection.socket, context), []).append(connection)
        for ends, flow in self._flows.items():
            flow.sightings = {c: at for c, at in flow.sightings.items() if context.time - at < MEMORY_SECONDS}
            for connection in seen.get(ends, ()):
                flow.user = flow.user or connection.account
                if connection.account:
                    flow.is_shared |= connection.account is not flow.user
                    if connection.is_closed and connection.last_seen - connection.first_seen < SHORT_SECONDS:
                        flow.sightings[connection.socket.cookie] = connection.last_seen
            flow.is_shared |= _has_outsider(seen.get(ends, ()))


def _has_outsider(connections: Collection[Connection]) -> bool:
    """A job's own socket has no owner either if it closed before its process was read."""
    makers = {(c.socket.uid, c.socket.cgroup) for c in connections if c.account}
    return any(
        c.last_seen - c.first_seen >= SHORT_SECONDS
        or (makers and (c.socket.uid, c.socket.cgroup) not in makers)
        for c in connections
        if c.socket.inode and not c.account
    )


def _only(accounts: Collection[TcpAccount | None]) -> TcpAccount | None:
    return next(iter(accounts)) if len(accounts) == 1 else None


def _usual_user(flow: _Flow, jobs: Collection[TcpAccount], context: PeerContext) -> TcpAccount | None:
    """Returns the job that keeps connecting to this port, unless another job may do so too quickly to be seen."""
    if not flow.user or flow.user not in jobs or len(flow.sightings) < LEAST_SIGHTINGS:
        return None
    others = [job for job in jobs if job is not flow.user]
    if not others:
        return flow.user
    is_its_rank = flow.socket.remote in flow.user.peers.addresses and not context.is_service(flow.socket)
    return (
        flow.user if is_its_rank and all(job.peers.excludes(flow.socket, context) for job in others) else None
    )


def _add_to_account(flow: _Flow, account: TcpAccount, context: PeerContext) -> None:
    is_peer = account.peers.is_known(flow.socket, context)
    if is_peer is None and context.time - flow.waiting[0].last_seen < NAME_WAIT_SECONDS:
        return
    total = account.total("job" if is_peer else "external", *context.interface_of(flow.socket))
    for connection in flow.waiting:
        connection.sent, connection.received = connection.socket.sent, connection.socket.received
        total[TX] += connection.sent
        total[RX] += connection.received
    flow.waiting = []
