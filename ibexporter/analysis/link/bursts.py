"""Peak rate and time at each level of utilisation. Neither depends on who scrapes, or when."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

# Longer than the slowest usual scrape interval, so that no burst falls between two scrapes.
PEAK_SECONDS = 75

BAND_EDGES = (0.01, 0.25, 0.5, 0.75, 0.9)
BANDS = ("0-1", "1-25", "25-50", "50-75", "75-90", "90-100")


class Bursts:
    """For one direction of one port."""

    __slots__ = ("_peaks", "band_seconds", "rate")

    def __init__(self) -> None:
        self.rate = 0.0
        self.band_seconds = [0.0] * len(BANDS)
        # Times and rates, the rates falling: each is the peak once those before it have expired.
        self._peaks: deque[tuple[float, float]] = deque()

    @property
    def peak(self) -> float:
        return self._peaks[0][1] if self._peaks else 0.0

    def add(
        self, now: float, spans: Sequence[float], rates: Sequence[float], capacity: float | None
    ) -> float:
        """Takes the rates that have held since the last call, and the seconds of each. Returns the highest."""
        self.rate, highest, peaks = rates[-1], max(rates), self._peaks
        while peaks and peaks[-1][1] <= highest:
            peaks.pop()
        peaks.append((now, highest))
        while peaks[0][0] < now - PEAK_SECONDS:
            peaks.popleft()
        if capacity:
            for seconds, rate in zip(spans, rates, strict=True):
                self.band_seconds[bisect_right(BAND_EDGES, rate / capacity)] += seconds
        return highest


class Refreshes:
    """For a counter that the adapter updates on its own clock: a reading can hold no update, or two."""

    def __init__(self) -> None:
        self._seconds = self._advance = self._last = 0.0

    def even_out(self, seconds: float, advance: int, refresh: float) -> tuple[float, float]:
        """Some seconds, and their rate. No seconds until about one update is due."""
        self._seconds, self._advance = self._seconds + seconds, self._advance + advance
        if self._seconds < 0.95 * refresh:
            return 0, 0
        seconds, rate, earlier = self._seconds, self._advance / max(self._seconds, refresh), self._last
        self._seconds, self._advance, self._last = 0, 0, rate
        # Two readings running never both hold two updates.
        return seconds, min(rate, earlier) or (rate + earlier) / 2
