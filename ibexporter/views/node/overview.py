"""Turns a snapshot into the rows that the node's page and `top` show. They hold nothing that the metrics do not."""

import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from ibexporter.analysis.link import lane_use
from ibexporter.diagnoses.link_health import HARMLESS_PROBLEMS
from ibexporter.model.hardware import PortId, capacity
from ibexporter.model.records import RX, TX, Record
from ibexporter.model.snapshot import JobView, PortState, PortTraffic, Rates, Snapshot
from ibexporter.model.usage import Outsider
from ibexporter.views.node import notices
from ibexporter.views.node.notices import Notice

# These are the kernel's port states. The last, "active defer", is shown as active.
STATES = {0: "nop", 1: "down", 2: "init", 3: "armed", 4: "active", 5: "active"}


class PortRow(Record, frozen=True):
    name: str
    link_layer: str
    state: str
    link_rate: float | None  # as the kernel states it
    rates: Rates | None
    problems: tuple[str, ...]
    jobs: tuple[str, ...]  # that hold it, or use its IP interface
    capacity: float | None  # the data rate, which its use is a share of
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
    """Returns the job's rates over RDMA, and over TCP to its other nodes."""
    return _total(row.rates for row in job.rdma), _total(row.rates for row in job.tcp if row.peer == "job")


def _job_row(
    job: JobView, shown_labels: Collection[str], capacities: Mapping[PortId, float | None]
) -> JobRow:
    state = job.state
    private = state.private_labels(shown_labels)
    uses = [
        max(_total(row.rates for row in job.rdma if row.port == port)) / capacity
        for port in {r.port for r in job.rdma}
        if (capacity := capacities.get(port))
    ]
    rdma_rates, tcp_rates = job_rates(job)
    return JobRow(
        id=state.id,
        user=private.get("user", ""),
        name=private.get("name", ""),
        verdict=state.verdict.value,
        detail=state.causes[0].code if state.causes else state.unknown_reason,
        rdma_rates=rdma_rates,
        tcp_rates=tcp_rates,
        is_estimated=any(row.attribution == "estimated" and any(row.rates) for row in job.rdma),
        possible_rates=_total(row.rates for row in job.possible),
        use=max(uses, default=None),
        findings=state.findings,
        quiet_seconds=job.quiet_seconds,
    )


def _ended_row(job: JobView, shown_labels: Collection[str]) -> EndedRow:
    private = job.state.private_labels(shown_labels)
    return EndedRow(
        id=job.state.id,
        user=private.get("user", ""),
        name=private.get("name", ""),
        verdict=job.life.verdict.value,
        detail=job.life.causes[0].code if job.life.causes else "",
        findings=tuple(finding.code for finding, _ in job.past_findings),
        seconds=job.seconds,
        ended_at=job.state.first_seen + job.seconds,
        rdma_bytes=sum(row.bytes[TX] for row in job.rdma),
        tcp_bytes=sum(row.bytes[TX] for row in job.tcp if row.peer == "job"),
    )


class _JobsByPort:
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


def _port_row(port: PortState, traffic: PortTraffic, jobs: _JobsByPort) -> PortRow:
    over_ip = dict.fromkeys(job for netdev in port.info.netdevs for job in jobs.over_ip[netdev])
    protocol = "IPoIB" if port.info.is_infiniband else "TCP"
    users = [f"job {job}" for job in jobs.over_rdma[port.id]]
    users += [f"job {job} over {protocol}" for job in over_ip]
    if Outsider.KERNEL.value in traffic.unattributed:
        users.append("storage")
    return PortRow(
        name=str(port.id),
        link_layer=port.info.link_layer,
        state="unknown" if port.link.state is None else STATES.get(port.link.state, "unknown"),
        link_rate=port.link.rate,
        rates=traffic.rates,
        problems=(*port.problems, "saturated") if port.bytes_status == "saturated" else port.problems,
        jobs=tuple(dict.fromkeys((*jobs.holding[port.id], *over_ip))),
        capacity=capacity(port.link, port.info),
        is_sick=not set(port.problems).issubset(HARMLESS_PROBLEMS),
        users=tuple(users),
        lanes=_lane_shares(traffic),
    )


def _lane_shares(traffic: PortTraffic) -> tuple[tuple[str, float], ...]:
    """An idle port shows no lanes, because its shares would be those of traffic that is over."""
    total = sum(sum(row.bytes) for row in traffic.lanes)
    if not total or not any(traffic.rates or ()):
        return ()
    return tuple((f"{lane_use.NAMES[row.kind]} {row.lane}", sum(row.bytes) / total) for row in traffic.lanes)


def summarise(snapshot: Snapshot, shown_labels: Collection[str], age: float = 0) -> Overview:
    running = [job for job in snapshot.jobs if not job.state.ended]
    traffic, jobs = {port.id: port for port in snapshot.traffic}, _JobsByPort(running)
    ports = tuple(
        _port_row(port, traffic.get(port.id) or PortTraffic(port.id), jobs) for port in snapshot.ports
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
        node=snapshot.node or socket.gethostname(),
        time=snapshot.wall_time,
        simulated=snapshot.simulated,
        ports=ports,
        jobs=tuple(_job_row(job, shown_labels, capacities) for job in running),
        warnings=warnings,
        notices=notices.gather(snapshot),
        ended=tuple(_ended_row(job, shown_labels) for job in reversed(snapshot.jobs) if job.state.ended),
        age=round(age, 1),
    )
