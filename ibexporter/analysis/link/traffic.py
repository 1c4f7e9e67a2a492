"""Turns a port's successive readings into an `Interval` for each: what moved since the reading before.

IPoIB's bytes and packets are taken off, so that what is left is RDMA.
"""

import math
import operator
from bisect import bisect_right

from msgspec.structs import replace

from ibexporter.analysis.link.bursts import Bursts, Refreshes
from ibexporter.analysis.link.deltas import Advance
from ibexporter.model.hardware import DeviceReading, Ipoib, PortReading, capacity
from ibexporter.model.records import RX, TX, MaybePair, Pair, Record, add, subtract
from ibexporter.model.usage import Queries

# The port counts these bytes of InfiniBand's headers on each IPoIB packet, and the interface does not.
IPOIB_HEADER_BYTES = 32
# With fewer bytes sent over IPoIB than this, the port's other traffic hides whether it counts them.
IPOIB_PROOF_BYTES = 1 << 18
# RDMA can match IPoIB's bytes by chance, so this many readings in a row must match.
IPOIB_MATCHING_READINGS = 3
# The port and the interface are read at different moments, so the port may be ahead by this ratio and still match.
IPOIB_MATCH_RATIO = 1.01


class Split(Record, frozen=True):
    """The last moment of an interval at which the port's owners are known not to have changed."""

    time: float
    bytes: Pair  # These have moved since that moment.


class Interval(Record, frozen=True):
    """What a port did from one reading to the next. `bytes` and `packets` leave out IPoIB's."""

    start: float
    end: float
    bytes: Pair | None  # This is None if the port cannot count bytes.
    # The counters that gave `bytes` were last read at this time. After a failed read, that is before `start`.
    counted_from: float
    ipoib: Pair = (0, 0)
    # Packets are not read each time. When they are, these are all since the last time.
    packets: Pair | None = None
    queries: Queries | None = None
    retries: float = 0  # Packets were sent again this many times, if the last known pace has held.
    lag: float = 0  # The counters may be behind by this many seconds.
    peak: float = 0  # This is the interval's highest rate in either direction.
    split: Split | None = None

    def parts(self) -> tuple["Interval", "Interval"]:
        """Returns the parts before and after the split. IPoIB is taken to have been steady across both."""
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
    """Finds how many of a port's bytes are IPoIB's, from the counters of its interfaces."""

    def __init__(self) -> None:
        self._totals = (Advance(), Advance(), Advance(), Advance())
        self._ahead: Pair = (0, 0)
        self._matches = 0
        self._uncounted = 0  # The interfaces have sent these bytes, and the port has not shown them.
        self.packets: Pair = (0, 0)  # These have moved since the port's packets were last read.
        self.status = "assumed"

    def take(self, totals: Ipoib, moved: Pair, now: float) -> Pair:
        """Returns IPoIB's part of the bytes that the port has `moved`."""
        sent, received, *packets = (
            a.to(value, now) or 0 for a, value in zip(self._totals, totals, strict=True)
        )
        fresh = (sent + IPOIB_HEADER_BYTES * packets[TX], received + IPOIB_HEADER_BYTES * packets[RX])
        self._compare(sent, fresh[TX], moved[TX])
        if self.status == "not_counted":
            self._ahead = (0, 0)
            return 0, 0
        self.packets = add(self.packets, (packets[TX], packets[RX]))
        wanted = add(self._ahead, fresh)
        taken = min(wanted[TX], moved[TX]), min(wanted[RX], moved[RX])
        # The interface is read a moment after the port, so its lead is taken from the next reading, and no later.
        self._ahead = min(wanted[TX] - taken[TX], fresh[TX]), min(wanted[RX] - taken[RX], fresh[RX])
        return taken

    def _compare(self, payload: int, with_headers: int, port_sent: int) -> None:
        """Firmware decides whether the port's counter includes IPoIB. It shows when there is little else."""
        if self._uncounted - port_sent > IPOIB_PROOF_BYTES:
            self.status, self._uncounted = "not_counted", 0
        elif payload > IPOIB_PROOF_BYTES and payload <= port_sent <= IPOIB_MATCH_RATIO * with_headers:
            self._matches += 1
            if self._matches >= IPOIB_MATCHING_READINGS:
                self.status = "counted"
        elif payload > IPOIB_PROOF_BYTES:
            self._matches = 0
        self._uncounted = max(0, self._uncounted + payload - port_sent)


class _Count(Record, frozen=True):
    """What one direction of a port moved in one interval."""

    bytes: int
    since: float
    peak: float | None
    # The owners were last known to be unchanged at this time, and the unchecked bytes have moved since.
    checked_at: float
    unchecked: int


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
        else:
            # The value is from any moment of a slow read, so the read's duration is added to avoid false peaks.
            rates = [n / (span + slow or 1) for n, span, slow in zip(advances, spans, durations, strict=True)]
        peak = self.bursts.add(device.time, spans, rates, limit) if any(spans) else None
        return _Count(
            bytes=sum(advances),
            since=since if advances else math.inf,
            peak=peak,
            checked_at=times[checked - 1] if checked else -math.inf,
            unchecked=sum(advances[checked:]),
        )


class Traffic:
    def __init__(self, now: float) -> None:
        self._time = now
        self._directions = (_Direction(), _Direction())
        self._packets = (Advance(), Advance())
        self.ipoib = IpoibPart()
        self.bursts = tuple(direction.bursts for direction in self._directions)
        self.rates: tuple[float, float] | None = None  # These are the means since the reading before.
        self.bytes: MaybePair = (None, None)

    def update(self, device: DeviceReading, reading: PortReading, retry_rate: float) -> Interval:
        start, now = self._time, device.time
        self._time = now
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
            bytes=None if reading.bytes == (None, None) and not any(total) else subtract(total, ipoib),
            counted_from=counted_from,
            ipoib=ipoib,
            packets=self._take_packets(reading.packets, now),
            queries=reading.queries,
            retries=retry_rate * (now - start),
            lag=refresh,
            peak=max(sent.peak or 0, received.peak or 0),
            split=Split(sent.checked_at, (sent.unchecked, received.unchecked)) if can_split else None,
        )

    def _take_packets(self, counts: MaybePair, now: float) -> Pair | None:
        if counts == (None, None):
            return None
        sent, received = (self._packets[d].to(counts[d], now) for d in (TX, RX))
        ipoib, self.ipoib.packets = self.ipoib.packets, (0, 0)
        if sent is None or received is None:
            return None
        return max(0, sent - ipoib[TX]), max(0, received - ipoib[RX])
