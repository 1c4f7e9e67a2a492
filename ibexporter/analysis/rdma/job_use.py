"""Turns a port's `Evidence` into how much RDMA each job can have moved.

Verdicts rest on these limits, and not on the bytes that a job is given.
"""

import math
from collections.abc import Iterator

from msgspec.structs import replace

from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, bounds, excess_bytes
from ibexporter.analysis.rdma.owners import Owners
from ibexporter.model.records import Record

# Other owners' acknowledgements and reading errors leave about this part of a port's bytes unexplained.
NOISE_SHARE = 0.01


class RdmaUse(Record, frozen=True):
    """One job's bytes on one port, both directions together. They are infinite if the port counts none."""

    start: float
    end: float
    # Nobody else can have moved these.
    proven_bytes: float
    # The job can have moved at most these.
    possible_bytes: float
    # These are the possible bytes, or only the proven ones if the difference is within a busy port's noise.
    plausible_bytes: float
    # Some owner had not been queried yet, so the next bounds may be much closer.
    is_provisional: bool = False

    def scaled(self, part: float) -> "RdmaUse":
        amounts = (self.proven_bytes, self.possible_bytes, self.plausible_bytes)
        proven, possible, plausible = (amount * part for amount in amounts)
        return replace(self, proven_bytes=proven, possible_bytes=possible, plausible_bytes=plausible)


def rdma_use(
    evidence: Evidence, owners: Owners, packet: Packet, counts_bytes: bool
) -> Iterator[tuple[str, RdmaUse]]:
    carried = sum(evidence.bytes) if counts_bytes else math.inf
    flows = any_way(evidence, owners.writers)
    limits = bounds(evidence, flows, packet) if evidence.unmeasured else {}
    is_provisional = not evidence.unmeasured <= owners.hidden
    for job in evidence.movers:
        if not isinstance(job, str):
            continue
        # A small packet costs a job as much time as a full one, so it weighs as much.
        proven = possible = min(sum(evidence.numbered.get(job, ())) * packet.full, carried)
        if job in evidence.unmeasured:
            if evidence.unmeasured == {job} and counts_bytes and not owners.is_blind:
                proven += excess_bytes(evidence, flows, packet)
            possible = max(proven, sum(limits[job].most)) if counts_bytes else math.inf
        plausible = possible if possible - proven >= NOISE_SHARE * carried else proven
        yield job, RdmaUse(evidence.start, evidence.end, proven, possible, plausible, is_provisional)
