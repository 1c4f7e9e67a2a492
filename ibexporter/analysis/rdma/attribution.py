"""Gives each byte of a port to exactly one job, or to one reason why it is no job's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ibexporter.analysis.rdma.proof import NO_PROOF, Proof, Witness
from ibexporter.analysis.rdma.queue_pairs import SEQUENCE_RANGE, Outsider, Owner, QueuePairs
from ibexporter.analysis.rdma.sharing import HOLD_SECONDS, Sharing
from ibexporter.analysis.rdma.split import Evidence, split
from ibexporter.analysis.rdma.step import Listing, Step
from ibexporter.model.records import RX, TX, Pair, add, subtract

EXCLUSIVE, ESTIMATED = "exclusive", "estimated"
SHARED, NO_JOB, IPOIB, UNREADABLE = "shared", "no_job", "ipoib", "unreadable"

# Packets that a queue pair can have numbered while the port has not yet counted them.
IN_FLIGHT = 128
QUIET_SECONDS = 0.9


@dataclass
class Outcome:
    credits: list[tuple[str, str, Pair]] = field(default_factory=list)  # job, attribution, bytes
    proof: Proof = NO_PROOF


class PortLedger:
    def __init__(self) -> None:
        self.unattributed: Mapping[str, Pair] = {NO_JOB: (0, 0)}
        self.wants_listing = False
        self._queue_pairs = QueuePairs()
        self._sharing = Sharing()
        self._holders: frozenset[str] = frozenset()
        self._time = self._listed_at = self._moved_at = 0.0
        self._listing_seconds = 0.0
        self._bytes_since_listing = 0
        # Bytes that wait for the next listing, and whether they are all that moved since the last one.
        self._held: Pair = (0, 0)
        self._held_since = 0.0
        self._held_is_all = False
        self._witness = Witness(self._queue_pairs)

    @property
    def pending(self) -> Pair:
        return add(self._held, self._sharing.waiting.total)

    def update(self, step: Step, job_of: Callable[[int], str | None]) -> Outcome:
        outcome = Outcome()
        seconds, self._time = step.time - self._time, step.time
        moved = step.bytes or (0, 0)
        self._leave(IPOIB, step.ipoib)
        self._bytes_since_listing += sum(moved)
        if not (step.holders or self._holders or step.listing or step.unseen_holders or any(self.pending)):
            self._leave(NO_JOB, moved)
            self._held_is_all &= not any(moved)
            return outcome
        if not any(self._held):
            self._held_since = step.time
        self._held = add(self._held, moved)
        # A job that has just let go of the device may have moved some of these bytes.
        holders = step.holders | self._holders
        evidence = self._take_listing(step, step.listing, holders, job_of) if step.listing else None

        contested = bool(holders) and len(holders | self._queue_pairs.owners) > 1 and step.counts_sequence
        measurable = contested and step.listing_period < HOLD_SECONDS
        can_wait = measurable and self._held_is_all and step.time - self._held_since < HOLD_SECONDS
        if evidence and holders:
            self._settle_by_evidence(step, holders, evidence, outcome)
        elif step.listing or not (can_wait and step.holders):
            self._settle_blind(step, holders, measurable, outcome)
        self._held_is_all |= step.listing is not None
        self._holders = holders if any(self._held) else step.holders

        if any(moved) or step.bytes is None:
            self._moved_at = step.time
        is_over = not contested or step.time - self._moved_at > QUIET_SECONDS
        self._leave(SHARED, self._sharing.give_up(math.inf if is_over else step.time - HOLD_SECONDS))

        has_queue_pairs = not step.holders.isdisjoint(self._queue_pairs.owners)
        needs_proof = has_queue_pairs and (step.proof_wanted or step.bytes is None)
        self.wants_listing = bool(step.holders) and (contested or needs_proof) and step.counts_sequence
        if not self.wants_listing:
            self._witness.forget()
        if step.holders and (any(moved) or step.bytes is None):
            outcome.proof = self._witness.testify(step, sum(moved) / seconds if seconds > 0 else 0)
        return outcome

    def _take_listing(
        self, step: Step, listing: Listing, holders: frozenset[str], job_of: Callable[[int], str | None]
    ) -> Evidence | None:
        """Evidence on the held bytes, if the listing gives any."""
        activity = self._queue_pairs.update(listing.pairs, job_of)
        seconds, self._listed_at = step.time - self._listed_at, step.time
        out_of_step = max(listing.seconds, self._listing_seconds) / seconds if seconds > 0 else 1
        self._listing_seconds = listing.seconds
        carried, self._bytes_since_listing = self._bytes_since_listing, 0
        if not step.counts_sequence:
            return None
        if self._held_is_all or self.wants_listing:
            # An idle port is not listed, and that time does not count.
            self._witness.see(step, activity, carried, min(seconds, max(1, 2 * step.listing_period)) or 1)
        if not self._held_is_all or listing.packets is None:
            return None
        packets = sum(listing.packets)
        surplus = max(0, packets - sum(map(sum, activity.packets.values())))
        # Queue pairs that have gone may be those of a job that ended long ago.
        unmeasured = frozenset(o for o in activity.unmeasured if o in holders or isinstance(o, Outsider))
        if step.hides_queue_pairs:
            unmeasured |= holders
        if surplus >= SEQUENCE_RANGE:  # someone's sequence may have gone all the way round
            unmeasured |= self._queue_pairs.ready_owners
        skew = IN_FLIGHT + int(max(listing.packets) * min(out_of_step, 1))
        return Evidence(
            self._held, listing.packets, activity.packets, unmeasured, surplus if unmeasured else 0, skew
        )

    def _settle_by_evidence(
        self, step: Step, holders: frozenset[str], evidence: Evidence, outcome: Outcome
    ) -> None:
        involved = evidence.queues.keys() | evidence.unmeasured
        packets = sum(map(sum, evidence.queues.values())) + evidence.skew
        is_explained = sum(self._held) <= packets * (step.packet.full + step.packet.empty)
        if len(holders) == 1 and involved <= holders:
            shares: Mapping[Owner, Pair] = dict.fromkeys(holders, self._held)
        elif len(involved) == 1 and (evidence.unmeasured or is_explained):
            shares = dict.fromkeys(involved, self._held)
        elif len(holders) == 1:
            shares = split(evidence, step.packet)
        else:
            self._held = (0, 0)
            self._pay(self._sharing.settle(step.time, evidence, step.packet), ESTIMATED, outcome)
            return
        self._sharing.pause()
        self._pay(shares, EXCLUSIVE if len(holders) == 1 else ESTIMATED, outcome)
        rest = self._held
        for share in shares.values():
            rest = subtract(rest, share)
        self._held = (0, 0)
        self._leave(SHARED, rest)

    def _settle_blind(self, step: Step, holders: frozenset[str], measurable: bool, outcome: Outcome) -> None:
        amount, self._held = self._held, (0, 0)
        if not any(amount):
            return
        self._held_is_all = False
        self._sharing.pause()
        owners = self._queue_pairs.owners
        # Where the kernel lists them all, a holder with no queue pair on this port has not used it.
        all_are_listed = step.listing and not step.hides_queue_pairs
        if all_are_listed and len(owners) == 1 and owners < holders:
            self._pay(dict.fromkeys(owners, amount), ESTIMATED, outcome)
        elif step.unseen_holders:
            self._leave(UNREADABLE, amount)
        elif not holders:
            self._leave(NO_JOB, amount)
        elif len(holders) == 1 and not measurable and not self._witness.saw_others_busy(holders):
            self._pay(dict.fromkeys(holders, amount), EXCLUSIVE, outcome)
        else:
            self._leave(SHARED, amount)

    def _pay(self, shares: Mapping[Owner, Pair], attribution: str, outcome: Outcome) -> None:
        for owner, amount in shares.items():
            if isinstance(owner, Outsider):
                self._leave(owner.value, amount)
            elif any(amount):
                outcome.credits.append((owner, attribution, amount))

    def _leave(self, reason: str, amount: Pair) -> None:
        if amount[TX] or amount[RX]:
            self.unattributed = {
                **self.unattributed,
                reason: add(self.unattributed.get(reason, (0, 0)), amount),
            }
