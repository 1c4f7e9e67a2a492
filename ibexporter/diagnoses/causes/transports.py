"""Causes in the layers under MPI: UCX, libfabric and PSM3."""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.causes.openmpi import choose_a_path
from ibexporter.diagnoses.entry import OPERATOR
from ibexporter.diagnoses.facts import Commands, JobFacts, clear, selects
from ibexporter.model.profile import ucx_allows
from ibexporter.model.snapshot import PortState

# The names by which UCX_TLS can choose each transport.
VERBS_TRANSPORTS = (("rc", "rc_v", "rc_verbs"), ("ud", "ud_v", "ud_verbs"))
OWN_TRANSPORTS = {
    "mlx5": (("rc", "rc_x", "rc_mlx5"), ("ud", "ud_x", "ud_mlx5"), ("dc", "dc_x", "dc_mlx5")),
    "efa": (("srd",),),
}
# libfabric's providers for each adapter. Most have only the last two.
PROVIDERS = {"efa": ("efa",), "hfi1": ("psm2", "opx", "verbs"), "mlx5": ("mlx", "ucx", "verbs", "psm3")}
USUAL_PROVIDERS = ("verbs", "psm3")
_RANGE = re.compile(r"(\w*)\[([0-9]{1,2})-([0-9]{1,2})\](.*)")
PROVIDER_VARIABLES = (
    "FI_PROVIDER",
    "I_MPI_OFI_PROVIDER",
    "OMPI_MCA_opal_common_ofi_provider_include",
    "OMPI_MCA_mtl_ofi_provider_include",
)


def _has_ucx(facts: JobFacts) -> bool:
    return bool(facts.carries("libucp"))


def _unless_soft_roce(commands: Commands) -> Commands:
    """UCX can hang on Soft-RoCE, so there the only way off TCP leads around it."""
    return lambda facts: choose_a_path(facts) if facts.is_soft_roce else commands(facts)


def _expand(item: str) -> list[str]:
    match = _RANGE.fullmatch(item)
    return [f"{match[1]}{n}{match[4]}" for n in range(int(match[2]), int(match[3]) + 1)] if match else [item]


def ucx_selects(setting: str, port: PortState) -> bool:
    """UCX_NET_DEVICES as the newest UCX reads it. None takes globs."""
    names = {name for item in setting.removeprefix("^").split(",") for name in _expand(item)}
    is_named = not names.isdisjoint(("all", port.id.device, f"{port.id.device}:{port.id.number}"))
    return is_named != setting.startswith("^")


def _needs_new_ucx(facts: JobFacts) -> bool:
    """Before 1.21 only whole names with their port count, and the library's file does not show its version."""
    names = facts.get("UCX_NET_DEVICES").split(",")
    return names[0].startswith("^") or not any(f"{p.id.device}:{p.id.number}" in names for p in facts.active)


def _name_ports(facts: JobFacts) -> Sequence[str]:
    """In full, those that the setting seems to mean."""
    setting = facts.get("UCX_NET_DEVICES")
    globs = [glob for item in setting.split(",")[:64] for glob in (item, f"{item}:*")]
    names = {f"{port.id.device}:{port.id.number}": port for port in facts.active}
    meant = [
        n for n, port in names.items() if ucx_selects(setting, port) or any(fnmatchcase(n, g) for g in globs)
    ]
    return (
        [f"export UCX_NET_DEVICES={shlex.quote(','.join(meant))}"]
        if meant
        else clear("UCX_NET_DEVICES")(facts)
    )


@rule(
    "UCX_TLS leaves out every RDMA transport.",
    "Remove the setting, or add `ib` to it.",
    commands=_unless_soft_roce(clear("UCX_TLS")),
)
def ucx_forced_tcp(facts: JobFacts) -> str | None:
    setting = facts.get("UCX_TLS")
    transports = [
        *VERBS_TRANSPORTS,
        *(own for driver in facts.drivers for own in OWN_TRANSPORTS.get(driver, ())),
    ]
    lacks_rdma = not any(ucx_allows(setting, aliases) for aliases in transports)
    return f"The ranks have {facts.show('UCX_TLS')}." if setting and lacks_rdma and _has_ucx(facts) else None


@rule(
    "UCX_NET_DEVICES names no active RDMA port. An IP interface such as ib0 means TCP.",
    "Name each RDMA port in full, as in mlx5_0:1, or remove the setting. UCX takes no globs, and needs the port's "
    "number before version 1.21. If the ports that it names are down, repair them.",
    commands=_unless_soft_roce(_name_ports),
    doubt=lambda facts: (
        "ucx_info -v" if any(ucx_selects(facts.get("UCX_NET_DEVICES"), port) for port in facts.active) else ""
    ),
    needs_operator=lambda facts: facts.names_only_dead_ports(
        partial(ucx_selects, facts.get("UCX_NET_DEVICES"))
    ),
)
def ucx_devices_unmatched(facts: JobFacts) -> str | None:
    setting = facts.get("UCX_NET_DEVICES")
    if setting in ("", "all") or not facts.active or not _has_ucx(facts):
        return None
    if any(ucx_selects(setting, port) for port in facts.active):
        return (
            f"{facts.show('UCX_NET_DEVICES')} matches nothing before UCX 1.21."
            if _needs_new_ucx(facts)
            else None
        )
    return f"{facts.show('UCX_NET_DEVICES')} matches none of {facts.port_names()}."


def _barring_providers(facts: JobFacts) -> list[str]:
    """The variables that leave libfabric no provider for the adapter."""
    usable = [name for driver in facts.drivers for name in PROVIDERS.get(driver, USUAL_PROVIDERS)]
    return [
        variable
        for variable in PROVIDER_VARIABLES
        if usable and not any(selects(facts.get(variable).lower().replace(";", ","), name) for name in usable)
    ]


@rule(
    "libfabric is allowed no provider that drives this adapter.",
    "Remove the setting, or name an RDMA provider such as verbs.",
    commands=lambda facts: [*clear(*_barring_providers(facts))(facts), *choose_a_path(facts)],
)
def libfabric_forced_tcp(facts: JobFacts) -> str | None:
    shown = facts.show(*_barring_providers(facts))
    return f"The ranks have {shown}." if shown and facts.carries("libfabric") else None


def _unmatched_devices(facts: JobFacts) -> dict[str, list[str]]:
    """Each variable that names no active device, with the names that it could have."""
    names = {"FI_VERBS_DEVICE_NAME": [port.id.device for port in facts.active]}
    if not facts.has_own_network:  # a pod has interfaces of its own
        names["FI_VERBS_IFACE"] = [netdev for port in facts.active for netdev in port.info.netdevs]
    return {
        variable: known
        for variable, known in names.items()
        if known
        and not any(name.lower().startswith(tuple(facts.get(variable).lower().split(","))) for name in known)
    }


@rule(
    "libfabric's verbs provider is pointed at a device that is not there.",
    "Correct or remove the setting.",
    commands=lambda facts: clear(*_unmatched_devices(facts))(facts),
)
def libfabric_device_unmatched(facts: JobFacts) -> str | None:
    unmatched = _unmatched_devices(facts) if facts.carries("libfabric") else {}
    return " ".join(
        f"{facts.show(name)} matches none of {', '.join(known)}." for name, known in unmatched.items()
    )


@rule("PSM3 is told to use sockets.", "Remove the setting.", commands=clear("PSM3_HAL"))
def psm3_forced_sockets(facts: JobFacts) -> str | None:
    is_set = facts.get("PSM3_HAL").lower() == "sockets" and facts.carries("libfabric|libpsm")
    return f"The ranks have {facts.show('PSM3_HAL')}." if is_set else None


@rule(
    "UCX does not drive iWARP adapters.",
    "Use an MPI that goes through libfabric's verbs provider.",
    confirm="ucx_info -d",
)
def ucx_skips_iwarp(facts: JobFacts) -> str | None:
    if _has_ucx(facts) and facts.active and all(port.device.is_iwarp for port in facts.active):
        return f"The ranks use UCX, and {facts.active[0].id.device} is an iWARP adapter."
    return None


@rule(
    "This UCX was built without verbs.",
    "Use a UCX with verbs (in Spack: ucx +verbs +rc +ud +dc; in packages: ucx-ib). A wheel's own UCX needs "
    "rdma-core installed where the job runs.",
    OPERATOR,
    confirm="ucx_info -d",
)
def ucx_without_verbs(facts: JobFacts) -> str | None:
    if _has_ucx(facts) and not facts.library("libuct_ib"):
        return f"The ranks use {facts.library('libucp')}, and have not loaded its module libuct_ib."
    return None


@rule(
    "UCX has its verbs module, but can use no device with it.",
    "Rebuild UCX against the verbs libraries installed on the nodes. `ucx_info -d` shows what it finds.",
    OPERATOR,
    confirm="UCX_LOG_LEVEL=debug ucx_info -d",
)
def ucx_verbs_mismatch(facts: JobFacts) -> str | None:
    if facts.carries("libuct_ib") and facts.active and not facts.holds_device:
        return f"{facts.library('libuct_ib')} is loaded and a port is active, yet no device is open."
    return None
