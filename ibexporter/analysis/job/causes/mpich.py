"""Causes in the MPICH family: MPICH itself, MVAPICH and Intel MPI."""

import re

from ibexporter.analysis.job.causes.case import OPERATOR, Case, rule, unset
from ibexporter.analysis.job.profile import INTEL_MPI, MPICH, MVAPICH

FABRIC_VARIABLES = ("I_MPI_FABRICS", "I_MPI_FABRICS_LIST", "I_MPI_DEVICE")
HCA_VARIABLES = ("MV2_IBA_HCA", "MVP_IBA_HCA")


@rule("Intel MPI is told to use TCP.", "Remove the setting.", commands=unset(*FABRIC_VARIABLES))
def intel_mpi_forced_tcp(case: Case) -> str | None:
    fabrics, preferences, device = (case.get(name).lower() for name in FABRIC_VARIABLES)
    # In `a:b`, b is the fabric between nodes.
    forced = (
        fabrics.rpartition(":")[2] == "tcp"
        or preferences.partition(",")[0] == "tcp"
        or device in ("sock", "ssm")
    )
    return f"The ranks have {case.show(*FABRIC_VARIABLES)}." if forced and case.uses(INTEL_MPI) else None


@rule(
    "The DAPL provider names a port that is absent or down.",
    "Name an entry of dat.conf whose port is active. `ibexporter doctor` checks them.",
    commands=unset("I_MPI_DAPL_PROVIDER"),
)
def dapl_provider_unmatched(case: Case) -> str | None:
    match = re.fullmatch(
        r"(?:ofa-v2|OpenIB)-(?:scm-|ucm-)?([a-z]\w+)-(\d)\w?", case.get("I_MPI_DAPL_PROVIDER")
    )
    if (
        match
        and case.uses(INTEL_MPI)
        and case.active
        and match.groups() not in [port.id for port in case.active]
    ):
        return f"{case.show('I_MPI_DAPL_PROVIDER')} is none of {case.port_names()}."
    return None


@rule(
    "MVAPICH is pointed at an adapter that is not there.",
    "Correct or remove the setting.",
    commands=unset(*HCA_VARIABLES),
)
def mvapich_hca_unmatched(case: Case) -> str | None:
    named = {name for variable in HCA_VARIABLES for name in case.get(variable).split(":") if name}
    if (
        named
        and case.uses(MVAPICH)
        and case.active
        and named.isdisjoint(port.id.device for port in case.active)
    ):
        return f"{case.show(*HCA_VARIABLES)} matches none of {case.port_names()}."
    return None


@rule(
    "Intel MPI found no RDMA provider, and settled on sockets.",
    "Name the provider, and check that FI_PROVIDER_PATH holds it. The mlx provider needs UCX installed.",
    commands=lambda case: [f"export FI_PROVIDER={'mlx' if case.has_mellanox else 'verbs'}"],
    is_inference=True,
)
def intel_mpi_socket_provider(case: Case) -> str | None:
    if case.uses(INTEL_MPI) and not case.holds_device:
        return f"The ranks use {case.library('libmpi')}, and have no RDMA device open."
    return None


@rule(
    "This MPICH or MVAPICH was built without an RDMA device.",
    "Use a build with --with-device=ch4:ucx, or ch4:ofi with libfabric's verbs provider.",
    OPERATOR,
    is_inference=True,
)
def mpich_without_rdma(case: Case) -> str | None:
    if case.uses(MPICH, MVAPICH) and not case.library("libucp|libibverbs|libpsm2"):
        return f"The ranks use {case.library('libmpi')}, and have loaded neither UCX nor verbs."
    return None
