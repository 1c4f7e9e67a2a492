"""Runs reads that may never return, so that a stuck one holds up no other.

One thread normally does them all in turn, which costs one wake-up. Another joins only when that one is slow.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from ibexporter.model.readings import SourceStatus

log = logging.getLogger(__name__)

Result = TypeVar("Result")

# A source has one read under way at most, so threads only pile up where sources are stuck.
MOST_THREADS = 256
# This many idle threads are kept, so that an ordinary sample starts none.
SPARE_THREADS = 2
# Another thread joins when fewer than FEWEST_READS have begun in SLOW_SECONDS. Quicker reads gain nothing by it.
FEWEST_READS = 4
SLOW_SECONDS = 0.02
# A read that takes longer is reported as stuck. A shorter time would also report sources that are only slow.
STALE_SECONDS = 10


class Source(Generic[Result]):
    """A source is something that is read again and again. It holds the last read's result, time and error."""

    def __init__(self, name: str, device: str = "") -> None:
        self.name = name
        self.device = device
        self.busy = False
        self.duration = 0.0
        self.errors = 0
        self.error = ""
        self.asked_at = 0.0
        self._result: Result | None = None
        self._result_at: float | None = None

    def take(self) -> Result | None:
        """Returns the result of the last read, but only once."""
        if self.busy:
            return None
        result, self._result = self._result, None
        return result

    def take_errors(self) -> int:
        """Returns the count of failed reads, and resets it. A read under way may change it, so then it stays."""
        if self.busy:
            return 0
        errors, self.errors = self.errors, 0
        return errors

    @property
    def has_result(self) -> bool:
        return self._result is not None

    def is_stale(self, now: float) -> bool:
        return self.busy and now - self.asked_at > STALE_SECONDS

    def status(self, now: float) -> SourceStatus:
        stale = self.is_stale(now)
        age = max(0.0, now - (self._result_at or self.asked_at or now))
        error = "a read has not returned" if stale else self.error
        return SourceStatus(
            self.name,
            self.device,
            success=not error,
            stale=stale,
            duration=self.duration,
            age=age,
            errors=self.errors,
            error=error,
        )

    def run(self, read: Callable[[], Result]) -> None:
        began = time.monotonic()
        try:
            self._result = read()
            self._result_at, self.error = self.asked_at, ""
        except Exception as error:
            self.errors += 1
            if self.error != (message := str(error) or type(error).__name__):
                log.warning(
                    "reading %s %s: %s",
                    self.name,
                    self.device,
                    message,
                    exc_info=not isinstance(error, OSError),
                )
            self.error = message
        self.duration = time.monotonic() - began


class Workers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._work_arrived = threading.Condition(self._lock)
        self._work_done = threading.Condition(self._lock)
        self._queue: deque[tuple[Source[Any], Callable[[], Any]]] = deque()
        self._awaited: set[Source[Any]] = set()
        self._idle = 0
        self._closed = False
        self.threads = 0

    def start(self, source: Source[Result], read: Callable[[], Result], now: float) -> None:
        """Queues a read for the next `wait`, unless the source's last one is still under way or yet to be taken."""
        if source.busy or source.has_result:
            return
        source.busy, source.asked_at = True, now
        with self._lock:
            self._queue.append((source, read))
            self._awaited.add(source)

    def wait(self, timeout_seconds: float) -> None:
        """Runs what is queued. A read that takes longer goes on, and its result is taken later."""
        deadline = time.monotonic() + timeout_seconds
        with self._lock:
            queued = None
            while self._awaited and (left := deadline - time.monotonic()) > 0:
                # Quick reads only get in each other's way on several threads.
                if self._queue and (queued is None or queued - len(self._queue) < FEWEST_READS):
                    self._add_thread()
                queued = len(self._queue)
                self._work_done.wait(min(left, SLOW_SECONDS) if self._queue else left)
            self._awaited = {source for source, _ in self._queue}

    def run_unwatched(self) -> None:
        """Has one thread run what is queued, and does not wait for it."""
        with self._lock:
            self._add_thread()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._work_arrived.notify_all()

    def _add_thread(self) -> None:
        if self._idle:
            self._idle -= 1
            self._work_arrived.notify()
        elif self.threads < MOST_THREADS:
            try:
                threading.Thread(target=self._work, name="reader", daemon=True).start()
            except RuntimeError:  # The limit on tasks is reached, so the existing threads must do the read.
                return
            self.threads += 1

    def _work(self) -> None:
        with self._lock:
            while not self._closed:
                if self._queue:
                    self._run(*self._queue.popleft())
                elif self._idle < SPARE_THREADS:
                    self._idle += 1
                    self._work_arrived.wait()
                else:
                    break
            self.threads -= 1

    def _run(self, source: Source[Any], read: Callable[[], Any]) -> None:
        self._lock.release()
        try:
            source.run(read)
        finally:
            self._lock.acquire()
        source.busy = False
        self._awaited.discard(source)
        if not self._awaited:
            self._work_done.notify()
