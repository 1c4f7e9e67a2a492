"""What a port's traffic counters show to have moved between two readings."""

import math
import operator
from bisect import bisect_right

from msgspec.structs import replace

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


class Split(Record, frozen=True):
    """The last moment of an interval at which the port's owners are known not to have changed."""

    time: float
    bytes: Pair  # since then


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
    peak: float = 0  # the highest rate in it, in either direction
    split: Split | None = None

    def parts(self) -> tuple["Interval", "Interval"]:
        """Before and after its split. IPoIB is counted only for the whole, and is taken to have been steady."""
        assert self.split and self.bytes
        time, late = self.split.time, self.split.bytes
        share = (self.end - time) / (self.end - self.start)
        sent, received = (min(max(late[d] - int(share * self.ipoib[d]), 0), self.bytes[d]) for d in (TX, RX))
        early = subtract(self.bytes, (sent, received))
        return (
            Interval(self.start, time, early, self.counted_from, self.ipoib, lag=self.lag),
            replace(
                self, start=time, bytes=(sent, received), counted_from=time, ipoib=(0, 0), peak=0, split=None
            ),
        )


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


class _Count(Record, frozen=True):
    """Of one direction in one interval."""

    bytes: int
    since: float
    peak: float | None
    checked_at: float
    unchecked: int  # the bytes since then


class _Direction:
    def __init__(self) -> None:
        self.counter, self.bursts, self._refreshes = Advance(), Bursts(), Refreshes()

    def count(
        self, device: DeviceReading, reading: PortReading, direction: int, limit: float | None
    ) -> _Count:
        glances, since = reading.glances, self.counter.time
        advances = self.counter.along(glances.bytes[direction], glances.times)
        times, durations = [*glances.times[: len(advances)]], [*glances.durations[: len(advances)]]
        checked = bisect_right(times, glances.checked_at)
        if (last := self.counter.to(reading.bytes[direction], device.time)) is not None:
            advances.append(last)
            times.append(device.time)
            durations.append(device.duration)
        spans = list(map(operator.sub, times, (since, *times)))
        if refresh := reading.info.refresh_seconds:
            evened = [self._refreshes.even_out(*step, refresh) for step in zip(spans, advances, strict=True)]
            spans, rates = [span for span, _ in evened if span], [rate for span, rate in evened if span]
        else:  # a counter is read at some moment of a slow read
            rates = [n / (span + slow or 1) for n, span, slow in zip(advances, spans, durations, strict=True)]
        peak = self.bursts.add(device.time, spans, rates, limit) if any(spans) else None
        return _Count(
            sum(advances),
            since if advances else math.inf,
            peak,
            times[checked - 1] if checked else -math.inf,
            sum(advances[checked:]),
        )


class Traffic:
    def __init__(self, now: float) -> None:
        self._time = now
        self._directions = (_Direction(), _Direction())
        self._packets = (Advance(), Advance())
        self.ipoib = IpoibPart()
        self.bursts = tuple(direction.bursts for direction in self._directions)
        self.rates: tuple[float, float] | None = None  # since the reading before
        self.bytes: MaybePair = (None, None)

    def update(self, device: DeviceReading, reading: PortReading, retry_rate: float) -> Interval:
        start, now, self._time = self._time, device.time, device.time
        limit, refresh = capacity(reading.link, reading.info), reading.info.refresh_seconds
        out, back = self._directions
        sent, received = out.count(device, reading, TX, limit), back.count(device, reading, RX, limit)
        total, counted_from = (sent.bytes, received.bytes), min(start, sent.since, received.since)
        is_counted = out.counter.time == now == back.counter.time
        if reading.glances.times and is_counted and not refresh:
            seconds = now - counted_from + device.duration
            self.rates = sent.bytes / seconds, received.bytes / seconds
        elif sent.peak is not None or received.peak is not None:
            self.rates = out.bursts.rate, back.bursts.rate
        self.bytes = (
            None if reading.bytes[TX] is None else out.counter.value,
            None if reading.bytes[RX] is None else back.counter.value,
        )
        ipoib = self.ipoib.take(reading.ipoib, total, now) if reading.ipoib and is_counted else (0, 0)
        can_split = is_counted and sent.checked_at == received.checked_at > start
        return Interval(
            start,
            now,
            None if reading.bytes == (None, None) and not any(total) else subtract(total, ipoib),
            counted_from,
            ipoib,
            self._take_packets(reading.packets, now),
            reading.queries,
            retry_rate * (now - start),
            refresh,
            max(sent.peak or 0, received.peak or 0),
            Split(sent.checked_at, (sent.unchecked, received.unchecked)) if can_split else None,
        )

    def _take_packets(self, counts: MaybePair, now: float) -> Pair | None:
        if counts == (None, None):
            return None
        sent, received = (self._packets[d].to(counts[d], now) for d in (TX, RX))
        ipoib, self.ipoib.packets = self.ipoib.packets, (0, 0)
        if sent is None or received is None:
            return None
        return max(0, sent - ipoib[TX]), max(0, received - ipoib[RX])
