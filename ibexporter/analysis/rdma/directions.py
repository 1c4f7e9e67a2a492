"""Which way each owner's numbered packets went, as far as the port's counters bear it out."""

from functools import reduce
from itertools import product

from ibexporter.analysis.rdma.bounds import Evidence, Flows, Packet, Range, any_way, unheld
from ibexporter.model.records import RX, TX, add
from ibexporter.model.usage import Owner

# With more owners than this whose two queues differ, not every way to read them is tried.
MOST_ONE_SIDED = 6
# A packet that goes the other way than expected tips the port's balance by two, less its acknowledgement.
TIPPED = 0.6
# If every account has more than this part of the packets astray, the owners are not what any of them assumes.
MOST_ASTRAY = 0.1


def likely_flows(evidence: Evidence, writers: frozenset[Owner], packet: Packet) -> list[Flows]:
    """One of these accounts holds, unless two owners depart from them in ways that cancel out."""
    certain = any_way(evidence, writers)
    if not evidence.packets:
        return [certain]
    queues = {owner: evidence.numbered[owner] for owner in certain.keys() - writers - evidence.unmeasured}
    # Both ends of a connection run one program, so an owner's two queues have the same mix of READ and WRITE.
    alike = {**certain, **{owner: Range((min(q), min(q)), (max(q), max(q))) for owner, q in queues.items()}}
    one_sided = [owner for owner, q in queues.items() if abs(q[TX] - q[RX]) > evidence.skew]
    if len(one_sided) > MOST_ONE_SIDED:
        return [certain]
    # Most often it only writes, or only reads.
    ways = [
        [Range(q, q) for q in (queues[owner], (queues[owner][RX], queues[owner][TX]))] for owner in one_sided
    ]
    pure: list[Flows] = [alike | dict(zip(one_sided, choice, strict=True)) for choice in product(*ways)]

    def widened(flows: Flows, by: int) -> Flows:
        return {o: _widen(flow, by, sum(queues[o])) if o in queues else flow for o, flow in flows.items()}

    astray = min(_astray(evidence, flows) for flows in pure)
    if astray > MOST_ASTRAY * sum(map(sum, queues.values())):
        return [certain]
    fitting = [widened(flows, _astray(evidence, flows)) for flows in pure if _fits(evidence, flows, packet)]
    if fitting and not evidence.unmeasured:
        return fitting
    return [flows if _fits(evidence, flows := widened(alike, astray), packet) else certain]


def _fits(evidence: Evidence, flows: Flows, packet: Packet) -> bool:
    assert evidence.packets
    fewest = reduce(add, (flow.least for flow in flows.values()), (0, 0))
    has_room = all(fewest[d] <= evidence.packets[d] + 2 * evidence.skew for d in (TX, RX))
    return has_room and (bool(evidence.unmeasured) or not unheld(evidence, flows, packet))


def _astray(evidence: Evidence, flows: Flows) -> int:
    """Packets that must have gone the other way, for the port to have sent so many more than it received."""
    assert evidence.packets
    expected = sum(flow.most[TX] - flow.most[RX] for flow in flows.values())
    return int(
        TIPPED
        * max(
            0,
            abs(evidence.packets[TX] - evidence.packets[RX] - expected) - evidence.skew - evidence.unnumbered,
        )
    )


def _widen(flow: Range, by: int, total: int) -> Range:
    least, most = flow
    return Range(
        (max(0, least[TX] - by), max(0, least[RX] - by)),
        (min(total, most[TX] + by), min(total, most[RX] + by)),
    )
