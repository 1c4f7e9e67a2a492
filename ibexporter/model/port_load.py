"""Records how busy each port has lately been, and with whose bytes."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ibexporter.model.hardware import PortId
from ibexporter.model.snapshot import Rates
from ibexporter.model.usage import Owner, Usage

# A load is a mean over this time. Bytes get their owners late and in parts, so a shorter time would mislead.
WINDOW_SECONDS = 30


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
        """Counts the queue pairs that these processes had in each state, when they were last listed."""
        states: Counter[int] = Counter()
        for usage in self.usages.values():
            for pid, state, number in usage.states:
                if pid in pids:
                    states[state] += number
        return states
