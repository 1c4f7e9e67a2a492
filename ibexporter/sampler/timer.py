"""What is done once an interval."""

import math


class Timer:
    """Due once an interval. Samples come a little early or late, so it allows for that."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.next = -math.inf

    def due(self, now: float) -> bool:
        if now < self.next:
            return False
        self.next = now + self._interval - min(self._interval / 2, 0.5)
        return True

    def expire(self) -> None:
        self.next = -math.inf
