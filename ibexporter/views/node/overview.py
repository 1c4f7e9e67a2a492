"""The node at a glance, for its page and for `top`. It holds nothing that the metrics do not."""

import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ibexporter.analysis.link import health, lane_use
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, TX, Record
from ibexporter.model.snapshot import JobView, PortState, PortTraffic, Rates, Snapshot
from ibexporter.model.usage import Outsider
from ibexporter.views.node import notices
from ibexporter.views.node.notices import Notice

STATES = {0: "nop", 1: "down", 2: "init", 3: "armed", 4: "active", 5: "active"}


class PortRow(Record, frozen=True):
    name: str
    link_layer: str
    state: str
    link_rate: float | None
    rates: Rates | None
    problems: tuple[str, ...]
    jobs: tuple[str, ...]  # that hold it, or use its IP interface
    capacity: float | None
    is_sick: bool
    users: tuple[str, ...]  # whoever has moved bytes on it, in words
    lanes: tuple[tuple[str, float], ...]  # each with its share of the bytes


class JobRow(Record, frozen=True):
    id: str
    user: str
    name: str
    verdict: str
    detail: str  # the main cause, or why the verdict is unknown
    rdma_rates: Rates
    tcp_rates: Rates  # to the job's other nodes
    is_estimated: bool
    possible_rates: Rates
    use: float | None  # of its busiest link
    findings: tuple[str, ...]
    quiet_seconds: float | None


class EndedRow(Record, frozen=True):
    id: str
    user: str
    name: str
    verdict: str  # of its whole life
    detail: str
    findings: tuple[str, ...]
    seconds: float
    ended_at: float
    rdma_bytes: int  # sent
    tcp_bytes: int


class Overview(Record, frozen=True):
    node: str
    time: float
    simulated: bool
    ports: tuple[PortRow, ...]
    jobs: tuple[JobRow, ...]
    warnings: tuple[str, ...]
    notices: tuple[Notice, ...]
    ended: tuple[EndedRow, ...]  # the latest first
    age: float = 0  # of the sample, in seconds


def _total(rates: Iterable[Rates]) -> Rates:
    listed = list(rates)
    return sum(rate[TX] for rate in listed), sum(rate[RX] for rate in listed)


def job_rates(job: JobView) -> tuple[Rates, Rates]:
    """Over RDMA, and over TCP to its other nodes."""
    return _total(row.rates for row in job.rdma), _total(row.rates for row in job.tcp if row.peer == "job")


def _job_row(
    job: JobView, shown_labels: Collection[str], capacities: Mapping[PortId, float | None]
) -> JobRow:
    state = job.state
    private = state.private_labels(shown_labels)
    uses = [
        max(_total(row.rates for row in job.rdma if row.port == port)) / room
        for port in {r.port for r in job.rdma}
        if (room := capacities.get(port))
    ]
    return JobRow(
        state.id,
        private.get("user", ""),
        private.get("name", ""),
        state.verdict.value,
        state.causes[0].code if state.causes else state.unknown_reason,
        *job_rates(job),
        any(row.attribution == "estimated" and any(row.rates) for row in job.rdma),
        _total(row.rates for row in job.possible),
        max(uses, default=None),
        state.findings,
        job.quiet_seconds,
    )


def _ended_row(job: JobView, shown_labels: Collection[str]) -> EndedRow:
    private = job.state.private_labels(shown_labels)
    return EndedRow(
        job.state.id,
        private.get("user", ""),
        private.get("name", ""),
        job.life.verdict.value,
        "".join(cause.code for cause in job.life.causes[:1]),
        tuple(finding.code for finding, _ in job.past_findings),
        job.seconds,
        job.state.first_seen + job.seconds,
        sum(row.bytes[TX] for row in job.rdma),
        sum(row.bytes[TX] for row in job.tcp if row.peer == "job"),
    )


class _Users:
    """The IDs of the jobs on each port and interface."""

    def __init__(self, jobs: Sequence[JobView]) -> None:
        self.holding: dict[PortId, list[str]] = defaultdict(list)
        self.over_rdma: dict[PortId, list[str]] = defaultdict(list)
        self.over_ip: dict[str, list[str]] = defaultdict(list)
        for job in jobs:
            for port in job.state.ports:
                self.holding[port].append(job.state.id)
            for port in {row.port for row in (*job.rdma, *job.possible)}:
                self.over_rdma[port].append(job.state.id)
            for row in job.tcp:
                self.over_ip[row.interface].append(job.state.id)


def _port_row(port: PortState, traffic: PortTraffic, users: _Users) -> PortRow:
    holders, over_rdma = users.holding[port.id], users.over_rdma[port.id]
    over_ip = dict.fromkeys(job for netdev in port.info.netdevs for job in users.over_ip[netdev])
    way = "IPoIB" if port.info.is_infiniband else "TCP"
    has_storage = Outsider.KERNEL.value in traffic.unattributed
    total = sum(sum(row.bytes) for row in traffic.lanes) if any(traffic.rates or ()) else 0
    return PortRow(
        str(port.id),
        port.info.link_layer,
        STATES.get(-1 if port.link.state is None else port.link.state, "unknown"),
        port.link.rate,
        traffic.rates,
        port.problems + (("saturated",) if port.bytes_status == "saturated" else ()),
        tuple(dict.fromkeys((*holders, *over_ip))),
        health.capacity(port.link, port.info),
        not set(port.problems).issubset(health.NOTICES),
        (
            *(f"job {job}" for job in over_rdma),
            *(f"job {job} over {way}" for job in over_ip),
            *["storage"] * has_storage,
        ),
        tuple(
            (f"{lane_use.NAMES[row.kind]} {row.lane}", sum(row.bytes) / total)
            for row in traffic.lanes
            if total
        ),
    )


def summarise(snapshot: Snapshot, shown_labels: Collection[str], age: float = 0) -> Overview:
    running = [job for job in snapshot.jobs if not job.state.ended]
    traffic, users = {port.id: port for port in snapshot.traffic}, _Users(running)
    ports = tuple(
        _port_row(port, traffic.get(port.id) or PortTraffic(port.id), users) for port in snapshot.ports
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
    capacities = {port.id: row.capacity for port, row in zip(snapshot.ports, ports, strict=True)}
    return Overview(
        snapshot.node or socket.gethostname(),
        snapshot.wall_time,
        snapshot.simulated,
        ports,
        tuple(_job_row(job, shown_labels, capacities) for job in running),
        warnings,
        notices.gather(snapshot),
        tuple(_ended_row(job, shown_labels) for job in reversed(snapshot.jobs) if job.state.ended),
        round(age, 1),
    )
