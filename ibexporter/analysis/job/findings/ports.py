"""Findings on the ports that a job uses."""

import math
from collections.abc import Collection, Iterator, Mapping

from ibexporter.analysis.job.causes.case import Case, clear
from ibexporter.analysis.job.findings import kinds
from ibexporter.analysis.job.findings.loads import Load
from ibexporter.analysis.job.findings.settings import card, like_ports, restriction
from ibexporter.analysis.link.health import NOTICES, PROBLEMS, capacity
from ibexporter.model.hardware import PortId
from ibexporter.model.records import RX, TX
from ibexporter.model.snapshot import Finding, PortState
from ibexporter.model.usage import Outsider

# Shares of a link's capacity.
NEARLY_FULL, IN_USE = 0.8, 0.02
# Each loss makes the sender repeat all that was in flight, so one in this many packets already costs.
PACKETS_PER_RETRY = 10_000


def sick_link(case: Case, used: Collection[PortId]) -> Iterator[Finding]:
    problems = [
        f"{port.id}: {PROBLEMS[problem]}"
        for port in case.ports
        for problem in port.problems
        if port.id in used and problem not in NOTICES
    ]
    if problems:
        yield kinds.SICK_LINK.found(" ".join(problems))


def under_load(job_id: str, ranks: int, case: Case, loads: Mapping[PortId, Load]) -> Iterator[Finding]:
    """Only where its own bytes show that it used the port."""
    rated = [
        (p, loads[p.id], room) for p in case.active if p.id in loads and (room := capacity(p.link, p.info))
    ]
    busy = [(port, load, room) for port, load, room in rated if max(load.of(job_id)) >= IN_USE * room]
    for port, load, room in busy:
        if "congestion" in port.problems:
            yield kinds.CONGESTED.found(f"{port.id}: {PROBLEMS['congestion']}")
        packets = sum(load.rates) / port.info.mtu
        if load.retry_rate >= max(1, packets / PACKETS_PER_RETRY):
            evidence = (
                f"{port.id} counts {load.retry_rate:,.0f} retries a second, in about {packets:,.0f} packets."
            )
            yield kinds.RETRANSMITTING.found(evidence)
        yield from _neighbours(job_id, port, load, room)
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
        quiet = [p for p, load, room in rated if max(load.rates) < IN_USE * room]
        # Where storage has ports to itself, they are another fabric.
        idle = [p for p in like_ports(full[0], quiet) if p.id not in storage or full[0].id in storage]
        if len(idle) >= len(busy):
            yield _idle_rails(case, full[0], idle)


def _neighbours(job_id: str, port: PortState, load: Load, room: float) -> Iterator[Finding]:
    for way in (TX, RX):
        is_contested = load.rates[way] >= NEARLY_FULL * room and load.of(job_id)[way] >= IN_USE * room
        for other, rates in load.owners.items():
            if is_contested and other != job_id and rates[way] > load.rates[way] / 2:
                who = "Storage" if other is Outsider.KERNEL else f"Job {other}"
                shares = (
                    f"{rates[way] / room:.0%} of {port.id}, and this job {load.of(job_id)[way] / room:.0%}"
                )
                yield kinds.NOISY_NEIGHBOUR.found(f"{who} takes {shares}.")


def _idle_rails(case: Case, full: PortState, idle: list[PortState]) -> Finding:
    evidence = f"It fills {full.id}, and leaves {', '.join(str(port.id) for port in idle)} idle."
    variable, allowed = restriction(case)
    if any(port not in allowed for port in idle):
        return kinds.IDLE_RAILS.found(
            f"{evidence} The ranks have {case.show(variable)}.", clear(variable)(case)
        )
    # They may lead to another network.
    return kinds.IDLE_RAILS.found(evidence, confirm=f"ib_write_bw -d {idle[0].id.device}, between two nodes")
