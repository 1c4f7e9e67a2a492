"""Finds what each owner's queue pairs did between two queries.

The answers to queries go in. `Advances` comes out: the packets of each queue pair that moved, and the owners
whose packets may not all have been seen.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ibexporter.model.records import Pair
from ibexporter.model.usage import Owner, Queries, QueuePair

# A 400 Gb/s link holds about this many packets in a round trip. So many can be numbered but not yet counted,
# or be sent again after one loss.
IN_FLIGHT_PACKETS = 128


class _Seen(NamedTuple):
    owner: Owner
    pair: QueuePair
    time: float
    lead: int  # The port had perhaps not yet counted this many of the queue pair's packets.
    batch_lead: int  # This is the same for all the queue pairs that were queried with it.


class Step(NamedTuple):
    """One queue pair's advance."""

    owner: Owner
    since: float
    queues: Pair
    connected: bool


@dataclass
class Advances:
    steps: list[Step] = field(default_factory=list)
    # Each of these owners may have moved packets that no step shows, since the given time.
    doubts: dict[Owner, float] = field(default_factory=dict)
    # The steps and the port's counters may be out of step by this many packets.
    skew: int = 0

    def doubt(self, owner: Owner, since: float) -> None:
        self.doubts[owner] = min(since, self.doubts.get(owner, since))


class Sequences:
    """The last answer from each queue pair of a port."""

    def __init__(self) -> None:
        self._seen: dict[int, _Seen] = {}
        self.owners: Collection[Owner] = ()  # The last round covered these owners.
        self.datagram_owners: frozenset[Owner] = frozenset()

    def update(self, now: float, queries: Queries) -> Advances:
        advances = Advances()
        before = self._seen
        if queries.is_round:
            self._seen = {}
        leads = 0
        largest = 0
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
        numbered = sum(sum(step.queues) for step in advances.steps)
        advances.skew = min(leads, largest) + min(numbered, IN_FLIGHT_PACKETS)
        if queries.is_round:
            # A round asks for every queue pair, so those that did not answer have gone.
            for gone in before.values():
                advances.doubt(gone.owner, gone.time)
            self.owners = queries.watch.owners
            self.datagram_owners = frozenset(s.owner for s in self._seen.values() if not s.pair.connected)
        return advances


def _advance(
    advances: Advances, earlier: _Seen | None, owner: Owner, pair: QueuePair, made_after: float
) -> Pair | None:
    """Returns the queue pair's packets since its last answer, or None if they cannot be known."""
    if earlier and (earlier.owner, earlier.pair.domain) != (owner, pair.domain):
        # Another queue pair has taken over the number.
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
