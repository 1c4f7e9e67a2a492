"""Ties the sockets of each network namespace to jobs."""

from collections.abc import Collection

from ibexporter import config
from ibexporter.analysis.job.profile import Role
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.tcp.connections import TcpAccount, TcpLedger
from ibexporter.analysis.tcp.peers import PeerContext, Site
from ibexporter.analysis.tcp.short_connections import ShortConnections
from ibexporter.model.networking import Socket
from ibexporter.model.readings import Readings


class Networks:
    def __init__(self, peers: config.Peers) -> None:
        self.site = Site(peers)
        self._ledgers: dict[int, tuple[TcpLedger, ShortConnections]] = {}
        self._by_inode: dict[int, tuple[TcpAccount, Role]] = {}
        self._by_cgroup: dict[int, TcpAccount] = {}
        self._networks: dict[TcpAccount, set[int]] = {}  # Empty for a job whose processes cannot be read.
        self.lookups: tuple[bytes, ...] = ()

    def follow(self, jobs: Collection[JobTracker]) -> None:
        self._by_inode = {i: (job.tcp, role) for job in jobs for i, role in job.profile.sockets.items()}
        self._by_cgroup = {cgroup: job.tcp for job in jobs for cgroup in job.reading.cgroup_ids}
        self._networks = {job.tcp: {p.network for p in job.reading.processes if p.network} for job in jobs}

    def update(self, observation: Readings, devices: DeviceTable, jobs: Collection[JobTracker]) -> None:
        # A namespace that cannot be read for a while keeps its ledger, or its sockets would be counted again.
        used = {network for job in jobs for network in (observation.own_network, *job.profile.networks)}
        self._ledgers = {
            n: self._ledgers.get(n) or (TcpLedger(), ShortConnections(n == observation.own_network))
            for n in used.union(observation.networks)
        }
        readings = {network: reading for network, reading in observation.networks.items() if reading}
        lookups: dict[bytes, int] = {}
        fabric = devices.netdevs() if readings else {}
        for network, reading in readings.items():
            around = PeerContext(
                reading.time,
                self.site,
                observation.names,
                reading.addresses,
                fabric,
                reading.listening_ports,
                lookups,
            )
            ledger, short = self._ledgers[network]
            unowned = ledger.update(reading, self._owner_of, around)
            users = {
                account
                for account, networks in self._networks.items()
                if network in (networks or (observation.own_network,))
            }
            short.update(reading, unowned, ledger.connections, users, self._owner_of, around)
        if readings or not jobs:
            self.lookups = tuple(sorted(lookups, key=lookups.__getitem__, reverse=True))

    def _owner_of(self, socket: Socket) -> tuple[TcpAccount | None, Role | None]:
        return self._by_inode.get(socket.inode) or (self._by_cgroup.get(socket.cgroup), None)
