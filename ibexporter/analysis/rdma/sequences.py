"""What each owner's queue pairs did between two queries."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ibexporter.model.records import Pair
from ibexporter.model.usage import Owner, Queries, QueuePair

# What a 400 Gb/s link holds in a round trip: packets that are numbered but not yet counted, or sent again after a loss.
IN_FLIGHT = 128


class _Seen(NamedTuple):
    owner: Owner
    pair: QueuePair
    time: float
    lead: int  # its packets that the port had perhaps not counted yet
    batch_lead: int  # the same for all that were queried with it


class Step(NamedTuple):
    """One queue pair's advance."""

    owner: Owner
    since: float
    queues: Pair
    connected: bool


@dataclass
class Advances:
    steps: list[Step] = field(default_factory=list)
    # Owners that may have moved packets which no step shows, and since when.
    doubts: dict[Owner, float] = field(default_factory=dict)
    skew: int = 0

    def doubt(self, owner: Owner, since: float) -> None:
        self.doubts[owner] = min(since, self.doubts.get(owner, since))


class Sequences:
    """The last answer from each queue pair of a port."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self.owners: Collection[Owner] = ()  # those that the last round covered
        self.datagram_owners: frozenset[Owner] = frozenset()

    def update(self, now: float, queries: Queries) -> Advances:
        advances = Advances()
        unanswered = self._seen if queries.is_round else {}
        before, self._seen = self._seen, {} if queries.is_round else self._seen
        leads, largest = 0, 0
        for batch in queries.batches:
            for pair in batch.pairs:
                if (owner := queries.watch.owner_of(pair)) is None:
                    continue
                earlier = before.pop(pair.number, None)
                queues = _advance(advances, earlier, owner, pair, queries.changed_after)
                lead = batch.lead if queues is None else min(batch.lead, sum(queues))
                if earlier and queues and any(queues):
                    advances.steps.append(Step(owner, earlier.time, queues, pair.connected))
                    leads += max(lead, earlier.lead)
                    largest = max(largest, batch.lead, earlier.batch_lead)
                self._seen[pair.number] = _Seen(owner, pair, now, lead, batch.lead)
        for gone in unanswered.values():
            advances.doubt(gone.owner, gone.time)
        numbered = sum(sum(step.queues) for step in advances.steps)
        advances.skew = min(leads, largest) + min(numbered, IN_FLIGHT)
        if queries.is_round:
            self.owners = queries.watch.owners
            self.datagram_owners = frozenset(s.owner for s in self._seen.values() if not s.pair.connected)
        return advances


def _advance(
    advances: Advances, earlier: _Seen | None, owner: Owner, pair: QueuePair, made_after: float
) -> Pair | None:
    """None if the queue pair's past is not known."""
    if earlier and (earlier.owner, earlier.pair.domain) != (owner, pair.domain):  # its number was reused
        advances.doubt(earlier.owner, earlier.time)
        made_after, earlier = earlier.time, None
    if not earlier:
        if pair.ready:
            advances.doubt(owner, made_after)
        return None
    # Each sequence is set as the queue pair becomes ready for it.
    if pair.state != earlier.pair.state and (pair.ready or earlier.pair.ready):
        advances.doubt(owner, earlier.time)
        return None
    return pair.advance_since(earlier.pair) if pair.ready else (0, 0)
