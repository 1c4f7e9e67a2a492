"""What a port's traffic counters show to have moved between two readings."""

from ibexporter.analysis.link.bursts import Bursts, Refreshes
from ibexporter.analysis.link.deltas import Advance
from ibexporter.analysis.link.health import capacity
from ibexporter.model.hardware import DeviceReading, Ipoib, PortReading
from ibexporter.model.records import RX, TX, MaybePair, Pair, Record, add, subtract
from ibexporter.model.usage import Queries

# InfiniBand's headers on an IPoIB packet, which the port counts and the interface does not.
IPOIB_HEADERS = 32
# So many bytes sent over IPoIB show whether the port counts them.
IPOIB_PROOF, IPOIB_MATCHES = 1 << 18, 3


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
    lag: float = 0  # seconds by which the counters may be behind


class IpoibPart:
    def __init__(self) -> None:
        self._totals = (Advance(), Advance(), Advance(), Advance())
        self._owed: Pair = (0, 0)
        self._matches = 0
        self._uncounted = 0  # bytes sent that the port has not shown since
        self.packets: Pair = (0, 0)  # since the port's were last read
        self.status = "assumed"

    def take(self, totals: Ipoib, moved: Pair, now: float) -> Pair:
        sent, received, *packets = (
            a.to(value, now) or 0 for a, value in zip(self._totals, totals, strict=True)
        )
        fresh = (sent + IPOIB_HEADERS * packets[TX], received + IPOIB_HEADERS * packets[RX])
        self._compare(sent, fresh[TX], moved[TX])
        if self.status == "not_counted":
            self._owed = (0, 0)
            return 0, 0
        self.packets = add(self.packets, (packets[TX], packets[RX]))
        owed = add(self._owed, fresh)
        taken = min(owed[TX], moved[TX]), min(owed[RX], moved[RX])
        # The interface is read a moment after the port, so its lead is taken from the next reading, and no later.
        self._owed = min(owed[TX] - taken[TX], fresh[TX]), min(owed[RX] - taken[RX], fresh[RX])
        return taken

    def _compare(self, payload: int, with_headers: int, port_sent: int) -> None:
        """Firmware decides whether the port's counter includes IPoIB. It shows when there is little else."""
        if self._uncounted - port_sent > IPOIB_PROOF:
            self.status, self._uncounted = "not_counted", 0
        elif payload > IPOIB_PROOF and payload <= port_sent <= 1.01 * with_headers:
            # RDMA can match it by chance, which must not undo the proof of the opposite at once.
            self._matches += 1
            self.status = "counted" if self._matches >= IPOIB_MATCHES else self.status
        elif payload > IPOIB_PROOF:
            self._matches = 0
        self._uncounted = max(0, self._uncounted + payload - port_sent)


class Traffic:
    def __init__(self, now: float) -> None:
        self._time = now
        self._bytes = (Advance(), Advance())
        self._packets = (Advance(), Advance())
        self.ipoib = IpoibPart()
        self._steps = (Refreshes(), Refreshes())
        self.bursts = (Bursts(), Bursts())
        self.has_rates = False
        self.bytes: MaybePair = (None, None)

    def update(self, device: DeviceReading, reading: PortReading, retry_rate: float) -> Interval:
        start, now, self._time = self._time, device.time, device.time
        limit = capacity(reading.link, reading.info)
        moved, counted_from, is_counted = [0, 0], start, True
        for direction, counter in enumerate(self._bytes):
            since = counter.time
            advance = counter.to(reading.bytes[direction], now)
            is_counted &= advance is not None or counter.time == now
            if advance is not None:
                moved[direction], counted_from = advance, min(counted_from, since)
                if refresh := reading.info.refresh_seconds:
                    seconds, rate = self._steps[direction].even_out(now - since, advance, refresh)
                else:
                    # A counter is read at some moment of a slow read.
                    seconds, rate = now - since, advance / (now - since + device.duration or 1)
                if seconds:
                    self.bursts[direction].add(now, seconds, rate, limit)
                    self.has_rates = True
        sent, received = (None if reading.bytes[d] is None else self._bytes[d].value for d in (TX, RX))
        self.bytes = sent, received
        total = moved[TX], moved[RX]
        ipoib = self.ipoib.take(reading.ipoib, total, now) if reading.ipoib and is_counted else (0, 0)
        own = None if reading.bytes == (None, None) else subtract(total, ipoib)
        packets = self._take_packets(reading.packets, now)
        return Interval(
            start,
            now,
            own,
            counted_from,
            ipoib,
            packets,
            reading.queries,
            retry_rate * (now - start),
            reading.info.refresh_seconds,
        )

    def _take_packets(self, counts: MaybePair, now: float) -> Pair | None:
        if counts == (None, None):
            return None
        sent, received = (self._packets[d].to(counts[d], now) for d in (TX, RX))
        ipoib, self.ipoib.packets = self.ipoib.packets, (0, 0)
        if sent is None or received is None:
            return None
        return max(0, sent - ipoib[TX]), max(0, received - ipoib[RX])
