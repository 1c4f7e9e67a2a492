"""Findings on the ports that a job uses."""

import math
from collections.abc import Collection, Iterator, Mapping

from ibexporter.analysis.job.ranks import RankActivity
from ibexporter.analysis.link.health import NOTICES, PROBLEMS, capacity
from ibexporter.analysis.link.loads import WINDOW_SECONDS, Load
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.diagnoses.findings import kinds
from ibexporter.diagnoses.findings.settings import card, like_ports, restriction
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, TX
from ibexporter.model.snapshot import Finding, PortState
from ibexporter.model.usage import Outsider, Owner

# Shares of a link's capacity.
NEARLY_FULL, IN_USE = 0.8, 0.02
# Storage traffic is a job's own if its file I/O is this share of it. Read-ahead and the page cache blur the rest.
OWN_STORAGE = 0.1
# Each loss makes the sender repeat all that was in flight, so one in this many packets already costs.
PACKETS_PER_RETRY = 10_000
# Healthy stacks outrun their receivers now and then, so it takes more of these.
PACKETS_PER_NOT_READY = 1000
# A job that moves less only keeps its connections alive.
LIGHT_BYTES_PER_SECOND = 10_000


def sick_link(facts: JobFacts, used: Collection[PortId]) -> Iterator[Finding]:
    problems = [
        f"{port.id}: {PROBLEMS[problem]}"
        for port in facts.ports
        for problem in port.problems
        if port.id in used and problem not in NOTICES
    ]
    if problems:
        yield kinds.SICK_LINK.found(" ".join(problems))


def retries(job_id: str, facts: JobFacts, loads: Mapping[PortId, Load]) -> Iterator[Finding]:
    """A light job suffers no less than a heavy one, since it often waits for each message."""
    for port, load, _ in _rated(facts, loads):
        # Packets are not counted on every port, and then their least number stands in.
        packets = max(load.packet_rate, sum(load.rates) / port.info.mtu)
        for kind, rate, what, packets_each in (
            (kinds.RETRANSMITTING, load.retry_rate, "retries", PACKETS_PER_RETRY),
            (kinds.SLOW_RECEIVER, load.not_ready_rate, "receiver-not-ready replies", PACKETS_PER_NOT_READY),
        ):
            if rate >= max(1, packets / packets_each) and sum(load.of(job_id)) >= LIGHT_BYTES_PER_SECOND:
                yield kind.found(
                    f"{port.id} counts {rate:,.0f} {what} a second, in about {packets:,.0f} packets."
                )


def under_load(job_id: str, ranks: int, facts: JobFacts, loads: Mapping[PortId, Load]) -> Iterator[Finding]:
    """Only where its own bytes show that it used the port."""
    rated = _rated(facts, loads)
    busy = [(port, load, room) for port, load, room in rated if max(load.of(job_id)) >= IN_USE * room]
    for port, load, room in busy:
        if "congestion" in port.problems and load.of(job_id)[TX] >= IN_USE * room:
            yield kinds.CONGESTED.found(f"{port.id}: {PROBLEMS['congestion']}")
        for other, _, shares in _neighbours(job_id, port, load, room):
            if other is not Outsider.KERNEL:
                yield kinds.NOISY_NEIGHBOUR.found(f"Job {other} takes {shares}.")
    for slot in {card(port) for port, _, _ in busy}:
        sharing = [entry for entry in busy if card(entry[0]) == slot]
        limit = pcie.bytes_per_second if (pcie := sharing[0][0].device.pcie) else math.inf
        carried = max(sum(load.rates[way] for _, load, _ in sharing) for way in (TX, RX))
        if len(sharing) > 1 and NEARLY_FULL * limit <= carried < NEARLY_FULL * sum(
            room for *_, room in sharing
        ):
            names = " and ".join(str(port.id) for port, _, _ in sharing)
            yield kinds.SHARED_SLOT.found(f"{names} together fill {carried / limit:.0%} of their PCIe link.")
    full = [port for port, load, room in busy if max(load.of(job_id)) >= NEARLY_FULL * room]
    if full and ranks > len(busy):
        storage = {p.id for p, load, _ in rated if Outsider.KERNEL in load.owners}
        quiet = [
            p
            for p, load, room in rated
            if max(load.rates) < IN_USE * room and _is_free_for(job_id, facts, p, load)
        ]
        # Where storage has ports to itself, they are another fabric.
        idle = [p for p in like_ports(full[0], quiet) if p.id not in storage or full[0].id in storage]
        if len(idle) >= len(busy):
            yield _idle_rails(facts, full[0], idle)


def is_crowded_by_storage(job_id: str, facts: JobFacts, loads: Mapping[PortId, Load]) -> bool:
    return bool(_storage_neighbours(job_id, facts, loads))


def noisy_storage(
    job_id: str, facts: JobFacts, loads: Mapping[PortId, Load], activity: RankActivity
) -> Iterator[Finding]:
    """Loads lag by a window, so the job's own checkpoint may have ended before its activity was first read."""
    for rate, shares in _storage_neighbours(job_id, facts, loads):
        if activity.seconds >= WINDOW_SECONDS and activity.io_bytes < OWN_STORAGE * rate * activity.seconds:
            yield kinds.NOISY_NEIGHBOUR.found(
                f"Storage takes {shares}. The job itself reads and writes little."
            )


def _rated(facts: JobFacts, loads: Mapping[PortId, Load]) -> list[tuple[PortState, Load, float]]:
    """The active ports, each with its load and its capacity."""
    return [
        (p, loads[p.id], room) for p in facts.active if p.id in loads and (room := capacity(p.link, p.info))
    ]


def _storage_neighbours(
    job_id: str, facts: JobFacts, loads: Mapping[PortId, Load]
) -> list[tuple[float, str]]:
    return [
        (rate, shares)
        for entry in _rated(facts, loads)
        for other, rate, shares in _neighbours(job_id, *entry)
        if other is Outsider.KERNEL
    ]


def _neighbours(job_id: str, port: PortState, load: Load, room: float) -> Iterator[tuple[Owner, float, str]]:
    """Whoever takes most of a nearly full port that the job needs, at what rate, and that in words."""
    for way in (TX, RX):
        own = load.of(job_id)[way]
        is_contested = load.rates[way] >= NEARLY_FULL * room and own >= IN_USE * room
        for other, rates in load.owners.items():
            if is_contested and other != job_id and rates[way] > load.rates[way] / 2:
                yield (
                    other,
                    rates[way],
                    f"{rates[way] / room:.0%} of {port.id}, and this job {own / room:.0%}",
                )


def _is_free_for(job_id: str, facts: JobFacts, port: PortState, load: Load) -> bool:
    """A container may be given only some adapters, and another job's rail is idle while that job computes."""
    visible = facts.runtime.device_files
    may_open = not visible or any(visible.get(file) for file in port.device.files)
    return may_open and load.owners.keys() <= {job_id, Outsider.KERNEL}


def _idle_rails(facts: JobFacts, full: PortState, idle: list[PortState]) -> Finding:
    evidence = f"It fills {full.id}, and leaves {', '.join(str(port.id) for port in idle)} idle."
    variable, allowed = restriction(facts)
    if any(port not in allowed for port in idle):
        # The setting may also keep the ranks off a port that they must not use, such as that for storage.
        is_safe_to_clear = all(port in allowed or port in idle for port in facts.active)
        return kinds.IDLE_RAILS.found(
            f"{evidence} The ranks have {facts.show(variable)}.",
            clear(variable)(facts) if is_safe_to_clear else (),
        )
    # They may lead to another network.
    return kinds.IDLE_RAILS.found(evidence, confirm=f"ib_write_bw -d {idle[0].id.device}, between two nodes")
