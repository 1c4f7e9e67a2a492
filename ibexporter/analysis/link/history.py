"""Follows one port from reading to reading.

Each reading gives an `Interval` of traffic, and a `Sweep` if the slow counters were read too. The port's
state and traffic for the snapshot also come from here.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from ibexporter.analysis.link import lane_use, retries
from ibexporter.analysis.link.congestion import Congestion
from ibexporter.analysis.link.deltas import CounterTracker
from ibexporter.analysis.link.lane_use import LaneUse
from ibexporter.analysis.link.retries import Retries
from ibexporter.analysis.link.traffic import Interval, Traffic
from ibexporter.diagnoses.link_health import LINK_DOWNS, Health, Siblings
from ibexporter.model.counters import Counter
from ibexporter.model.hardware import DeviceReading, PortReading
from ibexporter.model.records import TX, Pair, Record
from ibexporter.model.snapshot import CounterValues, LaneBytes, PortState, PortTraffic

# Counters that stand still give no sweep. So retries have stopped once two sweeps, and this long, are missed.
RETRIES_HOLD_SECONDS = 30


class Sweep(Record, frozen=True):
    """What the slow counters show to have happened since they were last read."""

    errors: Mapping[str, int]
    lanes: LaneUse


class PortHistory:
    def __init__(self, device: DeviceReading, reading: PortReading) -> None:
        self.id = reading.id
        self.device = device.device
        self.reading = reading
        self.counters = CounterValues(reading.id, {})
        self._traffic = Traffic(device.time)
        self._health = Health()
        self._congestion = Congestion(device.device.driver)
        self._slow = CounterTracker()
        self._swept_at = device.time
        self._sent_since_sweep = 0
        self._lanes: tuple[LaneBytes, ...] = ()
        self._tables = reading.tables
        self._retries = Retries()
        self._retries_until = 0.0
        self.lane_kind = ""

    def update(self, device: DeviceReading, reading: PortReading) -> tuple[Interval, Sweep | None]:
        self.device, self.reading = device.device, reading
        self._health.see_link(device.time, reading.link, any(reading.bytes))
        is_swept = reading.counters is not self._slow.raw
        if not is_swept and self._retries.total and device.time > self._retries_until:
            self._retries = Retries()
        interval = self._traffic.update(device, reading, self._retries.total)
        self._sent_since_sweep += (interval.bytes or (0, 0))[TX] + interval.ipoib[TX]
        return interval, self._sweep(device.time, reading.counters) if is_swept else None

    @property
    def retry_rate(self) -> float:
        """The signs of lost packets in each second."""
        return self._retries.losses

    @property
    def not_ready_rate(self) -> float:
        """The receiver-not-ready replies in each second."""
        return self._retries.not_ready

    @property
    def peak(self) -> float:
        return max(bursts.peak for bursts in self._traffic.bursts)

    def own_state(self, now: float) -> tuple[PortState, object]:
        """Returns the state without its health problems, and the past events on which those depend.

        Finding the problems is costly, so `with_problems` is called only when one of the two has changed.
        """
        reading = self.reading
        state = PortState(
            self.id,
            self.device,
            reading.info,
            reading.link,
            reading.tables,
            bytes_status=self._bytes_status(),
            lanes_status=reading.lanes_status,
            congestion_status=self._congestion.status,
            ipoib_status=self._traffic.ipoib.status if reading.ipoib else "",
            saturated=reading.saturated + self._slow.saturated,
            problems=("congestion",) if now < self._congestion.until else (),
        )
        return state, self._health.of_late(now)

    def with_problems(self, state: PortState, now: float, siblings: Siblings) -> PortState:
        problems = self._health.problems(now, self.device, self.reading, siblings)
        return replace(state, problems=problems + state.problems)

    def traffic(self, unattributed: Mapping[str, Pair], pending: Pair) -> PortTraffic:
        traffic = self._traffic
        sent, received = traffic.bursts
        if traffic.bytes == (None, None):
            return PortTraffic(self.id)
        has_bands = bool(self.reading.link.rate)
        return PortTraffic(
            self.id,
            traffic.bytes,
            traffic.rates,
            (sent.peak, received.peak) if traffic.rates else None,
            (tuple(sent.band_seconds), tuple(received.band_seconds)) if has_bands else ((), ()),
            unattributed,
            pending,
            self._lanes,
        )

    def _bytes_status(self) -> str:
        if self.reading.bytes != (None, None):
            return "available"
        if self.reading.info.is_counted_elsewhere:
            return "counted_elsewhere"
        return "saturated" if any("data" in name for name in self.reading.saturated) else "no_counter"

    def _sweep(self, now: float, raw: Mapping[Counter, int]) -> Sweep:
        advances, seconds = self._slow.update(raw), now - self._swept_at
        self.counters = CounterValues(self.id, self._slow.values)
        self._health.see_counters(now, self._slow.values, advances)
        if self._slow.has_new_counters or self.reading.tables is not self._tables:
            self._tables = self.reading.tables
            self._congestion.see_counters(self.reading)
            self.lane_kind = lane_use.kind_of(self._slow.values, self._tables)
        self._congestion.see(now, self.reading, advances, seconds, self._sent_since_sweep)
        self._swept_at, self._sent_since_sweep = now, 0
        errors = {
            counter.name: int(step)
            for counter, step in advances.items()
            if counter.quantity.is_error or counter.quantity in LINK_DOWNS
        }
        self._retries = retries.measure(advances, max(seconds, 1))
        self._retries_until = now + max(2 * seconds, RETRIES_HOLD_SECONDS)
        use = lane_use.measure(self.lane_kind, advances)
        self._lanes = tuple(LaneBytes(self.id, use.kind, *row) for row in sorted(use.bytes.items()))
        return Sweep(errors, use)
