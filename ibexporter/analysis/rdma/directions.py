"""Finds which way each owner's numbered packets went, as far as the port's packet counters confirm it.

`Evidence` goes in, and candidate `Flows` come out. They are narrower than those of `any_way`, which assumes
nothing.
"""

from functools import reduce
from itertools import product

from ibexporter.analysis.rdma.bounds import Evidence, Flows, Packet, Range, any_way, excess_bytes
from ibexporter.model.records import RX, TX, add
from ibexporter.model.usage import Owner

# Each owner whose two queues differ doubles the candidates, so with more owners than this none is tried.
MOST_ONE_SIDED_OWNERS = 6
# A packet that goes the other way than expected shifts the port's balance by two, less its acknowledgement.
REVERSED_PER_PACKET_OF_IMBALANCE = 0.6
# If every candidate has more than this share of the packets going the wrong way, none describes the owners.
MOST_REVERSED_SHARE = 0.1


def likely_flows(evidence: Evidence, writers: frozenset[Owner], packet: Packet) -> list[Flows]:
    """Returns candidates of which one holds, unless two owners depart from them in ways that cancel out."""
    unassumed = any_way(evidence, writers)
    if not evidence.packets:
        return [unassumed]
    queues = {owner: evidence.numbered[owner] for owner in unassumed.keys() - writers - evidence.unmeasured}
    # Both ends of a connection run one program, so an owner's two queues have the same mix of READ and WRITE.
    alike = {**unassumed, **{owner: Range((min(q), min(q)), (max(q), max(q))) for owner, q in queues.items()}}
    one_sided = [owner for owner, q in queues.items() if abs(q[TX] - q[RX]) > evidence.skew]
    if len(one_sided) > MOST_ONE_SIDED_OWNERS:
        return [unassumed]
    # Such an owner most often only writes, or only reads.
    ways = [
        [Range(q, q) for q in (queues[owner], (queues[owner][RX], queues[owner][TX]))] for owner in one_sided
    ]
    pure: list[Flows] = [alike | dict(zip(one_sided, choice, strict=True)) for choice in product(*ways)]

    def widened(flows: Flows, by: int) -> Flows:
        return {o: _widen(flow, by, sum(queues[o])) if o in queues else flow for o, flow in flows.items()}

    fewest_reversed = min(_reversed_packets(evidence, flows) for flows in pure)
    if fewest_reversed > MOST_REVERSED_SHARE * sum(map(sum, queues.values())):
        return [unassumed]
    fitting = [
        widened(flows, _reversed_packets(evidence, flows)) for flows in pure if _fits(evidence, flows, packet)
    ]
    if fitting and not evidence.unmeasured:
        return fitting
    mixed = widened(alike, fewest_reversed)
    return [mixed if _fits(evidence, mixed, packet) else unassumed]


def _fits(evidence: Evidence, flows: Flows, packet: Packet) -> bool:
    assert evidence.packets
    fewest = reduce(add, (flow.least for flow in flows.values()), (0, 0))
    has_room = all(fewest[d] <= evidence.packets[d] + 2 * evidence.skew for d in (TX, RX))
    return has_room and (bool(evidence.unmeasured) or not excess_bytes(evidence, flows, packet))


def _reversed_packets(evidence: Evidence, flows: Flows) -> int:
    """Returns how many packets must have gone the other way to explain the port's balance of sent and
    received.
    """
    assert evidence.packets
    expected = sum(flow.most[TX] - flow.most[RX] for flow in flows.values())
    imbalance = abs(evidence.packets[TX] - evidence.packets[RX] - expected)
    return int(REVERSED_PER_PACKET_OF_IMBALANCE * max(0, imbalance - evidence.skew - evidence.unnumbered))


def _widen(flow: Range, by: int, total: int) -> Range:
    least, most = flow
    return Range(
        (max(0, least[TX] - by), max(0, least[RX] - by)),
        (min(total, most[TX] + by), min(total, most[RX] + by)),
    )
