"""Who has made what on a device."""

from ibexporter.model.records import Record

RTR, RTS, SQD = 2, 3, 4


class QueuePair(Record, frozen=True):
    number: int
    port: int
    creator: int  # a thread; 0 if it has ended, or if the owner is the kernel
    kernel_owner: str
    domain: int
    # Only a connected queue pair numbers the packets of both directions.
    connected: bool
    state: int
    send_sequence: int
    receive_sequence: int

    @property
    def ready(self) -> bool:
        return self.state in (RTR, RTS, SQD)


class Resources(Record, frozen=True):
    """How much is open on a device. Counting costs no firmware command."""

    queue_pairs: int
    domains: int
    contexts: int


class Usage(Record, frozen=True):
    resources: Resources
    pids: frozenset[int]
