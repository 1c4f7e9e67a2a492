"""Takes the sockets of each network namespace, and adds their bytes to the TCP account of the job that owns each."""

from collections.abc import Sequence
from typing import NamedTuple

from ibexporter import config
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.tcp.connections import TcpAccount, TcpLedger
from ibexporter.analysis.tcp.peers import PeerContext, Site
from ibexporter.analysis.tcp.short_connections import ShortConnections
from ibexporter.model.networking import Socket
from ibexporter.model.profile import Profile, Role
from ibexporter.model.readings import Readings
from ibexporter.model.workload import JobReading


class JobSockets(NamedTuple):
    """A job's TCP account, and what tells which sockets are the job's."""

    account: TcpAccount
    reading: JobReading
    profile: Profile


class Networks:
    def __init__(self, peers: config.Peers) -> None:
        self.site = Site(peers)
        self.lookups: tuple[bytes, ...] = ()  # These addresses need a name. The busiest comes first.
        self._ledgers: dict[int, tuple[TcpLedger, ShortConnections]] = {}
        self._by_inode: dict[int, tuple[TcpAccount, Role]] = {}
        self._by_cgroup: dict[int, TcpAccount] = {}
        # A job whose processes cannot be read has no namespaces here, and is taken to use the host's.
        self._namespaces_of: dict[TcpAccount, set[int]] = {}
        self._namespaces_with_sockets: set[int] = set()

    def follow(self, jobs: Sequence[JobSockets]) -> None:
        """Takes the running jobs, whenever one of them has changed."""
        self._by_inode = {
            inode: (job.account, role) for job in jobs for inode, role in job.profile.sockets.items()
        }
        self._by_cgroup = {cgroup: job.account for job in jobs for cgroup in job.reading.cgroup_ids}
        self._namespaces_of = {
            job.account: {process.network for process in job.reading.processes if process.network}
            for job in jobs
        }
        self._namespaces_with_sockets = {network for job in jobs for network in job.profile.networks}

    def update(self, readings: Readings, devices: DeviceTable) -> dict[int, bool]:
        """Returns, for each namespace that can be read, whether its sockets were read in this sample."""
        self._keep_ledgers(readings)
        fresh = {network: reading for network, reading in readings.networks.items() if reading}
        lookups: dict[bytes, int] = {}
        fabric_interfaces = devices.netdevs() if fresh else {}
        for network, reading in fresh.items():
            context = PeerContext(
                time=reading.time,
                site=self.site,
                names=readings.names,
                addresses=reading.addresses,
                fabric_interfaces=fabric_interfaces,
                listening_ports=reading.listening_ports,
                lookups=lookups,
            )
            ledger, short = self._ledgers[network]
            unowned = ledger.update(reading, self._owner_of, context)
            users = {
                account
                for account, namespaces in self._namespaces_of.items()
                if network in (namespaces or (readings.own_network,))
            }
            short.update(reading, unowned, ledger.connections, users, self._owner_of, context)
        if fresh or not self._namespaces_of:
            self.lookups = tuple(sorted(lookups, key=lookups.__getitem__, reverse=True))
        return {network: network in fresh for network in readings.networks}

    def _keep_ledgers(self, readings: Readings) -> None:
        """A namespace that cannot be read for a while keeps its ledger, or its sockets would be counted again."""
        used = self._namespaces_with_sockets.union(readings.networks)
        if self._namespaces_of:
            used.add(readings.own_network)
        self._ledgers = {
            network: self._ledgers.get(network)
            or (TcpLedger(), ShortConnections(network == readings.own_network))
            for network in used
        }

    def _owner_of(self, socket: Socket) -> tuple[TcpAccount | None, Role | None]:
        return self._by_inode.get(socket.inode) or (self._by_cgroup.get(socket.cgroup), None)
