"""Spreads what is settled in one piece over time, so that rates stay smooth.

Amounts go in with a deadline, and come out in even parts until that deadline.
"""

from functools import reduce
from typing import NamedTuple

from ibexporter.model.records import RX, TX, Pair, add, subtract

# These are the kinds of account. Possible bytes and packets are no part of the sum of a port's bytes.
EXCLUSIVE = "exclusive"
ESTIMATED = "estimated"
POSSIBLE = "possible"
PACKETS = "packets"
UNATTRIBUTED = "unattributed"


class Account(NamedTuple):
    kind: str
    name: str  # This is a job's ID, or the reason why the bytes are unattributed.


Amounts = dict[Account, Pair]


class SmoothedCounters:
    def __init__(self) -> None:
        self._due: list[tuple[float, Amounts]] = []  # Each entry is a deadline, and what is left to release.

    def __bool__(self) -> bool:
        return bool(self._due)

    @property
    def bytes(self) -> Pair:
        waiting = (
            amount for _, due in self._due for to, amount in due.items() if to.kind not in (POSSIBLE, PACKETS)
        )
        return reduce(add, waiting, (0, 0))

    def add(self, amounts: Amounts, by: float) -> None:
        self._due.append((by, amounts))

    def take(self, start: float, end: float) -> list[tuple[Account, Pair]]:
        """Removes and returns the part of each amount that falls between these times."""
        taken = []
        # Readings come a little early or late, so a deadline within half an interval counts as reached.
        last = end + (end - start) / 2
        for by, amounts in self._due:
            for account, left in amounts.items():
                amount = left if by <= last else scaled(left, (end - start) / (by - start))
                amounts[account] = subtract(left, amount)
                if any(amount):
                    taken.append((account, amount))
        self._due = [(by, amounts) for by, amounts in self._due if by > last]
        return taken


def scaled(amount: Pair, part: float) -> Pair:
    return int(amount[TX] * part), int(amount[RX] * part)
