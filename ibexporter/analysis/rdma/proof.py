"""What a port's queue pairs prove about its holders' use of RDMA. Verdicts rest on this, not on bytes."""

import math
from collections.abc import Mapping

from ibexporter.analysis.rdma.queue_pairs import Activity, Owner, QueuePairs
from ibexporter.analysis.rdma.step import Step
from ibexporter.model.records import Record

# Bytes per second that a port may carry, unexplained, before its holders' being idle comes into doubt.
DOUBTFUL_RATE = 100_000
# Acknowledgements and skew, on top of what sequence numbers show.
OVERHEAD = 1.05
BUSY_SHARE = 0.01


class Proof(Record, frozen=True):
    # Bytes per second that each owner's queue pairs show.
    proven: Mapping[Owner, float] = {}
    # Bytes per second that no listed queue pair explains, and the jobs that could have hidden them.
    unexplained: float = 0
    may_hide: frozenset[Owner] = frozenset()
    # Jobs whose queue pairs may be moving, where the listing that would tell is yet to come.
    awaiting: frozenset[Owner] = frozenset()
    # Jobs that may be using the port, where nothing can show whether they are.
    in_doubt: frozenset[Owner] = frozenset()


NO_PROOF = Proof()


class Witness:
    """Keeps the rates that one listing showed until the next."""

    def __init__(self, queue_pairs: QueuePairs) -> None:
        self._queue_pairs = queue_pairs
        self._rates: Mapping[Owner, float] | None = None
        self._unexplained = 0.0

    def see(self, step: Step, activity: Activity, carried: int, seconds: float) -> None:
        most = {owner: sum(packets) * step.packet.full for owner, packets in activity.packets.items()}
        limit = math.inf if step.bytes is None else carried
        self._rates = {owner: min(amount, limit) / seconds for owner, amount in most.items()}
        self._unexplained = max(0, carried - OVERHEAD * sum(most.values())) / seconds

    def forget(self) -> None:
        self._rates = None

    def saw_others_busy(self, holders: frozenset[str]) -> bool:
        rates = self._rates or {}
        others = sum(rate for owner, rate in rates.items() if owner not in holders)
        return others > BUSY_SHARE * (sum(rates.values()) + self._unexplained)

    def testify(self, step: Step, port_rate: float) -> Proof:
        ready, holders = self._queue_pairs.ready_owners, step.holders
        can_list = step.listing_period < math.inf
        may_hide = holders if step.hides_queue_pairs else frozenset() if step.counts_sequence else ready
        proven, unexplained = self._rates or {}, self._unexplained
        awaiting: frozenset[Owner] = frozenset()
        if self._rates is None:
            unexplained = port_rate
            if can_list and step.counts_sequence:
                awaiting = holders & ready
                if len(holders) == 1 and self._queue_pairs.owners == holders:
                    proven = dict.fromkeys(ready, port_rate)  # nobody else has a queue pair here
        is_doubtful = step.bytes is None or (unexplained > DOUBTFUL_RATE and len(holders) > 1)
        in_doubt = (may_hide if can_list else holders) if is_doubtful else frozenset()
        return Proof(proven, unexplained, may_hide, awaiting, in_doubt)
