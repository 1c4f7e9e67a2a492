"""Given the time of a sample, says whether something that is done once an interval is due."""

import math

# Samples come a little early or late. Without this allowance, an early one would put a read off by a whole sample.
EARLY_SECONDS = 0.5


class Timer:
    """A new timer is due at once. All times are in seconds."""

    def __init__(self, interval: float = 0) -> None:
        self.interval = interval
        self.next = -math.inf

    def due(self, now: float) -> bool:
        """Returns whether the interval is over, or nearly so, and then starts the next."""
        if now < self.next:
            return False
        self.next = now + self.interval - min(self.interval / 2, EARLY_SECONDS)
        return True

    def has_run_out(self, now: float) -> bool:
        """Unlike `due`, this leaves the timer as it is."""
        return now >= self.next

    def restart(self, now: float, interval: float) -> None:
        """Starts an interval of exactly this length, with no allowance for an early sample."""
        self.next, self.interval = now + interval, interval

    def retime(self, interval: float) -> None:
        """Changes the length of the interval that is under way, and of those after it."""
        self.next, self.interval = self.next + interval - self.interval, interval

    def expire(self) -> None:
        self.next = -math.inf
