"""What a port's traffic counters show to have moved between two readings."""

from ibexporter.analysis.link.bursts import Bursts
from ibexporter.analysis.link.deltas import Advance
from ibexporter.analysis.link.health import capacity
from ibexporter.model.hardware import DeviceReading, Ipoib, PortReading
from ibexporter.model.records import RX, TX, MaybePair, Pair, Record, add, subtract
from ibexporter.model.usage import Queries

# InfiniBand's headers on an IPoIB packet, which the port counts and the interface does not.
IPOIB_HEADERS = 32


class Interval(Record, frozen=True):
    """From one reading of a port to the next."""

    start: float
    end: float
    bytes: Pair | None  # without IPoIB's; None if the port cannot count them
    # When the counters that gave `bytes` were last read. After a failed read, that is before `start`.
    counted_from: float
    ipoib: Pair = (0, 0)
    packets: Pair | None = None  # if they were read: since they last were, without IPoIB's
    queries: Queries | None = None
    retries: float = 0  # times that packets were sent again, at the pace last seen


class IpoibPart:
    def __init__(self) -> None:
        self._totals = (Advance(), Advance(), Advance(), Advance())
        self._owed: Pair = (0, 0)
        self.packets: Pair = (0, 0)  # since the port's were last read

    def take(self, totals: Ipoib, moved: Pair, now: float) -> Pair:
        sent, received, *packets = (
            a.to(value, now) or 0 for a, value in zip(self._totals, totals, strict=True)
        )
        self.packets = add(self.packets, (packets[TX], packets[RX]))
        fresh = (sent + IPOIB_HEADERS * packets[TX], received + IPOIB_HEADERS * packets[RX])
        owed = add(self._owed, fresh)
        taken = min(owed[TX], moved[TX]), min(owed[RX], moved[RX])
        # The interface is read a moment after the port, so its lead is taken from the next reading, and no later.
        self._owed = min(owed[TX] - taken[TX], fresh[TX]), min(owed[RX] - taken[RX], fresh[RX])
        return taken


class Traffic:
    def __init__(self, now: float) -> None:
        self._time = now
        self._bytes = (Advance(), Advance())
        self._packets = (Advance(), Advance())
        self._ipoib = IpoibPart()
        self.bursts = (Bursts(), Bursts())
        self.has_rates = False
        self.bytes: MaybePair = (None, None)

    def update(self, device: DeviceReading, reading: PortReading, retry_rate: float) -> Interval:
        start, now, self._time = self._time, device.time, device.time
        limit = capacity(reading.link, reading.info)
        moved, counted_from = [0, 0], start
        for direction, counter in enumerate(self._bytes):
            since = counter.time
            advance = counter.to(reading.bytes[direction], now)
            if advance is not None:
                moved[direction], counted_from = advance, min(counted_from, since)
                if now > since:
                    self.bursts[direction].add(now, now - since, device.duration, advance, limit)
                    self.has_rates = True
        sent, received = (None if reading.bytes[d] is None else self._bytes[d].value for d in (TX, RX))
        self.bytes = sent, received
        total = moved[TX], moved[RX]
        ipoib = self._ipoib.take(reading.ipoib, total, now) if reading.ipoib else (0, 0)
        own = None if reading.bytes == (None, None) else subtract(total, ipoib)
        packets = self._take_packets(reading.packets, now)
        return Interval(
            start, now, own, counted_from, ipoib, packets, reading.queries, retry_rate * (now - start)
        )

    def _take_packets(self, counts: MaybePair, now: float) -> Pair | None:
        if counts == (None, None):
            return None
        sent, received = (self._packets[d].to(counts[d], now) for d in (TX, RX))
        ipoib, self._ipoib.packets = self._ipoib.packets, (0, 0)
        if sent is None or received is None:
            return None
        return max(0, sent - ipoib[TX]), max(0, received - ipoib[RX])
