"""What the records of every layer have in common."""

import msgspec

# Pairs of values are always (transmitted, received).
Pair = tuple[int, int]
MaybePair = tuple[int | None, int | None]
TX = 0
RX = 1
DIRECTIONS = ("transmitted", "received")


class Record(msgspec.Struct, frozen=True):
    """An immutable value, safe to hand from one thread to another and to send as JSON."""


def add(first: Pair, second: Pair) -> Pair:
    return first[TX] + second[TX], first[RX] + second[RX]


def subtract(first: Pair, second: Pair) -> Pair:
    return first[TX] - second[TX], first[RX] - second[RX]
