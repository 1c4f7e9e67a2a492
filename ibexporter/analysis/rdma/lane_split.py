"""Divides what queue pairs cannot, where jobs ask for different lanes and the lanes' counters bear that out.

Lanes are read only at a sweep, so the shared bytes of each period between two sweeps wait for its end.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from ibexporter.analysis.link.lane_use import PRIORITY, VL, Delay, LaneUse
from ibexporter.analysis.rdma.estimates import within
from ibexporter.analysis.rdma.smoothing import ESTIMATED, EXCLUSIVE, POSSIBLE, UNATTRIBUTED, Account, Amounts
from ibexporter.model.records import RX, TX, Pair, add, subtract
from ibexporter.model.usage import LONGEST_WAIT, Outsider, Owner

SHARED = Account(UNATTRIBUTED, Outsider.UNKNOWN.value)
# The lanes agree with the port if they lack no more than this part of its bytes.
AGREEMENT = 0.03
# A lane is in use by jobs if they leave this part of the port's bytes on it, and this part of the background's.
IN_USE, OF_BACKGROUND = 0.001, 0.25
# A job with this part of the port's bytes has all its lanes.
OWN_PORT = 0.9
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
    start: float
    end: float = 0
    use: LaneUse | None = None  # once it has ended
    moved: Pair = NOTHING
    unsettled: int = 0
    # The lane that each job asks for. None if that has changed.
    claims: dict[str, str | None] = field(default_factory=dict)
    given: dict[str, Pair] = field(default_factory=dict)
    most: dict[Owner, Pair] = field(default_factory=dict)
    spanning: Pair = NOTHING  # of the measured outsiders' bytes, those that may be another period's
    held: Amounts = field(default_factory=dict)

    @property
    def is_split(self) -> bool:
        return len(set(self.claims.values())) > 1


class Room(NamedTuple):
    """The bytes on a lane that are jobs'."""

    least: int
    likely: int
    is_in_use: bool


def _rooms(period: Period, use: LaneUse, default_lane: str | None, d: int) -> dict[str, Room]:
    """For each lane that is asked for. Storage, services and IP are the background. None if the counters disagree."""
    carried, moved = {lane: amount[d] for lane, amount in use.bytes.items()}, period.moved[d]
    beside_rdma = sum(carried.values()) - moved  # IPoIB, or TCP
    if beside_rdma < -AGREEMENT * moved:
        return {}
    claimed = set(filter(None, period.claims.values()))
    unclaimed = sum(amount for lane, amount in carried.items() if lane not in claimed)
    outsiders = sum(most[d] for owner, most in period.most.items() if isinstance(owner, Outsider))
    most = max(0, outsiders + max(beside_rdma, 0) - unclaimed)
    measured = max(0, most - period.most.get(Outsider.UNKNOWN, NOTHING)[d])
    fits = (
        default_lane
        and measured - period.spanning[d]
        <= carried.get(default_lane, 0) * (default_lane in claimed) + AGREEMENT * moved
    )
    rooms = {}
    for lane in claimed:
        has_background = lane == default_lane or not fits
        least, likely = (carried.get(lane, 0) - amount * has_background for amount in (most, measured))
        rooms[lane] = Room(least, likely, least > IN_USE * moved + OF_BACKGROUND * most * has_background)
    return rooms


class LaneSplit:
    def __init__(self) -> None:
        self._periods = [Period(0)]  # the last is still open
        # Jobs, and lanes that have carried bytes while they asked for them.
        self._borne_out: set[tuple[str, str]] = set()
        # For each direction, how far jobs' bytes are ahead of their lanes'.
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
        """Whether the open period should end although the lanes have not been read."""
        period = self._periods[-1]
        return now - period.start > (LONGEST_WAIT if period.held else LONGEST_PERIOD_SECONDS)

    def count(self, start: float, moved: Pair, claims: Mapping[str, str], is_settled: bool = False) -> None:
        period = self._periods[-1]
        period.start = period.start or start
        period.moved = add(period.moved, moved)
        period.unsettled += 0 if is_settled else sum(moved)
        for job, lane in claims.items():
            period.claims[job] = lane if period.claims.get(job, lane) == lane else None

    def enter(self, carried: Pair, amounts: Amounts, most: Mapping[Owner, Pair]) -> None:
        """Takes settled bytes, in the order in which they moved, and keeps back those of `amounts` that must wait."""
        given = {to.name: amount for to, amount in amounts.items() if to.kind in (EXCLUSIVE, ESTIMATED)}
        left = sum(carried)
        for period in self._periods:
            if not (taken := min(left, period.unsettled)):
                continue
            left, period.unsettled, part = left - taken, period.unsettled - taken, taken / sum(carried)
            for owner, amount in most.items():
                # A job may have moved all of its bytes in one of the periods that a settlement spans.
                here = amount if isinstance(owner, str) else _scaled(amount, part)
                period.most[owner] = add(period.most.get(owner, NOTHING), here)
                if part < 1 and owner in MEASURED_OUTSIDERS:
                    period.spanning = add(period.spanning, _scaled(amount, part))
            for job, amount in given.items():
                period.given[job] = add(period.given.get(job, NOTHING), _scaled(amount, part))
            for account, amount in amounts.items() if period.is_split and not left else ():
                if any(amount) and (account == SHARED or account.kind == POSSIBLE):
                    period.held[account], amounts[account] = (
                        add(period.held.get(account, NOTHING), amount),
                        NOTHING,
                    )

    def drop_if_no_jobs(self, now: float) -> bool:
        """Ends the period, and returns True, if no job has a part in it or in one that waits."""
        period = self._periods[0]
        if period.use or period.unsettled or period.claims or period.given or period.held:
            return False
        if any(period.moved):
            self._borne_out.clear()
        self._periods[0] = Period(now)
        return True

    def end_period(self, now: float, use: LaneUse) -> None:
        self._periods[-1].end, self._periods[-1].use = now, use
        self._periods.append(Period(now))

    def close(self, default_lane: str | None) -> Iterator[tuple[Period, Amounts, dict[str, LaneShare]]]:
        """The periods whose bytes are all settled. Storage and IP are taken to be on the default lane."""
        while (use := (period := self._periods[0]).use) and not period.unsettled:
            del self._periods[0]
            if any(period.moved):
                self._borne_out.intersection_update(period.claims.items())
            # RoCE has few lossless priorities, so there storage may be on any job's.
            background = None if use.kind == PRIORITY else default_lane
            amounts = self._divide(period, use, background) if period.claims or period.held else {}
            yield period, amounts, {job: self._share(period, use, job) for job in period.given}

    def _divide(self, period: Period, use: LaneUse, default_lane: str | None) -> Amounts:
        shared = period.held.get(SHARED, NOTHING)
        sent, received = (self._extras(period, use, default_lane, d) for d in (TX, RX))
        rest = subtract(shared, (sum(sent.values()), sum(received.values())))
        amounts = {SHARED: rest} if period.held else {}
        for account, possible in period.held.items():
            if account != SHARED:
                job = account.name
                extra = amounts[Account(ESTIMATED, job)] = sent.get(job, 0), received.get(job, 0)
                amounts[account] = _least(subtract(possible, extra), rest)
                period.given[job] = add(period.given.get(job, NOTHING), extra)
        return amounts

    def _extras(self, period: Period, use: LaneUse, default_lane: str | None, d: int) -> dict[Owner, int]:
        """Each job's lane, less the most that anyone else can have put on it, and less what it has."""
        rooms = _rooms(period, use, default_lane, d)
        claims = ((job, lane) for job, lane in period.claims.items() if lane in rooms and lane)
        self._borne_out |= {(job, lane) for job, lane in claims if rooms[lane].is_in_use}
        lanes = dict(self._borne_out) if rooms and period.is_split else {}
        floors, has = {}, {}
        for job, lane in lanes.items():
            rivals = (
                o for o in period.most if isinstance(o, str) and o != job and lanes.get(o, lane) == lane
            )
            floors[job] = max(0, rooms[lane].least - sum(period.most[rival][d] for rival in rivals))
            has[job] = period.given.get(job, NOTHING)[d] + self._ahead[d].get(job, 0)
        possible = {job: period.held.get(Account(POSSIBLE, job), NOTHING)[d] for job in lanes}
        extras = within(
            period.held.get(SHARED, NOTHING)[d],
            {job: max(0, min(floors[job] - has[job], possible[job])) for job in lanes},
        )
        # A settlement can span two periods, so what a job gets too much or too little in one is made up in the next.
        self._ahead[d] = {
            job: max(0, total - rooms[lane].likely) or max(-floors[job], min(0, total - floors[job]))
            for job, lane in lanes.items()
            for total in [has[job] + extras[job]]
        }
        return extras

    def _share(self, period: Period, use: LaneUse, job: str) -> LaneShare:
        """Waiting is divided by the bytes sent: on the job's lane where that is known, or else on the port."""
        given, lane = period.given[job], dict(self._borne_out).get(job)
        on_lanes = reduce(add, use.bytes.values(), NOTHING)
        lanes = {lane: _least(given, use.bytes[lane])} if lane in use.bytes and lane else {}
        is_on_one_lane = sum(map(sum, lanes.values())) >= (1 - AGREEMENT) * sum(given)
        if (
            use.kind == VL
            and not is_on_one_lane
            and sum(given) >= OWN_PORT * sum(on_lanes)
            and sum(map(any, period.given.values())) == 1
        ):
            lanes = dict(use.bytes)
        elif lane and lanes and use.delays:
            delay = _part(use.delays.get(lane, NOTHING), given[TX], use.bytes[lane][TX])
            return LaneShare(use.kind, lanes, delay, use.delay)
        return LaneShare(use.kind, lanes, _part(use.delay, given[TX], period.moved[TX]), use.delay)


def _scaled(amount: Pair, part: float) -> Pair:
    return int(amount[TX] * part), int(amount[RX] * part)


def _least(first: Pair, second: Pair) -> Pair:
    return min(first[TX], second[TX]), min(first[RX], second[RX])


def _part(delay: Delay, own: int, total: int) -> Delay:
    part = own / max(total, own, 1)
    return delay[0] * part, delay[1] * part
