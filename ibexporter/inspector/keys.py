"""Decides, from the answers so far, which classes of MAD may be sent on a subnet.

A fabric that protects a class with a key drops each request, and raises a trap at its subnet manager.
"""

import math
import threading

from ibexporter.kernel.mad import ALWAYS_ANSWERED, Get

# One lost request should cost only a minute's readings, and a key that stays only one trap a day.
FIRST_PAUSE_SECONDS = 60
LONGEST_PAUSE_SECONDS = 86_400
# A stuck adapter can hold the lock, and must not hold up the others.
LOCK_SECONDS = 2


class Subnet:
    """Knows which classes of request the node's ports on one subnet may send."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allowed: set[int] = set()
        self._ever_answered: set[int] = set()
        self._has_keys = False
        self._paused_until = -math.inf
        self._pause_seconds = FIRST_PAUSE_SECONDS

    def allows(self, mad_class: int, get: Get, now: float) -> bool:
        """Returns whether this class may be sent. One port finds that out for all, with one request."""
        if mad_class not in self._allowed and self._lock.acquire(timeout=LOCK_SECONDS):
            try:
                self._try(mad_class, get, now)
            finally:
                self._lock.release()
        return mad_class in self._allowed

    def guard(self, get: Get, now: float) -> Get:
        """Wraps `get` to back off at silence. Use it for supported attributes, where that means a key or a fault."""

        def guarded(mad_class: int, attribute: int, modifier: int) -> bytes | None:
            if not self.allows(mad_class, get, now):
                return None
            if (data := get(mad_class, attribute, modifier)) is None:
                self._allowed = set()
                self._back_off(now)
            return data

        return guarded

    def _try(self, mad_class: int, get: Get, now: float) -> None:
        has_worked = mad_class in self._ever_answered
        if mad_class in self._allowed or now < self._paused_until or (self._has_keys and not has_worked):
            return
        if get(mad_class, ALWAYS_ANSWERED[mad_class], 0) is not None:
            self._allowed = self._allowed | {mad_class}
            self._ever_answered = self._ever_answered | {mad_class}
        elif has_worked:
            self._back_off(now)
        else:
            self._has_keys = True

    def _back_off(self, now: float) -> None:
        """What has worked is tried again, ever more seldom: a request can simply be lost."""
        is_again = now < self._paused_until + self._pause_seconds
        self._pause_seconds = (
            min(4 * self._pause_seconds, LONGEST_PAUSE_SECONDS) if is_again else FIRST_PAUSE_SECONDS
        )
        self._paused_until = now + self._pause_seconds
