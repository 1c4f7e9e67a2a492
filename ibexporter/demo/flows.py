"""Simulated traffic, as the application asks for it and as the wire carries it."""

import math
import random
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from ibexporter.model.hardware import PortInfo
from ibexporter.model.records import RX, TX
from ibexporter.model.usage import Owner

# A flow keeps one pace for this long, so that its rate varies within the second between two samples.
SLICE_SECONDS = 0.25
# This stands for a short control message, such as MPI's request to send.
HANDSHAKE_BYTES = 64
# An acknowledgement carries the AETH header, and a READ request the RETH header.
ACK_BYTES = 4
READ_REQUEST_BYTES = 16


class FlowKind(Enum):
    CONNECTED = "connected"
    DATAGRAM = "datagram"
    HIDDEN = "hidden"  # made through DEVX, so never listed
    IPOIB = "ipoib"


@dataclass(eq=False)
class Flow:
    """One owner's queue pairs on one adapter. Rates are payload bytes a second, and may be changed at any time."""

    owner: Owner
    sends: float = 0
    receives: float = 0
    kind: FlowKind = FlowKind.CONNECTED
    pairs: int = 1
    busy: int = 0  # how many of them carry the traffic, if not all
    message: int = 1 << 20
    # The part of each direction that moves by READ, and not by WRITE or send.
    read_out: float = 0
    read_in: float = 0
    handshakes: bool = False  # a short packet each way for each message, as in MPI's rendezvous
    phases: tuple[float, float] | None = None  # mean seconds of traffic, and of computing
    jitter: float = 0.1
    resent: float = 0  # the part of its packets that are sent twice
    module: str = "ko2iblnd"  # if the owner is the kernel
    lane: int = 0  # the one that it really uses, whatever its job asks for
    held_up: float = 0  # the part of its effort that goes into waiting


class Wire(NamedTuple):
    """A flow's effect on every counter."""

    bytes: tuple[float, float]
    packets: tuple[float, float]
    queues: tuple[float, float]  # on the send and on the receive sequence
    retries: float


def on_the_wire(flow: Flow, port: PortInfo) -> Wire:
    """Returns what the flow adds to the counters in one second at full pace."""
    amounts, packets, queues = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
    retries = 0.0

    def carry(direction: int, number: float, payload: float) -> None:
        packets[direction] += number
        amounts[direction] += payload + number * port.headers

    for direction, rate, read in ((TX, flow.sends, flow.read_out), (RX, flow.receives, flow.read_in)):
        messages = rate / flow.message
        data = messages * math.ceil(flow.message / port.mtu)
        carry(direction, data * (1 + flow.resent), rate * (1 + flow.resent))
        retries += data * flow.resent / 100
        # A READ is numbered by the side that the data flows to.
        queues[direction] += data * (1 - read)
        queues[1 - direction] += data * read
        if flow.kind in (FlowKind.CONNECTED, FlowKind.HIDDEN):
            carry(1 - direction, messages, messages * (ACK_BYTES + (READ_REQUEST_BYTES - ACK_BYTES) * read))
        if flow.handshakes:
            for way in (TX, RX):
                carry(way, messages, messages * HANDSHAKE_BYTES)
                carry(1 - way, messages, messages * ACK_BYTES)
                queues[way] += messages
    received = 0 if flow.kind is FlowKind.DATAGRAM else queues[RX]
    return Wire((amounts[TX], amounts[RX]), (packets[TX], packets[RX]), (queues[TX], received), retries)


class FlowPace:
    """How hard a flow runs in each slice of time."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance
        self._is_computing = True
        self._until = -math.inf

    def at(self, now: float, flow: Flow) -> float:
        if flow.phases and now >= self._until:
            self._is_computing = not self._is_computing
            traffic_seconds, computing_seconds = flow.phases
            mean_seconds = computing_seconds if self._is_computing else traffic_seconds
            self._until = now + mean_seconds * self._chance.uniform(0.5, 1.5)
        return 0 if flow.phases and self._is_computing else 1 - flow.jitter * self._chance.random()
