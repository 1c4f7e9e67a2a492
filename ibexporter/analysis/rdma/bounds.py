"""Finds the least and the most bytes that each owner can have moved, from a port's `Evidence`.

A sequence number advances by one for each data packet, which is then called numbered. It tells neither the
packet's size nor its direction: an RDMA READ advances the send sequence while the data flows in. The port's
own counters narrow down both.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ibexporter.model.hardware import PortInfo
from ibexporter.model.records import RX, TX, Pair, Record, add
from ibexporter.model.usage import Owner

# This is the mean allowance for headers that only some packets have, such as a VLAN tag or a WRITE's address.
EXTRA_HEADER_BYTES = 8
# The request for a READ carries this much. An acknowledgement is shorter.
ANSWER_PAYLOAD_BYTES = 16
# This is allowed for the headers of a hidden owner with an MTU of its own. Too much only widens the bounds.
HIDDEN_HEADER_BYTES = 64


class Packet(Record, frozen=True):
    """The sizes of packets in bytes, with their headers, as the port counts them."""

    full: int
    answer: int  # Each data packet can cause one packet of this size in the other direction.
    hidden: int = 0  # This is set where a hidden owner's packets can be larger than `full`.

    @classmethod
    def on(cls, port: PortInfo) -> "Packet":
        headers = port.headers + EXTRA_HEADER_BYTES
        hidden = port.hidden_mtu + HIDDEN_HEADER_BYTES if port.hidden_mtu else 0
        return cls(port.mtu + headers, port.headers + ANSWER_PAYLOAD_BYTES, hidden)

    @property
    def largest(self) -> int:
        return max(self.full, self.hidden)


class Evidence(Record, frozen=True):
    """What is known of a port over some time."""

    start: float
    end: float
    bytes: Pair
    packets: Pair | None = None
    # Each queried owner had this many data packets on its send queues and on its receive queues.
    numbered: Mapping[Owner, Pair] = {}
    # These owners may have moved more than their numbered packets.
    unmeasured: frozenset[Owner] = frozenset()
    # The sequence numbers and the port's counters may be out of step by this many packets.
    skew: int = 0
    # This many packets each way may lack a sequence number: they were sent twice, or their queue pair came or went.
    unnumbered: int = 0
    # These owners had queue pairs that came or went.
    changing: frozenset[Owner] = frozenset()

    @property
    def movers(self) -> frozenset[Owner]:
        """The owners that may have moved bytes."""
        return self.unmeasured.union(
            self.changing, (owner for owner, queues in self.numbered.items() if any(queues))
        )

    def then(self, later: "Evidence") -> "Evidence":
        """Returns the evidence for this time and the one that follows it, together."""
        numbered = dict(self.numbered)
        for owner, queues in later.numbered.items():
            numbered[owner] = add(numbered.get(owner, (0, 0)), queues)
        return Evidence(
            self.start,
            later.end,
            bytes=add(self.bytes, later.bytes),
            packets=add(self.packets, later.packets) if self.packets and later.packets else None,
            numbered=numbered,
            unmeasured=self.unmeasured | later.unmeasured,
            # What one interval counts early the next one lacks, so skews do not add up.
            skew=max(self.skew, later.skew),
            unnumbered=self.unnumbered + later.unnumbered,
            changing=self.changing | later.changing,
        )


class Range(NamedTuple):
    """The least and the most bytes or packets, each as sent and received."""

    least: Pair
    most: Pair


# Flows say how many of each owner's numbered packets went in each direction.
Flows = Mapping[Owner, Range]


def any_way(evidence: Evidence, writers: Collection[Owner]) -> Flows:
    """Returns flows in which any packet may have gone either way, unless its owner is known only to write."""
    return {
        owner: Range(queues, queues) if owner in writers else Range((0, 0), (sum(queues), sum(queues)))
        for owner, queues in evidence.numbered.items()
        if any(queues) or owner in evidence.changing
    }


def _room_in(
    evidence: Evidence, flows: Collection[Range], packet: Packet, direction: int, packets: float = math.inf
) -> int:
    """Returns the most bytes that these flows can have put in one direction, in at most `packets` packets."""
    if not flows:
        return 0
    unnumbered = evidence.skew + evidence.unnumbered
    data = min(sum(flow.most[direction] for flow in flows) + unnumbered, max(packets, 0))
    answers = min(sum(flow.most[1 - direction] for flow in flows) + unnumbered, max(packets, 0) - data)
    return int(data * packet.full + answers * packet.answer)


def excess_bytes(evidence: Evidence, flows: Flows, packet: Packet) -> int:
    """Returns how many of the port's bytes the numbered packets cannot hold."""
    each = sum(max(0, evidence.bytes[d] - _room_in(evidence, flows.values(), packet, d)) for d in (TX, RX))
    return max(each, sum(evidence.bytes) - most_in_both_directions(evidence, flows, packet))


def most_in_both_directions(evidence: Evidence, flows: Flows, packet: Packet) -> int:
    """Returns the most bytes that the numbered packets can hold in all, given that each went only one way."""
    numbered = sum(sum(evidence.numbered[owner]) for owner in flows)
    unnumbered = 2 * (evidence.skew + evidence.unnumbered) if flows else 0
    return (numbered + unnumbered) * (packet.full + packet.answer)


def bounds(evidence: Evidence, flows: Flows, packet: Packet) -> dict[Owner, Range]:
    """Returns the range of bytes for each owner that may have moved any."""
    movers = evidence.movers
    sent, received = (_in_direction(evidence, flows, packet, movers, direction) for direction in (TX, RX))
    return {
        owner: Range((sent[owner][0], received[owner][0]), (sent[owner][1], received[owner][1]))
        for owner in movers
    }


def _in_direction(
    evidence: Evidence, flows: Flows, packet: Packet, movers: Collection[Owner], direction: int
) -> dict[Owner, tuple[int, int]]:
    """An owner's least is what the others cannot have moved, and its most is what their least leaves."""
    carried = evidence.bytes[direction]
    # The packet counters are read a moment after the byte counters.
    packets = [count + evidence.skew for count in evidence.packets] if evidence.packets else [math.inf] * 2

    def fewest(owner: Owner) -> float:
        """Returns its fewest data packets. Those that the other direction has no room for went in this one."""
        if owner not in flows:
            return 0
        forced = sum(evidence.numbered[owner]) - packets[1 - direction] - evidence.skew
        return max(0, max(flows[owner].least[direction], forced) - evidence.skew)

    least = {}
    for owner in movers:
        left = packets[direction] - fewest(owner)
        if left < 0:
            # The owner has numbered packets that never left the adapter, so its numbers prove nothing.
            left = packets[direction]
        if evidence.unmeasured - {owner}:
            others = left * packet.largest
        else:
            others = _room_in(
                evidence, [flow for other, flow in flows.items() if other != owner], packet, direction, left
            )
        least[owner] = int(max(0, carried - others))
    total = sum(least.values())
    most = {owner: max(0, carried - (total - least[owner])) for owner in movers}
    for owner in flows.keys() - evidence.unmeasured:
        most[owner] = min(most[owner], _room_in(evidence, [flows[owner]], packet, direction))
    return {owner: (min(least[owner], most[owner]), most[owner]) for owner in movers}
