"""Holds a port's intervals until a round of queries has shown what every queue pair did in them.

Intervals go in, some with answers to queries. `Evidence` comes out, with each owner's data packets. An owner
whose sequence numbers cannot be trusted for some time is marked as unmeasured for that time.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, reduce

from msgspec.structs import replace

from ibexporter.analysis.link.traffic import Interval
from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, excess_bytes
from ibexporter.analysis.rdma.sequences import IN_FLIGHT_PACKETS, Advances, Sequences, Step
from ibexporter.model.records import RX, TX, Pair, add
from ibexporter.model.usage import LONGEST_WAIT_SECONDS, SEQUENCE_RANGE, Outsider, Owner, Queries

# A queue pair that has gone all the way round seldom ends this close to where it began.
SHORT_ADVANCE_PACKETS = SEQUENCE_RANGE // 256
# This share of the port's traffic is too small to change any owner's figures.
NEGLIGIBLE_SHARE = 0.001
# Bytes that the numbered packets cannot hold are taken as sent twice, up to this share. More means a hidden owner.
MOST_RESENT_SHARE = 0.1
# A packet rate is taken over at least this long, so that a very short interval does not make it huge.
SHORTEST_RATE_SECONDS = 0.1


class Backlog:
    def __init__(self) -> None:
        self._sequences = Sequences()
        # The evidence and the port's packets since the last query are still open.
        self._open: Evidence | None = None
        self._packets: Pair = (0, 0)
        # Each query since the last round has ended one entry of this list.
        self._queried: list[Evidence] = []
        # If the last round did not explain the port's bytes, an early one would not either.
        self._round_explained = True
        # This is set when bytes have moved that only an idle queue pair's waking would explain.
        self.wants_round = False

    @property
    def bytes(self) -> Pair:
        return reduce(add, (evidence.bytes for evidence in self._all()), (0, 0))

    @property
    def start(self) -> float:
        return self._all()[0].start if self else math.inf

    def __bool__(self) -> bool:
        return bool(self._open or self._queried)

    def add(
        self,
        interval: Interval,
        fresh: Evidence,
        suspects: Collection[Owner],
        packet: Packet,
        link_rate: float,
    ) -> list[Evidence]:
        """Returns the evidence that is now complete. `suspects` could hide bytes without being known to."""
        self._open = self._open.then(fresh) if self._open else fresh
        self._packets = add(self._packets, interval.packets or (0, 0))
        if interval.queries:
            self._add_queries(interval.queries, interval, packet, link_rate)
            if not interval.queries.is_round:
                last = self._queried[-1]
                if self._round_explained and not last.unmeasured and _has_excess(last, packet):
                    self.wants_round = True
                return []
            complete, self._queried = self._queried, []
            self.wants_round = False
            self._round_explained = not any(not e.unmeasured and _has_excess(e, packet) for e in complete)
            return [self._with_excess_explained(evidence, suspects, packet) for evidence in complete]
        waiting = self._all()
        if interval.bytes is not None and not self._queried and not any(self._open.bytes):
            self._open = None  # Nothing has moved, so the last answers still hold.
            return []
        if any(e.numbered for e in waiting) and interval.end - waiting[0].start <= LONGEST_WAIT_SECONDS:
            return []
        return self._release_unmeasured()

    def _release_unmeasured(self) -> list[Evidence]:
        """Returns everything that waits, with all its owners unmeasured, and starts afresh."""
        waiting = self._all()
        self._open = None
        self._packets = (0, 0)
        self._queried = []
        self._sequences = Sequences()
        self.wants_round = False
        return [replace(e, unmeasured=e.unmeasured.union(e.numbered)) if e.numbered else e for e in waiting]

    def _all(self) -> list[Evidence]:
        return [*self._queried, self._open] if self._open else self._queried

    def _add_queries(self, queries: Queries, interval: Interval, packet: Packet, link_rate: float) -> None:
        """Ends the open evidence with the packets that the queries show."""
        assert self._open
        known = self._sequences.owners
        advances = self._sequences.update(interval.end, queries)
        # Counters that are refreshed only so often lag behind the sequence numbers.
        seconds = max(self._open.end - self._open.start, interval.lag, SHORTEST_RATE_SECONDS)
        advances.skew += int(max(self._packets) * interval.lag / seconds)
        numbered = dict(self._open.numbered)
        for step in advances.steps:
            numbered[step.owner] = add(numbered.get(step.owner, (0, 0)), step.queues)
        # The port's packet counts are dropped if so few packets cannot have held its bytes.
        room = [
            (count + IN_FLIGHT_PACKETS + advances.skew) * packet.largest * (1 + MOST_RESENT_SHARE)
            for count in self._packets
        ]
        counters_agree = all(self._open.bytes[d] <= room[d] for d in (TX, RX))
        packets = self._packets if interval.packets and counters_agree else None
        self._queried.append(replace(self._open, packets=packets, numbered=numbered, skew=advances.skew))
        self._open, self._packets = None, (0, 0)

        self._merge_under_late_steps(advances.steps, packet)
        for owner in {owner for evidence in self._queried for owner in evidence.numbered}:
            if owner not in known or owner not in queries.watch.owners:
                advances.doubt(owner, -math.inf)
        for owner, since in advances.doubts.items():
            self._mark_unmeasured(owner, since, is_change=True)
        most_packet_rate = link_rate / packet.full if link_rate else math.inf
        for owner, since in self._undercounted_owners(advances.steps, most_packet_rate).items():
            self._mark_unmeasured(owner, since, is_change=False)

    def _merge_under_late_steps(self, steps: Iterable[Step], packet: Packet) -> None:
        """A queue pair that some queries left out may have moved at any time since, so those entries become one."""
        late = [step for step in steps if step.since < self._queried[-1].start]
        if not late:
            return
        at = self._first_after(min(step.since for step in late))
        whole = reduce(Evidence.then, self._queried[at:])
        if sum(sum(step.queues) for step in late) * packet.full > NEGLIGIBLE_SHARE * sum(whole.bytes):
            self._queried[at:] = [whole]

    def _mark_unmeasured(self, owner: Owner, since: float, is_change: bool) -> None:
        for at in range(self._first_after(since), len(self._queried)):
            evidence = self._queried[at]
            if owner in evidence.numbered:
                self._queried[at] = replace(
                    evidence,
                    unmeasured=evidence.unmeasured | {owner},
                    changing=evidence.changing | {owner} if is_change else evidence.changing - {owner},
                    skew=max(evidence.skew, IN_FLIGHT_PACKETS),
                )

    def _first_after(self, time: float) -> int:
        return next((at for at, e in enumerate(self._queried) if e.end > time), len(self._queried) - 1)

    def _undercounted_owners(self, steps: Iterable[Step], most_packet_rate: float) -> dict[Owner, float]:
        """Returns the owners that may have moved more packets than their steps show, and since when."""

        @cache
        def since(time: float) -> Evidence:
            return reduce(Evidence.then, self._queried[self._first_after(time) :])

        found = Advances()
        datagrams: dict[Owner, int] = defaultdict(int)
        for step in steps:
            if step.connected:
                is_undercounted = max(step.queues) >= SHORT_ADVANCE_PACKETS and _has_room_for_wrap(
                    since(step.since), step, most_packet_rate
                )
            else:
                # Received datagrams are not numbered, so their owner is measured only while it sends very few.
                datagrams[step.owner] += sum(step.queues)
                negligible = NEGLIGIBLE_SHARE * sum(since(step.since).packets or ())
                is_undercounted = datagrams[step.owner] > min(
                    max(IN_FLIGHT_PACKETS, negligible), SHORT_ADVANCE_PACKETS
                )
            if is_undercounted:
                found.doubt(step.owner, step.since)
        return found.doubts

    def _with_excess_explained(
        self, evidence: Evidence, suspects: Collection[Owner], packet: Packet
    ) -> Evidence:
        """Puts bytes that the numbered packets cannot hold down to retransmissions, or else to a hidden
        owner.
        """
        if evidence.unmeasured or not (rest := excess_bytes(evidence, any_way(evidence, ()), packet)):
            return evidence
        if evidence.movers and rest <= MOST_RESENT_SHARE * sum(evidence.bytes):
            return replace(evidence, unnumbered=evidence.unnumbered + rest // packet.full + 1)
        hiding: Collection[Owner] = ()
        if _has_excess(evidence, packet):
            hiding = self._sequences.datagram_owners or suspects
        return replace(evidence, unmeasured=frozenset(hiding or [Outsider.UNKNOWN]))


def _has_excess(evidence: Evidence, packet: Packet) -> bool:
    """Says whether the port's bytes exceed the numbered packets by more than management traffic explains."""
    rest = excess_bytes(evidence, any_way(evidence, ()), packet)
    return rest > max(IN_FLIGHT_PACKETS * packet.full, NEGLIGIBLE_SHARE * sum(evidence.bytes))


def _has_room_for_wrap(evidence: Evidence, step: Step, most_packet_rate: float) -> bool:
    """Says whether the time and the port's packets allow that the sequence number went all the way round."""
    # Small packets do not make one queue pair faster than full ones that fill the link.
    room = (evidence.end - evidence.start) * most_packet_rate - min(step.queues)
    if evidence.packets:
        numbered = evidence.numbered.values()
        spare = sum(evidence.packets) - sum(map(sum, numbered))
        room = min(room, spare + 2 * evidence.skew, max(evidence.packets) - min(step.queues) + evidence.skew)
    return room >= SEQUENCE_RANGE
