"""The node at a glance, for its page and for `top`. It holds nothing that the metrics do not."""

import socket
from collections.abc import Collection, Iterable

from ibexporter.model.records import RX, TX, Record
from ibexporter.model.snapshot import JobView, Rates, Snapshot

STATES = {0: "nop", 1: "down", 2: "init", 3: "armed", 4: "active", 5: "active"}


class PortRow(Record, frozen=True):
    name: str
    link_layer: str
    state: str
    link_rate: float | None
    rates: Rates | None
    problems: tuple[str, ...]
    jobs: tuple[str, ...]


class JobRow(Record, frozen=True):
    id: str
    user: str
    name: str
    verdict: str
    detail: str  # the main cause, or why the verdict is unknown
    rdma_rates: Rates
    tcp_rates: Rates  # to the job's other nodes
    is_estimated: bool


class Overview(Record, frozen=True):
    node: str
    time: float
    simulated: bool
    ports: tuple[PortRow, ...]
    jobs: tuple[JobRow, ...]
    warnings: tuple[str, ...]


def _total(rates: Iterable[Rates]) -> Rates:
    listed = list(rates)
    return sum(rate[TX] for rate in listed), sum(rate[RX] for rate in listed)


def _job_row(job: JobView, shown_labels: Collection[str]) -> JobRow:
    state = job.state
    private = state.private_labels(shown_labels)
    return JobRow(
        state.id,
        private.get("user", ""),
        private.get("name", ""),
        state.verdict.value,
        state.causes[0].code if state.causes else state.unknown_reason,
        _total(row.rates for row in job.rdma),
        _total(row.rates for row in job.tcp if row.peer == "job"),
        any(row.attribution == "estimated" and any(row.rates) for row in job.rdma),
    )


def summarise(snapshot: Snapshot, shown_labels: Collection[str]) -> Overview:
    running = [job for job in snapshot.jobs if not job.state.ended]
    rates = {traffic.id: traffic.rates for traffic in snapshot.traffic}
    ports = tuple(
        PortRow(
            str(port.id),
            port.info.link_layer,
            STATES.get(-1 if port.link.state is None else port.link.state, "unknown"),
            port.link.rate,
            rates.get(port.id),
            port.problems + (("saturated",) if port.bytes_status == "saturated" else ()),
            tuple(job.state.id for job in running if port.id in job.state.ports),
        )
        for port in snapshot.ports
    )
    warnings = (
        *(f"{name} has gone." for name in snapshot.lost_devices),
        *(
            f"Cannot read {source.device or source.name}."
            for source in snapshot.sources
            if not source.success
        ),
        *(f"{name} runs processes, but none of its jobs is recognised." for name in snapshot.unrecognised),
    )
    jobs = tuple(_job_row(job, shown_labels) for job in running)
    return Overview(socket.gethostname(), snapshot.wall_time, snapshot.simulated, ports, jobs, warnings)
