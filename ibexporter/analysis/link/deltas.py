"""The one place that decides what a change in a counter means: an advance, a wrap or a reset."""

from collections.abc import Mapping

from ibexporter.model.counters import Counter

WRAP = 1 << 32
# A 32-bit counter that falls has wrapped if it need only have advanced this much, or a few times its last step.
LIKELY_ADVANCE, LIKELY_SPEEDUP = 1 << 28, 4
# No port moves a petabyte between two readings: firmware has answered with rubbish.
IMPOSSIBLE_ADVANCE = 1 << 50


class Advance:
    """How far a traffic counter has moved. A failed read loses nothing: the next one makes up for it."""

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: int | None = None

    def to(self, value: int | None) -> int | None:
        if value is None:
            return None
        last, self._last = self._last, value
        if last is None:
            return None
        if value >= last:
            return value - last if value - last < IMPOSSIBLE_ADVANCE else None
        # After a reset the counter holds what has moved since. A small step back is a glitch, not a reset.
        return value if value < last // 2 else None


class SlowCounters:
    """Turns raw values into exported ones: scaled, with wraps extended and stuck counters named."""

    def __init__(self) -> None:
        self.raw: Mapping[Counter, int] = {}
        self.values: dict[Counter, float] = {}
        self.saturated: tuple[str, ...] = ()
        self._last: dict[Counter, int] = {}
        self._steps: dict[Counter, int] = {}
        self._carried: dict[Counter, int] = {}
        self._stuck: set[Counter] = set()

    def update(self, raw: Mapping[Counter, int]) -> dict[Counter, float]:
        """Takes new readings, and returns how far each counter that moved has advanced."""
        last, earlier = self._last, self.raw
        changed = {counter: value for counter, value in raw.items() if earlier.get(counter) != value}
        fallen = [c for c, value in changed.items() if value < last.get(c, 0) and not c.quantity.is_gauge]
        # Tools clear many counters at once, so one sure reset marks the other falls as resets too.
        wrapped = all(self._may_have_wrapped(counter, raw[counter]) for counter in fallen)
        values = dict(self.values)
        for counter in earlier.keys() - raw.keys():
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
        self.raw, self.values = raw, values
        self.saturated = tuple(sorted(counter.name for counter in self._stuck))
        return advances

    def _may_have_wrapped(self, counter: Counter, value: int) -> bool:
        advance = value + WRAP - self._last[counter]
        return counter.wraps and 0 < advance <= max(LIKELY_ADVANCE, LIKELY_SPEEDUP * self._steps[counter])
