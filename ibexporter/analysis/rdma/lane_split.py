"""Divides the bytes that queue pairs cannot, where jobs ask for different lanes and the lanes' counters
agree.

Settled amounts and the lanes' bytes go in. Out come further bytes for the jobs, and each job's lanes and
delays. Lanes are read only at a sweep, so the shared bytes of each period between two sweeps wait for its
end.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from ibexporter.analysis.link.lane_use import PRIORITY, VL, Delay, LaneUse
from ibexporter.analysis.rdma.estimates import within
from ibexporter.analysis.rdma.smoothing import (
    ESTIMATED,
    EXCLUSIVE,
    POSSIBLE,
    UNATTRIBUTED,
    Account,
    Amounts,
    scaled,
)
from ibexporter.model.records import RX, TX, Pair, add, subtract
from ibexporter.model.usage import LONGEST_WAIT_SECONDS, Outsider, Owner

SHARED = Account(UNATTRIBUTED, Outsider.UNKNOWN.value)
# The lanes are read at another moment than the port, so they may lack this share of its bytes and still agree.
AGREEMENT_SHARE = 0.03
# Jobs use a lane if their bytes on it exceed these shares of the port's bytes and of the background's, together.
# Lower values would confirm a light job's lane sooner, but could take an error in the background for a job.
IN_USE_PORT_SHARE = 0.001
IN_USE_BACKGROUND_SHARE = 0.25
# A lone job with this share of the port's bytes is shown all of its lanes, at the cost of including the rest.
OWN_PORT_SHARE = 0.9
# A period has entries for each job, so it must end even on a port whose lanes are never read.
LONGEST_PERIOD_SECONDS = 3600
MEASURED_OUTSIDERS = (Outsider.KERNEL, Outsider.NO_JOB)
NOTHING: Pair = (0, 0)


class LaneShare(NamedTuple):
    """A job's part of one period."""

    kind: str
    lanes: Mapping[str, Pair]
    delay: Delay
    port_delay: Delay


@dataclass(slots=True)
class Period:
    """What is known of a port from one reading of its lanes to the next."""

    start: float
    end: float = 0
    use: LaneUse | None = None  # This is set when the period ends.
    moved: Pair = NOTHING
    unsettled: int = 0  # This many of the moved bytes have not been settled yet.
    # A job's lane is None if it asked for different ones during the period.
    asked_lanes: dict[str, str | None] = field(default_factory=dict)
    # These are the bytes that each job has been given, and the most that each owner can have moved.
    given: dict[str, Pair] = field(default_factory=dict)
    most: dict[Owner, Pair] = field(default_factory=dict)
    # This many of the measured outsiders' bytes may belong to another period.
    spanning: Pair = NOTHING
    # The shared and the possible bytes wait here for the lanes' counters.
    held: Amounts = field(default_factory=dict)

    @property
    def is_split(self) -> bool:
        return len(set(self.asked_lanes.values())) > 1

    def hold(self, amounts: Amounts) -> None:
        """Moves the shared and the possible bytes out of `amounts`, since the lanes may still divide them."""
        for account, amount in amounts.items():
            if any(amount) and (account == SHARED or account.kind == POSSIBLE):
                self.held[account] = add(self.held.get(account, NOTHING), amount)
                amounts[account] = NOTHING


class JobBytesOnLane(NamedTuple):
    """The bytes of a lane that are left for jobs once the background is taken off."""

    least: int  # All that the background can have moved is taken off.
    likely: int  # Only the background that was measured is taken off.
    is_in_use: bool


def _job_bytes_by_lane(
    period: Period, use: LaneUse, default_lane: str | None, direction: int
) -> dict[str, JobBytesOnLane]:
    """Returns an entry for each lane that a job asks for, or none if the lanes' and the port's counters
    disagree.

    The background is what storage, services and IP moved.
    """
    carried, moved = {lane: amount[direction] for lane, amount in use.bytes.items()}, period.moved[direction]
    beside_rdma = sum(carried.values()) - moved  # The lanes also count IPoIB or TCP.
    if beside_rdma < -AGREEMENT_SHARE * moved:
        return {}
    asked = set(filter(None, period.asked_lanes.values()))
    on_other_lanes = sum(amount for lane, amount in carried.items() if lane not in asked)
    outsiders = sum(most[direction] for owner, most in period.most.items() if isinstance(owner, Outsider))
    most = max(0, outsiders + max(beside_rdma, 0) - on_other_lanes)
    measured = max(0, most - period.most.get(Outsider.UNKNOWN, NOTHING)[direction])
    on_default_lane = carried.get(default_lane, 0) if default_lane and default_lane in asked else 0
    # If the default lane cannot hold the background, the background may be on any lane.
    fits = default_lane and measured - period.spanning[direction] <= on_default_lane + AGREEMENT_SHARE * moved
    by_lane = {}
    for lane in asked:
        least = likely = carried.get(lane, 0)
        threshold = IN_USE_PORT_SHARE * moved
        if lane == default_lane or not fits:
            least -= most
            likely -= measured
            threshold += IN_USE_BACKGROUND_SHARE * most
        by_lane[lane] = JobBytesOnLane(least, likely, is_in_use=least > threshold)
    return by_lane


class LaneSplit:
    def __init__(self) -> None:
        self._periods = [Period(0)]  # The last period is still open.
        # A job and its lane are confirmed once the lane has carried jobs' bytes while the job asked for it.
        self._confirmed: set[tuple[str, str]] = set()
        # For each direction, this holds how many more bytes each job has been given than its lane showed.
        self._ahead: list[dict[str, int]] = [{}, {}]

    @property
    def is_split(self) -> bool:
        return any(period.is_split for period in self._periods)

    @property
    def is_holding(self) -> bool:
        return any(period.held for period in self._periods) and any(self.bytes)

    @property
    def bytes(self) -> Pair:
        return reduce(add, (period.held.get(SHARED, NOTHING) for period in self._periods), NOTHING)

    def is_overdue(self, now: float) -> bool:
        """Says whether the open period should end although the lanes have not been read."""
        period = self._periods[-1]
        return now - period.start > (LONGEST_WAIT_SECONDS if period.held else LONGEST_PERIOD_SECONDS)

    def count(
        self, start: float, moved: Pair, asked_lanes: Mapping[str, str], is_settled: bool = False
    ) -> None:
        """Adds an interval's bytes to the open period. Unless `is_settled`, they must reach `add_settled`
        later.
        """
        period = self._periods[-1]
        period.start = period.start or start
        period.moved = add(period.moved, moved)
        if not is_settled:
            period.unsettled += sum(moved)
        for job, lane in asked_lanes.items():
            period.asked_lanes[job] = lane if period.asked_lanes.get(job, lane) == lane else None

    def add_settled(self, carried: Pair, amounts: Amounts, most: Mapping[Owner, Pair]) -> None:
        """Takes settled bytes in the order in which they moved, and moves those that must wait out of
        `amounts`.
        """
        given = {to.name: amount for to, amount in amounts.items() if to.kind in (EXCLUSIVE, ESTIMATED)}
        left = sum(carried)
        for period in self._periods:
            if not (taken := min(left, period.unsettled)):
                continue
            left -= taken
            period.unsettled -= taken
            part = taken / sum(carried)
            for owner, amount in most.items():
                # A job may have moved all of its bytes in one of the periods that a settlement spans.
                here = amount if isinstance(owner, str) else scaled(amount, part)
                period.most[owner] = add(period.most.get(owner, NOTHING), here)
                if part < 1 and owner in MEASURED_OUTSIDERS:
                    period.spanning = add(period.spanning, scaled(amount, part))
            for job, amount in given.items():
                period.given[job] = add(period.given.get(job, NOTHING), scaled(amount, part))
            if period.is_split and not left:
                period.hold(amounts)

    def drop_if_no_jobs(self, now: float) -> bool:
        """Ends the period, and returns True, if no job has a part in it or in one that waits."""
        period = self._periods[0]
        if period.use or period.unsettled or period.asked_lanes or period.given or period.held:
            return False
        if any(period.moved):
            self._confirmed.clear()
        self._periods[0] = Period(now)
        return True

    def end_period(self, now: float, use: LaneUse) -> None:
        self._periods[-1].end, self._periods[-1].use = now, use
        self._periods.append(Period(now))

    def close(self, default_lane: str | None) -> Iterator[tuple[Period, Amounts, dict[str, LaneShare]]]:
        """Yields the ended periods whose bytes are all settled. Storage and IP are taken to use the default
        lane.
        """
        while (use := self._periods[0].use) and not self._periods[0].unsettled:
            period = self._periods.pop(0)
            if any(period.moved):
                self._confirmed.intersection_update(period.asked_lanes.items())
            # RoCE has few lossless priorities, so there storage may be on any job's.
            background = None if use.kind == PRIORITY else default_lane
            amounts = self._divide(period, use, background) if period.asked_lanes or period.held else {}
            yield period, amounts, {job: self._share(period, use, job) for job in period.given}

    def _divide(self, period: Period, use: LaneUse, default_lane: str | None) -> Amounts:
        shared = period.held.get(SHARED, NOTHING)
        sent, received = (self._extra_bytes(period, use, default_lane, direction) for direction in (TX, RX))
        rest = subtract(shared, (sum(sent.values()), sum(received.values())))
        amounts = {SHARED: rest} if period.held else {}
        for account, possible in period.held.items():
            if account != SHARED:
                job = account.name
                extra = sent.get(job, 0), received.get(job, 0)
                amounts[Account(ESTIMATED, job)] = extra
                amounts[account] = _smaller(subtract(possible, extra), rest)
                period.given[job] = add(period.given.get(job, NOTHING), extra)
        return amounts

    def _extra_bytes(
        self, period: Period, use: LaneUse, default_lane: str | None, direction: int
    ) -> dict[Owner, int]:
        """Gives each job its lane's bytes, less the most that others can have put there, less what it has
        already.
        """
        by_lane = _job_bytes_by_lane(period, use, default_lane, direction)
        for job, lane in period.asked_lanes.items():
            if lane and lane in by_lane and by_lane[lane].is_in_use:
                self._confirmed.add((job, lane))
        lanes = dict(self._confirmed) if by_lane and period.is_split else {}
        floors, has = {}, {}
        for job, lane in lanes.items():
            # A job whose lane is not confirmed may be on this one.
            rivals = (
                o for o in period.most if isinstance(o, str) and o != job and lanes.get(o, lane) == lane
            )
            floors[job] = max(0, by_lane[lane].least - sum(period.most[rival][direction] for rival in rivals))
            has[job] = period.given.get(job, NOTHING)[direction] + self._ahead[direction].get(job, 0)
        possible = {job: period.held.get(Account(POSSIBLE, job), NOTHING)[direction] for job in lanes}
        extras = within(
            period.held.get(SHARED, NOTHING)[direction],
            {job: max(0, min(floors[job] - has[job], possible[job])) for job in lanes},
        )
        # A settlement can span two periods, so what a job gets too much or too little in one is made up in the next.
        self._ahead[direction] = {}
        for job, lane in lanes.items():
            total = has[job] + extras[job]
            if total > by_lane[lane].likely:
                ahead = total - by_lane[lane].likely
            else:
                ahead = max(-floors[job], min(0, total - floors[job]))
            self._ahead[direction][job] = ahead
        return extras

    def _share(self, period: Period, use: LaneUse, job: str) -> LaneShare:
        """Waiting is divided by the bytes sent: on the job's lane where that is known, or else on the port."""
        given, lane = period.given[job], dict(self._confirmed).get(job)
        on_lanes = reduce(add, use.bytes.values(), NOTHING)
        lanes = {lane: _smaller(given, use.bytes[lane])} if lane in use.bytes and lane else {}
        is_on_one_lane = sum(map(sum, lanes.values())) >= (1 - AGREEMENT_SHARE) * sum(given)
        is_only_job = sum(any(amount) for amount in period.given.values()) == 1
        has_own_port = is_only_job and sum(given) >= OWN_PORT_SHARE * sum(on_lanes)
        if use.kind == VL and has_own_port and not is_on_one_lane:
            lanes = dict(use.bytes)
        elif lane and lanes and use.delays:
            delay = _share_of_delay(use.delays.get(lane, NOTHING), given[TX], use.bytes[lane][TX])
            return LaneShare(use.kind, lanes, delay, use.delay)
        return LaneShare(use.kind, lanes, _share_of_delay(use.delay, given[TX], period.moved[TX]), use.delay)


def _smaller(first: Pair, second: Pair) -> Pair:
    return min(first[TX], second[TX]), min(first[RX], second[RX])


def _share_of_delay(delay: Delay, own: int, total: int) -> Delay:
    part = own / max(total, own, 1)
    return delay[0] * part, delay[1] * part
