"""The least and the most that each owner can have moved.

A sequence number advances by one for each data packet, but tells neither the packet's size nor its direction:
an RDMA READ advances the send sequence while the data flows in. The port's own counters narrow down both.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ibexporter.model.hardware import PortInfo
from ibexporter.model.records import RX, TX, Pair, Record, add
from ibexporter.model.usage import Owner

# On average, for headers that only some packets have: a VLAN tag, or the address in a WRITE's first packet.
EXTRA_HEADERS = 8
# What the request for a READ carries. An acknowledgement is shorter.
ANSWER_PAYLOAD = 16
HIDDEN_HEADERS = 64


class Packet(Record, frozen=True):
    """Sizes, as the port counts them."""

    full: int
    answer: int
    hidden: int = 0  # where a hidden owner's can be larger than `full`

    @classmethod
    def on(cls, port: PortInfo) -> "Packet":
        headers = port.headers + EXTRA_HEADERS
        hidden = port.hidden_mtu and port.hidden_mtu + HIDDEN_HEADERS
        return cls(port.mtu + headers, port.headers + ANSWER_PAYLOAD, hidden)

    @property
    def largest(self) -> int:
        return max(self.full, self.hidden)


class Evidence(Record, frozen=True):
    """What is known of a port over some time."""

    start: float
    end: float
    bytes: Pair
    packets: Pair | None = None
    # Data packets on the send and on the receive queues of each owner that was queried.
    numbered: Mapping[Owner, Pair] = {}
    # Owners that may have moved more than that.
    unmeasured: frozenset[Owner] = frozenset()
    # Packets by which the sequence numbers and the port's counters may be out of step.
    skew: int = 0
    # Packets in each direction that no sequence number may show: sent twice, or on a queue pair that came or went.
    unnumbered: int = 0
    changing: frozenset[Owner] = frozenset()  # those whose queue pairs came or went

    @property
    def movers(self) -> frozenset[Owner]:
        return self.unmeasured.union(
            self.changing, (owner for owner, queues in self.numbered.items() if any(queues))
        )

    def then(self, later: "Evidence") -> "Evidence":
        numbered = dict(self.numbered)
        for owner, queues in later.numbered.items():
            numbered[owner] = add(numbered.get(owner, (0, 0)), queues)
        return Evidence(
            self.start,
            later.end,
            add(self.bytes, later.bytes),
            self.packets and later.packets and add(self.packets, later.packets),
            numbered,
            self.unmeasured | later.unmeasured,
            max(self.skew, later.skew),  # what one counts early the next lacks, so it does not add up
            self.unnumbered + later.unnumbered,
            self.changing | later.changing,
        )


class Range(NamedTuple):
    """For each direction."""

    least: Pair
    most: Pair


# How many of each owner's numbered packets went in each direction.
Flows = Mapping[Owner, Range]


def any_way(evidence: Evidence, writers: Collection[Owner]) -> Flows:
    """With nothing assumed of the operations that an owner uses."""
    return {
        owner: Range(queues, queues) if owner in writers else Range((0, 0), (sum(queues), sum(queues)))
        for owner, queues in evidence.numbered.items()
        if any(queues) or owner in evidence.changing
    }


def room_in(
    evidence: Evidence, flows: Collection[Range], packet: Packet, direction: int, packets: float = math.inf
) -> int:
    """The most bytes that these flows can have put in one direction, in at most `packets` packets."""
    if not flows:
        return 0
    unnumbered = evidence.skew + evidence.unnumbered
    data = min(sum(flow.most[direction] for flow in flows) + unnumbered, max(packets, 0))
    answers = min(sum(flow.most[1 - direction] for flow in flows) + unnumbered, max(packets, 0) - data)
    return int(data * packet.full + answers * packet.answer)


def unheld(evidence: Evidence, flows: Flows, packet: Packet) -> int:
    """Bytes that the numbered packets cannot hold."""
    each = sum(max(0, evidence.bytes[d] - room_in(evidence, flows.values(), packet, d)) for d in (TX, RX))
    return max(each, sum(evidence.bytes) - most_in_both_directions(evidence, flows, packet))


def most_in_both_directions(evidence: Evidence, flows: Flows, packet: Packet) -> int:
    """However the numbered packets went, each went only one way."""
    numbered = sum(sum(evidence.numbered[owner]) for owner in flows)
    unnumbered = 2 * (evidence.skew + evidence.unnumbered) if flows else 0
    return (numbered + unnumbered) * (packet.full + packet.answer)


def bounds(evidence: Evidence, flows: Flows, packet: Packet) -> dict[Owner, Range]:
    """In bytes, for each owner that may have moved any."""
    movers = evidence.movers
    sent, received = (_in_direction(evidence, flows, packet, movers, direction) for direction in (TX, RX))
    return {
        owner: Range((sent[owner][0], received[owner][0]), (sent[owner][1], received[owner][1]))
        for owner in movers
    }


def _in_direction(
    evidence: Evidence, flows: Flows, packet: Packet, movers: Collection[Owner], direction: int
) -> dict[Owner, tuple[int, int]]:
    carried = evidence.bytes[direction]
    # The packet counters are read a moment after the byte counters.
    packets = [count + evidence.skew for count in evidence.packets] if evidence.packets else [math.inf] * 2

    def fewest(owner: Owner) -> float:
        """Its data packets: those that the other direction has no room for went in this one."""
        if owner not in flows:
            return 0
        forced = sum(evidence.numbered[owner]) - packets[1 - direction] - evidence.skew
        return max(0, max(flows[owner].least[direction], forced) - evidence.skew)

    least = {}
    for owner in movers:
        left = packets[direction] - fewest(owner)
        if left < 0:  # it has numbered packets that never left the adapter, so its numbers prove nothing
            left = packets[direction]
        if evidence.unmeasured - {owner}:
            others = left * packet.largest
        else:
            others = room_in(
                evidence, [flow for other, flow in flows.items() if other != owner], packet, direction, left
            )
        least[owner] = int(max(0, carried - others))
    total = sum(least.values())
    most = {owner: max(0, carried - (total - least[owner])) for owner in movers}
    for owner in flows.keys() - evidence.unmeasured:
        most[owner] = min(most[owner], room_in(evidence, [flows[owner]], packet, direction))
    return {owner: (min(least[owner], most[owner]), most[owner]) for owner in movers}
