"""Turns a port's rates into its peak rate, and its time at each level of utilisation.

Neither depends on who scrapes, or when.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence

# A peak is kept for longer than the slowest usual scrape interval, so that no burst falls between two scrapes.
PEAK_SECONDS = 75

# These shares of the link's capacity divide the bands, whose names are in percent.
BAND_EDGE_SHARES = (0.01, 0.25, 0.5, 0.75, 0.9)
BANDS = ("0-1", "1-25", "25-50", "50-75", "75-90", "90-100")

# Readings come a little early or late, so this share of the time between two updates counts as all of it.
REFRESH_DUE_SHARE = 0.95


class Bursts:
    """Keeps the latest rate, the recent peak and the seconds in each band, for one direction of one port."""

    __slots__ = ("_peaks", "band_seconds", "rate")

    def __init__(self) -> None:
        self.rate = 0.0
        self.band_seconds = [0.0] * len(BANDS)
        # Each entry is a time and a rate. The rates fall, so each is the peak once those before it have expired.
        self._peaks: deque[tuple[float, float]] = deque()

    @property
    def peak(self) -> float:
        return self._peaks[0][1] if self._peaks else 0.0

    def add(
        self, now: float, spans: Sequence[float], rates: Sequence[float], capacity: float | None
    ) -> float:
        """Takes the rates that have held since the last call, and the seconds of each. Returns the highest."""
        self.rate = rates[-1]
        highest, peaks = max(rates), self._peaks
        while peaks and peaks[-1][1] <= highest:
            peaks.pop()
        peaks.append((now, highest))
        while peaks[0][0] < now - PEAK_SECONDS:
            peaks.popleft()
        if capacity:
            for seconds, rate in zip(spans, rates, strict=True):
                self.band_seconds[bisect_right(BAND_EDGE_SHARES, rate / capacity)] += seconds
        return highest


class Refreshes:
    """Evens out a counter that the adapter updates on its own clock, so that a reading holds no update, or
    two.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._advance = 0.0
        self._last_rate = 0.0

    def even_out(self, seconds: float, advance: int, refresh: float) -> tuple[float, float]:
        """Returns some seconds and their rate, or zeros until about one update is due."""
        self._seconds += seconds
        self._advance += advance
        if self._seconds < REFRESH_DUE_SHARE * refresh:
            return 0, 0
        seconds, earlier = self._seconds, self._last_rate
        rate = self._advance / max(seconds, refresh)
        self._seconds = 0
        self._advance = 0
        self._last_rate = rate
        # Two readings in a row never both hold two updates, so the lower rate is the true one.
        return seconds, min(rate, earlier) or (rate + earlier) / 2
