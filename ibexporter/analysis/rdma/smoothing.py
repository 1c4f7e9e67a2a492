"""Spreads what is settled in one piece over time, so that rates stay smooth."""

from functools import reduce
from typing import NamedTuple

from ibexporter.model.records import Pair, add, subtract

EXCLUSIVE, ESTIMATED, POSSIBLE, PACKETS = "exclusive", "estimated", "possible", "packets"
UNATTRIBUTED = "unattributed"


class Account(NamedTuple):
    kind: str
    name: str  # a job's ID, or the reason why bytes are unattributed


Amounts = dict[Account, Pair]


class SmoothedCounters:
    def __init__(self) -> None:
        self._due: list[tuple[float, Amounts]] = []  # by when each is to be paid in full

    def __bool__(self) -> bool:
        return bool(self._due)

    @property
    def bytes(self) -> Pair:
        owed = (
            amount for _, due in self._due for to, amount in due.items() if to.kind not in (POSSIBLE, PACKETS)
        )
        return reduce(add, owed, (0, 0))

    def add(self, amounts: Amounts, by: float) -> None:
        self._due.append((by, amounts))

    def take(self, start: float, end: float) -> list[tuple[Account, Pair]]:
        """What falls due between these times."""
        taken, last = [], end + (end - start) / 2  # readings come a little early or late
        for by, amounts in self._due:
            part = 1 if by <= last else (end - start) / (by - start)
            for account, (sent, received) in amounts.items():
                amount = (sent, received) if by <= last else (int(sent * part), int(received * part))
                amounts[account] = subtract((sent, received), amount)
                if any(amount):
                    taken.append((account, amount))
        self._due = [(by, amounts) for by, amounts in self._due if by > last]
        return taken
