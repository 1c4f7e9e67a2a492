"""Gives each byte of a port to exactly one job, or to one reason why it is no job's.

A port's intervals and owners go in, and an `Outcome` for the jobs comes out. The bytes pass four steps, and
are pending while they are in any of them: `Backlog` waits for queries of the queue pairs, `Settlement`
divides the bytes among the owners, `LaneSplit` divides what is left by lanes, and `SmoothedCounters` releases
the result over time.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby

from msgspec.structs import replace

from ibexporter.analysis.link.history import PortHistory, Sweep
from ibexporter.analysis.link.lane_use import LaneUse, lane_of
from ibexporter.analysis.link.traffic import Interval
from ibexporter.analysis.rdma.backlog import SHORTEST_RATE_SECONDS, Backlog
from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, bounds
from ibexporter.analysis.rdma.job_use import RdmaUse, rdma_use
from ibexporter.analysis.rdma.lane_split import LaneShare, LaneSplit
from ibexporter.analysis.rdma.owners import NOBODY, Owners
from ibexporter.analysis.rdma.sequences import IN_FLIGHT_PACKETS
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
from ibexporter.model.hardware import LaneRequest
from ibexporter.model.records import RX, TX, Pair, add
from ibexporter.model.usage import LONGEST_WAIT_SECONDS, Outsider, Owner, Watch

IPOIB = "ipoib"
# After this long without traffic, no more evidence will come and no rate needs smoothing, so all is credited.
QUIET_SECONDS = 5
# All bytes are credited this long after an owner has gone, so that its totals are final when they are logged.
FINAL_SECONDS = 1.5
# If the owners changed during a longer gap between two counts, nothing says whose the gap's bytes are.
GAP_SECONDS = 10
# A job with this share of a port's bytes is given the port's packets and peaks, since they are then nearly exact.
OWN_PORT_SHARE = 0.99
# A new job's queue pairs wake one by one, mostly within this time. In it, rounds come as often as the budget allows.
WAKING_SECONDS = 120


@dataclass
class Outcome:
    """What one interval of a port adds to the jobs. Each `str` is a job's ID."""

    credits: list[tuple[Account, Pair]] = field(default_factory=list)
    uses: list[tuple[str, RdmaUse]] = field(default_factory=list)
    # A job whose bytes were settled has its bytes a second here, in its busier direction.
    rates: dict[str, float] = field(default_factory=dict)
    lanes: list[tuple[str, LaneShare]] = field(default_factory=list)
    # This many bytes still wait for a round of queries.
    undecided: int = 0


class SoleUser:
    """Finds the job, if there is one, that has had the port to itself since the last `take`."""

    def __init__(self) -> None:
        self._job: str | None = None  # This is "" once several jobs have had bytes.
        self._own = 0
        self._total = 0

    def add(self, total: int, credits: Iterable[tuple[Account, Pair]]) -> None:
        self._total += total
        for account, amount in credits:
            if account.kind in (EXCLUSIVE, ESTIMATED):
                self._job = account.name if self._job in (None, account.name) else ""
                self._own += sum(amount)

    def take(self) -> str | None:
        job = self._job if OWN_PORT_SHARE * self._total <= self._own <= self._total / OWN_PORT_SHARE else None
        self._job, self._own, self._total = None, 0, 0
        return job


class PortLedger:
    """Accounts for one port. `watch` and `wants_sweep` tell the sampler what to read next."""

    def __init__(self) -> None:
        self.unattributed: Mapping[str, Pair] = {Outsider.NO_JOB.value: (0, 0)}
        self.watch = Watch()
        self.wants_sweep = False
        self.is_waiting = False  # This is true while some bytes are pending.
        self._sole_user = SoleUser()
        self._lanes = LaneSplit()
        self._backlog = Backlog()
        self._settlement = Settlement()
        self._smoothed = SmoothedCounters()
        self.owners = NOBODY
        self._changed_at = self._moved_at = -math.inf
        self._final_at = math.inf
        self._has_seen_numbers_move = False
        self._has_seen_first_bytes = False  # A new owner resets this.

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
        self._add_unattributed(IPOIB, interval.ipoib)
        earlier, self.owners = self.owners, owners
        self._note_changes(interval, earlier, owners)
        if owners is earlier is NOBODY and not self.is_waiting:
            # A port without owners is the common case, so it skips the steps that would do nothing.
            self._add_unattributed(Outsider.NO_JOB.value, moved)
            self._sole_user.add(sum(moved), ())
            self._lanes.count(interval.start, moved, {}, is_settled=True)
            if sweep and not self._lanes.drop_if_no_jobs(interval.end):
                self._split_by_lanes(interval, sweep, port, outcome)
                self.is_waiting = bool(self._smoothed)
            return outcome

        packet = Packet.on(port.reading.info)
        # An owner that has just gone may have moved some of these bytes.
        merged = owners if owners is earlier else _merge_owners(earlier, owners)
        complete, merged = self._complete_evidence(interval, merged, port, packet)
        counts_bytes = interval.bytes is not None
        for _, alike in groupby(complete, lambda evidence: evidence.unmeasured):
            outcome.uses += rdma_use(reduce(Evidence.then, alike), merged, packet, counts_bytes)

        should_flush = interval.end - self._moved_at >= QUIET_SECONDS or interval.end >= self._final_at
        settled = [done for evidence in complete for done in self._settlement.add(evidence, merged, packet)]
        settled += self._settlement.close(packet, at_once=should_flush and not self._backlog)
        if not self._backlog and interval.end >= self._final_at:
            self._final_at = math.inf
        self._lanes.count(interval.start, moved, _asked_lanes(merged, port))
        for evidence, amounts in settled:
            most = _most_bytes(evidence, merged, packet) if port.lane_kind else {}
            self._lanes.add_settled(evidence.bytes, amounts, most)
            self._schedule(amounts, evidence.end - evidence.start, interval, port, outcome)
        self._split_by_lanes(interval, sweep, port, outcome)
        until = math.inf if should_flush else interval.end
        self._credit_due(interval, outcome, until, is_queried=bool(merged.measured))

        self.is_waiting = bool(
            self._backlog or self._settlement.evidence or self._smoothed or self._lanes.is_holding
        )
        for evidence in complete:
            if any(evidence.bytes) and evidence.unmeasured <= merged.unmeasured:
                self._has_seen_first_bytes = True
        outcome.undecided = sum(self._backlog.bytes) if self._backlog else 0
        self.watch = self._next_watch(owners, interval.end)
        return outcome

    def _note_changes(self, interval: Interval, earlier: Owners, owners: Owners) -> None:
        has_lost_one = False
        if owners is not earlier and owners.everyone != earlier.everyone:
            self._changed_at = interval.end
            if owners.everyone - earlier.everyone:
                self._has_seen_first_bytes = False
            has_lost_one = bool(earlier.everyone - owners.everyone)
            if has_lost_one:
                self._final_at = min(self._final_at, interval.end + FINAL_SECONDS)
        if any(interval.bytes or ()):
            self._moved_at = interval.end
        self.wants_sweep = has_lost_one and self._lanes.is_split

    def _complete_evidence(
        self, interval: Interval, merged: Owners, port: PortHistory, packet: Packet
    ) -> tuple[list[Evidence], Owners]:
        """Returns the evidence that this interval completes, and the owners as it shows them to be."""
        fresh = self._new_evidence(interval, merged)
        # A listing also has the owners that are yet to be watched.
        if (queries := interval.queries) and queries.is_listing:
            interval = replace(interval, queries=replace(queries, watch=queries.watch | self.owners.watch))
        suspects = merged.measured - {Outsider.KERNEL} if port.device.allows_hiding else ()
        complete = self._backlog.add(interval, fresh, suspects, packet, port.reading.link.rate or 0)
        if port.device.numbers_packets or not complete:
            return complete, merged
        self._has_seen_numbers_move |= any(any(queues) for e in complete for queues in e.numbered.values())
        if self._has_seen_numbers_move:
            return complete, merged
        # The driver may not keep sequence numbers. Until some have moved, all owners count as hidden.
        unmeasured = [
            replace(e, unmeasured=frozenset(e.numbered) | e.unmeasured - {Outsider.UNKNOWN}) for e in complete
        ]
        return unmeasured, replace(merged, hidden=merged.everyone)

    def _split_by_lanes(
        self, interval: Interval, sweep: Sweep | None, port: PortHistory, outcome: Outcome
    ) -> None:
        if sweep or self._lanes.is_overdue(interval.end):
            self._lanes.end_period(interval.end, sweep.lanes if sweep else LaneUse())
        default_lane = lane_of(LaneRequest(), port.lane_kind, port.reading.tables)
        for period, amounts, shares in self._lanes.close(default_lane):
            outcome.lanes += shares.items()
            if amounts:
                self._schedule(amounts, period.end - period.start, interval, port, outcome)

    def _schedule(
        self, amounts: Amounts, seconds: float, interval: Interval, port: PortHistory, outcome: Outcome
    ) -> None:
        """Notes the jobs' rates, and has the amounts credited over as many seconds as they took to move."""
        for account, amount in amounts.items():
            if account.kind in (UNATTRIBUTED, PACKETS):
                continue
            rate: float = 0
            if account.kind != POSSIBLE:
                rate = min(max(amount) / max(seconds, SHORTEST_RATE_SECONDS), port.peak)
            # A job that moved all of the interval's bytes, with next to no IPoIB beside it, also made its peak.
            if rate and amount == interval.bytes and sum(amount) * (1 - OWN_PORT_SHARE) > sum(interval.ipoib):
                rate = max(rate, interval.peak)
            outcome.rates[account.name] = max(rate, outcome.rates.get(account.name, 0))
        self._smoothed.add(amounts, by=interval.start + min(seconds, LONGEST_WAIT_SECONDS))

    def _new_evidence(self, interval: Interval, owners: Owners) -> Evidence:
        unmeasured, measured = owners.unmeasured, owners.measured
        if interval.end - interval.counted_from > GAP_SECONDS and self._changed_at > interval.counted_from:
            unmeasured, measured = frozenset([Outsider.UNREADABLE]), frozenset()
        elif interval.counted_from < interval.start:
            # After a failed read, the bytes cover a longer time than the sequence numbers do.
            unmeasured |= measured
        return Evidence(
            interval.start,
            interval.end,
            interval.bytes or (0, 0),
            numbered=dict.fromkeys(measured, (0, 0)),
            unmeasured=unmeasured,
            unnumbered=int(interval.retries * IN_FLIGHT_PACKETS),
        )

    def _credit_due(self, interval: Interval, outcome: Outcome, until: float, is_queried: bool) -> None:
        for account, amount in self._smoothed.take(interval.start, until):
            if account.kind == UNATTRIBUTED:
                self._add_unattributed(account.name, amount)
            else:
                outcome.credits.append((account, amount))
        moved = sum(interval.bytes or ())
        # Where queue pairs are queried, the packets come with the evidence.
        self._sole_user.add(moved, () if is_queried else outcome.credits)
        if interval.packets and (job := self._sole_user.take()) and not interval.queries:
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
            and any(isinstance(owner, str) for owner in owners.measured)
        )
        is_new = self._changed_at == now or not self._has_seen_first_bytes
        hurry = self._backlog.wants_round or is_new or may_wake or not wanted
        return replace(self.watch | wanted, hurry=hurry)

    def _add_unattributed(self, reason: str, amount: Pair) -> None:
        if amount[TX] or amount[RX]:
            self.unattributed = {
                **self.unattributed,
                reason: add(self.unattributed.get(reason, (0, 0)), amount),
            }


def _asked_lanes(owners: Owners, port: PortHistory) -> dict[str, str]:
    return {
        job: lane
        for job, request in owners.lane_requests.items()
        if (lane := lane_of(request, port.lane_kind, port.reading.tables))
    }


def _merge_owners(earlier: Owners, later: Owners) -> Owners:
    """Returns everyone who can have used the port in an interval during which its owners changed."""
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


def _most_bytes(evidence: Evidence, owners: Owners, packet: Packet) -> dict[Owner, Pair]:
    """Returns the most that each owner can have put on a lane. Unmeasured outsiders count as unknown."""
    if len(evidence.movers) < 2:
        most = dict.fromkeys(evidence.movers, evidence.bytes)
    else:
        ranges = bounds(evidence, any_way(evidence, owners.writers), packet)
        most = {owner: limits.most for owner, limits in ranges.items()}
    for owner in evidence.unmeasured:
        if isinstance(owner, Outsider) and owner is not Outsider.UNKNOWN:
            del most[owner]
    if any(isinstance(owner, Outsider) for owner in evidence.unmeasured):
        most[Outsider.UNKNOWN] = evidence.bytes
    return most
