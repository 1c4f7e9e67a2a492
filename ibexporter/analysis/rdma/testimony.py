"""What a port shows of each job's use of RDMA. Verdicts rest on this, not on the bytes that a job is given."""

import math
from collections.abc import Iterator

from ibexporter.analysis.rdma.bounds import Evidence, Packet, room_in, unheld
from ibexporter.analysis.rdma.directions import likely_flows
from ibexporter.analysis.rdma.owners import Owners
from ibexporter.model.records import RX, TX, Record
from ibexporter.model.usage import Outsider

# Listed packets that leave this part of the port's bytes as room are too short to rule hidden traffic out.
MASKING_ROOM = 0.05


class Testimony(Record, frozen=True):
    """In bytes, both directions together."""

    # Its own queue pairs moved them, or it can hide and no listed queue pair can hold them.
    shown: float = 0
    # They may be its own, or another's that could not be measured well enough. Infinite if bytes cannot be counted.
    unclear: float = 0

    def __add__(self, other: "Testimony") -> "Testimony":
        return Testimony(self.shown + other.shown, self.unclear + other.unclear)


def testify(
    evidence: Evidence, owners: Owners, packet: Packet, counts_bytes: bool
) -> Iterator[tuple[str, Testimony]]:
    carried = sum(evidence.bytes) if counts_bytes else math.inf
    rest, masked = _beyond_the_listed(evidence, owners, packet) if counts_bytes else (math.inf, 0)
    for job in evidence.movers:
        if isinstance(job, str):
            numbered = min(sum(evidence.numbered.get(job, ())) * packet.full, carried)
            # A process that hides as this job does could be the one, but that is as good as evidence gets.
            rivals = evidence.unmeasured - {job} - (owners.hidden - {Outsider.KERNEL})
            if job not in evidence.unmeasured:
                yield job, Testimony(numbered)
            elif rivals or owners.is_blind or not counts_bytes:
                yield job, Testimony(numbered, rest + masked)
            else:
                yield job, Testimony(numbered + rest, masked)


def _beyond_the_listed(evidence: Evidence, owners: Owners, packet: Packet) -> tuple[int, int]:
    """The bytes that listed queue pairs cannot hold, and those that their short packets could mask."""
    if not evidence.unmeasured:
        return 0, 0
    (flows,) = likely_flows(evidence, owners.writers, packet)
    # Hidden traffic goes both ways, so it shows unless there is room for it in each.
    room = min(room_in(evidence, flows.values(), packet, d) - evidence.bytes[d] for d in (TX, RX))
    carried = sum(evidence.bytes)
    return unheld(evidence, flows, packet), min(room, carried) if room > MASKING_ROOM * carried else 0
