"""Picks each owner's bytes from within its bounds, erring low.

`Evidence` and the fitted packet sizes go in, and a `Share` for each owner comes out.
"""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ibexporter.analysis.rdma.bounds import Evidence, Flows, Packet, any_way, bounds, most_in_both_directions
from ibexporter.analysis.rdma.directions import likely_flows
from ibexporter.analysis.rdma.rhythms import Rhythms
from ibexporter.model.records import RX, TX, Pair, subtract
from ibexporter.model.usage import Owner

# Owners are taken to have packets of one mean size, as long as being wrong cannot give one a tenth too much.
MOST_OVERESTIMATE_RATIO = 1.09
# While the other owners have at most this share of the port's packets, the rest are nearly exactly one owner's.
NEGLIGIBLE_PACKET_SHARE = 0.01


class Share(NamedTuple):
    bytes: Pair
    packets: Pair  # These are zero where they are not known.


def shares(
    evidence: Evidence, writers: frozenset[Owner], packet: Packet, rhythms: Rhythms
) -> dict[Owner, Share]:
    """Returns shares that add up to at most the port's bytes."""
    movers = evidence.movers
    if len(movers) < 2:
        return dict.fromkeys(movers, Share(evidence.bytes, evidence.packets or (0, 0)))
    candidates = likely_flows(evidence, writers, packet)
    ranges = [bounds(evidence, flows, packet) for flows in candidates]
    amounts, packets = [], []
    for d in (TX, RX):
        given: dict[Owner, float] = {owner: min(each[owner].least[d] for each in ranges) for owner in movers}
        fitted = {} if evidence.unmeasured else rhythms.estimate(evidence, packet, d)
        for owner in movers - evidence.unmeasured:
            if evidence.unmeasured and not isinstance(owner, str):
                continue  # A guess at storage's bytes would only narrow the hidden job's range.
            floor = given[owner]
            guess = min(
                MOST_OVERESTIMATE_RATIO * floor,
                *(_by_packets(evidence, flows, owner, d) for flows in candidates),
            )
            if fit := fitted.get(owner):
                # The fit is sometimes off by more than its error, which must not give a light job a heavy one's bytes.
                low_end = min(fit.bytes - fit.error, MOST_OVERESTIMATE_RATIO * (fit.bytes - 2 * fit.error))
                guess = max(min(guess, fit.bytes), low_end)
            given[owner] = max(floor, min(guess, max(each[owner].most[d] for each in ranges)))
        amounts.append(within(evidence.bytes[d], given))
        packets.append({owner: _packets(evidence, candidates, owner, d) for owner in movers})
    return {o: Share((amounts[TX][o], amounts[RX][o]), (packets[TX][o], packets[RX][o])) for o in movers}


def within(limit: int, amounts: Mapping[Owner, float]) -> dict[Owner, int]:
    """Returns the amounts as whole numbers, scaled down if they add up to more than the limit."""
    total = max(sum(map(int, amounts.values())), limit, 1)
    return {owner: int(amount) * limit // total for owner, amount in amounts.items()}


def _by_packets(evidence: Evidence, flows: Flows, owner: Owner, direction: int) -> float:
    """Returns the owner's bytes if all owners' packets had the same mean size."""
    weights = {other: flow.most[direction] for other, flow in flows.items()}
    # Only the port counts a hidden owner's packets.
    total = evidence.packets[direction] if evidence.unmeasured and evidence.packets else sum(weights.values())
    return evidence.bytes[direction] * weights[owner] / max(total, 1)


def unplaced(evidence: Evidence, found: Mapping[Owner, Share], packet: Packet, sent_part: float) -> Pair:
    """Returns the bytes that must be the one hidden owner's, although the bounds do not say which way they went.

    They are divided so that `sent_part` of all its bytes are sent, as far as the port's counters have room.
    """
    (owner,) = evidence.unmeasured
    has = found[owner].bytes
    least = sum(evidence.bytes) - most_in_both_directions(evidence, any_way(evidence, ()), packet)
    extra = max(0, least - sum(has))
    wanted = (sent_part * least, (1 - sent_part) * least)
    rest = reduce(subtract, (share.bytes for share in found.values()), evidence.bytes)
    sent, received = (max(0, min(int(wanted[d]) - has[d], extra, rest[d])) for d in (TX, RX))
    return sent, received


def _packets(evidence: Evidence, candidates: Sequence[Flows], owner: Owner, direction: int) -> int:
    """Returns the port's packets if others had next to none, or else the owner's data packets, or 0 if
    unknown.
    """
    counted = evidence.packets[direction] if evidence.packets else 0
    others = sum(sum(queues) for other, queues in evidence.numbered.items() if other != owner)
    if evidence.unmeasured <= {owner} and others <= NEGLIGIBLE_PACKET_SHARE * counted:
        return counted - others
    if owner in evidence.unmeasured:
        return 0
    least = min(flows[owner].least[direction] for flows in candidates)
    most = max(flows[owner].most[direction] for flows in candidates)
    return least if least * MOST_OVERESTIMATE_RATIO >= most else 0
