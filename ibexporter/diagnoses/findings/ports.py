"""Findings on the ports that a job uses. Each rule stands below its entry."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ibexporter.diagnoses.entry import OPERATOR, Diagnosis
from ibexporter.diagnoses.facts import JobFacts, JobOnFabric, clear
from ibexporter.diagnoses.findings.settings import card, like_ports, restriction
from ibexporter.diagnoses.link_health import HARMLESS_PROBLEMS, PROBLEMS
from ibexporter.model.hardware import capacity
from ibexporter.model.port_load import Load
from ibexporter.model.records import RX, TX
from ibexporter.model.snapshot import Finding, PortState
from ibexporter.model.usage import Outsider, Owner

# Traffic comes in bursts, so a link that is this full on average often has no room left.
NEARLY_FULL_SHARE = 0.8
# A job that takes less of a link does not depend on its bandwidth.
IN_USE_SHARE = 0.02
# Storage traffic is a job's own if its file I/O is this share of it. Read-ahead and the page cache blur the rest.
OWN_STORAGE_SHARE = 0.1
# Each loss makes the sender repeat all that was in flight, so one in this many packets already costs.
PACKETS_PER_RETRY = 10_000
# Healthy stacks outrun their receivers now and then, so it takes more of these.
PACKETS_PER_NOT_READY = 1000
# A job that moves less only keeps its connections alive.
LIGHT_BYTES_PER_SECOND = 10_000


class _RatedPort(NamedTuple):
    port: PortState
    load: Load
    capacity: float  # This is in bytes a second.


SICK_LINK = Diagnosis(
    "sick_link",
    "A link that the job uses is down, slow, flapping or has errors.",
    "Drain the node, and check the cable, the switch port and the adapter's slot.",
    OPERATOR,
    condition="A port on which it has moved data has a [problem](metrics.md#problem-of-ib_port_problem).",
)


def sick_link(job: JobOnFabric) -> Iterator[Finding]:
    problems = [
        f"{port.id}: {PROBLEMS[problem].summary}"
        for port in job.facts.ports
        for problem in port.problems
        if port.id in job.used_ports and problem not in HARMLESS_PROBLEMS
    ]
    if problems:
        yield SICK_LINK.found(" ".join(problems))


IDLE_RAILS = Diagnosis(
    "idle_rails",
    "The job fills a port, while like ports that it could use are idle.",
    "Let the ranks use every port of the compute fabric, or give each rank its nearest.",
    condition="It has more ranks than busy ports, takes 80 % of one, and as many like ports that it may open are idle "
    "and no other job's. It is inferred unless a setting leaves them out.",
)


def idle_rails(job: JobOnFabric) -> Iterator[Finding]:
    rated, busy = _rated_ports(job), _busy_ports(job)
    full = [port for port, load, rate in busy if max(load.of(job.id)) >= NEARLY_FULL_SHARE * rate]
    if not full or job.ranks <= len(busy):
        return
    storage = {port.id for port, load, _ in rated if Outsider.KERNEL in load.owners}
    quiet = [
        port
        for port, load, rate in rated
        if max(load.rates) < IN_USE_SHARE * rate and _is_free_for(job.id, job.facts, port, load)
    ]
    # Where storage has ports to itself, they are another fabric.
    idle = [port for port in like_ports(full[0], quiet) if port.id not in storage or full[0].id in storage]
    if len(idle) >= len(busy):
        yield _idle_rails(job.facts, full[0], idle)


SHARED_SLOT = Diagnosis(
    "shared_slot",
    "The job's ports are on one card, whose PCIe slot is full before they are.",
    "Cable one port of each card, and have jobs use those.",
    OPERATOR,
    condition="Its ports on one card together carry 80 % of what the slot can.",
)


def shared_slot(job: JobOnFabric) -> Iterator[Finding]:
    busy = _busy_ports(job)
    for slot in {card(each.port) for each in busy}:
        sharing = [each for each in busy if card(each.port) == slot]
        pcie = sharing[0].port.device.pcie
        slot_rate = pcie.bytes_per_second if pcie else math.inf
        links_rate = sum(each.capacity for each in sharing)
        carried = max(sum(each.load.rates[way] for each in sharing) for way in (TX, RX))
        if len(sharing) > 1 and NEARLY_FULL_SHARE * slot_rate <= carried < NEARLY_FULL_SHARE * links_rate:
            names = " and ".join(str(each.port.id) for each in sharing)
            yield SHARED_SLOT.found(f"{names} together fill {carried / slot_rate:.0%} of their PCIe link.")


NOISY_NEIGHBOUR = Diagnosis(
    "noisy_neighbour",
    "Another job, or storage, takes most of a nearly full port that the job needs.",
    "Give such jobs ports or nodes of their own, or a service level with a share of the link.",
    OPERATOR,
    condition="The port is 80 % full, and over half of that is one other owner's. Two jobs whose bytes cannot be told "
    "apart get no such finding. Storage counts only if the node has another job, and this one's own file I/O "
    "is under a tenth of it.",
)


def noisy_neighbour(job: JobOnFabric) -> Iterator[Finding]:
    for rated in _busy_ports(job):
        for other, _, shares in _neighbours(job.id, rated):
            if other is not Outsider.KERNEL:
                yield NOISY_NEIGHBOUR.found(f"Job {other} takes {shares}.")
    for rate, shares in crowding_storage(job):
        if job.file_bytes_per_second is not None and job.file_bytes_per_second < OWN_STORAGE_SHARE * rate:
            yield NOISY_NEIGHBOUR.found(f"Storage takes {shares}. The job itself reads and writes little.")


def crowding_storage(job: JobOnFabric) -> list[tuple[float, str]]:
    """Returns storage's rate wherever it crowds the job. On a node with one job, all storage traffic is that job's."""
    if job.fabric.jobs < 2:
        return []
    return [
        (rate, shares)
        for rated in _rated_ports(job)
        for other, rate, shares in _neighbours(job.id, rated)
        if other is Outsider.KERNEL
    ]


CONGESTED = Diagnosis(
    "congested",
    "The fabric holds back a port that the job is sending on.",
    "Look for an oversubscribed uplink or a slow receiver. Many ranks sending to one can cause it too.",
    OPERATOR,
    condition="The job sends at least 2 % of the rate of a port that has the problem `congestion`.",
)


def congested(job: JobOnFabric) -> Iterator[Finding]:
    for port, load, rate in _rated_ports(job):
        if "congestion" in port.problems and load.of(job.id)[TX] >= IN_USE_SHARE * rate:
            yield CONGESTED.found(f"{port.id}: {PROBLEMS['congestion'].summary}")


RETRANSMITTING = Diagnosis(
    "retransmitting",
    "Packets are lost and sent again on a port that the job uses.",
    "On RoCE, check that PFC and ECN cover the job's traffic class. Otherwise look for a bad link on the "
    "path.",
    OPERATOR,
    condition="The job moves at least 10 kB/s on a port with a lost packet each second, and in every 10,000. Retries "
    "for a receiver that is not ready do not count. The counters are the port's, so a much heavier neighbour "
    "can hide a job's losses.",
)


def retransmitting(job: JobOnFabric) -> Iterator[Finding]:
    for port, load, _ in _rated_ports(job):
        if evidence := _too_often(job, port, load.retry_rate, "retries", PACKETS_PER_RETRY):
            yield RETRANSMITTING.found(evidence)


SLOW_RECEIVER = Diagnosis(
    "slow_receiver",
    "Packets are sent again because their receiver has no buffer ready. The fabric loses none of them.",
    "Look for a rank on another node that falls behind: it may share its core, or have many ranks sending to "
    "it.",
    condition="The job moves at least 10 kB/s on a port with a receiver-not-ready reply each second, and in every 1,000"
    " packets. Those replies may be for another user of the port.",
)


def slow_receiver(job: JobOnFabric) -> Iterator[Finding]:
    for port, load, _ in _rated_ports(job):
        what = "receiver-not-ready replies"
        if evidence := _too_often(job, port, load.not_ready_rate, what, PACKETS_PER_NOT_READY):
            yield SLOW_RECEIVER.found(evidence)


def _too_often(job: JobOnFabric, port: PortState, rate: float, what: str, packets_each: int) -> str:
    """Returns the evidence, if any. A light job suffers no less than a heavy one, since it waits for each message."""
    load = job.fabric.loads[port.id]
    # Packets are not counted on every port, and then their least number stands in.
    packets = max(load.packet_rate, sum(load.rates) / port.info.mtu)
    if rate >= max(1, packets / packets_each) and sum(load.of(job.id)) >= LIGHT_BYTES_PER_SECOND:
        return f"{port.id} counts {rate:,.0f} {what} a second, in about {packets:,.0f} packets."
    return ""


def _rated_ports(job: JobOnFabric) -> list[_RatedPort]:
    """Returns the active ports whose load and capacity are known."""
    loads = job.fabric.loads
    return [
        _RatedPort(port, loads[port.id], rate)
        for port in job.facts.active
        if port.id in loads and (rate := capacity(port.link, port.info))
    ]


def _busy_ports(job: JobOnFabric) -> list[_RatedPort]:
    """Returns those on which the job's own bytes show that it needs bandwidth."""
    return [each for each in _rated_ports(job) if max(each.load.of(job.id)) >= IN_USE_SHARE * each.capacity]


def _neighbours(job_id: str, rated: _RatedPort) -> Iterator[tuple[Owner, float, str]]:
    """Yields whoever takes most of a nearly full port that the job needs, at what rate, and that in words."""
    port, load, port_rate = rated
    for way in (TX, RX):
        own = load.of(job_id)[way]
        is_contested = load.rates[way] >= NEARLY_FULL_SHARE * port_rate and own >= IN_USE_SHARE * port_rate
        for other, rates in load.owners.items():
            if is_contested and other != job_id and rates[way] > load.rates[way] / 2:
                yield (
                    other,
                    rates[way],
                    f"{rates[way] / port_rate:.0%} of {port.id}, and this job {own / port_rate:.0%}",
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
        return IDLE_RAILS.found(
            f"{evidence} The ranks have {facts.show(variable)}.",
            clear(variable)(facts) if is_safe_to_clear else (),
        )
    # They may lead to another network.
    return IDLE_RAILS.found(evidence, confirm=f"ib_write_bw -d {idle[0].id.device}, between two nodes")
