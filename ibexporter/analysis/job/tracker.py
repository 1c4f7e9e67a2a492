"""Follows one job from its first sight to a little after its end."""

import ipaddress
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from ibexporter.analysis.job.finding_tracker import POLLING_SERVERS, FindingTracker, JobBytes, Subject
from ibexporter.analysis.job.lifetime import Lifetime
from ibexporter.analysis.job.profile import NO_RUNTIME, Profile, Role, build_profile, library
from ibexporter.analysis.job.totals import Totals
from ibexporter.analysis.job.verdict import ON_TCP, Circumstances, VerdictFigures, VerdictTracker
from ibexporter.analysis.link.lane_use import LaneRequest
from ibexporter.analysis.link.loads import FabricUse
from ibexporter.analysis.rdma.owners import JobAccess
from ibexporter.analysis.tcp.connections import TcpAccount
from ibexporter.diagnoses import causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.requests import check_requests, lane_request_of
from ibexporter.model.hardware import PortId
from ibexporter.model.hostlist import HostList
from ibexporter.model.records import Record
from ibexporter.model.snapshot import Finding, JobState, JobView, PortState
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import TICKS_PER_SECOND, JobActivity, JobReading

PEERS_SHOWN = 8
# A step's verdict is shown for this long after its ranks have gone, unless the next step shows its own.
VERDICT_LINGERS = 60
# Past a limit, what was not read could change any other verdict.
CONVICTIONS = (Verdict.TCP_FALLBACK, Verdict.MIXED)
# With these, a job that seems silent may not be.
BLIND_SPOTS = (
    "network_namespace",
    "sockets_unreadable",
    "traffic_unattributable",
    "too_large",
    "device_in_pod",
)


class NodeView(Record, frozen=True):
    """The node, as one job's verdict sees it at one sample."""

    now: float
    ports: Sequence[PortState]
    has_adapter: bool
    own_network: int
    sockets_were_read: bool
    sockets_obstacle: str


class ExplainedVerdict(NamedTuple):
    verdict: Verdict = Verdict.IDLE
    unknown_reason: str = ""
    causes: tuple[Finding, ...] = ()


@dataclass
class _Times:
    began: float
    counted: float
    sockets_read: float
    traffic: tuple[float, float] | None = None  # the first and the last


@dataclass
class _Ranks:
    """Those that are being judged, which may have gone a moment ago."""

    identities: frozenset[tuple[int, int]] = frozenset()
    gone_at: float | None = None
    facts: JobFacts = field(default_factory=lambda: JobFacts((), NO_RUNTIME, (), holds_device=False))
    # A link that fails or is repaired later does not change why the ranks chose TCP.
    ports_at_start: Sequence[PortState] | None = None
    ports_at_fallback: Sequence[PortState] | None = None
    basis: tuple[object, ...] = ()
    incomplete: JobFacts | None = None  # that of the last fallback, if some of its files could not be read
    explained: ExplainedVerdict = field(default_factory=ExplainedVerdict)
    lane_request: LaneRequest | None = None
    # What the ranks before them were found to do, and until when that is shown.
    before: tuple[ExplainedVerdict, float] = field(default_factory=lambda: (ExplainedVerdict(), -math.inf))


class JobTracker:
    def __init__(self, reading: JobReading, now: float, wall_time: float) -> None:
        self.reading = JobReading(reading.id, reading.scheduler, reading.run)
        self.profile = Profile()
        self.tcp = TcpAccount(reading.predates)
        self.verdicts = VerdictTracker()
        self.totals = Totals(now)
        self.ports: frozenset[PortId] = frozenset()
        # For each port on which it has resources: the bytes there that may yet prove to be its own.
        self.undecided: dict[PortId, int] = {}
        self.pending_since = math.inf  # when the first of those bytes moved
        self.ended_at: float | None = None
        self.state = JobState(reading.id, reading.scheduler, round(wall_time, 3), is_partial=reading.predates)
        self.findings = FindingTracker(now, reading.predates)
        self._lifetime = Lifetime()
        self._times = _Times(now, now, now)
        self._ranks = _Ranks()
        self._node_network = 0
        self.figures: VerdictFigures | None = None

    def see(self, reading: JobReading, now: float) -> None:
        if self.ended_at is not None or reading.run != self.reading.run:  # requeued
            self.verdicts, self.ended_at, self._times.counted = VerdictTracker(), None, now
            self.tcp.peers.addresses.clear()
        self.profile = build_profile(reading.processes, None if reading.pods else reading.uid)
        self.tcp.peers.pods = reading.pods
        if reading.hints.host_lists != self.reading.hints.host_lists:
            self.tcp.peers.set_hosts(HostList(reading.hints.host_lists))
        nodes, spans_nodes = reading.hints.nodes, self.profile.spans_nodes
        if nodes or spans_nodes is not None:
            self.tcp.peers.spans_nodes = (nodes or 1) > 1 or bool(spans_nodes)
        self.reading = reading
        ranks = self._ranks
        if not ranks.identities.isdisjoint(self.profile.ranks):
            ranks.identities, ranks.gone_at = self.profile.ranks, None
        elif ranks.identities and ranks.gone_at is None:
            ranks.gone_at = now
        elif not ranks.identities and self.profile.ranks:
            self._next_step(now)

    @property
    def is_single_node(self) -> bool:
        """What the environment claims never outweighs traffic to a peer."""
        return self.tcp.peers.spans_nodes is False and not self.tcp.peers.addresses

    @property
    def may_yet_fall_back(self) -> bool:
        return self._ranks.explained.verdict is Verdict.IDLE

    @property
    def is_off_tcp(self) -> bool:
        return self._ranks.explained.verdict in (Verdict.RDMA, Verdict.LOCAL_ONLY)

    def claim(self) -> JobAccess:
        profile, is_unreadable = self.profile, bool(self.reading.obstacle)
        can_hide = profile.can_hide or is_unreadable
        return JobAccess(
            profile.device_files,
            can_hide,
            self.is_single_node,
            is_unreadable,
            self.verdicts.wants_proof,
            self._ranks.lane_request,
        )

    def update(self, node: NodeView, has_ended: bool) -> None:
        """Brings the verdict, what explains it and the job's record up to date."""
        now, times, ranks = node.now, self._times, self._ranks
        self._node_network = node.own_network
        runs_only_mpi = ranks.facts.uses_mpi and not ranks.facts.uses_nccl
        circumstances = Circumstances(
            self.reading.exempt or not node.has_adapter, bool(self.undecided), runs_only_mpi
        )
        is_read = node.sockets_were_read or bool(node.sockets_obstacle) or has_ended
        if is_read:
            seconds, times.sockets_read = max(now - times.sockets_read, 0.1), now
            self.verdicts.add_tcp(
                now, seconds, self.tcp.take_recent(Role.RANK), self.tcp.take_recent(Role.OTHER)
            )
        # The last bytes of ranks that have gone come with the next reading of the sockets.
        is_over = has_ended or (
            is_read and ranks.gone_at is not None and (now > ranks.gone_at or bool(self.profile.ranks))
        )
        if self.verdicts.decide(
            0 if is_over else sum(self.undecided.values()), self.pending_since, circumstances
        ):
            times.traffic = (times.traffic or (now, now))[0], now
            self.findings.progress.see_traffic(now)
        if self.tcp.earlier_rank_bytes and ranks.identities:
            age = now - min(started for _, started in ranks.identities) / TICKS_PER_SECOND
            self.verdicts.add_earlier_tcp(self.tcp.earlier_rank_bytes, age, circumstances)
        if is_over:
            self.verdicts.finish(circumstances)
        self._rule(node, has_ended)
        self._count(node, is_deciding=self.verdicts.is_deciding and not has_ended)

        if is_over:
            if self.verdicts.verdict is not Verdict.IDLE:
                ranks.before = ranks.explained, now + VERDICT_LINGERS
            self.verdicts.start_over()
            self.tcp.earlier_rank_bytes = 0
            self._next_step(now, has_ended)
        self._show(now)

    def end(self, now: float) -> None:
        self.ended_at, self.ports = now, frozenset()
        self._show(now)

    def view(self, now: float) -> JobView:
        until = now if self.ended_at is None else self.ended_at
        began, traffic = self._times.began, self._times.traffic
        view = JobView(
            self.state,
            self._lifetime.life(self.state, self.totals.rdma_bytes, self.tcp.peer_bytes),
            seconds=until - began,
            peers=tuple(str(ipaddress.ip_address(a)) for a in islice(self.tcp.peers.addresses, PEERS_SHOWN)),
            first_traffic_after=traffic and traffic[0] - began,
            quiet_seconds=traffic and until - traffic[1],
            findings=self.findings.current,
            past_findings=self.findings.lasting,
            incomplete_setup=self._ranks.incomplete,
        )
        return self.totals.fill(view, self.tcp, now)

    def examine(
        self, now: float, ports: Sequence[PortState], fabric: FabricUse, activity: JobActivity | None
    ) -> None:
        profile, reading = self.profile, self.reading
        if reading.obstacle or self.state.unknown_reason in BLIND_SPOTS:
            profile = Profile()
        subject = Subject(
            reading.id,
            causes.carrier(self._case(profile, ports, bool(self.ports))),
            frozenset(reading.pids),
            tuple(pid for pid, _ in profile.ranks),
            self._moved(),
            spans_nodes=bool(self.tcp.peers.spans_nodes or self.tcp.peers.addresses),
            has_resources=bool(self.undecided),
            undecided=sum(self.undecided.values()),
            is_on_tcp=self.verdicts.verdict in ON_TCP,
            is_server=any(process.name.startswith(POLLING_SERVERS) for process in reading.processes),
            activity=activity,
        )
        self.findings.look(now, subject, fabric)
        self._show(now)

    def _case(self, profile: Profile, ports: Sequence[PortState], holds_device: bool) -> JobFacts:
        has_own_network = bool(profile.networks - {self._node_network})
        return JobFacts(profile.stacks, profile.runtime, ports, holds_device, has_own_network)

    def _moved(self) -> JobBytes:
        totals, tcp = self.totals, self.tcp
        return JobBytes(
            totals.by_port(with_possible=True), totals.rdma_bytes, tcp.rank_bytes, tcp.external_bytes
        )

    def _next_step(self, now: float, has_ended: bool = False) -> None:
        ranks = self._ranks
        self.findings.next_step(now, self._moved(), follows_ranks=bool(ranks.identities))
        ranks.identities, ranks.gone_at = frozenset() if has_ended else self.profile.ranks, None
        ranks.ports_at_start = ranks.ports_at_fallback = None
        names = sorted({self.reading.steps.get(pid, "") for pid, _ in ranks.identities})
        self._lifetime.next_step(
            "+".join(names[:3]) if names else None, self.totals.rdma_bytes, self.tcp.peer_bytes
        )

    def _count(self, node: NodeView, is_deciding: bool) -> None:
        seconds, self._times.counted = node.now - self._times.counted, node.now
        explained = self._ranks.explained
        self._lifetime.count(seconds, explained.verdict, explained.causes, is_deciding)
        for port in node.ports:
            # A job on TCP uses no port, and any of them may be the reason.
            if port.problems and (port.id in self.undecided or explained.verdict is Verdict.TCP_FALLBACK):
                self.totals.count_problems(port, seconds)

    def _rule(self, node: NodeView, has_ended: bool) -> None:
        ranks, profile = self._ranks, self.profile
        verdict, reason = self._verdict(node)
        if ranks.ports_at_start is None and node.has_adapter:
            ranks.ports_at_start = node.ports
        basis = (verdict, reason, self.reading, self.ports, node.ports, ranks.identities)
        if basis == ranks.basis:
            return
        ranks.basis = basis
        # Once the ranks have gone, what they showed still stands.
        is_current = not has_ended and ranks.gone_at is None and (profile.ranks or not self.state.ranks)
        if is_current and profile.runtime is not NO_RUNTIME:
            ranks.facts = self._case(profile, node.ports, bool(self.ports))
            self._describe(node.ports)
        elif ranks.facts.runtime is NO_RUNTIME:  # nothing is known of the ranks, but the ports are
            ranks.facts = replace(ranks.facts, ports=node.ports)
        found: tuple[Finding, ...] = ()
        if verdict is Verdict.TCP_FALLBACK:
            found = self._explain_fallback(node.ports)
        elif verdict is Verdict.TCP_BY_DESIGN:
            found = causes.explain_design(ranks.facts)
        ranks.explained = ExplainedVerdict(verdict, reason, found)
        self.figures = self.verdicts.figures
        reading = self.reading
        hints = replace(reading.hints, host_lists=())
        self.state = replace(
            self.state,
            uid=reading.uid,
            user=reading.user,
            hints=hints,
            output=reading.output,
            pods=reading.pods.names if reading.pods else (),
        )

    def _explain_fallback(self, ports: Sequence[PortState]) -> tuple[Finding, ...]:
        """By the ports as they were when the ranks chose: at their start, or else as they began to use TCP."""
        ranks = self._ranks
        if ranks.ports_at_fallback is None:
            ranks.ports_at_fallback = ports
        explanations = []
        for earlier in (ranks.ports_at_start, ranks.ports_at_fallback):
            if earlier is not None:
                facts = replace(ranks.facts, ports=earlier)
                explanations.append((facts, causes.explain(facts)))
        facts, found = next((each for each in explanations if _is_certain(each[1][0])), explanations[0])
        ranks.incomplete = facts if any(file.settings is None for file in facts.runtime.files) else None
        return found

    def _describe(self, ports: Sequence[PortState]) -> None:
        state, profile = self.state, self.profile
        held = [port for port in ports if port.id in self.ports]
        facts = causes.carrier(self._case(profile, held or ports, bool(held)))
        requested, faults = check_requests(facts)
        self._ranks.lane_request = lane_request_of(requested, facts) if profile.ranks else None
        self.state = replace(
            state,
            stacks=profile.stacks,
            can_hide=profile.can_hide,
            ucx_avoids_devx=bool(library(profile.runtime, "libuct_ib")) and not profile.can_hide,
            ranks=max(len(profile.ranks), state.ranks),
            ranks_on_shared_memory=max(profile.ranks_on_shared_memory, state.ranks_on_shared_memory),
            requested=requested if profile.ranks else (),
            request_faults=faults if profile.ranks else (),
        )

    def _show(self, now: float) -> None:
        state, explained, (before, until) = self.state, self._ranks.explained, self._ranks.before
        if explained.verdict is Verdict.IDLE and now < until:
            explained = before
        shown = (explained, self.ended_at is not None, tuple(sorted(self.ports)))
        if shown != ((state.verdict, state.unknown_reason, state.causes), state.ended, state.ports):
            self.state = replace(state, **explained._asdict(), ended=shown[1], ports=shown[2])
        if (findings := tuple(finding.code for finding in self.findings.current)) != state.findings:
            self.state = replace(self.state, findings=findings)

    def _verdict(self, node: NodeView) -> tuple[Verdict, str]:
        verdict, reading = self.verdicts.verdict, self.reading
        if reading.is_cut_short and verdict not in CONVICTIONS:
            return Verdict.UNKNOWN, "too_large"
        if self.is_single_node and not reading.obstacle:
            return Verdict.LOCAL_ONLY, ""
        if obstacle := reading.obstacle or node.sockets_obstacle or self._unseen_device(node):
            return Verdict.UNKNOWN, obstacle
        if verdict is Verdict.UNKNOWN:
            return Verdict.UNKNOWN, "traffic_unattributable"
        return verdict, ""

    def _unseen_device(self, node: NodeView) -> str:
        """In exclusive mode, a virtual function that is moved into a pod leaves the host's lists."""
        profile = self.profile
        has_own_network = self.reading.pods and profile.networks - {node.own_network}
        known = (
            {file for port in node.ports for file in port.device.files}
            if has_own_network
            else profile.device_files
        )
        return "" if profile.device_files <= known else "device_in_pod"


def _is_certain(cause: Finding) -> bool:
    return not cause.inferred and cause.code != causes.UNDETERMINED.code
