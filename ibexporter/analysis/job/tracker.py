"""Follows one job from its first sight to a little after its end."""

import ipaddress
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from ibexporter.analysis.job import causes
from ibexporter.analysis.job.causes.case import Case
from ibexporter.analysis.job.profile import NCCL, NO_RUNTIME, RCCL, Profile, Role, build_profile, library
from ibexporter.analysis.job.requests import check_requests
from ibexporter.analysis.job.totals import Totals
from ibexporter.analysis.job.verdict import Circumstances, Judge
from ibexporter.analysis.rdma.owners import Claimant
from ibexporter.analysis.tcp.connections import TcpAccount
from ibexporter.model.hardware import PortId
from ibexporter.model.hostlist import HostList
from ibexporter.model.snapshot import (
    Finding,
    JobState,
    JobView,
    PortState,
    Verdict,
)
from ibexporter.model.workload import JobReading

PEERS_SHOWN = 8


class JobTracker:
    def __init__(self, reading: JobReading, now: float, wall_time: float) -> None:
        self.reading = JobReading(reading.id, reading.scheduler, reading.run)
        self.profile = Profile()
        self.tcp = TcpAccount(reading.predates)
        self.judge = Judge()
        self.totals = Totals(now)
        self.ports: frozenset[PortId] = frozenset()
        # For each port on which it has resources: the bytes there that may yet prove to be its own.
        self.undecided: dict[PortId, int] = {}
        self.ended_at: float | None = None
        self.state = JobState(reading.id, reading.scheduler, round(wall_time, 3))
        self._ranks: frozenset[tuple[int, int]] = frozenset()
        self._began = self._judged_at = now
        self._traffic_times: tuple[float, float] | None = None  # the first and the last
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
            self.tcp.peers.spans_nodes = (nodes or 1) > 1 or bool(spans_nodes)
        self.reading = reading

    @property
    def is_single_node(self) -> bool:
        """What the environment claims never outweighs traffic to a peer."""
        return self.tcp.peers.spans_nodes is False and not self.tcp.peers.addresses

    def claim(self) -> Claimant:
        is_unreadable = bool(self.reading.obstacle)
        profile = self.profile
        return Claimant(
            profile.device_files,
            profile.can_hide or is_unreadable,
            self.is_single_node,
            is_unreadable,
            self.judge.wants_proof,
        )

    def see_sockets(self, now: float) -> None:
        """Hands the judge the TCP that has moved since the last call."""
        seconds, self._judged_at = now - self._judged_at, now
        self.judge.see(max(seconds, 0.1), self.tcp.take_recent(Role.RANK), self.tcp.take_recent(Role.OTHER))

    def weigh(self, now: float, has_adapter: bool) -> None:
        if self.judge.decide(sum(self.undecided.values()), self._circumstances(has_adapter)):
            self._traffic_times = (self._traffic_times or (now, now))[0], now

    def end(self, now: float, has_adapter: bool) -> None:
        circumstances = self._circumstances(has_adapter)
        self.judge.decide(0, circumstances)
        self.judge.conclude(circumstances)
        self.ended_at = now
        self.ports = frozenset()

    def _circumstances(self, has_adapter: bool) -> Circumstances:
        stacks = self.profile.stacks
        runs_only_mpi = bool(stacks) and NCCL not in stacks and RCCL not in stacks
        return Circumstances(self.reading.exempt or not has_adapter, bool(self.undecided), runs_only_mpi)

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
                can_hide=profile.can_hide,
                ucx_avoids_devx=bool(library(profile.runtime, "libuct_ib")) and not profile.can_hide,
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
        until = now if self.ended_at is None else self.ended_at
        times = self._traffic_times
        view = JobView(
            self.state,
            seconds=until - self._began,
            peers=tuple(str(ipaddress.ip_address(a)) for a in islice(self.tcp.peers.addresses, PEERS_SHOWN)),
            first_traffic_after=times and times[0] - self._began,
            quiet_seconds=times and until - times[1],
        )
        return self.totals.fill(view, self.tcp, now)

    def _verdict(self, sockets_obstacle: str) -> tuple[Verdict, str]:
        verdict = self.judge.verdict
        if self.is_single_node and not self.reading.obstacle:
            return Verdict.LOCAL_ONLY, ""
        if obstacle := self.reading.obstacle or sockets_obstacle:
            return Verdict.UNKNOWN, obstacle
        if verdict is Verdict.IDLE and self.judge.is_in_doubt:
            return Verdict.UNKNOWN, "traffic_unattributable"
        return verdict, ""

    def _causes(self, verdict: Verdict) -> tuple[Finding, ...]:
        if verdict is Verdict.TCP_FALLBACK:
            return causes.explain(self._case)
        return causes.explain_design(self._case) if verdict is Verdict.TCP_BY_DESIGN else ()
