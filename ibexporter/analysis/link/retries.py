"""Turns the advances of a port's counters into how often it sends packets again, and why."""

from collections.abc import Mapping

from ibexporter.model import counters
from ibexporter.model.counters import Counter
from ibexporter.model.records import Record


class Retries(Record, frozen=True):
    """Each is a number of events a second."""

    losses: float = 0
    not_ready: float = 0  # These are replies from a receiver that had no buffer posted.
    total: float = 0  # This counts retries for any reason.


def measure(advances: Mapping[Counter, float], seconds: float) -> Retries:
    losses, not_ready, resent = (
        sum(step for counter, step in advances.items() if counter.name in names) / seconds
        for names in (counters.LOSSES, counters.NOT_READY, counters.RESENT)
    )
    total = losses + not_ready + resent
    # A receiver that is not ready also has packets sent again, so those show loss only when there is none.
    return Retries(losses if not_ready else total, not_ready, total)
