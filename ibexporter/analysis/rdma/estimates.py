"""Picks each owner's bytes from within its bounds, erring low."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ibexporter.analysis.rdma.bounds import Evidence, Flows, Packet, any_way, bounds, most_in_both_directions
from ibexporter.analysis.rdma.directions import likely_flows
from ibexporter.analysis.rdma.rhythms import Rhythms
from ibexporter.model.records import RX, TX, Pair, subtract
from ibexporter.model.usage import Owner

# Owners are taken to have packets of one mean size, as long as being wrong cannot give one a tenth too much.
BENEFIT_OF_DOUBT = 1.09
NEXT_TO_NONE = 0.01


class Share(NamedTuple):
    bytes: Pair
    packets: Pair  # zero where they are not known


def shares(
    evidence: Evidence, writers: frozenset[Owner], packet: Packet, rhythms: Rhythms
) -> dict[Owner, Share]:
    """They add up to the port's bytes at most."""
    movers = evidence.movers
    if len(movers) < 2:
        return dict.fromkeys(movers, Share(evidence.bytes, evidence.packets or (0, 0)))
    accounts = likely_flows(evidence, writers, packet)
    ranges = [bounds(evidence, flows, packet) for flows in accounts]
    amounts, packets = [], []
    for d in (TX, RX):
        paid: dict[Owner, float] = {owner: min(each[owner].least[d] for each in ranges) for owner in movers}
        fitted = {} if evidence.unmeasured else rhythms.estimate(evidence, packet, d)
        for owner in movers - evidence.unmeasured:
            if evidence.unmeasured and not isinstance(owner, str):
                continue  # a guess at storage's bytes would only narrow the hidden job's range
            floor = paid[owner]
            guess = min(
                BENEFIT_OF_DOUBT * floor, *(_by_packets(evidence, flows, owner, d) for flows in accounts)
            )
            if fit := fitted.get(owner):
                # Stated errors are sometimes passed, which must not give a light job a heavy one's bytes.
                low_end = min(fit.bytes - fit.error, BENEFIT_OF_DOUBT * (fit.bytes - 2 * fit.error))
                guess = max(min(guess, fit.bytes), low_end)
            paid[owner] = max(floor, min(guess, max(each[owner].most[d] for each in ranges)))
        amounts.append(within(evidence.bytes[d], paid))
        packets.append({owner: _packets(evidence, accounts, owner, d) for owner in movers})
    return {o: Share((amounts[TX][o], amounts[RX][o]), (packets[TX][o], packets[RX][o])) for o in movers}


def within(limit: int, amounts: Mapping[Owner, float]) -> dict[Owner, int]:
    """Scaled down if they add up to more."""
    total = max(sum(map(int, amounts.values())), limit, 1)
    return {owner: int(amount) * limit // total for owner, amount in amounts.items()}


def _by_packets(evidence: Evidence, flows: Flows, owner: Owner, direction: int) -> float:
    weights = {other: flow.most[direction] for other, flow in flows.items()}
    # Only the port counts a hidden owner's packets.
    total = evidence.packets[direction] if evidence.unmeasured and evidence.packets else sum(weights.values())
    return evidence.bytes[direction] * weights[owner] / max(total, 1)


def unplaced(evidence: Evidence, found: Mapping[Owner, Share], packet: Packet, sent_part: float) -> Pair:
    """Bytes that must be the one hidden owner's, although the bounds do not say which way they went.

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


def _packets(evidence: Evidence, accounts: Sequence[Flows], owner: Owner, direction: int) -> int:
    """The port's packets if the others' are next to none, or else its data packets if their direction is known."""
    counted = evidence.packets[direction] if evidence.packets else 0
    others = sum(sum(queues) for other, queues in evidence.numbered.items() if other != owner)
    if evidence.unmeasured <= {owner} and others <= NEXT_TO_NONE * counted:
        return counted - others
    if owner in evidence.unmeasured:
        return 0
    least = min(flows[owner].least[direction] for flows in accounts)
    most = max(flows[owner].most[direction] for flows in accounts)
    return least if least * BENEFIT_OF_DOUBT >= most else 0
