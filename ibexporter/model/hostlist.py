"""Node lists such as `gpu[01-16,20],login1`. They are never expanded, so no size is dangerous."""

import re
from collections.abc import Iterable
from math import prod

_TERM = re.compile(r"(?:[^,\s\[\]]|\[[0-9,-]*\])+")
_PART = re.compile(r"\[([0-9,-]*)\]|([^\[]+)")
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")
# Matching takes exponential time in the number of brackets in one name, and a job writes its own list.
MOST_DIMENSIONS = 4
# DNS allows no longer name.
LONGEST_NAME_CHARACTERS = 253

# Each range has its first and last number, and the width that numbers are padded to.
Ranges = list[tuple[int, int, int]]


def _ranges(text: str) -> Ranges:
    matches = filter(None, map(_RANGE.fullmatch, text.split(",")))
    return [(int(match[1]), int(match[2] or match[1]), len(match[1])) for match in matches]


def _matches(name: str, parts: list[str | Ranges]) -> bool:
    if not parts:
        return not name
    first, rest = parts[0], parts[1:]
    if isinstance(first, str):
        return name.startswith(first) and _matches(name[len(first) :], rest)
    digits = len(name) - len(name.lstrip("0123456789"))
    # Unless a digit or another range follows, the number takes every digit there is.
    may_stop_early = rest and (not isinstance(rest[0], str) or rest[0][0].isdigit())
    for length in range(1 if may_stop_early else max(digits, 1), min(digits, 10) + 1):
        number = int(name[:length])
        shortest = len(str(number))
        in_range = any(low <= number <= high and length == max(width, shortest) for low, high, width in first)
        if in_range and _matches(name[length:], rest):
            return True
    return False


class HostList:
    def __init__(self, texts: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._patterns: list[list[str | Ranges]] = []
        for term in dict.fromkeys(_TERM.findall(",".join(texts).lower())):
            if "[" not in term:
                self._names.add(term.partition(".")[0])
            elif term.count("[") <= MOST_DIMENSIONS:
                parts = _PART.findall(term.partition(".")[0])
                self._patterns.append([literal or _ranges(ranges) for ranges, literal in parts])

    def __bool__(self) -> bool:
        return bool(self._names or self._patterns)

    def __contains__(self, name: str) -> bool:
        """Whether a host name without its domain is in the list."""
        return name in self._names or any(
            _matches(name[:LONGEST_NAME_CHARACTERS], parts) for parts in self._patterns
        )

    @property
    def size(self) -> int:
        def span(part: str | Ranges) -> int:
            return 1 if isinstance(part, str) else sum(max(0, high - low + 1) for low, high, _ in part)

        return len(self._names) + sum(prod(map(span, parts)) for parts in self._patterns)
