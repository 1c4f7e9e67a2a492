"""Decides what a change in a counter means: an advance, a wrap, a reset or a wrong reading.

Raw values go in. Out come how far each counter has advanced, and the values to export.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import compress, takewhile

from ibexporter.model.counters import ALL_ONES, Counter

# Counters that wrap are 32 bits wide.
WRAP_COUNTS = 1 << 32
# A counter that falls has wrapped if it need only have advanced this far, or this many times its last step.
# Higher values would miss fewer wraps, but would take more resets for wraps.
LIKELY_ADVANCE_COUNTS = 1 << 28
LIKELY_SPEEDUP_RATIO = 4
# This is four times the fastest link. The port's own rate is not used, because it can be stated too low.
IMPOSSIBLE_BYTES_PER_SECOND = 400e9


class Advance:
    """How far a traffic counter has moved. A failed read loses nothing: the next one makes up for it.

    A value that cannot follow from the last one is a glitch, unless the next follows from it in turn.
    """

    __slots__ = ("_implausible", "time", "value")

    def __init__(self) -> None:
        self.value: int | None = None  # This is the last value that was plausible.
        self.time = 0.0
        self._implausible: int | None = None

    def to(self, value: int | None, now: float) -> int | None:
        """Returns the advance to this value, or None if it is the first, is missing or is implausible."""
        if value is None:
            return None
        last, implausible = self.value, self._implausible
        seconds = now - self.time
        most = IMPOSSIBLE_BYTES_PER_SECOND * seconds if seconds > 1 else IMPOSSIBLE_BYTES_PER_SECOND
        if last is None:
            advance = None
        elif 0 <= value - last <= most:
            advance = value - last
        elif implausible is not None and 0 < value - implausible <= most:
            # After a reset the counter holds what has moved since.
            advance = value if implausible < last // 2 and value <= most else value - implausible
        else:
            self._implausible = value
            return None
        self.value, self.time, self._implausible = value, now, None
        return advance

    def along(self, values: Sequence[int], times: Sequence[float]) -> list[int]:
        """Returns the advance to each of several values, as far as each plainly follows from the one before."""
        if self.value is None or not values:
            return []
        advances = list(map(operator.sub, values, (self.value, *values)))
        if min(advances) < 0 or max(advances) > IMPOSSIBLE_BYTES_PER_SECOND:
            advances = list(takewhile(lambda advance: 0 <= advance <= IMPOSSIBLE_BYTES_PER_SECOND, advances))
        if last := len(advances):
            self.value, self.time, self._implausible = values[last - 1], times[last - 1], None
        return advances


class CounterTracker:
    """Turns raw values into exported ones: scaled, with wraps extended and stuck counters named."""

    def __init__(self) -> None:
        self.raw: Mapping[Counter, int] = {}
        self.values: dict[Counter, float] = {}
        self.saturated: tuple[str, ...] = ()
        self.has_new_counters = False  # This says whether the last update gained or lost counters.
        self._believed: Mapping[Counter, int] = {}
        self._last: dict[Counter, int] = {}
        self._steps: dict[Counter, int] = {}
        self._wrapped_counts: dict[Counter, int] = {}
        self._stuck: set[Counter] = set()
        self._doubted: set[Counter] = set()

    def update(self, raw: Mapping[Counter, int]) -> dict[Counter, float]:
        """Takes new readings, and returns how far each counter that moved has advanced."""
        self.raw = raw
        last, earlier = self._last, self._believed
        has_same_counters = list(raw) == list(earlier)
        before = earlier.values() if has_same_counters else map(earlier.get, raw)
        changed = dict(compress(raw.items(), map(operator.ne, raw.values(), before)))
        # One wrong reading of a wide counter would look like a reset and a huge advance, so it must be seen twice.
        implausible = {
            c for c, value in changed.items() if not last.get(c, 0) <= value < ALL_ONES and _is_wide(c, last)
        }
        self._doubted = implausible - self._doubted
        if self._doubted:
            believed = {counter: last[counter] for counter in self._doubted}
            raw, changed = {**raw, **believed}, changed | believed
        fallen = [c for c, value in changed.items() if value < last.get(c, 0) and not c.quantity.is_gauge]
        # Tools clear many counters at once, so one sure reset marks the other falls as resets too.
        wrapped = fallen and all(self._may_have_wrapped(counter, raw[counter]) for counter in fallen)
        values, had = dict(self.values), len(self.values)
        if not has_same_counters:
            for counter in earlier.keys() - raw.keys():
                values.pop(counter, None)
                self._stuck.discard(counter)
        advances = {}
        for counter, value in changed.items():
            step = value - last.get(counter, value)
            if step < 0 and wrapped and counter.wraps:
                self._wrapped_counts[counter] = self._wrapped_counts.get(counter, 0) + WRAP_COUNTS
                step += WRAP_COUNTS
            elif step < 0:
                self._wrapped_counts[counter] = 0
                step = 0
            last[counter], self._steps[counter] = value, step
            if step:
                advances[counter] = step * counter.scale
            values[counter] = (value + self._wrapped_counts.get(counter, 0)) * counter.scale
            if value != counter.ceiling:
                self._stuck.discard(counter)
            else:
                self._stuck.add(counter)
                if counter.quantity.is_traffic:
                    del values[counter]
        self._believed, self.values = raw, values
        self.saturated = tuple(sorted(counter.name for counter in self._stuck)) if self._stuck else ()
        self.has_new_counters = len(values) != had or not has_same_counters
        return advances

    def _may_have_wrapped(self, counter: Counter, value: int) -> bool:
        advance = value + WRAP_COUNTS - self._last[counter]
        return counter.wraps and 0 < advance <= max(
            LIKELY_ADVANCE_COUNTS, LIKELY_SPEEDUP_RATIO * self._steps[counter]
        )


def _is_wide(counter: Counter, known: Mapping[Counter, int]) -> bool:
    return counter.quantity.is_traffic and not counter.wraps and not counter.ceiling and counter in known
