"""Learns each owner's mean packet size from how the port's bytes rise and fall with its packets.

Past intervals go in, and an estimate of each owner's bytes comes out. The method is weighted least squares,
with one unknown size for each owner's send queues and one for its receive queues. It gives an estimate only
for an owner whose packets vary differently enough from the others'.
"""

import math
import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ibexporter.analysis.rdma.bounds import Evidence, Packet
from ibexporter.model.usage import Owner

# More intervals would fit steady traffic better, but would follow a change of packet size more slowly.
MOST_INTERVALS = 90
# The fit's cost grows with the cube of the number of owners, so beyond this number it is not tried.
MOST_OWNERS = 20
# Only busy intervals are kept, so after a pause their age must also be limited: packet sizes may have changed.
FORGET_SECONDS = 300
# The scatter can be estimated only from intervals beyond the number of unknowns.
SPARE_INTERVALS = 4
# However quickly they are read, counters and sequence numbers are out of step by about this part of an interval.
LEAST_NOISE_SHARE = 0.01
# The mix of owners must vary this many times as much as that noise, or the fit would explain the noise.
LEAST_CONTRAST_RATIO = 3
# Two standard errors cover about 95 % of normally distributed outcomes.
STANDARD_ERRORS = 2
# This share is added to the diagonal, to keep the equations solvable when an owner's two queues move as one.
RIDGE_SHARE = 1e-9

Vector = Sequence[float]


class Estimate(NamedTuple):
    bytes: float
    error: float


class Rhythms:
    def __init__(self) -> None:
        self._intervals: deque[Evidence] = deque(maxlen=MOST_INTERVALS)

    def add(self, evidence: Evidence) -> None:
        if not evidence.unmeasured and any(evidence.bytes):
            self._intervals.append(evidence)

    def estimate(self, evidence: Evidence, packet: Packet, direction: int) -> dict[Owner, Estimate]:
        """Returns the bytes in `evidence` of each owner for which the fit is determined."""
        past = [interval for interval in self._intervals if interval.end > evidence.end - FORGET_SECONDS]
        owners = sorted({owner for interval in past for owner in interval.movers}, key=str)
        spare, carried = len(past) - 2 * len(owners), evidence.bytes[direction]
        if (
            spare < SPARE_INTERVALS
            or len(owners) > MOST_OWNERS
            or not carried
            or not evidence.movers <= set(owners)
        ):
            return {}

        def queues(of: Evidence, only: Collection[Owner], unit: float) -> Vector:
            return [
                n / unit if owner in only else 0 for owner in owners for n in of.numbered.get(owner, (0, 0))
            ]

        # Each interval is divided by its noise. The skew is a limit, which is about three times its scatter.
        noises = [LEAST_NOISE_SHARE * i.bytes[direction] + (1 + i.skew / 3) * packet.full for i in past]
        rows = [queues(interval, owners, noise) for interval, noise in zip(past, noises, strict=True)]
        targets = [interval.bytes[direction] / noise for interval, noise in zip(past, noises, strict=True)]
        columns = list(zip(*rows, strict=True))
        solve = _solver(columns)
        sizes = solve([_dot(column, targets) for column in columns])
        scatter = (
            sum((target - _dot(row, sizes)) ** 2 for row, target in zip(rows, targets, strict=True)) / spare
        )
        # If the sizes predict more than the port carried, any one owner's packets may have shrunk by that.
        excess = max(0, _dot(queues(evidence, owners, 1), sizes) - carried)

        estimates = {}
        for owner in evidence.movers:
            own = queues(evidence, [owner], 1)
            variance = max(0, _dot(own, solve(own)))
            blur = len(past) * variance / carried**2  # This is the square of noise over contrast.
            if blur * LEAST_CONTRAST_RATIO**2 < 1:
                # Noise in the packet counts also biases the fit, by an amount that more intervals do not shrink.
                error = STANDARD_ERRORS * math.sqrt(scatter * variance) + scatter * blur * carried + excess
                estimates[owner] = Estimate(_dot(own, sizes), error)
        return estimates


def _dot(first: Vector, second: Vector) -> float:
    return float(sum(map(operator.mul, first, second)))


def _solver(columns: Sequence[Vector]) -> Callable[[Vector], Vector]:
    """Returns a function that solves the normal equations for a right-hand side, by Cholesky's method."""
    lower: list[list[float]] = []
    for column in columns:
        row: list[float] = []
        for other, earlier in zip(columns, lower, strict=False):
            row.append((_dot(column, other) - _dot(row, earlier)) / earlier[-1])
        square = _dot(column, column)
        row.append(math.sqrt(max(square - _dot(row, row), 0) + RIDGE_SHARE * square) or 1e-12)
        lower.append(row)

    def solve(right: Vector) -> Vector:
        solution: list[float] = []
        for row, value in zip(lower, right, strict=True):
            solution.append((value - _dot(row, solution)) / row[-1])
        for at in reversed(range(len(lower))):
            solution[at] /= lower[at][-1]
            for before in range(at):
                solution[before] -= lower[at][before] * solution[at]
        return solution

    return solve
