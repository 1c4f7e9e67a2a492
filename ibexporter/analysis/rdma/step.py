"""What attribution and proof are told about a port at each reading."""

import math
from collections.abc import Sequence

from ibexporter.analysis.rdma.split import Packet
from ibexporter.model.records import Pair, Record
from ibexporter.model.usage import QueuePair


class Listing(Record, frozen=True):
    pairs: Sequence[QueuePair]
    packets: Pair | None  # the port's advance since the last listing, without IPoIB's
    seconds: float = 0  # that it took


class Step(Record, frozen=True):
    """What happened on a port since its last reading."""

    time: float
    bytes: Pair | None  # without IPoIB's; None if the port cannot count them
    holders: frozenset[str]
    packet: Packet
    ipoib: Pair = (0, 0)
    listing: Listing | None = None
    listing_period: float = math.inf
    hides_queue_pairs: bool = False
    counts_sequence: bool = True
    # Whether a job that cannot be read might hold the device too.
    unseen_holders: bool = False
    # Whether a verdict waits to know if a holder's own queue pairs move.
    proof_wanted: bool = False
