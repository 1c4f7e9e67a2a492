"""The one place that decides what a change in a counter means: an advance, a wrap or a reset."""

import operator
from collections.abc import Mapping, Sequence
from itertools import compress, takewhile

from ibexporter.model.counters import Counter, ceiling

WRAP, ALL_ONES = 1 << 32, ceiling(64)
# A 32-bit counter that falls has wrapped if it need only have advanced this much, or a few times its last step.
LIKELY_ADVANCE, LIKELY_SPEEDUP = 1 << 28, 4
# Bytes a second: four times the fastest link, since the rate that a port states can be too low.
IMPOSSIBLE_RATE = 400e9


class Advance:
    """How far a traffic counter has moved. A failed read loses nothing: the next one makes up for it.

    A value that cannot follow from the last one is a glitch, unless the next follows from it in turn.
    """

    __slots__ = ("_odd", "time", "value")

    def __init__(self) -> None:
        self.value: int | None = None  # the last that can be believed
        self.time = 0.0
        self._odd: int | None = None

    def to(self, value: int | None, now: float) -> int | None:
        if value is None:
            return None
        last, odd = self.value, self._odd
        seconds = now - self.time
        most = IMPOSSIBLE_RATE * seconds if seconds > 1 else IMPOSSIBLE_RATE
        if last is None:
            advance = None
        elif 0 <= value - last <= most:
            advance = value - last
        elif odd is not None and 0 < value - odd <= most:
            # After a reset the counter holds what has moved since.
            advance = value if odd < last // 2 and value <= most else value - odd
        else:
            self._odd = value
            return None
        self.value, self.time, self._odd = value, now, None
        return advance

    def along(self, values: Sequence[int], times: Sequence[float]) -> list[int]:
        """The advance to each of several values, as far as each plainly follows from the one before."""
        if self.value is None or not values:
            return []
        advances = list(map(operator.sub, values, (self.value, *values)))
        if min(advances) < 0 or max(advances) > IMPOSSIBLE_RATE:
            advances = list(takewhile(lambda advance: 0 <= advance <= IMPOSSIBLE_RATE, advances))
        if last := len(advances):
            self.value, self.time, self._odd = values[last - 1], times[last - 1], None
        return advances


class CounterTracker:
    """Turns raw values into exported ones: scaled, with wraps extended and stuck counters named."""

    def __init__(self) -> None:
        self.raw: Mapping[Counter, int] = {}
        self.values: dict[Counter, float] = {}
        self.saturated: tuple[str, ...] = ()
        self.has_new_counters = False  # or has lost some, in the last update
        self._believed: Mapping[Counter, int] = {}
        self._last: dict[Counter, int] = {}
        self._steps: dict[Counter, int] = {}
        self._carried: dict[Counter, int] = {}
        self._stuck: set[Counter] = set()
        self._doubted: set[Counter] = set()

    def update(self, raw: Mapping[Counter, int]) -> dict[Counter, float]:
        """Takes new readings, and returns how far each counter that moved has advanced."""
        last, earlier, self.raw = self._last, self._believed, raw
        has_same_counters = list(raw) == list(earlier)
        before = earlier.values() if has_same_counters else map(earlier.get, raw)
        changed = dict(compress(raw.items(), map(operator.ne, raw.values(), before)))
        # One wrong reading of a wide counter would look like a reset and a huge advance, so it must be seen twice.
        odd = {
            c for c, value in changed.items() if not last.get(c, 0) <= value < ALL_ONES and _is_wide(c, last)
        }
        self._doubted = odd - self._doubted
        if self._doubted:
            believed = {counter: last[counter] for counter in self._doubted}
            raw, changed = {**raw, **believed}, changed | believed
        fallen = [c for c, value in changed.items() if value < last.get(c, 0) and not c.quantity.is_gauge]
        # Tools clear many counters at once, so one sure reset marks the other falls as resets too.
        wrapped = fallen and all(self._may_have_wrapped(counter, raw[counter]) for counter in fallen)
        values, had = dict(self.values), len(self.values)
        for counter in () if has_same_counters else earlier.keys() - raw.keys():
            values.pop(counter, None)
            self._stuck.discard(counter)
        advances = {}
        for counter, value in changed.items():
            step = value - last.get(counter, value)
            if step < 0:
                self._carried[counter] = (
                    self._carried.get(counter, 0) + WRAP if wrapped and counter.wraps else 0
                )
                step = step + WRAP if self._carried[counter] else 0
            last[counter], self._steps[counter] = value, step
            if step:
                advances[counter] = step * counter.scale
            values[counter] = (value + self._carried.get(counter, 0)) * counter.scale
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
        advance = value + WRAP - self._last[counter]
        return counter.wraps and 0 < advance <= max(LIKELY_ADVANCE, LIKELY_SPEEDUP * self._steps[counter])


def _is_wide(counter: Counter, known: Mapping[Counter, int]) -> bool:
    return counter.quantity.is_traffic and not counter.wraps and not counter.ceiling and counter in known
