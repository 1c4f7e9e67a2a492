"""Splits a port's bytes among the owners of its queue pairs, as far as the evidence goes.

A sequence number advances by one for each data packet, but tells neither the packet's size nor its direction:
RDMA READ advances the send sequence while the data flows in. The port's own counters narrow down both.
"""

from collections.abc import Mapping

from ibexporter.analysis.rdma.queue_pairs import Owner
from ibexporter.model.records import RX, TX, Pair, Record, add

# No owner gets more than this many times what it must have moved...
BENEFIT_OF_DOUBT = 1.08
# ...unless short packets are so few that MPI's handshakes, two to a large message, would explain them,
# and it must have moved at least this part of its proportional share.
HANDSHAKE_SLACK, SURE_PART = 0.05, 0.5
# Header sizes vary a little with the operation and the IP version.
SIZE_TOLERANCE = 0.01
MOST_READINGS = 128

Reading = dict[Owner, Pair]  # data packets in each direction


class Evidence(Record, frozen=True):
    bytes: Pair = (0, 0)
    packets: Pair = (0, 0)
    queues: Mapping[Owner, Pair] = {}  # data packets on send and on receive queues
    # Owners that may have moved data that no sequence number shows, and at most how many packets.
    unmeasured: frozenset[Owner] = frozenset()
    unmeasured_packets: int = 0
    # By how many packets the sequence numbers and the counters may be out of step.
    skew: int = 0

    def joined(self, later: "Evidence", contiguous: bool) -> "Evidence":
        queues = dict(self.queues)
        for owner, packets in later.queues.items():
            queues[owner] = add(queues.get(owner, (0, 0)), packets)
        return Evidence(
            add(self.bytes, later.bytes),
            add(self.packets, later.packets),
            queues,
            self.unmeasured | later.unmeasured,
            self.unmeasured_packets + later.unmeasured_packets,
            # What one listing counts early the next one lacks, so skew adds up only across gaps.
            max(self.skew, later.skew) if contiguous else self.skew + later.skew,
        )

    def halved(self) -> "Evidence":
        queues = {owner: halve(packets) for owner, packets in self.queues.items() if sum(packets) > 1}
        unmeasured = self.unmeasured if self.unmeasured_packets > 1 else frozenset()
        return Evidence(
            halve(self.bytes),
            halve(self.packets),
            queues,
            unmeasured,
            self.unmeasured_packets // 2,
            self.skew,
        )


def halve(pair: Pair) -> Pair:
    return pair[TX] // 2, pair[RX] // 2


class Packet(Record, frozen=True):
    full: int  # bytes on the wire
    empty: int


def split(evidence: Evidence, packet: Packet) -> dict[Owner, Pair]:
    """Each owner's bytes. They may add up to less than the port's, never to more."""
    owners = [*evidence.queues, *(evidence.unmeasured - evidence.queues.keys())]
    readings = [reading for reading in _readings(evidence) if _holds_the_bytes(reading, evidence, packet)]
    directions = []
    for direction in (TX, RX):
        by_reading = [_shares(reading, direction, evidence, packet) for reading in readings]
        shares = {
            owner: max(
                min((shares.get(owner, 0) for shares in by_reading), default=0),
                _what_others_cannot_explain(owner, direction, evidence, packet),
            )
            for owner in owners
        }
        total = max(sum(shares.values()), evidence.bytes[direction], 1)
        directions.append(
            {owner: share * evidence.bytes[direction] // total for owner, share in shares.items()}
        )
    return {owner: (directions[TX][owner], directions[RX][owner]) for owner in owners}


def _readings(evidence: Evidence) -> list[Reading]:
    """Every way to take each owner as writing or as reading, for which the port has counted enough packets."""
    room = [int(packets * (1 + SIZE_TOLERANCE)) + evidence.skew for packets in evidence.packets]
    readings: list[tuple[Reading, Pair]] = [({}, (0, 0))]
    for owner, (sent, received) in sorted(evidence.queues.items(), key=lambda item: -sum(item[1])):
        symmetric = abs(sent - received) <= SIZE_TOLERANCE * sent
        ways = [(sent, received)] if symmetric else [(sent, received), (received, sent)]
        readings = [
            (reading | {owner: way}, total)
            for reading, used in readings
            for way in ways
            if (total := add(used, way))[TX] <= room[TX] and total[RX] <= room[RX]
        ]
        if len(readings) > MOST_READINGS:
            return []
    return [reading for reading, _ in readings]


def _capacity(reading: Reading, direction: int, evidence: Evidence, packet: Packet) -> tuple[int, int]:
    """The measured data packets, and the bytes that the port would count if all that can be full were."""
    measured = sum(packets[direction] for packets in reading.values())
    others = max(0, evidence.packets[direction] - measured)
    hidden = min(others, evidence.unmeasured_packets)
    return measured, (measured + hidden) * packet.full + (others - hidden) * packet.empty


def _holds_the_bytes(reading: Reading, evidence: Evidence, packet: Packet) -> bool:
    margin = SIZE_TOLERANCE * sum(evidence.bytes) + evidence.skew * packet.full
    return all(evidence.bytes[d] <= _capacity(reading, d, evidence, packet)[1] + margin for d in (TX, RX))


def _shares(reading: Reading, direction: int, evidence: Evidence, packet: Packet) -> dict[Owner, int]:
    measured, capacity = _capacity(reading, direction, evidence, packet)
    if not measured:
        return {}
    carried = evidence.bytes[direction]
    # The bytes by which packets fell short of full. They could all be any one owner's.
    slack = max(0, capacity - carried)
    two_way = any(
        min(packets) * 1000 > max(packets) and sum(packets) > measured / 10 for packets in reading.values()
    )
    only_handshakes = two_way and slack <= HANDSHAKE_SLACK * capacity
    # Acknowledgements go with the packets they answer, but unmeasured data belongs to nobody.
    hidden = min(max(0, evidence.packets[direction] - measured), evidence.unmeasured_packets)
    average = min(carried / measured, (capacity - hidden * packet.full) / measured)
    shares = {}
    for owner, packets in reading.items():
        proportional = packets[direction] * average
        at_least = max(0, (packets[direction] - evidence.skew) * packet.full - slack)
        trusted = only_handshakes and at_least >= SURE_PART * proportional
        shares[owner] = int(proportional if trusted else min(proportional, BENEFIT_OF_DOUBT * at_least))
    return shares


def _what_others_cannot_explain(owner: Owner, direction: int, evidence: Evidence, packet: Packet) -> int:
    """A floor that holds whatever mix of operations and sizes each owner uses."""
    others = [packets for other, packets in evidence.queues.items() if other != owner]
    data, acknowledgements = sum(map(max, others)), sum(map(sum, others))
    if evidence.unmeasured - {owner}:
        data += evidence.unmeasured_packets
    rest = (
        evidence.bytes[direction]
        - (data + min(data, evidence.skew)) * packet.full
        - acknowledgements * packet.empty
    )
    if owner not in evidence.unmeasured:
        own = evidence.queues[owner]
        rest = min(rest, max(own) * packet.full + sum(own) * packet.empty)
    return max(0, rest)
