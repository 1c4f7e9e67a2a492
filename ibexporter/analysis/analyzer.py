"""Ties ports, sockets and jobs together into a snapshot."""

from collections.abc import Sequence

from ibexporter import config
from ibexporter.analysis.job.profile import Role
from ibexporter.analysis.job.tracker import JobTracker
from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.analysis.rdma.split import Packet
from ibexporter.analysis.rdma.step import Step
from ibexporter.analysis.tcp.connections import TcpAccount, TcpLedger
from ibexporter.analysis.tcp.peers import Site, Surroundings
from ibexporter.model.hardware import DeviceReading
from ibexporter.model.networking import Socket
from ibexporter.model.observation import Observation, Wants
from ibexporter.model.snapshot import JobView, PortState, Snapshot
from ibexporter.model.workload import JobReading

# An ended job's counters stay for the last scrape, and its report for an epilog.
LINGER_SECONDS = 300
MOST_ENDED_JOBS = 256
# Its last bytes arrive a little after it has gone, so its totals are announced this much later.
FINAL_SECONDS = 3


class Analyzer:
    def __init__(self, peers: config.Peers) -> None:
        self._site = Site(peers)
        self._devices = DeviceTable()
        self._jobs: dict[str, JobTracker] = {}
        self._ended: dict[str, JobTracker] = {}  # oldest first
        self._unannounced: dict[str, JobTracker] = {}
        self._final_views: dict[str, JobView] = {}
        self._ledgers: dict[int, TcpLedger] = {}
        self._job_of_pid: dict[int, str] = {}
        self._by_inode: dict[int, tuple[TcpAccount, Role]] = {}
        self._by_cgroup: dict[int, TcpAccount] = {}
        self._lookups: tuple[bytes, ...] = ()
        self.wants = Wants()
        self.finished: list[JobView] = []  # in the last update

    def update(self, observation: Observation) -> Snapshot:
        now = observation.time
        gone = self._follow_jobs(observation)
        self._devices.keep(observation.present)
        for device in observation.devices:
            self._attribute(device)
        self._count_tcp(observation)
        ports = self._devices.port_states(now)

        for job in self._jobs.values():
            self._judge(job, observation, ports, has_ended=False)
        for job in gone:
            self._judge(job, observation, ports, has_ended=True)
        self._retire(now)

        listed = (port.id.device for port in self._devices.ports.values() if port.ledger.wants_listing)
        faults = (fault.code for job in self._jobs.values() for fault in job.state.request_faults)
        self.wants = Wants(frozenset(listed), self._lookups, any(code.startswith("pkey") for code in faults))
        stale = {source.device for source in observation.sources if source.stale}
        views = [job.view(now) for job in self._jobs.values()]
        views += (self._final_views.get(job_id) or job.view(now) for job_id, job in self._ended.items())
        return Snapshot(
            observation.wall_time,
            self._devices.devices,
            self._devices.lost,
            ports,
            self._devices.traffic(stale),
            self._devices.counters(stale),
            tuple(views),
            tuple(observation.sources),
            observation.unrecognised,
            observation.jobs_over_limit,
            observation.process,
            observation.simulated,
        )

    def _judge(
        self, job: JobTracker, observation: Observation, ports: Sequence[PortState], has_ended: bool
    ) -> None:
        now, has_adapter, watched = observation.time, self._devices.has_had_adapter, observation.networks
        job.ports = frozenset(port for port in job.ports if port in self._devices.ports)
        networks = job.profile.networks or {observation.own_network}
        obstacle = ""
        if not networks <= watched.keys():
            obstacle = "network_namespace" if observation.own_network in watched else "sockets_unreadable"
        if obstacle or has_ended or any(watched[network] for network in networks):
            job.weigh(now, has_adapter)
        if has_ended:
            job.end(now, has_adapter)
        job.conclude(ports, obstacle)

    def _follow_jobs(self, observation: Observation) -> list[JobTracker]:
        """Returns the jobs that have just ended."""
        before, self._jobs = self._jobs, {}
        changed = False
        for reading in observation.jobs:
            if reading.id in self._jobs:
                continue
            job = before.pop(reading.id, None) or self._revive(reading, observation)
            self._jobs[reading.id] = job
            if job.reading is not reading:
                job.see(reading)
                changed = True
        for job_id, job in before.items():
            self._ended[job_id] = self._unannounced[job_id] = job
        if changed or before:
            jobs = self._jobs.values()
            self._job_of_pid = {pid: job.reading.id for job in jobs for pid in job.reading.pids}
            self._by_inode = {i: (job.tcp, role) for job in jobs for i, role in job.profile.sockets.items()}
            self._by_cgroup = {cgroup: job.tcp for job in jobs for cgroup in job.reading.cgroup_ids}
        return list(before.values())

    def _revive(self, reading: JobReading, observation: Observation) -> JobTracker:
        """A requeued job carries on its counters, which must not fall."""
        self._unannounced.pop(reading.id, None)
        self._final_views.pop(reading.id, None)
        return self._ended.pop(reading.id, None) or JobTracker(
            reading, observation.time, observation.wall_time
        )

    def _retire(self, now: float) -> None:
        self.finished = []
        while self._ended:
            job_id, job = next(iter(self._ended.items()))
            if len(self._ended) <= MOST_ENDED_JOBS and now - (job.ended_at or now) < LINGER_SECONDS:
                break
            del self._ended[job_id]
            self._final_views.pop(job_id, None)
        for job_id, job in list(self._unannounced.items()):
            if now - (job.ended_at or 0) >= FINAL_SECONDS:
                del self._unannounced[job_id]
                self.finished.append(job.view(now))
                if job_id in self._ended:
                    self._final_views[job_id] = self.finished[-1]

    def _attribute(self, device: DeviceReading) -> None:
        opened = {self._job_of_pid.get(pid) for pid in device.usage.pids} if device.usage else set()
        holders = {
            job_id: job
            for job_id, job in self._jobs.items()
            if job_id in opened or not job.profile.device_files.isdisjoint(device.device.files)
        }
        unseen = not device.usage and any(job.reading.obstacle for job in self._jobs.values())
        for port, seconds, movement in self._devices.update(device):
            info = port.reading.info
            step = Step(
                device.time,
                movement.bytes,
                frozenset(holders),
                Packet(info.mtu + info.headers, info.headers),
                movement.ipoib,
                movement.listing,
                device.listing_period,
                device.device.hides_queue_pairs,
                device.device.counts_sequence,
                unseen_holders=unseen,
                proof_wanted=any(job.judge.wants_proof for job in holders.values()),
            )
            outcome = port.ledger.update(step, self._job_of_pid.get)
            port.sole_user.add(sum(movement.bytes or ()) + sum(movement.ipoib), outcome.credits)
            for job_id, attribution, amount in outcome.credits:
                if owner := self._for_credit(job_id):
                    owner.credit(port.id, attribution, amount)
            for job_id, job in self._jobs.items():
                if job_id in holders:
                    job.note_port(port.id, outcome.proof, seconds, movement.errors)
                if (job_id in holders) != (port.id in job.ports):
                    job.ports ^= {port.id}
            if movement.lanes and (user := port.sole_user.take()) and (owner := self._for_credit(user)):
                owner.credit_lanes(port.id, movement.lanes)

    def _for_credit(self, job_id: str) -> JobTracker | None:
        self._final_views.pop(job_id, None)
        return self._jobs.get(job_id) or self._ended.get(job_id)

    def _count_tcp(self, observation: Observation) -> None:
        self._ledgers = {
            network: self._ledgers.get(network) or TcpLedger() for network in observation.networks
        }
        readings = {network: reading for network, reading in observation.networks.items() if reading}
        lookups: dict[bytes, int] = {}
        fabric = self._devices.netdevs() if readings else set()
        for network, reading in readings.items():
            around = Surroundings(
                self._site, observation.names, reading.addresses, fabric, reading.listening_ports, lookups
            )
            self._ledgers[network].update(reading, self._owner_of, around)
        if readings or not self._jobs:
            self._lookups = tuple(sorted(lookups, key=lookups.__getitem__, reverse=True))

    def _owner_of(self, socket: Socket) -> tuple[TcpAccount | None, Role | None]:
        return self._by_inode.get(socket.inode) or (self._by_cgroup.get(socket.cgroup), None)
