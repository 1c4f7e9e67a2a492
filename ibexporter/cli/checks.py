"""Runs the checks of `doctor` that read the caller's own files, libraries, limits and environment."""

import contextlib
import ctypes
import os
import resource
import shlex
import shutil
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from ibexporter.diagnoses import causes, node_checks
from ibexporter.diagnoses.causes import host, openmpi
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.node_checks import NO_DAEMON, Check
from ibexporter.diagnoses.requests import check_requests
from ibexporter.kernel import stack_files
from ibexporter.kernel.files import decode, read_link, read_text
from ibexporter.kernel.processes import parse_environment
from ibexporter.model import profile
from ibexporter.model.hardware import Device
from ibexporter.model.snapshot import Snapshot
from ibexporter.model.workload import Runtime, SettingsFile
from ibexporter.views.node.answers import NodeReport

DAT_FILES = ("/etc/dat.conf", "/etc/rdma/dat.conf")
UNIT_FILES = tuple(f"{top}/systemd/system/ibexporter.service" for top in ("/etc", "/lib", "/usr/lib"))
# No program is running yet, so the settings are judged as if it might use anything.
ANY_STACK = (profile.OPEN_MPI, profile.INTEL_MPI, profile.MVAPICH, profile.NCCL, profile.MOONCAKE)
ANY_LIBRARY = tuple(
    f"/{name}.so"
    for name in ["libucp", "libfabric", "libpsm2", "libdat2", "libnccl-net", "mca_btl_openib", "libcuda"]
)


def _adapters(snapshot: Snapshot) -> list[Device]:
    """Leaves out NVSwitch management devices, and a guest's functions that its host may replace at any time."""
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
        yield Check("fail", "providers", node_checks.NO_LIBIBVERBS.summary, node_checks.NO_LIBIBVERBS.fix)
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
    # Ports that are down, and the limit above, have checks of their own.
    findings = [
        f for f in causes.foresee(facts) if f.code not in (host.no_active_port.code, host.low_memlock.code)
    ]
    if not findings and (inferred := openmpi.openmpi_prefers_tcp.apply(facts)):
        findings.append(inferred)
    _, request_faults = check_requests(facts)
    findings += request_faults
    for finding in findings:
        # The job may well bring another MPI than the node's own.
        is_advice = (
            finding.inferred or finding.code == "variable_ignored" or "(from /etc/openmpi" in finding.evidence
        )
        yield node_checks.from_finding("warn" if is_advice else "fail", "settings", finding)
    if not findings:
        yield Check("ok", "settings", "Nothing in this environment, or in the stacks' files, forces TCP.")
    yield from node_checks.speed(facts, snapshot.devices)


def _own_files(variables: Mapping[str, str], snapshot: Snapshot) -> tuple[SettingsFile, ...]:
    """Reads the settings files of NCCL, and of the Open MPI and UCX on the PATH.

    Where `--path.sysfs` is a copy from another node, this node's files under /etc are left out.
    """
    libraries = ["/usr/lib/libnccl.so"]
    for program, library in (("ompi_info", "libopen-pal.so"), ("ucx_info", "libucp.so")):
        found = os.path.realpath(
            shutil.which(program, path=variables.get("PATH")) or f"/nowhere/bin/{program}"
        )
        # UCX is often installed without ucx_info. Without ompi_info there is no Open MPI, and so no such file.
        prefix = "/usr" if found == "/nowhere/bin/ucx_info" else os.path.dirname(os.path.dirname(found))
        libraries.append(f"{prefix}/lib/{library}")
    is_live = any(device.is_live for device in snapshot.devices)
    files = stack_files.candidates(libraries, variables, read_link("/proc/self/cwd"))
    own = (file for file in files if is_live or not file.path.startswith("/etc/"))
    return tuple(filter(None, (stack_files.read(file, stack_files.as_caller()) for file in own)))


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
        fix = node_checks.DAT_CONF_UNUSABLE.fix
        yield Check(
            "fail" if is_fatal else "warn", "dat.conf", f"{path} names absent or down ports in {shown}.", fix
        )
    elif entries:
        yield Check("ok", "dat.conf", f"Every entry of {path} names an active port.")


def exporter(report: NodeReport | None) -> Iterator[Check]:
    """Reports the gaps in the daemon's data, virtual lanes among them. None of it keeps a job off RDMA."""
    if not report:
        check = Check("warn", "exporter", NO_DAEMON.summary)
        if any(map(os.path.exists, UNIT_FILES)):
            check = replace(check, fix=NO_DAEMON.fix, commands=NO_DAEMON.commands)
        yield check
        return
    yield from node_checks.daemon(report.sources, report.unknown_reasons, report.unrecognised)
    yield from node_checks.lanes(report.ports)
