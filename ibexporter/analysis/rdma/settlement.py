"""Adds up a port's evidence until it divides the bytes well enough, and then divides them.

Complete `Evidence` goes in. Out come the summed evidence and its amounts, for each job and for each reason
why bytes are no job's. Waiting helps because the error of reading counters stays the same as the bytes grow.
"""

import math
from collections.abc import Iterator, Mapping
from functools import reduce

from msgspec.structs import replace

from ibexporter.analysis.rdma.bounds import Evidence, Packet, any_way, bounds
from ibexporter.analysis.rdma.estimates import Share, shares, unplaced, within
from ibexporter.analysis.rdma.owners import NOBODY, Owners
from ibexporter.analysis.rdma.rhythms import Rhythms
from ibexporter.analysis.rdma.smoothing import (
    ESTIMATED,
    EXCLUSIVE,
    PACKETS,
    POSSIBLE,
    UNATTRIBUTED,
    Account,
    Amounts,
)
from ibexporter.model.records import RX, TX, Pair, add, subtract
from ibexporter.model.usage import Outsider, Owner

# Evidence is settled once the undivided bytes are at most this share of the smallest owner's.
# A lower value would give closer figures, but later.
CLOSE_ENOUGH_SHARE = 0.03
# Dividing is tried only this often, because each attempt solves a least-squares fit.
ATTEMPT_SECONDS = 5
# Evidence waits at most this long for a better fit of packet sizes, since its bytes are pending meanwhile.
LEARNING_SECONDS = 30
# A queue pair's start or end usually leaves no longer than this in doubt.
CHANGE_SECONDS = 3
# A hidden owner is as good as alone while the listed queue pairs move under this share of the port's bytes.
ALONE_SHARE = 0.02
# The ratio of sent to received bytes that it had alone is used for this long, which covers a long checkpoint.
BALANCE_SECONDS = 600


class Settlement:
    def __init__(self) -> None:
        self.evidence: Evidence | None = None
        self._owners = NOBODY
        self._rhythms = Rhythms()
        self._tried_at = -math.inf
        # These are the skews at the two ends of `evidence`.
        self._skew_at_start = 0
        self._skew_at_end = 0
        # This is the evidence of the last time that a hidden owner had the port to itself.
        self._alone: Evidence | None = None
        self._last: tuple[Evidence, Mapping[Owner, Share]] | None = None

    def add(self, evidence: Evidence, owners: Owners, packet: Packet) -> Iterator[tuple[Evidence, Amounts]]:
        """Adds the evidence. Settles what has built up where the traffic changes its kind."""
        if evidence.numbered:
            self._rhythms.add(evidence)
        evidence = _without_brief_doubt(evidence)
        is_alone = _is_alone(evidence, packet)
        # Time that a hidden owner has to itself is exact, and would be blurred by adding the others' bursts to it.
        if self.evidence and (
            self.evidence.unmeasured != evidence.unmeasured
            or (_is_alone(self.evidence, packet) and not is_alone)
        ):
            yield from self.close(packet, at_once=True)
        earlier, self._owners = self.evidence, owners
        if not earlier:
            self.evidence, self._skew_at_start = evidence, self._skew_at_end
        elif is_alone and not _is_alone(earlier, packet) and not earlier.changing:
            # The others' burst is over. Their numbers can be out of step with the port only at its quiet ends.
            self.evidence = replace(earlier.then(evidence), skew=max(self._skew_at_start, evidence.skew))
            yield from self.close(packet, at_once=True)
        else:
            self.evidence = earlier.then(evidence)
        self._skew_at_end = evidence.skew

    def close(self, packet: Packet, at_once: bool) -> Iterator[tuple[Evidence, Amounts]]:
        """Settles what has built up, unless waiting may divide it better and `at_once` is false."""
        if not (evidence := self.evidence):
            return
        movers = evidence.movers
        # With one owner, or with none measured, more evidence would change nothing.
        settles_now = at_once or len(movers) < 2 or movers == evidence.unmeasured
        if not settles_now and evidence.end < max(self._tried_at, evidence.start) + ATTEMPT_SECONDS:
            return
        self._tried_at = evidence.end
        found = self._shares(evidence, packet)
        rest = reduce(subtract, (share.bytes for share in found.values()), evidence.bytes)
        may_learn = not evidence.unmeasured and evidence.end - evidence.start < LEARNING_SECONDS
        smallest = min((sum(share.bytes) for share in found.values()), default=0)
        if settles_now or not may_learn or sum(rest) <= CLOSE_ENOUGH_SHARE * smallest:
            self.evidence, self._last = None, (evidence, found)
            yield evidence, self._amounts(evidence, found, rest, packet)

    def _shares(self, evidence: Evidence, packet: Packet) -> Mapping[Owner, Share]:
        writers, movers = self._owners.writers, evidence.movers
        found = shares(evidence, writers, packet, self._rhythms)
        if evidence.unmeasured:
            return self._with_unplaced(evidence, found, packet)
        if not self._last or len(movers) < 2 or not evidence.changing:
            return found
        last, given = self._last
        if last.end != evidence.start or last.unmeasured or not movers <= last.movers:
            return found
        # The tail of a job's traffic is too short to say much, but it adds to what went just before.
        together = shares(last.then(evidence), writers, packet, self._rhythms)
        missing = {o: subtract(together[o].bytes, given[o].bytes) for o in movers}
        wanted = {
            o: (max(missing[o][TX], found[o].bytes[TX]), max(missing[o][RX], found[o].bytes[RX]))
            for o in movers
        }
        sent, received = (within(evidence.bytes[d], {o: wanted[o][d] for o in movers}) for d in (TX, RX))
        return {owner: Share((sent[owner], received[owner]), found[owner].packets) for owner in movers}

    def _with_unplaced(
        self, evidence: Evidence, found: dict[Owner, Share], packet: Packet
    ) -> Mapping[Owner, Share]:
        """Beside a server that both READs and WRITEs, a hidden job keeps the balance that it had when alone."""
        alone = self._alone
        if _is_alone(evidence, packet):
            self._alone = evidence
        elif alone and alone.unmeasured == evidence.unmeasured and evidence.end - alone.end < BALANCE_SECONDS:
            (owner,) = evidence.unmeasured
            extra = unplaced(evidence, found, packet, sent_part=alone.bytes[TX] / sum(alone.bytes))
            found[owner] = Share(add(found[owner].bytes, extra), found[owner].packets)
        return found

    def _amounts(
        self, evidence: Evidence, found: Mapping[Owner, Share], rest: Pair, packet: Packet
    ) -> Amounts:
        """Sorts the shares into accounts. `rest` is the bytes that no owner was given."""
        jobs = [owner for owner in evidence.unmeasured.union(evidence.numbered) if isinstance(owner, str)]
        kind = EXCLUSIVE if len(jobs) == 1 and not self._owners.rests_on_hint else ESTIMATED
        if Outsider.UNREADABLE in evidence.unmeasured:
            reason = Outsider.UNREADABLE
        elif found:
            reason = Outsider.UNKNOWN
        else:
            reason = Outsider.NO_JOB
        amounts = {Account(UNATTRIBUTED, reason.value): rest}
        for owner, share in found.items():
            account = Account(kind, owner) if isinstance(owner, str) else Account(UNATTRIBUTED, owner.value)
            amounts[account] = add(amounts.get(account, (0, 0)), share.bytes)
            if isinstance(owner, str):
                amounts[Account(PACKETS, owner)] = share.packets
        if any(rest) and reason is Outsider.UNKNOWN:
            for owner, limits in bounds(evidence, any_way(evidence, self._owners.writers), packet).items():
                if isinstance(owner, str):
                    sent, received = (
                        min(max(0, limits.most[d] - found[owner].bytes[d]), rest[d]) for d in (TX, RX)
                    )
                    amounts[Account(POSSIBLE, owner)] = sent, received
        return amounts


def _is_alone(evidence: Evidence, packet: Packet) -> bool:
    """Says whether one unmeasured owner moved nearly all of the bytes."""
    numbered = sum(map(sum, evidence.numbered.values()))
    return len(evidence.unmeasured) == 1 and numbered * packet.full < ALONE_SHARE * sum(evidence.bytes)


def _without_brief_doubt(evidence: Evidence) -> Evidence:
    """Keeps an owner measured across the moment in which one of its queue pairs came or went.

    At most the port's spare packets went unnumbered in that moment, so the settlement need not end there.
    """
    is_brief = evidence.end - evidence.start <= CHANGE_SECONDS and evidence.unmeasured == evidence.changing
    if not (evidence.unmeasured and evidence.packets and is_brief and len(evidence.movers) > 1):
        return evidence
    spare = sum(evidence.packets) - sum(map(sum, evidence.numbered.values()))
    unnumbered = min(max(spare, 0), max(evidence.packets))
    return replace(evidence, unmeasured=frozenset(), unnumbered=unnumbered)
