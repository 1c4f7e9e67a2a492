"""Holds one job's state from its first sight to its end. Its readings and port use go in, and its view comes out.

A sample calls `set_reading` if the job was read anew, then `add_port_use`, `decide` (or `end`), `examine` if
findings are due, and `view`. A step is one set of ranks, and each step gets a verdict of its own.
"""

import ipaddress
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from ibexporter.analysis.job.explanation import ExplainedVerdict, Explainer, JobSample, NodeState, facts_of
from ibexporter.analysis.job.finding_tracker import POLLING_SERVERS, FindingTracker, JobBytes, RunningJob
from ibexporter.analysis.job.lifetime import Lifetime
from ibexporter.analysis.job.port_use import JobPorts, JobPortUse
from ibexporter.analysis.job.totals import Totals
from ibexporter.analysis.job.verdict import ON_TCP, Circumstances, VerdictFigures, VerdictTracker
from ibexporter.analysis.networks import JobSockets
from ibexporter.analysis.rdma.owners import JobAccess
from ibexporter.analysis.tcp.connections import TcpAccount
from ibexporter.diagnoses import causes
from ibexporter.model.hardware import PortId
from ibexporter.model.hostlist import HostList
from ibexporter.model.port_load import FabricUse
from ibexporter.model.profile import Profile, Role, build_profile
from ibexporter.model.snapshot import JobState, JobView, PortState
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import TICKS_PER_SECOND, JobActivity, JobReading

# A report names this many peers, which shows their network and still fits on a line or two.
MOST_PEERS_SHOWN = 8
# A step's verdict is shown this long after its ranks have gone, so that a scrape each minute sees it.
LAST_VERDICT_SECONDS = 60
# A job's first reading of its sockets covers no time, so it counts as this long to give a finite rate.
SHORTEST_READING_SECONDS = 0.1
# A step is named after at most this many of the scheduler's steps, to keep its name short.
MOST_STEP_NAMES = 3
# With these reasons for `unknown`, a job that seems silent may not be.
REASONS_THAT_HIDE_TRAFFIC = (
    "network_namespace",
    "sockets_unreadable",
    "traffic_unattributable",
    "too_large",
    "device_in_pod",
)


@dataclass
class _Times:
    first_seen: float
    counted: float
    sockets_read: float
    first_traffic: float | None = None
    last_traffic: float | None = None


@dataclass
class _Ranks:
    """The ranks of the present step, which lasts until their last bytes have been read."""

    identities: frozenset[tuple[int, int]] = frozenset()  # Each is a PID and its start time.
    gone_at: float | None = None
    # The verdict of the step before is shown until this step has its own, or until this time.
    last_verdict: ExplainedVerdict = field(default_factory=ExplainedVerdict)
    last_verdict_until: float = -math.inf


class JobTracker:
    def __init__(self, reading: JobReading, now: float, wall_time: float) -> None:
        self.reading = JobReading(reading.id, reading.scheduler, reading.run)
        self.state = JobState(reading.id, reading.scheduler, round(wall_time, 3), is_partial=reading.predates)
        self.figures: VerdictFigures | None = None  # The verdict in `state` was reached on these.
        self.ended_at: float | None = None
        self.totals = Totals(now)
        self.findings = FindingTracker(now, reading.predates)
        self._profile = Profile()
        self._ports = JobPorts()
        self._tcp = TcpAccount(reading.predates)
        self._verdicts = VerdictTracker()
        self._explainer = Explainer()
        self._lifetime = Lifetime()
        self._times = _Times(now, now, now)
        self._ranks = _Ranks()
        self._node_network = 0

    @property
    def undecided(self) -> Mapping[PortId, int]:
        return self._ports.undecided

    @property
    def may_yet_fall_back(self) -> bool:
        return self._explainer.explained.verdict is Verdict.IDLE

    @property
    def is_off_tcp(self) -> bool:
        return self._explainer.explained.verdict in (Verdict.RDMA, Verdict.LOCAL_ONLY)

    @property
    def is_close_to_verdict(self) -> bool:
        return self._verdicts.is_close_to_verdict

    def access(self) -> JobAccess:
        is_unreadable = bool(self.reading.obstacle)
        return JobAccess(
            device_files=self._profile.device_files,
            can_hide=self._profile.can_hide or is_unreadable,
            is_single_node=self._tcp.peers.is_single_node,
            is_unreadable=is_unreadable,
            wants_proof=self._verdicts.wants_proof,
            lane_request=self._explainer.lane_request,
        )

    def sockets(self) -> JobSockets:
        return JobSockets(self._tcp, self.reading, self._profile)

    def set_reading(self, reading: JobReading, now: float) -> None:
        peers = self._tcp.peers
        is_requeued = self.ended_at is not None or reading.run != self.reading.run
        if is_requeued:
            self._verdicts = VerdictTracker()
            self.ended_at = None
            self._times.counted = now
            peers.addresses.clear()
        profile = self._profile = build_profile(reading.processes, None if reading.pods else reading.uid)
        peers.pods = reading.pods
        if reading.hints.host_lists != self.reading.hints.host_lists:
            peers.set_hosts(HostList(reading.hints.host_lists))
        if reading.hints.nodes or profile.spans_nodes is not None:
            peers.spans_nodes = (reading.hints.nodes or 1) > 1 or bool(profile.spans_nodes)
        self.reading = reading

        ranks = self._ranks
        if not ranks.identities.isdisjoint(profile.ranks):
            ranks.identities, ranks.gone_at = profile.ranks, None
        elif ranks.identities and ranks.gone_at is None:
            ranks.gone_at = now
        elif not ranks.identities and profile.ranks:
            self._next_step(now, profile.ranks)

    def add_port_use(self, use: JobPortUse) -> None:
        self._ports = use.ports or self._ports
        self.totals.add_port_use(use)
        for bounds in use.bounds:
            self._verdicts.add_rdma(bounds)

    def decide(self, node: NodeState, has_ended: bool = False) -> None:
        """Brings the verdict, its causes and the job's time under them up to date."""
        ranks, profile = self._ranks, self._profile
        self._node_network = node.own_network
        were_sockets_read, obstacle = _socket_status(profile, node)
        # Sockets that cannot be read, or never will be again, are not worth waiting for.
        has_tcp = were_sockets_read or bool(obstacle) or has_ended
        # The last bytes of ranks that have gone come with the next reading of the sockets.
        have_ranks_gone = ranks.gone_at is not None and (node.now > ranks.gone_at or bool(profile.ranks))
        is_step_over = has_ended or (has_tcp and have_ranks_gone)

        if has_tcp:
            self._add_tcp(node.now)
        self._decide_by_traffic(node, is_step_over)
        job = JobSample(
            reading=self.reading,
            profile=profile,
            opened_ports=self._ports.opened,
            ranks=ranks.identities,
            have_ranks_gone=has_ended or ranks.gone_at is not None,
            is_single_node=self._tcp.peers.is_single_node,
            sockets_obstacle=obstacle,
        )
        self.state = self._explainer.update(self.state, job, self._verdicts, node)
        self._count_time(node, is_deciding=self._verdicts.is_deciding and not has_ended)
        if is_step_over:
            self._end_step(node.now)
            self._next_step(node.now, frozenset() if has_ended else profile.ranks)
        self._update_state(node.now)

    def end(self, node: NodeState) -> None:
        """The job ends even if its last verdict fails."""
        try:
            self.decide(node, has_ended=True)
        finally:
            self.ended_at = node.now
            self._ports = JobPorts()
            self._update_state(node.now)

    def examine(
        self, now: float, ports: Sequence[PortState], fabric: FabricUse, activity: JobActivity | None
    ) -> None:
        """Brings the findings up to date."""
        profile, reading, peers = self._profile, self.reading, self._tcp.peers
        if reading.obstacle or self.state.unknown_reason in REASONS_THAT_HIDE_TRAFFIC:
            profile = Profile()
        running = RunningJob(
            reading.id,
            causes.carrier(facts_of(profile, ports, bool(self._ports.opened), self._node_network)),
            frozenset(reading.pids),
            tuple(pid for pid, _ in profile.ranks),
            self._bytes_so_far(),
            spans_nodes=bool(peers.spans_nodes or peers.addresses),
            has_resources=bool(self.undecided),
            undecided=sum(self.undecided.values()),
            is_on_tcp=self._verdicts.verdict in ON_TCP,
            is_server=any(process.name.startswith(POLLING_SERVERS) for process in reading.processes),
            activity=activity,
        )
        self.findings.look(now, running, fabric)
        self._update_state(now)

    def view(self, now: float) -> JobView:
        times = self._times
        until = now if self.ended_at is None else self.ended_at
        peers = islice(self._tcp.peers.addresses, MOST_PEERS_SHOWN)
        view = JobView(
            self.state,
            self._lifetime.life(self.state, self.totals.rdma_bytes, self._tcp.peer_bytes),
            seconds=until - times.first_seen,
            peers=tuple(str(ipaddress.ip_address(address)) for address in peers),
            first_traffic_after=None
            if times.first_traffic is None
            else times.first_traffic - times.first_seen,
            quiet_seconds=None if times.last_traffic is None else until - times.last_traffic,
            findings=self.findings.current,
            past_findings=self.findings.lasting,
            incomplete_setup=self._explainer.incomplete_facts,
        )
        return self.totals.fill(view, self._tcp, now)

    def _add_tcp(self, now: float) -> None:
        seconds = max(now - self._times.sockets_read, SHORTEST_READING_SECONDS)
        self._times.sockets_read = now
        self._verdicts.add_tcp(
            now, seconds, self._tcp.take_recent(Role.RANK), self._tcp.take_recent(Role.OTHER)
        )

    def _decide_by_traffic(self, node: NodeState, is_step_over: bool) -> None:
        now, times, facts = node.now, self._times, self._explainer.facts
        circumstances = Circumstances(
            tcp_is_expected=self.reading.exempt or not node.has_adapter,
            has_resources=bool(self.undecided),
            runs_only_mpi=facts.uses_mpi and not facts.uses_nccl,
        )
        # A step that is over cannot wait for undecided bytes.
        pending_bytes = 0 if is_step_over else sum(self.undecided.values())
        if self._verdicts.decide(pending_bytes, self._ports.undecided_since, circumstances):
            if times.first_traffic is None:
                times.first_traffic = now
            times.last_traffic = now
            self.findings.progress.see_traffic(now)
        if self._tcp.earlier_rank_bytes and self._ranks.identities:
            age = now - min(started for _, started in self._ranks.identities) / TICKS_PER_SECOND
            self._verdicts.add_earlier_tcp(self._tcp.earlier_rank_bytes, age, circumstances)
        if is_step_over:
            self._verdicts.finish(circumstances)

    def _count_time(self, node: NodeState, is_deciding: bool) -> None:
        seconds = node.now - self._times.counted
        self._times.counted = node.now
        explained = self._explainer.explained
        self._lifetime.count(seconds, explained.verdict, explained.causes, is_deciding)
        for port in node.ports:
            # A job on TCP uses no port, and any of them may be the reason.
            if port.problems and (port.id in self.undecided or explained.verdict is Verdict.TCP_FALLBACK):
                self.totals.count_problems(port, seconds)

    def _end_step(self, now: float) -> None:
        if self._verdicts.verdict is not Verdict.IDLE:
            self._ranks.last_verdict = self._explainer.explained
            self._ranks.last_verdict_until = now + LAST_VERDICT_SECONDS
        self._verdicts.start_over()
        self._tcp.earlier_rank_bytes = 0

    def _next_step(self, now: float, identities: frozenset[tuple[int, int]]) -> None:
        self.findings.next_step(now, self._bytes_so_far(), follows_ranks=bool(self._ranks.identities))
        self._ranks.identities, self._ranks.gone_at = identities, None
        self._explainer.next_step()
        names = sorted({self.reading.steps.get(pid, "") for pid, _ in identities})
        name = "+".join(names[:MOST_STEP_NAMES]) if names else None
        self._lifetime.next_step(name, self.totals.rdma_bytes, self._tcp.peer_bytes)

    def _bytes_so_far(self) -> JobBytes:
        totals, tcp = self.totals, self._tcp
        return JobBytes(
            totals.by_port(with_possible=True), totals.rdma_bytes, tcp.rank_bytes, tcp.external_bytes
        )

    def _update_state(self, now: float) -> None:
        shown = self._explainer.explained
        if shown.verdict is Verdict.IDLE and now < self._ranks.last_verdict_until:
            shown = self._ranks.last_verdict
        self.figures = shown.figures
        state = replace(
            self.state,
            verdict=shown.verdict,
            unknown_reason=shown.unknown_reason,
            causes=shown.causes,
            ended=self.ended_at is not None,
            ports=tuple(sorted(self._ports.opened)),
            findings=tuple(finding.code for finding in self.findings.current),
        )
        # Readers skip a state that is the same object as before.
        if state != self.state:
            self.state = state


def _socket_status(profile: Profile, node: NodeState) -> tuple[bool, str]:
    """Returns whether the job's sockets were read in this sample, and the reason if they never can be."""
    networks = profile.networks or {node.own_network}
    if networks <= node.sockets_read.keys():
        return any(node.sockets_read[network] for network in networks), ""
    return False, "network_namespace" if node.own_network in node.sockets_read else "sockets_unreadable"
