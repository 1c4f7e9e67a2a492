"""Causes in the layers under MPI: UCX, libfabric and PSM3."""

import re
from fnmatch import fnmatchcase

from ibexporter.analysis.job.causes.case import OPERATOR, Case, rule, selects, unset

UCX_RDMA = re.compile(r"all|ib|srd|(rc|ud|dc)(_v|_x|_verbs|_mlx5)?")
SOCKET_PROVIDERS = {"tcp", "sockets", "net", "udp"}
RDMA_PROVIDERS = ("verbs", "mlx", "ucx", "efa", "psm2", "psm3", "opx", "cxi")
PROVIDER_VARIABLES = (
    "FI_PROVIDER",
    "I_MPI_OFI_PROVIDER",
    "OMPI_MCA_opal_common_ofi_provider_include",
    "OMPI_MCA_mtl_ofi_provider_include",
)


def _has_ucx(case: Case) -> bool:
    return bool(case.library("libucp"))


@rule(
    "UCX_TLS leaves out every RDMA transport.",
    "Remove the setting, or add `ib` to it.",
    commands=unset("UCX_TLS"),
)
def ucx_forced_tcp(case: Case) -> str | None:
    setting = case.get("UCX_TLS")
    names = [item.lstrip("\\").partition(":")[0] for item in setting.removeprefix("^").split(",")]
    if setting.startswith("^"):
        lacks_rdma = "ib" in names or {"rc", "ud", "dc"} <= set(names)
    else:
        lacks_rdma = not any(map(UCX_RDMA.fullmatch, names))
    return f"The ranks have {case.show('UCX_TLS')}." if setting and lacks_rdma and _has_ucx(case) else None


@rule(
    "UCX_NET_DEVICES names no active RDMA port. An IP interface such as ib0 means TCP.",
    "Name an RDMA port, or remove the setting.",
    commands=unset("UCX_NET_DEVICES"),
)
def ucx_devices_unmatched(case: Case) -> str | None:
    setting = case.get("UCX_NET_DEVICES")
    if setting in ("", "all") or not case.active or not _has_ucx(case):
        return None
    patterns = setting.removeprefix("^").split(",")[:64]
    for port in case.active:
        names = (f"{port.id.device}:{port.id.number}", port.id.device)
        if any(fnmatchcase(name, pattern) for name in names for pattern in patterns) != setting.startswith(
            "^"
        ):
            return None
    return f"{case.show('UCX_NET_DEVICES')} matches none of {case.port_names()}."


@rule(
    "libfabric is told to use a socket provider.",
    "Remove the setting, or name an RDMA provider such as verbs.",
    commands=unset(*PROVIDER_VARIABLES),
)
def libfabric_forced_tcp(case: Case) -> str | None:
    for variable in PROVIDER_VARIABLES:
        setting = case.get(variable).lower().replace(";", ",")
        has_sockets = setting.startswith("^") or SOCKET_PROVIDERS.intersection(setting.split(","))
        usable = ("verbs",) if setting.startswith("^") else RDMA_PROVIDERS
        if has_sockets and not any(selects(setting, name) for name in usable) and case.library("libfabric"):
            return f"The ranks have {case.show(variable)}."
    return None


@rule(
    "libfabric's verbs provider is pointed at a device that is not there.",
    "Correct or remove the setting.",
    commands=unset("FI_VERBS_IFACE", "FI_VERBS_DEVICE_NAME"),
)
def libfabric_device_unmatched(case: Case) -> str | None:
    names = {
        "FI_VERBS_IFACE": [netdev for port in case.active for netdev in port.info.netdevs],
        "FI_VERBS_DEVICE_NAME": [port.id.device for port in case.active],
    }
    for variable, known in names.items():
        setting = case.get(variable)
        if (
            setting
            and known
            and case.library("libfabric")
            and not any(name.startswith(setting) for name in known)
        ):
            return f"{case.show(variable)} matches none of {', '.join(known)}."
    return None


@rule("PSM3 is told to use sockets.", "Remove the setting.", commands=unset("PSM3_HAL"))
def psm3_forced_sockets(case: Case) -> str | None:
    is_set = case.get("PSM3_HAL").lower() == "sockets" and case.library("libfabric|libpsm")
    return f"The ranks have {case.show('PSM3_HAL')}." if is_set else None


@rule(
    "UCX does not drive iWARP adapters.",
    "Go through libfabric's verbs provider.",
    commands=lambda case: ["export OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi FI_PROVIDER=verbs,ofi_rxm"],
    is_inference=True,
)
def ucx_skips_iwarp(case: Case) -> str | None:
    if _has_ucx(case) and case.active and all(port.device.is_iwarp for port in case.active):
        return f"The ranks use UCX, and {case.active[0].id.device} is an iWARP adapter."
    return None


@rule(
    "This UCX was built without verbs.",
    "Use a UCX with verbs (in Spack: ucx +verbs +rc +ud +dc; in packages: ucx-ib).",
    OPERATOR,
    is_inference=True,
)
def ucx_without_verbs(case: Case) -> str | None:
    if _has_ucx(case) and not case.library("libuct_ib"):
        return f"The ranks use {case.library('libucp')}, and have not loaded its module libuct_ib."
    return None


@rule(
    "UCX has its verbs module, but can use no device with it.",
    "Rebuild UCX against the verbs libraries installed on the nodes. `ucx_info -d` shows what it finds.",
    OPERATOR,
    is_inference=True,
)
def ucx_verbs_mismatch(case: Case) -> str | None:
    if case.library("libuct_ib") and case.active and not case.holds_device:
        return f"{case.library('libuct_ib')} is loaded and a port is active, yet no device is open."
    return None
