"""Follows one port from reading to reading."""

from collections.abc import Iterable, Mapping

from ibexporter.analysis.link.bursts import Bursts
from ibexporter.analysis.link.deltas import Advance, SlowCounters
from ibexporter.analysis.link.health import LINK_DOWNED, Health, capacity
from ibexporter.analysis.rdma.attribution import PortLedger
from ibexporter.analysis.rdma.step import Listing
from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import DeviceReading, Ipoib, PortReading
from ibexporter.model.records import RX, TX, Pair, Record, add, subtract
from ibexporter.model.snapshot import CounterValues, PortState, PortTraffic

# InfiniBand's headers on an IPoIB packet, which the port counts and the interface does not.
IPOIB_HEADERS = 32
SOLE_SHARE = 0.9


class Movement(Record, frozen=True):
    """What a reading shows to have happened since the one before."""

    bytes: Pair | None  # without IPoIB's
    ipoib: Pair
    listing: Listing | None
    errors: Mapping[str, int]
    lanes: Mapping[str, Pair]


class SoleUser:
    """Lanes are read seldom. A job gets what they carried between two readings if the port was its own."""

    def __init__(self) -> None:
        self._job: str | None = None  # "" once there have been several
        self._own = self._total = 0

    def add(self, total: int, credits: Iterable[tuple[str, str, Pair]]) -> None:
        self._total += total
        for job, _, amount in credits:
            self._job = job if self._job in (None, job) else ""
            self._own += sum(amount)

    def take(self) -> str | None:
        job = self._job if self._own >= SOLE_SHARE * self._total else None
        self._job, self._own, self._total = None, 0, 0
        return job


class PortTracker:
    def __init__(self, device: DeviceReading, reading: PortReading) -> None:
        self.id = reading.id
        self.device = device.device
        self.reading = reading
        self.ledger = PortLedger()
        self.sole_user = SoleUser()
        self.counters = CounterValues(reading.id, {})
        self._health = Health()
        self._slow = SlowCounters()
        self._bytes = (Advance(), Advance())
        self._packets = (Advance(), Advance())
        self._ipoib = (Advance(), Advance(), Advance(), Advance())
        self._bursts = (Bursts(), Bursts())
        self._read_at = [device.time, device.time]
        self._has_rates = False
        self._ipoib_owed: Pair = (0, 0)
        self._ipoib_packets: Pair = (0, 0)
        self._swept_at = device.time
        self._sent_since_sweep = 0

    def update(self, device: DeviceReading, reading: PortReading) -> Movement:
        now = device.time
        self.device, self.reading = device.device, reading
        self._health.see_link(now, reading.link, any(reading.bytes))
        advances = [self._bytes[d].to(reading.bytes[d]) for d in (TX, RX)]
        limit = capacity(reading.link, reading.info)
        for direction, advance in enumerate(advances):
            if advance is not None and now > self._read_at[direction]:
                self._bursts[direction].add(now, now - self._read_at[direction], advance, limit)
                self._has_rates = True
            if reading.bytes[direction] is not None:
                self._read_at[direction] = now
        moved = (advances[TX] or 0, advances[RX] or 0)
        self._sent_since_sweep += moved[TX]
        ipoib = self._take_ipoib(reading.ipoib, moved) if reading.ipoib else (0, 0)
        errors, lanes = (
            self._sweep(now, reading.counters) if reading.counters is not self._slow.raw else ({}, {})
        )
        listing = None
        if device.queue_pairs is not None:
            pairs = [pair for pair in device.queue_pairs if str(pair.port) == self.id.number]
            listing = Listing(pairs, self._take_packets(reading), device.listing_seconds)
        own = None if reading.bytes == (None, None) else subtract(moved, ipoib)
        return Movement(own, ipoib, listing, errors, lanes)

    def state(self, now: float, fastest: Mapping[object, float]) -> PortState:
        reading = self.reading
        return PortState(
            self.id,
            self.device,
            reading.info,
            reading.link,
            reading.tables,
            bytes_status=self._bytes_status(),
            lanes_status=reading.lanes_status,
            saturated=reading.saturated + self._slow.saturated,
            problems=self._health.problems(now, self.device, reading.info, fastest),
        )

    def traffic(self) -> PortTraffic:
        sent, received = self._bursts
        if self.reading.bytes == (None, None):
            return PortTraffic(self.id)
        has_bands = bool(self.reading.link.rate)
        return PortTraffic(
            self.id,
            self.reading.bytes,
            (sent.rate, received.rate) if self._has_rates else None,
            (sent.peak, received.peak) if self._has_rates else None,
            (tuple(sent.band_seconds), tuple(received.band_seconds)) if has_bands else ((), ()),
            self.ledger.unattributed,
            self.ledger.pending,
        )

    def _bytes_status(self) -> str:
        if self.reading.bytes != (None, None):
            return "available"
        return "saturated" if any("data" in name for name in self.reading.saturated) else "no_counter"

    def _take_ipoib(self, totals: Ipoib, moved: Pair) -> Pair:
        sent, received, *packets = (a.to(value) or 0 for a, value in zip(self._ipoib, totals, strict=True))
        self._ipoib_packets = add(self._ipoib_packets, (packets[TX], packets[RX]))
        fresh = (sent + IPOIB_HEADERS * packets[TX], received + IPOIB_HEADERS * packets[RX])
        owed = add(self._ipoib_owed, fresh)
        taken = min(owed[TX], moved[TX]), min(owed[RX], moved[RX])
        # The interface is read a moment after the port, so its lead is taken from the next reading, and no later.
        self._ipoib_owed = min(owed[TX] - taken[TX], fresh[TX]), min(owed[RX] - taken[RX], fresh[RX])
        return taken

    def _take_packets(self, reading: PortReading) -> Pair | None:
        sent, received = (self._packets[d].to(reading.packets[d]) for d in (TX, RX))
        ipoib, self._ipoib_packets = self._ipoib_packets, (0, 0)
        if sent is None or received is None:
            return None
        return max(0, sent - ipoib[TX]), max(0, received - ipoib[RX])

    def _sweep(self, now: float, raw: Mapping[Counter, int]) -> tuple[dict[str, int], dict[str, Pair]]:
        advances = self._slow.update(raw)
        self.counters = CounterValues(self.id, self._slow.values)
        self._health.see_counters(
            now, self._slow.values, advances, now - self._swept_at, self._sent_since_sweep
        )
        self._swept_at, self._sent_since_sweep = now, 0
        errors = {
            c.name: int(step) for c, step in advances.items() if c.quantity.is_error or c is LINK_DOWNED
        }
        lanes: dict[str, Pair] = {}
        for counter, step in advances.items():
            if counter.quantity in counters.VL_BYTES:
                amount = (int(step), 0) if counter.quantity is counters.VL_BYTES[TX] else (0, int(step))
                lanes[counter.index] = add(lanes.get(counter.index, (0, 0)), amount)
        return errors, lanes
