"""The checks behind `doctor`."""

import contextlib
import ctypes
import os
import re
import resource
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec.structs import replace

from ibexporter.analysis.job import profile
from ibexporter.analysis.link import health
from ibexporter.diagnoses import causes
from ibexporter.diagnoses.causes import host, openmpi
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.diagnoses.findings import settings
from ibexporter.diagnoses.findings.kinds import IDLE_RAILS
from ibexporter.diagnoses.requests import check_requests
from ibexporter.kernel import stack_files
from ibexporter.kernel.files import decode, read_link, read_text
from ibexporter.kernel.processes import parse_environment
from ibexporter.model.counters import HARMLESS_WHEN_FULL, Counter
from ibexporter.model.hardware import Device
from ibexporter.model.records import Record
from ibexporter.model.snapshot import UNKNOWN_REASONS, Finding, PortState, Snapshot
from ibexporter.model.workload import Runtime, SettingsFile
from ibexporter.views.node.answers import NodeReport

Status = Literal["ok", "warn", "fail"]

DAT_FILES = ("/etc/dat.conf", "/etc/rdma/dat.conf")
UNIT_FILES = tuple(f"{top}/systemd/system/ibexporter.service" for top in ("/etc", "/lib", "/usr/lib"))
# No program is running yet, so the settings are judged as if it might use anything.
ANY_STACK = (profile.OPEN_MPI, profile.INTEL_MPI, profile.MVAPICH, profile.NCCL, profile.MOONCAKE)
ANY_LIBRARY = tuple(
    f"/{name}.so"
    for name in ["libucp", "libfabric", "libpsm2", "libdat2", "libnccl-net", "mca_btl_openib", "libcuda"]
)
# The others are warnings. A busy fabric is congested at times, and a split cable has fewer lanes.
PROBLEM_STATUS: dict[str, Status] = {
    "down": "fail",
    "no_subnet_manager": "fail",
    "congestion": "ok",
    "below_supported": "ok",
}

# A job can be `unknown` for these on a healthy node, and nothing can be granted that would help.
ORDINARY_REASONS = ("traffic_unattributable", "no_rank")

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


def _from_finding(status: Status, topic: str, finding: Finding) -> Check:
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
            yield Check("fail", "ports", f"{source.device} does not answer.", "See the kernel log.")
    if not snapshot.ports:
        yield Check(
            "fail", "ports", "No RDMA adapter is visible.", "Load its driver; in a container, mount /sys."
        )
    elif not any(port.link.active for port in snapshot.ports):
        yield Check("fail", "ports", "No port is active.", "Check the cables and the subnet manager.")
    history = {port.id: port.problems for port in watched}
    counters = {owner.id: owner.values for owner in snapshot.counters}
    for port in snapshot.ports:
        problems = dict.fromkeys(port.problems + history.get(port.id, ()))
        for problem in problems:
            yield Check(
                PROBLEM_STATUS.get(problem, "warn"), "ports", f"{port.id}: {health.PROBLEMS[problem]}"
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
        yield Check("warn", "errors", f"{port.id} has counted {errors}.", health.FIXES["errors"])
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
        fix = "Give its interface an IP address; in a pod, attach the secondary network."
        yield Check("warn", "gids", f"{port.id} has no RoCE GID with an IP address.", fix)


def _adapters(snapshot: Snapshot) -> list[Device]:
    return [device for device in snapshot.devices if not device.is_management and not device.has_failover]


def device_files(snapshot: Snapshot) -> Iterator[Check]:
    for device in _adapters(snapshot):
        paths = [f"/dev/infiniband/{name}" for name in device.files if name.startswith("uverbs")]
        if not paths:
            yield Check("fail", "devices", f"{device.name} has no verbs device.", host.no_device_files.fix)
        elif not os.path.exists(paths[0]):
            yield Check(
                "fail", "devices", f"{paths[0]} ({device.name}) is missing.", host.no_device_in_container.fix
            )
        elif not os.access(paths[0], os.R_OK | os.W_OK):
            yield Check(
                "fail",
                "devices",
                f"{paths[0]} ({device.name}) may not be opened.",
                host.device_not_accessible.fix,
            )
        else:
            yield Check("ok", "devices", f"{paths[0]} ({device.name}) can be opened.")


def providers(snapshot: Snapshot) -> Iterator[Check]:
    """Asks libibverbs itself, as a job would."""
    try:
        verbs = ctypes.CDLL("libibverbs.so.1")
    except OSError:
        yield Check(
            "fail", "providers", "libibverbs is not installed.", "Install rdma-core with its providers."
        )
        return
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    listed = verbs.ibv_get_device_list(ctypes.byref(count))
    usable = {decode(verbs.ibv_get_device_name(ctypes.c_void_p(listed[n]))) for n in range(count.value)}
    if missing := [device.name for device in _adapters(snapshot) if device.name not in usable]:
        yield Check(
            "fail", "providers", f"libibverbs cannot use {', '.join(missing)}.", host.no_verbs_provider.fix
        )
    else:
        yield Check("ok", "providers", "libibverbs has a provider for every adapter.")


def environment(snapshot: Snapshot, variables: Mapping[bytes, bytes]) -> Iterator[Check]:
    limit, ceiling = (None if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_MEMLOCK))
    exported = parse_environment(b"\0".join(name + b"=" + value for name, value in variables.items()))
    files = _own_files({decode(name): decode(value) for name, value in variables.items()}, snapshot)
    runtime = Runtime(exported, ANY_LIBRARY, memlock=limit, memlock_ceiling=ceiling, files=files)
    facts = JobFacts(ANY_STACK, runtime, snapshot.ports, holds_device=True)
    if memlock := host.low_memlock.apply(facts):
        message = f"Only {(limit or 0) >> 10} KiB of memory may be locked."
        yield Check("fail", "memlock", message, memlock.fix, memlock.commands)
    else:
        yield Check("ok", "memlock", "Enough memory may be locked.")
    findings = [
        f for f in causes.foresee(facts) if f.code not in (host.no_active_port.code, host.low_memlock.code)
    ]
    findings += filter(None, [openmpi.openmpi_prefers_tcp.apply(facts)] * (not findings))
    findings += check_requests(facts)[1]
    for finding in findings:
        # The job may well bring another MPI than the node's own.
        is_advice = (
            finding.inferred or finding.code == "variable_ignored" or "(from /etc/openmpi" in finding.evidence
        )
        yield _from_finding("warn" if is_advice else "fail", "settings", finding)
    if not findings:
        yield Check("ok", "settings", "Nothing in this environment, or in the stacks' files, forces TCP.")
    yield from _speed(facts, snapshot.devices)


def _own_files(variables: Mapping[str, str], snapshot: Snapshot) -> tuple[SettingsFile, ...]:
    """Of the Open MPI and UCX on the PATH. The node's own do not go with a captured tree."""
    libraries = ["/usr/lib/libnccl.so"]
    for program, library in (("ompi_info", "libopen-pal.so"), ("ucx_info", "libucp.so")):
        found = os.path.realpath(
            shutil.which(program, path=variables.get("PATH")) or f"/nowhere/bin/{program}"
        )
        prefix = "/usr" if found == "/nowhere/bin/ucx_info" else os.path.dirname(os.path.dirname(found))
        libraries.append(f"{prefix}/lib/{library}")
    is_live = any(device.is_live for device in snapshot.devices)
    files = stack_files.candidates(libraries, variables, read_link("/proc/self/cwd"))
    own = (file for file in files if is_live or not file.path.startswith("/etc/"))
    return tuple(filter(None, (stack_files.read(file, stack_files.as_caller()) for file in own)))


def _speed(facts: JobFacts, devices: Sequence[Device]) -> Iterator[Check]:
    for finding in settings.from_settings(facts):
        yield _from_finding("warn", "speed", finding)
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


def dat_conf(snapshot: Snapshot, variables: Mapping[str, str]) -> Iterator[Check]:
    """DAPL takes the first entry that opens, or the one that I_MPI_DAPL_PROVIDER names."""
    fabrics = variables.get("I_MPI_FABRICS", "") + variables.get("I_MPI_FABRICS_LIST", "")
    if not (variables.get("DAT_OVERRIDE") or variables.get("I_MPI_DAPL_PROVIDER") or "dapl" in fabrics):
        return  # the packaged file lists every adapter there is, and harms nobody who does not use DAPL
    path = variables.get("DAT_OVERRIDE") or next(filter(os.path.exists, DAT_FILES), "")
    active = [port for port in snapshot.ports if port.link.active]
    usable = {tuple(port.id) for port in active} | {
        (netdev, "0") for port in active for netdev in port.info.netdevs
    }
    entries = {}
    for line in read_text(path, limit=1 << 20).splitlines() if path else ():
        with contextlib.suppress(ValueError):
            fields = shlex.split(line, comments=True)
            if len(fields) >= 7:
                entries[fields[0]] = tuple(fields[6].split())
    unusable = [name for name, port in entries.items() if port not in usable]
    if unusable:
        is_fatal = len(unusable) == len(entries) or variables.get("I_MPI_DAPL_PROVIDER") in unusable
        shown = ", ".join(unusable[:6]) + (f" and {len(unusable) - 6} more" if len(unusable) > 6 else "")
        fix = "Remove them, or set I_MPI_DAPL_PROVIDER to an entry whose port is active."
        yield Check(
            "fail" if is_fatal else "warn", "dat.conf", f"{path} names absent or down ports in {shown}.", fix
        )
    elif entries:
        yield Check("ok", "dat.conf", f"Every entry of {path} names an active port.")


def exporter(report: NodeReport | None) -> Iterator[Check]:
    """What the daemon cannot see. None of it keeps a job off RDMA."""
    if not report:
        check = Check("warn", "exporter", "No daemon is running here.")
        if any(map(os.path.exists, UNIT_FILES)):
            check = replace(check, fix="To start it:", commands=("systemctl start ibexporter",))
        yield check
        return
    blind = [
        *(Check("warn", "exporter", f"It cannot read {s.device or s.name}: {s.error}.") for s in report.sources
          if not s.success and s.error not in UNKNOWN_REASONS),
        *(Check("warn", "exporter", f"It cannot judge a job: {reason}.", UNKNOWN_REASONS[reason])
          for reason in report.unknown_reasons if reason not in ORDINARY_REASONS),
        *(Check("warn", "exporter", f"It recognises no {name} job, though some run.", "Set jobs.cgroup_patterns.")
          for name in report.unrecognised),
    ]  # fmt: skip
    yield from blind or [Check("ok", "exporter", "The daemon is running, and can read all it needs.")]
    for port in report.ports:
        if fix := LANE_OBSTACLES.get(port.lanes_status):
            # Lanes are optional, so only a helper that was set up and has failed is a fault.
            status: Status = "warn" if port.lanes_status == "helper_unreachable" else "ok"
            yield Check(status, "exporter", f"It has no lanes for {port.id}.", fix)
