"""Holds a port's intervals until a round of queries has shown what every queue pair did in them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cache, reduce

from msgspec.structs import replace

from ibexporter.analysis.link.traffic import Interval
from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, unheld
from ibexporter.analysis.rdma.sequences import IN_FLIGHT, Advances, Sequences, Step
from ibexporter.model.records import RX, TX, Pair, add
from ibexporter.model.usage import LONGEST_WAIT, SEQUENCE_RANGE, Outsider, Owner, Queries

# A queue pair that has gone all the way round seldom ends this close to where it began.
SHORT_ADVANCE = SEQUENCE_RANGE // 256
# A part of the port's traffic that changes nobody's share.
NEGLIGIBLE = 0.001
# Up to this part of the bytes, what the numbered packets cannot hold is taken as sent twice. More is someone's own.
MOST_RESENT = 0.1


class Backlog:
    def __init__(self) -> None:
        self._sequences = Sequences()
        self._open: Evidence | None = None  # since the last query
        self._queried: list[Evidence] = []  # since the last round
        self._packets: Pair = (0, 0)  # since the last query
        self._round_explained = True
        # Whether bytes have moved that only an idle queue pair's waking would explain.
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
            self._take(interval.queries, interval, packet, link_rate)
            if not interval.queries.is_round:
                last = self._queried[-1]
                self.wants_round |= self._round_explained and not last.unmeasured and _is_unheld(last, packet)
                return []
            complete, self._queried, self.wants_round = self._queried, [], False
            self._round_explained = not any(not e.unmeasured and _is_unheld(e, packet) for e in complete)
            return [self._explained(evidence, suspects, packet) for evidence in complete]
        waiting = self._all()
        if interval.bytes is not None and not self._queried and not any(self._open.bytes):
            self._open = None  # nothing has moved, so the last queries still stand
            return []
        if any(e.numbered for e in waiting) and interval.end - waiting[0].start <= LONGEST_WAIT:
            return []
        return self.give_up()

    def give_up(self) -> list[Evidence]:
        """Everything that waits, with nobody measured."""
        waiting, self._packets = self._all(), (0, 0)
        self._open, self._queried, self._sequences, self.wants_round = None, [], Sequences(), False
        return [replace(e, unmeasured=e.unmeasured.union(e.numbered)) if e.numbered else e for e in waiting]

    def _all(self) -> list[Evidence]:
        return [*self._queried, self._open] if self._open else self._queried

    def _take(self, queries: Queries, interval: Interval, packet: Packet, link_rate: float) -> None:
        assert self._open
        known = self._sequences.owners
        advances = self._sequences.update(interval.end, queries)
        # Counters that are refreshed only so often lag behind the sequence numbers.
        advances.skew += int(
            max(self._packets) * interval.lag / max(self._open.end - self._open.start, interval.lag, 0.1)
        )
        numbered = dict(self._open.numbered)
        for step in advances.steps:
            numbered[step.owner] = add(numbered.get(step.owner, (0, 0)), step.queues)
        # Counters that do not go together are no evidence.
        room = [
            (count + IN_FLIGHT + advances.skew) * packet.largest * (1 + MOST_RESENT)
            for count in self._packets
        ]
        is_sound = all(self._open.bytes[d] <= room[d] for d in (TX, RX))
        packets = self._packets if interval.packets and is_sound else None
        self._queried.append(replace(self._open, packets=packets, numbered=numbered, skew=advances.skew))
        self._open, self._packets = None, (0, 0)

        # What a queue pair moved while it was not followed belongs to no one interval.
        late = [step for step in advances.steps if step.since < self._queried[-1].start]
        if late:
            at = self._first_after(min(step.since for step in late))
            whole = reduce(Evidence.then, self._queried[at:])
            if sum(sum(step.queues) for step in late) * packet.full > NEGLIGIBLE * sum(whole.bytes):
                self._queried[at:] = [whole]
        for owner in {owner for evidence in self._queried for owner in evidence.numbered}:
            if owner not in known or owner not in queries.watch.owners:
                advances.doubt(owner, -math.inf)
        for owner, since in advances.doubts.items():
            self._doubt(owner, since, is_change=True)
        for owner, since in self._short_steps(advances.steps, link_rate / packet.full or math.inf).items():
            self._doubt(owner, since, is_change=False)

    def _doubt(self, owner: Owner, since: float, is_change: bool) -> None:
        for at in range(self._first_after(since), len(self._queried)):
            evidence = self._queried[at]
            if owner in evidence.numbered:
                self._queried[at] = replace(
                    evidence,
                    unmeasured=evidence.unmeasured | {owner},
                    changing=evidence.changing | {owner} if is_change else evidence.changing - {owner},
                    skew=max(evidence.skew, IN_FLIGHT),
                )

    def _first_after(self, time: float) -> int:
        return next((at for at, e in enumerate(self._queried) if e.end > time), len(self._queried) - 1)

    def _short_steps(self, steps: Iterable[Step], most_packet_rate: float) -> dict[Owner, float]:
        """The owners whose steps may be short of what they moved, and since when."""

        @cache
        def since(time: float) -> Evidence:
            return reduce(Evidence.then, self._queried[self._first_after(time) :])

        found = Advances()
        datagrams: dict[Owner, int] = defaultdict(int)
        for step in steps:
            if step.connected:
                is_short = max(step.queues) >= SHORT_ADVANCE and _has_room_for_wrap(
                    since(step.since), step, most_packet_rate
                )
            else:
                # What they receive is not numbered, so they may only be ignored while they send next to nothing.
                datagrams[step.owner] += sum(step.queues)
                negligible = NEGLIGIBLE * sum(since(step.since).packets or ())
                is_short = datagrams[step.owner] > min(max(IN_FLIGHT, negligible), SHORT_ADVANCE)
            if is_short:
                found.doubt(step.owner, step.since)
        return found.doubts

    def _explained(self, evidence: Evidence, suspects: Collection[Owner], packet: Packet) -> Evidence:
        """Where the numbered packets cannot hold the bytes, with someone to answer for the rest."""
        if evidence.unmeasured or not (rest := unheld(evidence, any_way(evidence, ()), packet)):
            return evidence
        if evidence.movers and rest <= MOST_RESENT * sum(evidence.bytes):
            return replace(evidence, unnumbered=evidence.unnumbered + rest // packet.full + 1)
        hiding = self._sequences.datagram_owners or suspects if _is_unheld(evidence, packet) else ()
        return replace(evidence, unmeasured=frozenset(hiding or [Outsider.UNKNOWN]))


def _is_unheld(evidence: Evidence, packet: Packet) -> bool:
    """By more than management traffic accounts for."""
    rest = unheld(evidence, any_way(evidence, ()), packet)
    return rest > max(IN_FLIGHT * packet.full, NEGLIGIBLE * sum(evidence.bytes))


def _has_room_for_wrap(evidence: Evidence, step: Step, most_packet_rate: float) -> bool:
    # Small packets do not make one queue pair faster than full ones that fill the link.
    room = (evidence.end - evidence.start) * most_packet_rate - min(step.queues)
    if evidence.packets:
        numbered = evidence.numbered.values()
        spare = sum(evidence.packets) - sum(map(sum, numbered))
        room = min(room, spare + 2 * evidence.skew, max(evidence.packets) - min(step.queues) + evidence.skew)
    return room >= SEQUENCE_RANGE
