"""Turns each port's running counts into its recent load."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ibexporter.model.hardware import PortId
from ibexporter.model.port_load import WINDOW_SECONDS, Load
from ibexporter.model.records import Pair, subtract
from ibexporter.model.snapshot import Rates
from ibexporter.model.usage import Owner


class Count(NamedTuple):
    """This holds what one port has counted so far."""

    bytes: Pair
    owners: Mapping[Owner, Pair]
    retry_rate: float
    not_ready_rate: float
    packets: float  # both ways, when they were last read


class Loads:
    def __init__(self) -> None:
        self._counts: deque[tuple[float, Mapping[PortId, Count]]] = deque()

    def update(self, now: float, counts: Mapping[PortId, Count]) -> dict[PortId, Load]:
        """Returns nothing until a whole window has been seen."""
        self._counts.append((now, counts))
        while len(self._counts) > 1 and now - self._counts[1][0] >= WINDOW_SECONDS:
            self._counts.popleft()
        then, earlier = self._counts[0]
        if now - then < WINDOW_SECONDS:
            return {}

        def rates(later: Pair, before: Pair) -> Rates:
            sent, received = subtract(later, before)
            return max(0, sent) / (now - then), max(0, received) / (now - then)

        return {
            port: Load(
                rates(count.bytes, before.bytes),
                {who: rates(amount, before.owners.get(who, (0, 0))) for who, amount in count.owners.items()},
                count.retry_rate,
                count.not_ready_rate,
                # A counter that has only now been read has no earlier value.
                max(0, count.packets - before.packets) / (now - then) if before.packets else 0,
            )
            for port, count in counts.items()
            if (before := earlier.get(port))
        }
