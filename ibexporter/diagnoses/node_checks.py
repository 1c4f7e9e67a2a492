"""Words what `doctor` and the node's page can say beyond the other diagnoses, and holds the checks that read nothing.

A snapshot goes in, and `Check` records come out. The checks that must read the caller's files are in cli/checks.py.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal

from ibexporter.diagnoses import causes
from ibexporter.diagnoses.entry import OPERATOR, Diagnosis
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.diagnoses.findings import settings
from ibexporter.diagnoses.findings.ports import IDLE_RAILS
from ibexporter.diagnoses.link_health import PROBLEMS
from ibexporter.diagnoses.unknown_reasons import ORDINARY_REASONS, REASONS
from ibexporter.model.counters import HARMLESS_WHEN_FULL, Counter
from ibexporter.model.hardware import Device
from ibexporter.model.readings import SourceStatus
from ibexporter.model.records import Record
from ibexporter.model.snapshot import Finding, PortState, Snapshot

Status = Literal["ok", "warn", "fail"]

NOT_ANSWERING = Diagnosis(
    "not_answering",
    "The adapter does not answer.",
    "See the kernel log.",
    OPERATOR,
    severity="bad",
)
NO_ADAPTER = Diagnosis(
    "no_adapter",
    "It shows no RDMA adapter, so its jobs can only use TCP.",
    "If it has one, find it with lspci, and load its driver, such as mlx5_ib. In a container, mount /sys.",
    OPERATOR,
    severity="note",
)
ADAPTER_LOST = Diagnosis(
    "adapter_lost",
    "The adapter was here, and has gone.",
    "Drain the node. See the kernel log, and journalctl -u ibexporter.",
    OPERATOR,
    severity="bad",
)
PORTS_INACTIVE = Diagnosis(
    "ports_inactive",
    "No port is active.",
    "Check the cables and the subnet manager.",
    OPERATOR,
    severity="bad",
)
SATURATED = Diagnosis(
    "saturated",
    "Its byte counter is stuck at its ceiling, so its traffic is unknown.",
    "Clear it with perfquery -R.",
    OPERATOR,
)
NO_IP_GID = Diagnosis(
    "no_ip_gid",
    "A RoCE port has no GID with an IP address.",
    "Give its interface an IP address; in a pod, attach the secondary network.",
    OPERATOR,
)
NO_LIBIBVERBS = Diagnosis(
    "no_libibverbs",
    "libibverbs is not installed.",
    "Install rdma-core with its providers.",
    OPERATOR,
    severity="bad",
)
DAT_CONF_UNUSABLE = Diagnosis(
    "dat_conf_unusable",
    "dat.conf names ports that are absent or down.",
    "Remove them, or set I_MPI_DAPL_PROVIDER to an entry whose port is active.",
    OPERATOR,
)
NO_DAEMON = Diagnosis(
    "no_daemon",
    "No daemon is running here.",
    "To start it:",
    OPERATOR,
    commands=("systemctl start ibexporter",),
)
UNREADABLE = Diagnosis(
    "unreadable",
    "The exporter cannot read it, so what is shown of it is missing or old.",
    "See the kernel log, and journalctl -u ibexporter.",
    OPERATOR,
)
UNRECOGNISED = Diagnosis(
    "unrecognised",
    "It runs processes, but none of its jobs is recognised.",
    "Set jobs.cgroup_patterns in the configuration.",
    OPERATOR,
)
MIXED = Diagnosis(
    "mixed",
    "It has heavy TCP to its other nodes, beside RDMA.",
    "See whether one part of the job, such as its data loader or a second library, is on TCP.",
)
ENTRIES = (
    NOT_ANSWERING,
    NO_ADAPTER,
    ADAPTER_LOST,
    PORTS_INACTIVE,
    SATURATED,
    NO_IP_GID,
    NO_LIBIBVERBS,
    DAT_CONF_UNUSABLE,
    NO_DAEMON,
    UNREADABLE,
    UNRECOGNISED,
    MIXED,
)

# The others are warnings. A busy fabric is congested at times, and a split cable has fewer lanes.
PROBLEM_STATUS: dict[str, Status] = {
    "down": "fail",
    "no_subnet_manager": "fail",
    "congestion": "ok",
    "below_supported": "ok",
}

LANE_OBSTACLES = {
    "no_umad_module": "Load the module: modprobe ib_umad.",
    "no_permission": "Root may not open /dev/infiniband/umad*, or the daemon runs without ibexporter-umad.socket.",
    "helper_unreachable": "See systemctl status ibexporter-umad.socket ibexporter-umad.service.",
    "no_libibumad": "Install libibumad.",
    "unanswered": "The port does not answer management datagrams; the fabric may protect them with a key.",
}


class Check(Record, frozen=True):
    status: Status
    topic: str
    message: str
    fix: str = ""
    commands: tuple[str, ...] = ()


def from_finding(status: Status, topic: str, finding: Finding) -> Check:
    return Check(
        status,
        topic,
        finding.evidence.replace("The ranks have", "This shell has"),
        finding.fix,
        causes.one_block(finding.commands),
    )


def ports(snapshot: Snapshot, watched: Sequence[PortState]) -> Iterator[Check]:
    """`watched` are the daemon's ports: it knows their history."""
    for source in snapshot.sources:
        if source.device and source.device not in [device.name for device in snapshot.devices]:
            yield Check("fail", "ports", f"{source.device} does not answer.", NOT_ANSWERING.fix)
    if not snapshot.ports:
        yield Check("fail", "ports", "No RDMA adapter is visible.", NO_ADAPTER.fix)
    elif not any(port.link.active for port in snapshot.ports):
        yield Check("fail", "ports", PORTS_INACTIVE.summary, PORTS_INACTIVE.fix)
    history = {port.id: port.problems for port in watched}
    counters = {owner.id: owner.values for owner in snapshot.counters}
    for port in snapshot.ports:
        problems = dict.fromkeys(port.problems + history.get(port.id, ()))
        for problem in problems:
            yield Check(
                PROBLEM_STATUS.get(problem, "warn"), "ports", f"{port.id}: {PROBLEMS[problem].summary}"
            )
        if port.link.active:
            speed = f" at {port.link.rate / 125e6:g} Gb/s" if port.link.rate else ""
            manager = f", subnet manager at LID {port.info.manager_lid}" if port.info.manager_lid else ""
            yield Check("ok", "ports", f"{port.id} is active{speed} ({port.info.link_layer}){manager}.")
            yield from _roce_address(port, snapshot.ports)
        elif not problems:
            yield Check("ok", "ports", f"{port.id} is not in use.")
        yield from _error_counts(port, counters.get(port.id, {}), "errors" in problems)


def _error_counts(port: PortState, values: Mapping[Counter, float], are_rising: bool) -> Iterator[Check]:
    """Every link gathers a few errors over the months, so only those that the daemon sees rising matter."""
    errors = ", ".join(
        f"{c.name} {value:.0f}" for c, value in values.items() if value and c.quantity.is_error
    )
    if errors and are_rising:
        yield Check("warn", "errors", f"{port.id} has counted {errors}.", PROBLEMS["errors"].fix)
    elif errors:
        yield Check("ok", "errors", f"{port.id} has counted {errors} since its counters were cleared.")
    if stuck := [name for name in port.saturated if not re.fullmatch(HARMLESS_WHEN_FULL, name)]:
        message = f"{port.id}: {', '.join(stuck)} can count no higher."
        # Without a device and a port, perfquery would clear the first port's. It cannot reach a RoCE port.
        fix = f"perfquery -R -C {port.id.device} -P {port.id.number} clears all of that port's counters."
        yield Check("warn", "errors", message, fix if port.info.is_infiniband else "")


def _lacks_address(port: PortState) -> bool:
    return port.info.link_layer == "Ethernet" and not port.device.is_iwarp and not port.info.has_ip_gid


def _roce_address(port: PortState, ports: Sequence[PortState]) -> Iterator[Check]:
    """Many Ethernet ports are not meant for RoCE: a bond's members, or those whose virtual functions go to pods."""
    device = port.device
    if not _lacks_address(port) or device.has_failover:
        return
    addresses = {other.device.pci_address for other in ports}
    parents = {other.device.physical_function for other in ports} & addresses - {""}
    if device.pci_address in parents or device.physical_function in parents:
        return
    active = [other for other in ports if other.link.active]
    alike = [
        other
        for other in active
        if (other.device.board_id, other.info.link_layer, other.link.rate)
        == (device.board_id, port.info.link_layer, port.link.rate)
    ]
    is_odd_one = sum(map(_lacks_address, alike)) < len(alike) / 2
    if is_odd_one or all(map(_lacks_address, active)):
        yield Check("warn", "gids", f"{port.id} has no RoCE GID with an IP address.", NO_IP_GID.fix)


def speed(facts: JobFacts, devices: Sequence[Device]) -> Iterator[Check]:
    for finding in settings.from_settings(facts):
        yield from_finding("warn", "speed", finding)
    variable, left = settings.restriction(facts)
    if len(left) != 1:
        return
    # Ports of another model are likely to be for storage, and virtual functions share their port's bandwidth.
    others = [
        port
        for port in settings.like_ports(left[0], facts.active)
        if port.device.board_id == left[0].device.board_id and not port.device.is_transient
    ]
    if len(others) > 1:
        message = f"{facts.show(variable)} leaves {len(others)} like ports idle."
        # With no setting the stack may take any port, also one for storage or for the NVSwitches.
        are_all_rails = len(others) + 1 == len(facts.active) and not any(d.is_management for d in devices)
        commands = clear(variable)(facts) if are_all_rails else ()
        yield Check("warn", "speed", message, IDLE_RAILS.fix, tuple(commands))


def daemon(
    sources: Sequence[SourceStatus], unknown_reasons: Sequence[str], unrecognised: Collection[str]
) -> list[Check]:
    """Says what the daemon cannot see."""
    blind = []
    for source in sources:
        if not source.success and source.error not in REASONS:
            blind.append(
                Check("warn", "exporter", f"It cannot read {source.device or source.name}: {source.error}.")
            )
    for reason in unknown_reasons:
        if reason not in ORDINARY_REASONS:
            blind.append(
                Check(
                    "warn", "exporter", f"It cannot judge a job: {reason}.", REASONS[reason].summary_and_fix
                )
            )
    for name in unrecognised:
        blind.append(
            Check("warn", "exporter", f"It recognises no {name} job, though some run.", UNRECOGNISED.fix)
        )
    return blind or [Check("ok", "exporter", "The daemon is running, and can read all it needs.")]


def lanes(watched: Sequence[PortState]) -> Iterator[Check]:
    for port in watched:
        if fix := LANE_OBSTACLES.get(port.lanes_status):
            # Lanes are optional, so only a helper that was set up and has failed is a fault.
            status: Status = "warn" if port.lanes_status == "helper_unreachable" else "ok"
            yield Check(status, "exporter", f"It has no lanes for {port.id}.", fix)
