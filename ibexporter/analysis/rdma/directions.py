"""Finds which way each owner's numbered packets went, as far as the port's packet counters confirm it.

An owner is a job, the kernel or the processes outside any job. Sequence numbers count its data packets on its send
queues and its receive queues. A WRITE's packets go the way of their queue, and a READ's go the other way.

`Evidence` goes in, and candidate `Flows` come out: for each owner, the least and the most packets in each direction.
Where no candidate fits, the result is that of `any_way`, which assumes nothing.
"""

from functools import reduce
from itertools import product

from ibexporter.analysis.rdma.bounds import Evidence, Flows, Packet, Range, any_way, excess_bytes
from ibexporter.model.records import RX, TX, add
from ibexporter.model.usage import Owner

# Each owner whose two queues differ doubles the candidates, so with more owners than this nothing is assumed.
MOST_UNEVEN_OWNERS = 6
# A packet that goes the other way than expected shifts the port's balance by two, less its acknowledgement.
REVERSED_PER_PACKET_OF_IMBALANCE = 0.6
# If every candidate has more than this share of the packets going the wrong way, none describes the owners.
MOST_REVERSED_SHARE = 0.1


def likely_flows(evidence: Evidence, writers: frozenset[Owner], packet: Packet) -> list[Flows]:
    """Returns candidates of which one holds, unless two owners depart from them in ways that cancel out.

    `writers` are known never to READ. `packet` holds the sizes of this port's packets.
    """
    unassumed = any_way(evidence, writers)
    if not evidence.packets:
        return [unassumed]
    queues = {owner: evidence.numbered[owner] for owner in unassumed.keys() - writers - evidence.unmeasured}
    # Both ends of a connection run one program, so an owner's two queues have the same mix of READ and WRITE.
    # The packets of each direction then lie between the two queues' counts.
    alike = {**unassumed, **{owner: Range((min(q), min(q)), (max(q), max(q))) for owner, q in queues.items()}}
    uneven = [owner for owner, q in queues.items() if abs(q[TX] - q[RX]) > evidence.skew]
    if len(uneven) > MOST_UNEVEN_OWNERS:
        return [unassumed]
    # Such an owner most often only WRITEs, so that its queues are its directions, or only READs, which swaps them.
    ways = [
        [Range(q, q) for q in (queues[owner], (queues[owner][RX], queues[owner][TX]))] for owner in uneven
    ]
    pure: list[Flows] = [alike | dict(zip(uneven, choice, strict=True)) for choice in product(*ways)]

    def widened(flows: Flows, by: int) -> Flows:
        return {o: _widen(flow, by, sum(queues[o])) if o in queues else flow for o, flow in flows.items()}

    fewest_reversed = min(_reversed_packets(evidence, flows) for flows in pure)
    if fewest_reversed > MOST_REVERSED_SHARE * sum(map(sum, queues.values())):
        return [unassumed]
    fitting = [
        widened(flows, _reversed_packets(evidence, flows)) for flows in pure if _fits(evidence, flows, packet)
    ]
    # An unmeasured owner's packets could make a wrong candidate fit.
    if fitting and not evidence.unmeasured:
        return fitting
    mixed = widened(alike, fewest_reversed)
    return [mixed if _fits(evidence, mixed, packet) else unassumed]


def _fits(evidence: Evidence, flows: Flows, packet: Packet) -> bool:
    """Returns whether the port counted enough packets for these flows, and no more bytes than they can hold."""
    assert evidence.packets
    fewest = reduce(add, (flow.least for flow in flows.values()), (0, 0))
    has_room = all(fewest[d] <= evidence.packets[d] + 2 * evidence.skew for d in (TX, RX))
    return has_room and (bool(evidence.unmeasured) or not excess_bytes(evidence, flows, packet))


def _reversed_packets(evidence: Evidence, flows: Flows) -> int:
    """Estimates how many packets went the other way, from the port's balance of sent and received."""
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
