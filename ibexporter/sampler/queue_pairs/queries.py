"""Takes a device's reading and what the analysis wants watched, and adds the queue pair queries that are due.

Each query is a firmware command, so there is a budget. Busy queue pairs are *followed* closely, and a *round* of
all that are watched shows whether the rest stood still. Each may take half of the budget. A *listing*, which
queries the whole device, is made only to learn of new queue pairs.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ibexporter.model.hardware import DeviceReading
from ibexporter.model.records import MaybePair
from ibexporter.model.usage import LONGEST_WAIT_SECONDS, Batch, Queries, QueuePair, Usage, Watch
from ibexporter.sampler.queue_pairs.users import DeviceUsers, Tracking
from ibexporter.sampler.timer import EARLY_SECONDS, Timer

# More frequent rounds would show sooner that an idle queue pair has woken, at the cost of more queries.
ROUND_SECONDS = 10
# A queue pair is busy once it has moved more packets than a keep-alive does.
BUSY_PACKETS = 64
# It stays busy for this long, so that a job is still followed after a pause in its traffic.
BUSY_SECONDS = 300
# So few queue pairs cost little, and are all followed.
FEW_PAIRS = 16
# Only this much unused budget is saved up, so that a quiet spell cannot end in a flood of queries.
SAVED_SECONDS = 3
# A failure costs the budget of this long, so that a device in trouble is asked less.
FAILURE_SECONDS = 10
# A listing is costly, so one that only looks for unannounced modules is this rare. So is a retry of single queries.
SELDOM_SECONDS = 600
# Without queries, the ports' packets are read at the default pace of the other counters.
PACKETS_SECONDS = 15

NO_WATCH = Watch()

# This returns the packets that each port has sent and received.
ReadPackets = Callable[[], Sequence[MaybePair]]
# These are the queue pairs of one batch of queries, and each port's packets just after it.
_BatchResult = tuple[list[QueuePair], Sequence[MaybePair]]


class Budget:
    """Allows `rate` queries a second. A round may take the credit below zero, and the next one then waits."""

    def __init__(self) -> None:
        self.rate = self.credit = 0.0
        self._time: float | None = None

    def refill(self, now: float, rate: float) -> None:
        seconds = now - (self._time or now)
        self._time, self.rate = now, rate
        self.credit = min(self.credit + rate * seconds, rate * SAVED_SECONDS)

    def period(self, pairs: int) -> float:
        """Returns the seconds in which half of the budget allows this many queries."""
        return 2 * pairs / self.rate if self.rate else math.inf


class WatchedPairs:
    """Holds the queue pairs that the analysis wants queried, and knows which of them are busy."""

    def __init__(self) -> None:
        self.watch = Watch()
        self.pairs: list[QueuePair] = []
        self._last: dict[int, QueuePair] = {}
        self._busy_until: dict[int, float] = {}

    def choose(self, watch: Watch, known: Iterable[QueuePair]) -> None:
        self.watch, self.pairs = watch, [pair for pair in known if watch.owner_of(pair)]
        numbers = {pair.number for pair in self.pairs}
        self._last = {number: pair for number, pair in self._last.items() if number in numbers}
        self._busy_until = {number: until for number, until in self._busy_until.items() if number in numbers}

    def busy(self, now: float) -> list[QueuePair]:
        if len(self.pairs) <= FEW_PAIRS:
            return self.pairs
        self._busy_until = {number: until for number, until in self._busy_until.items() if until > now}
        return [self._last[number] for number in self._busy_until]

    def note(self, now: float, pairs: Iterable[QueuePair]) -> None:
        for pair in pairs:
            earlier = self._last.get(pair.number, pair)
            self._last[pair.number] = pair
            if pair.connected and sum(pair.advance_since(earlier)) > BUSY_PACKETS:
                self._busy_until[pair.number] = now + BUSY_SECONDS


@dataclass
class _LastDone:
    """Holds when each thing was last done, and the ports' bytes then."""

    sample: float = -math.inf
    query: float = -math.inf
    round: float = -math.inf
    bytes_at_query: object = None
    bytes_at_round: object = None
    bytes_at_packets: object = None


class QueryPolicy:
    def __init__(self, tracking: Tracking, process_of: Callable[[int], int]) -> None:
        self._tracking = tracking
        self._users = DeviceUsers(tracking, process_of)
        self._budget = Budget()
        self._watched = WatchedPairs()
        self._last_done = _LastDone()
        self._seldom_listings = Timer(SELDOM_SECONDS)
        self._packet_reads = Timer(PACKETS_SECONDS)
        self._is_listed = self._has_changed = False
        # While the last round is out of date, this is the last time at which it was not.
        self._changed_after: float | None = None
        self._only_listings_until = self._too_many_until = -math.inf

    def survey(self, jobs_changed: bool) -> Usage | None:
        """Returns who uses the device, or None if that is unknown. Call this before the bytes are read."""
        try:
            self._has_changed = self._users.refresh(jobs_changed)
        except OSError:
            return None
        if self._has_changed:
            self._is_listed = False
            if self._changed_after is None:
                self._changed_after = self._last_done.sample
        return self._users.usage

    def is_out_of_date(self) -> bool:
        try:
            return self._tracking.resources() != self._users.resources
        except OSError:
            return True

    def complete(
        self, reading: DeviceReading, watches: Mapping[str, Watch], rate: float, read_packets: ReadPackets
    ) -> DeviceReading:
        """Adds the queries and packet counts that are due. The watched devices share `rate` equally."""
        if not reading.usage:
            return reading
        watch = watches.get(reading.device.name, NO_WATCH)
        now, last, budget, watched = reading.time, self._last_done, self._budget, self._watched
        last.sample = now
        budget.refill(now, rate / max(1, len(watches)))
        is_new = (watch.processes, watch.kernel) != (watched.watch.processes, watched.watch.kernel)
        if is_new or self._has_changed:
            watched.choose(watch, self._users.pairs)
        watched.watch = watch
        if is_new:
            last.round = last.bytes_at_round = -math.inf
        if self._users.has_unannounced_modules and rate and self._seldom_listings.due(now):
            self._list()
        if watch.wants_states and not self._is_listed and rate and budget.credit >= 0:
            self._list()
        counts = [port.bytes for port in reading.ports if not port.info.is_counted_elsewhere]
        # A port that counts no bytes may have moved some at any time.
        moved: object = now if any(None in count for count in counts) else counts
        period = budget.period(self._round_size(now))
        if period > LONGEST_WAIT_SECONDS and (watch or not rate):
            self._too_many_until = now + LONGEST_WAIT_SECONDS
        if now < self._too_many_until:
            reading = replace(reading, can_query=False)
        elif watch or self._should_list_early():
            queried = self._query(reading, moved, period, read_packets)
            if queried:
                return queried
        if moved != last.bytes_at_packets and (self._has_changed or self._packet_reads.due(now)):
            last.bytes_at_packets = moved
            ports = zip(reading.ports, read_packets(), strict=True)
            return replace(reading, ports=tuple(replace(port, packets=packets) for port, packets in ports))
        return reading

    def _should_list_early(self) -> bool:
        """The analysis asks a sample later. Where that costs next to nothing, a newcomer is listed at once."""
        usage, resources = self._users.usage, self._users.resources
        is_shared = usage is not None and len(usage.users) > 1
        return (
            self._has_changed and is_shared and resources is not None and resources.queue_pairs <= FEW_PAIRS
        )

    def _needs_listing(self, now: float) -> bool:
        watch = self._watched.watch
        return now < self._only_listings_until or (
            not self._is_listed and (bool(watch.processes) or not watch)
        )

    def _round_size(self, now: float) -> int:
        resources = self._users.resources
        if resources and now < self._only_listings_until:
            return resources.queue_pairs
        return len(self._watched.pairs)

    def _query(
        self, reading: DeviceReading, moved: object, period: float, read_packets: ReadPackets
    ) -> DeviceReading | None:
        """Returns the reading with its queries, or None if none was due or one failed."""
        now, last, watch = reading.time, self._last_done, self._watched.watch
        busy = self._watched.busy(now)
        is_time = now + EARLY_SECONDS >= last.round + max(ROUND_SECONDS, period)
        is_due = self._changed_after is not None or (
            moved != last.bytes_at_round and (is_time or watch.hurry)
        )
        may_follow = now >= self._only_listings_until and (bool(busy) or watch.is_everyone)
        is_following = (
            may_follow
            and moved != last.bytes_at_query
            and now + EARLY_SECONDS >= last.query + self._budget.period(len(busy))
        )
        is_round = (is_due and self._budget.credit >= 0) or (
            is_following and len(busy) == len(self._watched.pairs) and not self._needs_listing(now)
        )
        if not is_round and not is_following:
            return None

        before = read_packets()
        if is_listing := is_round and self._needs_listing(now):
            answers = [(self._list(), read_packets())]
        else:
            numbers = {pair.number for pair in busy}
            rest = [pair for pair in self._watched.pairs if pair.number not in numbers] if is_round else []
            answers = [(self._query_each(now, group), read_packets()) for group in (busy, rest) if group]
        batches = [(pairs, after) for pairs, after in answers if pairs is not None]
        if len(batches) < len(answers):
            self._budget.credit -= FAILURE_SECONDS * self._budget.rate
            return None

        changed_after = last.round if self._changed_after is None else self._changed_after
        last.query, last.bytes_at_query = now, moved
        if is_round:
            last.round, last.bytes_at_round = now, moved
            self._changed_after = None if self._is_listed or not watch.processes else changed_after
        for pairs, _ in batches:
            self._watched.note(now, filter(watch.owner_of, pairs))
        return _with_queries(
            reading, Queries(watch, [], is_round, changed_after, is_listing), before, batches
        )

    def _list(self) -> list[QueuePair] | None:
        watch = self._watched.watch
        self._budget.credit -= self._users.resources.queue_pairs if self._users.resources else 0
        try:
            pairs = self._users.take_listing(self._tracking.queue_pairs())
        except OSError:  # One queue pair that is being destroyed can fail the whole listing.
            return None
        self._is_listed = True
        self._watched.choose(watch, self._users.pairs)
        return pairs

    def _query_each(self, now: float, pairs: Sequence[QueuePair]) -> list[QueuePair] | None:
        """Returns the queue pairs that are still there, or None if single queries do not work."""
        self._budget.credit -= len(pairs)
        found = []
        for pair in pairs:
            try:
                found.append(self._users.with_process(self._tracking.queue_pair(pair.port, pair.number)))
            except FileNotFoundError:
                self._users.forget(pair)
            except OSError:  # Before Linux 5.1 there are only listings.
                self._only_listings_until = now + SELDOM_SECONDS
                return None
        return found


def _with_queries(
    reading: DeviceReading, queries: Queries, before: Sequence[MaybePair], results: Sequence[_BatchResult]
) -> DeviceReading:
    """Gives each port its packets, and `queries` with the batches of its own queue pairs."""
    ports = []
    counts_for_all = reading.ports[-1].info.is_counted_elsewhere if reading.ports else False
    for index, port in enumerate(reading.ports):
        batches = []
        for pairs, after in results:
            own = [pair for pair in pairs if counts_for_all or pair.port == int(port.id.number)]
            batches.append(Batch(own, _packets_between(before[index], after[index])))
        ports.append(replace(port, packets=before[index], queries=replace(queries, batches=batches)))
    return replace(reading, ports=tuple(ports))


def _packets_between(before: MaybePair, after: MaybePair) -> int:
    return max(0, *((later or 0) - (earlier or 0) for earlier, later in zip(before, after, strict=True)))
