"""What is done once an interval."""

import math


class Timer:
    """Due once an interval. Samples come a little early or late, so it allows for that."""

    def __init__(self, interval: float) -> None:
        self.interval = interval
        self.next = -math.inf

    def due(self, now: float) -> bool:
        if now < self.next:
            return False
        self.next = now + self.interval - min(self.interval / 2, 0.5)
        return True

    def retime(self, interval: float) -> None:
        self.next, self.interval = self.next + interval - self.interval, interval

    def expire(self) -> None:
        self.next = -math.inf
