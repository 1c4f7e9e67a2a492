"""What each owner's queue pairs did between two listings."""

from collections.abc import Callable, Iterable
from enum import Enum

from ibexporter.model.records import Pair, Record, add
from ibexporter.model.usage import QueuePair

SEQUENCE_RANGE = 1 << 24
IPOIB_OWNER = "ib_ipoib"


class Outsider(Enum):
    """An owner that is not a job, and the reason under which its bytes stay unattributed."""

    KERNEL = "kernel"
    NO_JOB = "no_job"
    UNKNOWN = "shared"


Owner = str | Outsider  # a job, by its ID


class Activity(Record, frozen=True):
    # Data packets on each owner's send and receive queues. Which way they went depends on the operation.
    packets: dict[Owner, Pair]
    # Owners that may have moved more than that.
    unmeasured: frozenset[Owner]


class QueuePairs:
    """The last listing of one port."""

    def __init__(self) -> None:
        self._pairs: dict[int, tuple[Owner, QueuePair]] = {}
        self.owners: frozenset[Owner] = frozenset()
        self.ready_owners: frozenset[Owner] = frozenset()

    def update(self, listing: Iterable[QueuePair], job_of: Callable[[int], str | None]) -> Activity:
        before, self._pairs = self._pairs, {}
        packets: dict[Owner, Pair] = {}
        unmeasured: set[Owner] = set()
        for pair in listing:
            # IPoIB is known by its interfaces' counters, and the kernel's datagrams are management traffic.
            if pair.kernel_owner == IPOIB_OWNER or (pair.kernel_owner and not pair.connected):
                continue
            earlier_owner, earlier = before.pop(pair.number, (None, None))
            if earlier and (earlier.domain != pair.domain or pair.creator not in (0, earlier.creator)):
                before[-pair.number] = (earlier_owner or Outsider.UNKNOWN, earlier)  # the number was reused
                earlier_owner = earlier = None
            owner = _owner(pair, job_of, earlier_owner)
            self._pairs[pair.number] = (owner, pair)
            if earlier and earlier.ready and pair.ready:
                # Until it is ready to send, a queue pair's send sequence is not set.
                can_send = earlier.state == pair.state
                sent = (pair.send_sequence - earlier.send_sequence) % SEQUENCE_RANGE if can_send else 0
                received = (pair.receive_sequence - earlier.receive_sequence) % SEQUENCE_RANGE
                if pair.connected and (sent or received):
                    packets[owner] = add(packets.get(owner, (0, 0)), (sent, received))
                if not (pair.connected and can_send):
                    unmeasured.add(owner)
            elif pair.ready or (earlier and earlier.ready):
                unmeasured.add(owner)
        unmeasured.update(owner for owner, _ in before.values())
        self.owners = frozenset(owner for owner, _ in self._pairs.values())
        self.ready_owners = frozenset(owner for owner, pair in self._pairs.values() if pair.ready)
        return Activity(packets, frozenset(unmeasured))


def _owner(pair: QueuePair, job_of: Callable[[int], str | None], earlier: Owner | None) -> Owner:
    if pair.kernel_owner:
        return Outsider.KERNEL
    if isinstance(earlier, str):
        return earlier
    if pair.creator:
        return job_of(pair.creator) or Outsider.NO_JOB
    return earlier or Outsider.UNKNOWN
