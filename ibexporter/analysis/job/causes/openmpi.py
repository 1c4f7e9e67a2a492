"""Causes in Open MPI."""

import re
from collections.abc import Sequence

from ibexporter.analysis.job.causes.case import OPERATOR, Case, rule, selects, unset
from ibexporter.analysis.job.profile import OPEN_MPI

PML, BTL, MTL = "OMPI_MCA_pml", "OMPI_MCA_btl", "OMPI_MCA_mtl"
RDMA_BTLS = ("openib", "uct", "ofi")

_OFI = "export OMPI_MCA_pml=cm OMPI_MCA_mtl=ofi"
_VERBS = (_OFI, "export FI_PROVIDER=verbs,ofi_rxm")
# What puts Open MPI on each adapter that it does not pick by itself. The rest work through UCX.
SETTINGS = {
    "efa": (_OFI, "export FI_PROVIDER=efa"),
    "hfi1": ("export OMPI_MCA_pml=cm OMPI_MCA_mtl=psm2",),
    "qib": ("export OMPI_MCA_pml=cm OMPI_MCA_mtl=psm",),
    "irdma": _VERBS,
    "erdma": _VERBS,
    "siw": _VERBS,
    # Soft-RoCE cannot make queues as long as libfabric's defaults.
    "rxe": (
        *_VERBS,
        "export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_USE_SRX=0",
        "export FI_OFI_RXM_MSG_TX_SIZE=128 FI_OFI_RXM_MSG_RX_SIZE=128",
    ),
}


def _settings_for_adapter(case: Case) -> Sequence[str]:
    return next(
        (SETTINGS[driver] for driver in case.drivers if driver in SETTINGS), ("export OMPI_MCA_pml=ucx",)
    )


def _asks_for_openib(case: Case) -> bool:
    named = "openib" in case.get(BTL) and selects(case.get(BTL), "openib")
    return named or case.get("OMPI_MCA_btl_openib_allow_ib") in ("1", "true")


@rule(
    "Open MPI's settings leave it only TCP.",
    "Remove the settings, also from mpirun's --mca options.",
    commands=unset(PML, BTL),
)
def openmpi_forced_tcp(case: Case) -> str | None:
    pml, btl = case.get(PML), case.get(BTL)
    if not case.uses(OPEN_MPI) or selects(pml, "ucx") or (selects(pml, "cm") and not pml.startswith("^")):
        return None
    names_rdma = not btl.startswith("^") and any(name in btl.split(",") for name in RDMA_BTLS)
    return None if names_rdma or _asks_for_openib(case) else f"The ranks have {case.show(PML, BTL)}."


@rule(
    "Open MPI ranks TCP first on this kind of adapter.",
    "Choose the RDMA path yourself. The operator can make it the default in openmpi-mca-params.conf.",
    commands=_settings_for_adapter,
)
def openmpi_prefers_tcp(case: Case) -> str | None:
    has_chosen = (
        case.get(PML) in ("ucx", "cm")
        or case.get("OMPI_MCA_opal_common_ucx_devices")
        or _asks_for_openib(case)
    )
    is_able = case.library("libucp|libfabric|libpsm2|libibverbs")
    if case.uses(OPEN_MPI) and case.active and not case.has_mellanox and not has_chosen and is_able:
        return (
            f"Open MPI picks UCX by itself only on mlx adapters, and this one is {' or '.join(case.drivers)}."
        )
    return None


@rule(
    "conda-forge's Open MPI turns UCX off in its own configuration file.",
    "Update the openmpi package and install ucx beside it, or override the file.",
    commands=lambda case: ["export OMPI_MCA_pml=ucx OMPI_MCA_osc=ucx"],
    is_inference=True,
)
def conda_openmpi(case: Case) -> str | None:
    path = case.library("libmpi")
    if case.uses(OPEN_MPI) and re.search("conda|mamba|miniforge|/envs/", path) and not case.get(PML):
        return f"The ranks use {path}; builds from 2021 to October 2024 set pml = ^ucx."
    return None


@rule(
    "The openib transport could not connect over this port.",
    "Use an Open MPI built with UCX. Until then, on RoCE, connect through rdmacm.",
    commands=lambda case: ["export OMPI_MCA_btl_openib_cpc_include=rdmacm"],
    is_inference=True,
)
def openib_cannot_connect(case: Case) -> str | None:
    on_roce = case.library("mca_btl_openib") and not any(port.info.is_infiniband for port in case.active)
    if case.uses(OPEN_MPI) and (_asks_for_openib(case) or on_roce) and not case.library("mca_pml_ucx"):
        return "The ranks were to use openib and a port is active, yet they use TCP."
    return None


@rule(
    "This Open MPI has no UCX, and so no InfiniBand.",
    "Use an Open MPI built with UCX (in Spack: fabrics=ucx).",
    OPERATOR,
    is_inference=True,
)
def openmpi_without_ucx(case: Case) -> str | None:
    if case.uses(OPEN_MPI) and not case.library("libucp"):
        return f"The ranks use {case.library('libmpi')}, and have not loaded UCX."
    return None
