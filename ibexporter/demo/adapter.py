"""A simulated adapter with one port. It answers as sysfs and RDMA netlink would, and knows the truth."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from ibexporter.analysis.link.congestion import TICK_BYTES
from ibexporter.analysis.link.traffic import IPOIB_HEADER_BYTES
from ibexporter.demo.flows import SLICE_SECONDS, Flow, FlowKind, FlowPace, Wire, on_the_wire
from ibexporter.kernel import ethtool, mad
from ibexporter.kernel.rdma_netlink import Creators
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import Device, Ipoib, Link, PortId, PortInfo, PortReading, Tables
from ibexporter.model.records import RX, TX, MaybePair
from ibexporter.model.usage import RTS, SEQUENCE_RANGE, Outsider, Owner, QueuePair, Resources

# A listing reads this many queue pairs at one moment. Traffic goes on between two such batches.
PAIRS_PER_BATCH = 100
NO_TRAFFIC = Wire((0, 0), (0, 0), (0, 0), 0)
RETRIES = Counter(counters.HARDWARE["packet_seq_err"], "packet_seq_err")
VL_COUNTERS = (
    "PortXmitDataVLExt",
    "PortRcvDataVLExt",
    "PortXmitPktVLExt",
    "PortRcvPktVLExt",
    "PortXmitWaitVLExt",
)
PRIORITY_COUNTERS = (
    "tx_prio{}_bytes",
    "rx_prio{}_bytes",
    "tx_prio{}_packets",
    "rx_prio{}_packets",
    "rx_prio{}_pause_duration",
)


@dataclass(eq=False)
class RunningFlow:
    """A flow that has started, and what it has moved."""

    flow: Flow
    pid: int
    first_pair: int
    pace: FlowPace
    rate: Wire = NO_TRAFFIC  # at full pace
    effort: float = 0  # the share of its full pace at which it runs now
    queues: list[float] = field(default_factory=lambda: [0, 0])

    def pair(self, number: int, seconds_ahead: float) -> QueuePair:
        """Returns the queue pair as it is when the flow has run for `seconds_ahead` more."""
        flow, effort = self.flow, self.effort * seconds_ahead
        # Real sequence numbers start at random, so each pair's start at another value.
        sent = received = number * 7_654_321
        if number - self.first_pair < (busy := flow.busy or flow.pairs):
            sent += int((self.queues[TX] + self.rate.queues[TX] * effort) / busy)
            received += int((self.queues[RX] + self.rate.queues[RX] * effort) / busy)
        module = flow.module if flow.owner is Outsider.KERNEL else ""
        is_connected = flow.kind is FlowKind.CONNECTED
        sent, received = sent % SEQUENCE_RANGE, received % SEQUENCE_RANGE
        return QueuePair(
            number,
            port=1,
            creator=self.pid,
            kernel_owner=module,
            domain=self.pid,
            connected=is_connected,
            state=RTS,
            send_sequence=sent,
            receive_sequence=received,
        )

    @cached_property
    def numbers(self) -> range:
        """The numbers of the flow's queue pairs that the kernel lists."""
        is_listed = self.flow.kind in (FlowKind.CONNECTED, FlowKind.DATAGRAM)
        return range(self.first_pair, self.first_pair + self.flow.pairs) if is_listed else range(0)


@dataclass
class WireCounts:
    bytes: list[float] = field(default_factory=lambda: [0, 0])
    packets: list[float] = field(default_factory=lambda: [0, 0])
    waits: float = 0  # ticks
    paused: float = 0  # seconds


class Carrier:
    """Moves the flows along in time, no faster than the link allows."""

    def __init__(self, info: PortInfo, now: float) -> None:
        self._info = info
        self._slice_end = self.counted_until = self.now = now
        self.slice_seconds = SLICE_SECONDS  # for which each flow keeps one pace
        self.flows: list[RunningFlow] = []
        self.total = WireCounts()
        self.truth: dict[Owner, WireCounts] = defaultdict(WireCounts)
        self.lanes: dict[int, WireCounts] = defaultdict(WireCounts)
        self.ipoib = WireCounts()
        self.retries = 0.0

    def advance(self, until: float, link: Link) -> None:
        self.run_clock(until, link)
        self.count()

    def run_clock(self, until: float, link: Link) -> None:
        """The counters are left behind until `count` is called, which spares that work for each query."""
        while self.now < until:
            if self.now >= self._slice_end:
                self.count()
                self._slice_end = self.now + self.slice_seconds
                # Some drivers, such as EFA's, do not know their rate.
                self._set_paces((link.rate or math.inf) if link.active else 0)
            self.now = min(until, self._slice_end)

    def count(self) -> None:
        seconds, self.counted_until = self.now - self.counted_until, self.now
        for running in self.flows:
            if effort := running.effort * seconds:
                self._move(running, effort)

    def _set_paces(self, capacity: float) -> None:
        sent = received = 0.0
        for running in self.flows:
            flow = running.flow
            running.rate = on_the_wire(flow, self._info) if flow.sends or flow.receives else NO_TRAFFIC
            running.effort = running.pace.at(self.now, flow) if any(running.rate.packets) else 0
            sent += running.effort * running.rate.bytes[TX]
            received += running.effort * running.rate.bytes[RX]
        wanted = max(sent, received)
        if wanted > capacity:
            for running in self.flows:
                running.effort *= capacity / wanted

    def _move(self, running: RunningFlow, effort: float) -> None:
        flow, rate = running.flow, running.rate
        own = self.ipoib if flow.kind is FlowKind.IPOIB else self.truth[flow.owner]
        for d in (TX, RX):
            running.queues[d] += rate.queues[d] * effort
            for moved in (self.total, own, self.lanes[flow.lane]):
                moved.bytes[d] += rate.bytes[d] * effort
                moved.packets[d] += rate.packets[d] * effort
        if flow.held_up:
            for moved in (self.total, own, self.lanes[flow.lane]):
                moved.waits += flow.held_up * rate.bytes[TX] * effort / TICK_BYTES
                moved.paused += flow.held_up * effort
        self.retries += rate.retries * effort


@dataclass(eq=False)
class SimulatedAdapter:
    device: Device
    info: PortInfo
    link: Link
    carrier: Carrier
    query_seconds: float = 0.0002
    are_numbers_live: bool = True
    holders: set[int] = field(default_factory=set)
    queries: int = 0
    lanes: int = 0  # that it counts
    tables: Tables = field(default_factory=Tables)
    _next_pair: int = 100

    def start(self, flow: Flow, pid: int, chance: random.Random) -> None:
        self.carrier.flows.append(RunningFlow(flow, pid, self._next_pair, FlowPace(chance)))
        self._next_pair += flow.pairs

    def stop(self, is_over: Callable[[Flow], bool]) -> None:
        self.carrier.flows = [running for running in self.carrier.flows if not is_over(running.flow)]

    def port(self, slow_counters: Mapping[Counter, int]) -> PortReading:
        total, ipoib = self.carrier.total, self.carrier.ipoib
        sent, received = map(int, ipoib.packets)
        payload = [int(ipoib.bytes[d] - IPOIB_HEADER_BYTES * ipoib.packets[d]) for d in (TX, RX)]
        return PortReading(
            PortId(self.device.name, "1"),
            self.info,
            self.link,
            (int(total.bytes[TX]), int(total.bytes[RX])),
            slow_counters,
            tables=self.tables,
            lanes_status="available" if self.lanes else "unsupported",
            ipoib=Ipoib(payload[TX], payload[RX], sent, received),
        )

    def lane_counters(self) -> dict[Counter, int]:
        values: dict[Counter, float] = {}
        for lane in range(self.lanes):
            moved = self.carrier.lanes[lane]
            if self.info.is_infiniband:
                # InfiniBand counts data in words of four bytes.
                counts = (*(amount / 4 for amount in moved.bytes), *moved.packets, moved.waits)
                values |= {
                    mad.COUNTERS[f"{name}{lane}"]: n for name, n in zip(VL_COUNTERS, counts, strict=True)
                }
            else:
                counts = (*moved.bytes, *moved.packets, moved.paused * 1e6)
                named = zip(
                    (ethtool.statistic(name.format(lane)) for name in PRIORITY_COUNTERS), counts, strict=True
                )
                values |= {counter: n for counter, n in named if counter}
        return {counter: int(count) for counter, count in values.items()}

    def packets(self) -> list[MaybePair]:
        self.carrier.count()
        sent, received = map(int, self.carrier.total.packets)
        return [(sent, received)]

    def resources(self) -> Resources:
        pairs = sum(len(running.numbers) for running in self.carrier.flows)
        return Resources(pairs, len(self._users()), len(self.holders))

    def creators(self) -> Creators:
        users = self._users()
        return Creators(self.holders | users, {pid: pid for pid in users}, ())

    def _users(self) -> set[int]:
        return {running.pid for running in self.carrier.flows} - {0}

    def kernel_connections(self) -> list[QueuePair]:
        return [
            QueuePair(number, 1, kernel_owner=running.flow.module)
            for running in self.carrier.flows
            if running.flow.owner is Outsider.KERNEL
            for number in running.numbers
        ]

    def queue_pairs(self) -> list[QueuePair]:
        found = []
        for running in self.carrier.flows:
            for at in range(0, len(running.numbers), PAIRS_PER_BATCH):
                found += self._query(running, running.numbers[at : at + PAIRS_PER_BATCH])
        return found

    def queue_pair(self, port: int, number: int) -> QueuePair:
        for running in self.carrier.flows:
            if number in running.numbers:
                return self._query(running, [number])[0]
        raise FileNotFoundError

    def _query(self, running: RunningFlow, numbers: Sequence[int]) -> list[QueuePair]:
        """Traffic goes on while the firmware answers."""
        self.queries += len(numbers)
        carrier = self.carrier
        carrier.run_clock(carrier.now + self.query_seconds * len(numbers), self.link)
        pairs = [running.pair(number, carrier.now - carrier.counted_until) for number in numbers]
        if self.are_numbers_live:
            return pairs
        return [replace(pair, send_sequence=0, receive_sequence=0) for pair in pairs]
