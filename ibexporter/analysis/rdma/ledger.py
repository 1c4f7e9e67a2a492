"""Gives each byte of a port to exactly one job, or to one reason why it is no job's."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

from msgspec.structs import replace

from ibexporter.analysis.link.history import PortHistory, Sweep
from ibexporter.analysis.link.lane_use import LaneRequest, LaneUse, lane_of
from ibexporter.analysis.link.traffic import Interval
from ibexporter.analysis.rdma.backlog import Backlog
from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, bounds
from ibexporter.analysis.rdma.job_use import RdmaUse, rdma_use
from ibexporter.analysis.rdma.lane_split import LaneShare, LaneSplit
from ibexporter.analysis.rdma.owners import NOBODY, Owners
from ibexporter.analysis.rdma.sequences import IN_FLIGHT
from ibexporter.analysis.rdma.settlement import Settlement
from ibexporter.analysis.rdma.smoothing import (
    ESTIMATED,
    EXCLUSIVE,
    PACKETS,
    POSSIBLE,
    UNATTRIBUTED,
    Account,
    Amounts,
    SmoothedCounters,
)
from ibexporter.model.records import RX, TX, Pair, add
from ibexporter.model.usage import LONGEST_WAIT, Outsider, Owner, Watch

IPOIB = "ipoib"
# With nothing moved for this long there is nothing to wait for, and no rate to keep smooth.
QUIET_SECONDS = 5
# So long after an owner has gone, everything is paid, so that its totals are final.
FINAL_SECONDS = 1.5
# If owners changed during a longer gap between two counts, nothing says whose its bytes are.
GAP_SECONDS = 10
# A port's packets and peaks are a job's own if the job had this part of its bytes.
OWN_PORT = 0.99
# A new job's queue pairs usually wake within this time. Until they do, rounds come as often as the budget allows.
WAKING_SECONDS = 120


@dataclass
class Outcome:
    credits: list[tuple[Account, Pair]] = field(default_factory=list)  # to jobs
    uses: list[tuple[str, RdmaUse]] = field(default_factory=list)
    # Of jobs whose bytes were settled, in the busier direction.
    rates: dict[str, float] = field(default_factory=dict)
    lanes: list[tuple[str, LaneShare]] = field(default_factory=list)
    # Bytes that wait for a round of queries.
    undecided: int = 0


class SoleUser:
    """The job that has had a port to itself since this was last asked."""

    def __init__(self) -> None:
        self._job: str | None = None  # "" once there have been several
        self._own = self._total = 0

    def add(self, total: int, credits: Iterable[tuple[Account, Pair]]) -> None:
        self._total += total
        for account, amount in credits:
            if account.kind in (EXCLUSIVE, ESTIMATED):
                self._job = account.name if self._job in (None, account.name) else ""
                self._own += sum(amount)

    def take(self) -> str | None:
        job = self._job if OWN_PORT * self._total <= self._own <= self._total / OWN_PORT else None
        self._job, self._own, self._total = None, 0, 0
        return job


class PortLedger:
    def __init__(self) -> None:
        self.unattributed: Mapping[str, Pair] = {Outsider.NO_JOB.value: (0, 0)}
        self.watch = Watch()
        self.wants_sweep = False
        self.is_waiting = False  # with bytes that are not yet anyone's
        self._packet_user = SoleUser()
        self._lanes = LaneSplit()
        self._backlog = Backlog()
        self._settlement = Settlement()
        self._smoothed = SmoothedCounters()
        self.owners = NOBODY
        self._changed_at = self._moved_at = -math.inf
        self._final_at = math.inf
        self._has_numbered = False
        self._has_seen_first_bytes = False  # since an owner last came
        self._woken: set[Owner] = set()  # the measured owners that have been seen to move

    @property
    def pending(self) -> Pair:
        if not self.is_waiting:
            return 0, 0
        unsettled = self._settlement.evidence.bytes if self._settlement.evidence else (0, 0)
        return reduce(add, (self._backlog.bytes, unsettled, self._lanes.bytes, self._smoothed.bytes))

    @property
    def pending_since(self) -> float:
        """The start of the time for which the owners' use of the port is not yet known."""
        return self._backlog.start

    def update(self, interval: Interval, sweep: Sweep | None, owners: Owners, port: PortHistory) -> Outcome:
        outcome, moved = Outcome(), interval.bytes or (0, 0)
        self._leave(IPOIB, interval.ipoib)
        earlier, self.owners = self.owners, owners
        self._note_changes(interval, earlier, owners)
        if owners is earlier is NOBODY and not self.is_waiting:
            self._leave(Outsider.NO_JOB.value, moved)
            self._packet_user.add(sum(moved), ())
            self._lanes.count(interval.start, moved, {}, is_settled=True)
            if sweep and not self._lanes.drop_if_no_jobs(interval.end):
                self._split_by_lanes(interval, sweep, port, outcome)
                self.is_waiting = bool(self._smoothed)
            return outcome

        packet, tables = Packet.on(port.reading.info), port.reading.tables
        # An owner that has just gone may have moved some of these bytes.
        complete, either = self._complete(
            interval, owners if owners is earlier else _either(earlier, owners), port, packet
        )
        for _, alike in groupby(complete, lambda evidence: evidence.unmeasured):
            outcome.uses += rdma_use(reduce(Evidence.then, alike), either, packet, interval.bytes is not None)

        is_over = interval.end - self._moved_at >= QUIET_SECONDS or interval.end >= self._final_at
        settled = [done for evidence in complete for done in self._settlement.add(evidence, either, packet)]
        settled += self._settlement.close(packet, at_once=is_over and not self._backlog)
        if not self._backlog and interval.end >= self._final_at:
            self._final_at = math.inf
        claims = {
            job: lane
            for job, lane_request in either.lane_requests.items()
            if (lane := lane_of(lane_request, port.lane_kind, tables))
        }
        self._lanes.count(interval.start, moved, claims)
        for evidence, amounts in settled:
            self._lanes.enter(
                evidence.bytes, amounts, _most(evidence, either, packet) if port.lane_kind else {}
            )
            self._schedule(amounts, evidence.end - evidence.start, interval, port, outcome)
        self._split_by_lanes(interval, sweep, port, outcome)
        self._pay(interval, outcome, math.inf if is_over else interval.end, is_queried=bool(either.measured))

        self.is_waiting = bool(
            self._backlog or self._settlement.evidence or self._smoothed or self._lanes.is_holding
        )
        self._has_seen_first_bytes |= any(
            any(e.bytes) and e.unmeasured <= either.unmeasured for e in complete
        )
        self._woken.update(owner for e in complete for owner, queues in e.numbered.items() if any(queues))
        outcome.undecided = sum(self._backlog.bytes) if self._backlog else 0
        self.watch = self._next_watch(owners, interval.end)
        return outcome

    def _note_changes(self, interval: Interval, earlier: Owners, owners: Owners) -> None:
        has_lost_one = False
        if owners is not earlier and owners.everyone != earlier.everyone:
            self._changed_at = interval.end
            self._woken &= owners.everyone
            self._has_seen_first_bytes &= owners.everyone <= earlier.everyone
            if has_lost_one := not earlier.everyone <= owners.everyone:
                self._final_at = min(self._final_at, interval.end + FINAL_SECONDS)
        if any(interval.bytes or ()):
            self._moved_at = interval.end
        self.wants_sweep = has_lost_one and self._lanes.is_split

    def _complete(
        self, interval: Interval, either: Owners, port: PortHistory, packet: Packet
    ) -> tuple[list[Evidence], Owners]:
        """The evidence that is now complete, and the owners as it shows them to be."""
        fresh = self._evidence(interval, either)
        # A listing also has the owners that are yet to be watched.
        if (queries := interval.queries) and queries.is_listing:
            interval = replace(interval, queries=replace(queries, watch=queries.watch | self.owners.watch))
        suspects = either.measured - {Outsider.KERNEL} if port.device.allows_hiding else ()
        complete = self._backlog.add(interval, fresh, suspects, packet, port.reading.link.rate or 0)
        if port.device.numbers_packets or not complete:
            return complete, either
        self._has_numbered |= any(any(queues) for e in complete for queues in e.numbered.values())
        if self._has_numbered:
            return complete, either
        # Numbers that have never moved prove nothing by standing still.
        unmeasured = [
            replace(e, unmeasured=frozenset(e.numbered) | e.unmeasured - {Outsider.UNKNOWN}) for e in complete
        ]
        return unmeasured, replace(either, hidden=either.everyone)

    def _split_by_lanes(
        self, interval: Interval, sweep: Sweep | None, port: PortHistory, outcome: Outcome
    ) -> None:
        if sweep or self._lanes.is_overdue(interval.end):
            self._lanes.end_period(interval.end, sweep.lanes if sweep else LaneUse())
        for period, amounts, shares in self._lanes.close(
            lane_of(LaneRequest(), port.lane_kind, port.reading.tables)
        ):
            outcome.lanes += shares.items()
            if amounts:
                self._schedule(amounts, period.end - period.start, interval, port, outcome)

    def _schedule(
        self, amounts: Amounts, seconds: float, interval: Interval, port: PortHistory, outcome: Outcome
    ) -> None:
        """They are paid over as long as they took."""
        for account, amount in amounts.items():
            if account.kind not in (UNATTRIBUTED, PACKETS):
                rate = 0 if account.kind == POSSIBLE else min(max(amount) / max(seconds, 0.1), port.peak)
                if rate and amount == interval.bytes and sum(amount) * (1 - OWN_PORT) > sum(interval.ipoib):
                    rate = max(rate, interval.peak)
                outcome.rates[account.name] = max(rate, outcome.rates.get(account.name, 0))
        self._smoothed.add(amounts, by=interval.start + min(seconds, LONGEST_WAIT))

    def _evidence(self, interval: Interval, owners: Owners) -> Evidence:
        unmeasured, measured = owners.unmeasured, owners.measured
        if interval.end - interval.counted_from > GAP_SECONDS and self._changed_at > interval.counted_from:
            unmeasured, measured = frozenset([Outsider.UNREADABLE]), frozenset()
        elif interval.counted_from < interval.start:  # the bytes are of a longer time than the numbers
            unmeasured |= measured
        numbered = dict.fromkeys(measured, (0, 0))
        resent = int(interval.retries * IN_FLIGHT)
        return Evidence(
            interval.start, interval.end, interval.bytes or (0, 0), None, numbered, unmeasured, 0, resent
        )

    def _pay(self, interval: Interval, outcome: Outcome, until: float, is_queried: bool) -> None:
        for account, amount in self._smoothed.take(interval.start, until):
            if account.kind == UNATTRIBUTED:
                self._leave(account.name, amount)
            else:
                outcome.credits.append((account, amount))
        moved = sum(interval.bytes or ())
        # Where queue pairs are queried, the packets come with the evidence.
        self._packet_user.add(moved, () if is_queried else outcome.credits)
        if interval.packets and (job := self._packet_user.take()) and not interval.queries:
            outcome.credits.append((Account(PACKETS, job), interval.packets))

    def _next_watch(self, owners: Owners, now: float) -> Watch:
        """Owners stay watched until the evidence that waits for them is complete."""
        wanted = owners.watch
        if not self._backlog:
            return wanted
        # Among a hidden owner's packets, pairs that wake go unnoticed until a round, by when they may have wrapped.
        may_wake = (
            bool(owners.hidden)
            and now - self._changed_at < WAKING_SECONDS
            and any(isinstance(owner, str) for owner in owners.measured - self._woken)
        )
        is_new = self._changed_at == now or not self._has_seen_first_bytes
        hurry = self._backlog.wants_round or is_new or may_wake or not wanted
        return replace(self.watch | wanted, hurry=hurry)

    def _leave(self, reason: str, amount: Pair) -> None:
        if amount[TX] or amount[RX]:
            self.unattributed = {
                **self.unattributed,
                reason: add(self.unattributed.get(reason, (0, 0)), amount),
            }


def _either(earlier: Owners, later: Owners) -> Owners:
    gone = earlier.everyone - later.everyone
    return replace(
        later,
        measured=later.measured | earlier.measured,
        unmeasured=(later.unmeasured - earlier.measured) | later.hidden | (earlier.unmeasured & gone),
        hidden=later.hidden | (earlier.hidden & gone),
        writers=later.writers if later.measured else earlier.writers,
        rests_on_hint=later.rests_on_hint or earlier.rests_on_hint,
        is_blind=later.is_blind or earlier.is_blind,
        lane_requests={**earlier.lane_requests, **later.lane_requests},
    )


def _most(evidence: Evidence, owners: Owners, packet: Packet) -> dict[Owner, Pair]:
    """What each owner can have put on a lane. Outsiders that were not measured count as unknown."""
    if len(evidence.movers) < 2:
        most = dict.fromkeys(evidence.movers, evidence.bytes)
    else:
        most = {
            o: limits.most
            for o, limits in bounds(evidence, any_way(evidence, owners.writers), packet).items()
        }
    unknown = {owner for owner in evidence.unmeasured if isinstance(owner, Outsider)}
    return {o: amount for o, amount in most.items() if o not in unknown} | (
        {Outsider.UNKNOWN: evidence.bytes} if unknown else {}
    )
