"""Who has made what on a device, and what their queue pairs show."""

from collections.abc import Mapping, Sequence
from enum import Enum

from ibexporter.model.records import Pair, Record

# A queue pair can move data in these states, which have the kernel's numbers.
RTR = 2
RTS = 3
SQD = 4
QUEUE_PAIR_STATES = dict(enumerate(("RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR")))
# A packet sequence number has 24 bits.
SEQUENCE_RANGE = 1 << 24
# Bytes wait this many seconds at most for the queries that would tell whose they are. A longer wait would
# attribute more of them on a crowded device, and show them later.
LONGEST_WAIT_SECONDS = 120


class Outsider(Enum):
    """An owner that is not a job, by the reason under which its bytes stay unattributed."""

    KERNEL = "kernel"
    NO_JOB = "no_job"
    UNREADABLE = "unreadable"
    UNKNOWN = "shared"


# Whoever can move bytes through a port. A job goes by its ID.
Owner = str | Outsider


class QueuePair(Record, frozen=True, gc=False):
    number: int
    port: int
    creator: int = 0  # 0 if it has ended, or if the owner is the kernel
    kernel_owner: str = ""
    domain: int = 0
    # Only a connected queue pair numbers the packets of both directions.
    connected: bool = True
    state: int = 0
    send_sequence: int = 0
    receive_sequence: int = 0

    @property
    def ready(self) -> bool:
        return self.state in (RTR, RTS, SQD)

    def advance_since(self, earlier: "QueuePair") -> Pair:
        """Data packets on its send and on its receive queue, if neither has gone all the way round."""
        return (
            (self.send_sequence - earlier.send_sequence) % SEQUENCE_RANGE,
            (self.receive_sequence - earlier.receive_sequence) % SEQUENCE_RANGE,
        )


class Resources(Record, frozen=True):
    """How much is open on a device. Counting costs no firmware command."""

    queue_pairs: int
    domains: int
    contexts: int


class Usage(Record, frozen=True):
    holders: frozenset[int]  # the processes that have the device open
    # Those with a protection domain, which all traffic needs, and how many queue pairs each was last seen with.
    # 0 stands for a process that the kernel does not name.
    users: Mapping[int, int]
    modules: frozenset[str]  # of the kernel, with connections of their own
    # At the last listing: a process, a state, and how many of its queue pairs were in it.
    states: frozenset[tuple[int, int, int]] = frozenset()


class Watch(Record, frozen=True):
    """Whose queue pairs the analysis wants queried on a device."""

    processes: Mapping[int, Owner] = {}
    kernel: bool = False  # The kernel's own queue pairs are wanted too.
    # Nobody else can move bytes, so even a query of no queue pair tells something.
    is_everyone: bool = False
    hurry: bool = (
        False  # A round of queries is wanted as soon as the port moves bytes, and not only when due.
    )
    wants_states: bool = False  # A job may be stuck, so every queue pair's state is wanted.

    def __bool__(self) -> bool:
        return bool(self.processes) or self.kernel

    def __or__(self, later: "Watch") -> "Watch":
        processes = {**self.processes, **later.processes}
        return Watch(processes, self.kernel or later.kernel, later.is_everyone, self.hurry or later.hurry)

    def owner_of(self, pair: QueuePair) -> Owner | None:
        if pair.kernel_owner:
            return Outsider.KERNEL if self.kernel else None
        return self.processes.get(pair.creator)

    @property
    def owners(self) -> set[Owner]:
        owners = set(self.processes.values())
        if self.kernel:
            owners.add(Outsider.KERNEL)
        return owners


class Batch(Record, frozen=True):
    """Queue pairs that were queried one after another, just after their port's counters were read."""

    pairs: Sequence[QueuePair]
    lead: int  # packets that the port counted meanwhile, which the sequence numbers may include


class Queries(Record, frozen=True):
    watch: Watch
    batches: Sequence[Batch]
    # A round has every queue pair that is watched. Between rounds, only the busy ones are followed.
    is_round: bool
    # A queue pair that the round before did not have was made after this time.
    changed_after: float = 0
    is_listing: bool = False  # of every queue pair on the device
