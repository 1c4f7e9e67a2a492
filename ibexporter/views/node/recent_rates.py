"""Keeps the ports' and jobs' rates from recent snapshots, so that the node's page has plots as soon as it opens."""

from array import array
from collections import deque
from typing import NamedTuple

from ibexporter.model.records import Record
from ibexporter.model.snapshot import Rates, Snapshot
from ibexporter.views.node.overview import job_rates

# This is five minutes while someone watches. More would cost memory on every node.
KEPT_SAMPLES = 300


class _Sample(NamedTuple):
    number: int
    time: float
    span: float
    names: tuple[tuple[str, object], ...]
    rates: "array[float]"  # two for each name


class Plots(Record, frozen=True):
    """Each series has two rows, with null for a gap: a port's sent and received, or a job's RDMA and TCP."""

    last: int  # ask for what is after this
    times: list[float]
    spans: list[float]  # the longest that each sample should have followed the one before
    series: dict[str, tuple[list[int | None], list[int | None]]]


class RecentRates:
    """The sampler's thread adds to it, and the event loop reads it."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque([_Sample(0, 0, 0, (), array("f"))], maxlen=KEPT_SAMPLES)
        self._pause = 0.0

    def add(self, snapshot: Snapshot, pause: float) -> None:
        """The next snapshot is due within `pause` seconds."""
        rates: dict[tuple[str, object], Rates] = {
            ("port", port.id): port.rates for port in snapshot.traffic if port.rates
        }
        for job in snapshot.jobs:
            if not job.state.ended:
                rdma, tcp = job_rates(job)
                rates["job", job.state.id] = max(rdma), max(tcp)
        names, last = tuple(rates), self._samples[-1]
        values = array("f", [rate for pair in rates.values() for rate in pair])
        names = last.names if names == last.names else names  # Samples share one tuple, to save memory.
        self._samples.append(_Sample(last.number + 1, snapshot.wall_time, self._pause, names, values))
        self._pause = pause

    def after(self, number: int) -> Plots:
        kept = list(self._samples)
        # A number from the future is of a daemon that has since been restarted.
        samples = [sample for sample in kept if sample.number > (number if number <= kept[-1].number else 0)]
        series: dict[tuple[str, object], tuple[list[int | None], list[int | None]]] = {}
        for at, sample in enumerate(samples):
            for position, name in enumerate(sample.names):
                if name not in series:
                    series[name] = [None] * len(samples), [None] * len(samples)
                first, second = series[name]
                first[at], second[at] = int(sample.rates[2 * position]), int(sample.rates[2 * position + 1])
        times = [round(sample.time, 1) for sample in samples]
        named = {f"{kind} {name}": rows for (kind, name), rows in series.items()}
        return Plots(kept[-1].number, times, [sample.span for sample in samples], named)
