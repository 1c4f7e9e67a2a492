"""The last few minutes of rates, so that the node's page has plots as soon as it opens."""

from array import array
from collections import deque
from typing import NamedTuple

from ibexporter.model.records import Record
from ibexporter.model.snapshot import JobView, Rates, Snapshot

KEPT_SAMPLES = 300


class _Sample(NamedTuple):
    number: int
    time: float
    names: tuple[tuple[str, object], ...]
    rates: "array[float]"  # two for each name


class Plots(Record, frozen=True):
    """Each series has two rows, with null for a gap: a port's sent and received, or a job's RDMA and TCP."""

    last: int  # ask for what is after this
    times: list[float]
    series: dict[str, tuple[list[int | None], list[int | None]]]


def job_rates(job: JobView) -> Rates:
    """Over RDMA, and over TCP to its other nodes: each in its busier direction."""
    rdma, tcp = (
        [row.rates for row in rows] for rows in (job.rdma, [row for row in job.tcp if row.peer == "job"])
    )
    return max(map(sum, zip(*rdma, strict=True)), default=0), max(map(sum, zip(*tcp, strict=True)), default=0)


class Trace:
    """Written by the sampler's thread and read by the event loop."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque([_Sample(0, 0, (), array("f"))], maxlen=KEPT_SAMPLES)

    def add(self, snapshot: Snapshot) -> None:
        rates: dict[tuple[str, object], Rates] = {
            ("port", port.id): port.rates for port in snapshot.traffic if port.rates
        }
        rates |= {("job", job.state.id): job_rates(job) for job in snapshot.jobs if not job.state.ended}
        names, last = tuple(rates), self._samples[-1]
        values = array("f", [rate for pair in rates.values() for rate in pair])
        self._samples.append(
            _Sample(last.number + 1, snapshot.wall_time, last.names if names == last.names else names, values)
        )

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
        return Plots(
            kept[-1].number, times, {f"{kind} {name}": rows for (kind, name), rows in series.items()}
        )
