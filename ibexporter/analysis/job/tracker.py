"""Follows one job from its first sight to a little after its end."""

import ipaddress
from collections.abc import Mapping, Sequence
from itertools import islice

from msgspec.structs import replace

from ibexporter.analysis.job import causes
from ibexporter.analysis.job.causes.case import Case
from ibexporter.analysis.job.profile import NO_RUNTIME, Profile, Role, build_profile
from ibexporter.analysis.job.requests import check_requests
from ibexporter.analysis.job.verdict import Judge, Sample
from ibexporter.analysis.rdma.proof import Proof
from ibexporter.analysis.tcp.connections import TcpAccount
from ibexporter.model.hardware import PortId
from ibexporter.model.hostlist import HostList
from ibexporter.model.records import RX, TX, Pair, add
from ibexporter.model.snapshot import (
    Finding,
    JobState,
    JobView,
    LaneBytes,
    PortState,
    Rates,
    RdmaBytes,
    TcpBytes,
    Verdict,
)
from ibexporter.model.workload import JobReading

PEERS_SHOWN = 8
RATE_SECONDS = 2.5


class JobTracker:
    def __init__(self, reading: JobReading, now: float, wall_time: float) -> None:
        self.reading = JobReading(reading.id, reading.scheduler, reading.run)
        self.profile = Profile()
        self.tcp = TcpAccount(reading.predates)
        self.judge = Judge()
        self.ports: frozenset[PortId] = frozenset()
        self.ended_at: float | None = None
        self.state = JobState(reading.id, reading.scheduler, round(wall_time, 3))
        self._ranks: frozenset[tuple[int, int]] = frozenset()
        self._rdma: dict[tuple[PortId, str], Pair] = {}
        self._lanes: dict[tuple[PortId, str], Pair] = {}
        self._link_errors: dict[tuple[PortId, str], int] = {}
        self._began = self._judged_at = self._rated_at = now
        self._credited = self._proven = self._unexplained = 0.0
        self._awaiting_proof = False
        self._is_doubtful = False
        self._first_traffic: float | None = None
        self._last_traffic: float | None = None
        self._totals_at_rating: dict[object, Pair] = {}
        self._rates: dict[object, Rates] = {}
        self._basis: tuple[object, ...] = ()
        self._case = Case((), self.profile.runtime, (), holds_device=False)

    def see(self, reading: JobReading) -> None:
        if self.ended_at is not None or reading.run != self.reading.run:  # requeued
            self.judge, self.ended_at = Judge(), None
            self.tcp.peers.addresses.clear()
        self.profile = build_profile(reading.processes, reading.uid)
        if self.profile.ranks:
            if self._ranks and self._ranks.isdisjoint(self.profile.ranks):
                self.judge.start_over()
            self._ranks = self.profile.ranks
        if reading.hints.host_lists != self.reading.hints.host_lists:
            self.tcp.peers.set_hosts(HostList(reading.hints.host_lists))
        nodes, spans_nodes = reading.hints.nodes, self.profile.spans_nodes
        if nodes or spans_nodes is not None:
            self.tcp.peers.single_node = nodes in (1, None) and not spans_nodes
        self.reading = reading

    def credit(self, port: PortId, attribution: str, amount: Pair) -> None:
        self._rdma[port, attribution] = add(self._rdma.get((port, attribution), (0, 0)), amount)
        self._credited += sum(amount)

    def credit_lanes(self, port: PortId, lanes: Mapping[str, Pair]) -> None:
        for lane, amount in lanes.items():
            self._lanes[port, lane] = add(self._lanes.get((port, lane), (0, 0)), amount)

    def note_port(self, port: PortId, proof: Proof, seconds: float, errors: Mapping[str, int]) -> None:
        """What happened on a port that the job holds."""
        job_id = self.reading.id
        self._proven += proof.proven.get(job_id, 0) * seconds
        self._awaiting_proof |= job_id in proof.awaiting
        if job_id in proof.may_hide:
            self._unexplained += proof.unexplained * seconds
        self._is_doubtful |= job_id in proof.in_doubt
        for name, count in errors.items():
            self._link_errors[port, name] = self._link_errors.get((port, name), 0) + count

    def weigh(self, now: float, has_adapter: bool) -> None:
        """Hands the judge what has moved since the last call. Call it when the job's sockets were just read."""
        seconds, self._judged_at = now - self._judged_at, now
        rank, other = map(self.tcp.take_recent, (Role.RANK, Role.OTHER))
        sample = Sample(
            max(seconds, 0.1),
            rank,
            other,
            self._credited,
            self._proven,
            self._unexplained,
            self._awaiting_proof,
        )
        self._credited = self._proven = self._unexplained = 0
        self._awaiting_proof = False
        if self.judge.see(sample, self.reading.exempt or not has_adapter):
            self._last_traffic = now
            if self._first_traffic is None:
                self._first_traffic = now

    def end(self, now: float, has_adapter: bool) -> None:
        self.judge.conclude(self.reading.exempt or not has_adapter)
        self.ended_at = now
        self.ports = frozenset()

    def conclude(self, ports: Sequence[PortState], sockets_obstacle: str) -> None:
        """Brings the verdict and what explains it up to date."""
        verdict, reason = self._verdict(sockets_obstacle)
        basis = (verdict, reason, self.reading, self.ports, ports, self.ended_at)
        if basis == self._basis:
            return
        self._basis = basis
        state, reading, profile = self.state, self.reading, self.profile
        # Once the ranks have gone, what they showed still stands.
        if self.ended_at is None and (profile.ranks or not state.ranks) and profile.runtime is not NO_RUNTIME:
            self._case = Case(profile.stacks, profile.runtime, ports, bool(self.ports))
            held = [port for port in ports if port.id in self.ports]
            requested, faults = check_requests(
                Case(profile.stacks, profile.runtime, held or ports, bool(held))
            )
            state = replace(
                state,
                stacks=profile.stacks,
                ranks=max(len(profile.ranks), state.ranks),
                ranks_on_shared_memory=max(profile.ranks_on_shared_memory, state.ranks_on_shared_memory),
                requested=requested if profile.ranks else (),
                request_faults=faults if profile.ranks else (),
            )
        self.state = replace(
            state,
            uid=reading.uid,
            user=reading.user,
            hints=replace(reading.hints, host_lists=()),
            ended=self.ended_at is not None,
            verdict=verdict,
            unknown_reason=reason,
            ports=tuple(sorted(self.ports)),
            causes=self._causes(verdict),
        )

    def view(self, now: float) -> JobView:
        tcp = {key: (total[TX], total[RX]) for key, total in self.tcp.totals.items()}
        kinds = self.tcp.kinds
        if now - self._rated_at >= RATE_SECONDS:
            self._update_rates(now, dict([*self._rdma.items(), *tcp.items()]))
        until = now if self.ended_at is None else self.ended_at
        return JobView(
            self.state,
            seconds=until - self._began,
            rdma=tuple(
                RdmaBytes(*key, amount, self._rates.get(key, (0, 0))) for key, amount in self._rdma.items()
            ),
            lanes=tuple(LaneBytes(*key, amount) for key, amount in self._lanes.items()),
            tcp=tuple(
                TcpBytes(*key, kinds[key[1]], amount, self._rates.get(key, (0, 0)))
                for key, amount in tcp.items()
            ),
            peers=tuple(str(ipaddress.ip_address(a)) for a in islice(self.tcp.peers.addresses, PEERS_SHOWN)),
            link_errors=tuple((*key, count) for key, count in self._link_errors.items()),
            first_traffic_after=None if self._first_traffic is None else self._first_traffic - self._began,
            quiet_seconds=None if self._last_traffic is None else until - self._last_traffic,
        )

    def _verdict(self, sockets_obstacle: str) -> tuple[Verdict, str]:
        verdict = self.judge.verdict
        # What the environment claims never outweighs traffic to a peer.
        if self.tcp.peers.single_node and not self.tcp.peers.addresses and not self.reading.obstacle:
            return Verdict.LOCAL_ONLY, ""
        if obstacle := self.reading.obstacle or sockets_obstacle:
            return Verdict.UNKNOWN, obstacle
        if verdict is Verdict.IDLE and self._is_doubtful:
            return Verdict.UNKNOWN, "traffic_unattributable"
        return verdict, ""

    def _causes(self, verdict: Verdict) -> tuple[Finding, ...]:
        if verdict is Verdict.TCP_FALLBACK:
            return causes.explain(self._case)
        return causes.explain_design(self._case) if verdict is Verdict.TCP_BY_DESIGN else ()

    def _update_rates(self, now: float, totals: dict[object, Pair]) -> None:
        seconds, before = now - self._rated_at, self._totals_at_rating
        self._rates = {
            key: ((amount[TX] - earlier[TX]) / seconds, (amount[RX] - earlier[RX]) / seconds)
            for key, amount in totals.items()
            for earlier in [before.get(key, (0, 0))]
        }
        self._rated_at, self._totals_at_rating = now, totals
