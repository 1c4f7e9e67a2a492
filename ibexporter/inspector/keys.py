"""Keeps requests from a fabric that protects them with keys: it drops each, and raises a trap at its manager."""

import math
import threading

from ibexporter.kernel.mad import ALWAYS_ANSWERED, Get

FIRST_PAUSE, LONGEST_PAUSE = 60, 86_400
# A stuck adapter can hold the lock, and must not hold up the others.
LOCK_SECONDS = 2


class Subnet:
    """Which classes of request the node's ports on one subnet may send."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[int] = set()
        self._tried: set[int] = set()
        self._has_keys = False
        self._paused_until, self._pause = -math.inf, FIRST_PAUSE

    def allows(self, mad_class: int, get: Get, now: float) -> bool:
        """One port finds that out for all, with one request."""
        if mad_class not in self._open and self._lock.acquire(timeout=LOCK_SECONDS):
            try:
                self._try(mad_class, get, now)
            finally:
                self._lock.release()
        return mad_class in self._open

    def guard(self, get: Get, now: float) -> Get:
        """For attributes that are known to be supported, so that silence means a key or a fault."""

        def guarded(mad_class: int, attribute: int, modifier: int) -> bytes | None:
            if not self.allows(mad_class, get, now):
                return None
            if (data := get(mad_class, attribute, modifier)) is None:
                self._open = set()
                self._wait(now)
            return data

        return guarded

    def _try(self, mad_class: int, get: Get, now: float) -> None:
        has_worked = mad_class in self._tried
        if mad_class in self._open or now < self._paused_until or (self._has_keys and not has_worked):
            return
        if get(mad_class, ALWAYS_ANSWERED[mad_class], 0) is not None:
            self._open, self._tried = self._open | {mad_class}, self._tried | {mad_class}
        elif has_worked:
            self._wait(now)
        else:
            self._has_keys = True

    def _wait(self, now: float) -> None:
        """What has worked is tried again, ever more seldom: a request can simply be lost."""
        is_again = now < self._paused_until + self._pause
        self._pause = min(4 * self._pause, LONGEST_PAUSE) if is_again else FIRST_PAUSE
        self._paused_until = now + self._pause
