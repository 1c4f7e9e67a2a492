"""How busy each port has lately been, and with whose bytes."""

from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ibexporter.model.hardware import PortId
from ibexporter.model.records import Pair, subtract
from ibexporter.model.snapshot import Rates
from ibexporter.model.usage import Owner, Usage

# Bytes get their owners late and in instalments, so a shorter time would mislead.
WINDOW_SECONDS = 30


class Count(NamedTuple):
    """One port's, so far."""

    bytes: Pair
    owners: Mapping[Owner, Pair]
    retry_rate: float
    not_ready_rate: float
    packets: float  # both ways, when they were last read


class Load(NamedTuple):
    rates: Rates
    owners: Mapping[Owner, Rates]
    retry_rate: float
    not_ready_rate: float
    packet_rate: float

    def of(self, owner: Owner) -> Rates:
        return self.owners.get(owner, (0, 0))


class FabricUse(NamedTuple):
    loads: Mapping[PortId, Load]
    usages: Mapping[str, Usage]  # by device
    jobs: int  # on the node

    @property
    def has_storage(self) -> bool:
        return any(usage.modules for usage in self.usages.values())

    def queue_pairs(self, pids: Collection[int]) -> Counter[int]:
        """How many these processes had in each state, when they were last listed."""
        states: Counter[int] = Counter()
        for usage in self.usages.values():
            for pid, state, number in usage.states:
                if pid in pids:
                    states[state] += number
        return states


class Loads:
    def __init__(self) -> None:
        self._counts: deque[tuple[float, Mapping[PortId, Count]]] = deque()

    def update(self, now: float, counts: Mapping[PortId, Count]) -> dict[PortId, Load]:
        """Nothing until a whole window has been seen."""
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
