"""Causes in the MPICH family: MPICH itself, MVAPICH and Intel MPI."""

import re

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.entry import OPERATOR
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.model.profile import INTEL_MPI, MPICH, MVAPICH

FABRIC_VARIABLES = ("I_MPI_FABRICS", "I_MPI_FABRICS_LIST", "I_MPI_DEVICE")
HCA_VARIABLES = ("MV2_IBA_HCA", "MVP_IBA_HCA")


def _is_before_2019(facts: JobFacts) -> bool:
    """Since then Intel MPI has only libfabric, and ignores the older ways to choose a fabric."""
    return facts.uses(INTEL_MPI) and (not facts.library("libfabric") or bool(_doubt_version(facts)))


def _doubt_version(facts: JobFacts) -> str:
    """With both DAPL and libfabric at hand, it could be either."""
    return (
        "mpirun --version, which is before 2019"
        if facts.library("libdat") and facts.library("libfabric")
        else ""
    )


@rule(
    "Intel MPI is told to use TCP.",
    "Remove the setting.",
    commands=clear(*FABRIC_VARIABLES),
    doubt=_doubt_version,
)
def intel_mpi_forced_tcp(facts: JobFacts) -> str | None:
    fabrics, preferences, device = (facts.get(name).lower() for name in FABRIC_VARIABLES)
    # In `a:b`, b is the fabric between nodes.
    forced = (
        fabrics.rpartition(":")[2] == "tcp"
        or preferences.partition(",")[0] == "tcp"
        or device in ("sock", "ssm")
    )
    return f"The ranks have {facts.show(*FABRIC_VARIABLES)}." if forced and _is_before_2019(facts) else None


@rule(
    "The DAPL provider names a port that is absent or down.",
    "Name an entry of dat.conf whose port is active. `ibexporter doctor` checks them.",
    commands=clear("I_MPI_DAPL_PROVIDER"),
    doubt=_doubt_version,
)
def dapl_provider_unmatched(facts: JobFacts) -> str | None:
    match = re.fullmatch(
        r"(?:ofa-v2|OpenIB)-(?:scm-|ucm-)?([a-z]\w+)-(\d)\w?", facts.get("I_MPI_DAPL_PROVIDER")
    )
    if (
        match
        and _is_before_2019(facts)
        and facts.active
        and match.groups() not in [port.id for port in facts.active]
    ):
        return f"{facts.show('I_MPI_DAPL_PROVIDER')} is none of {facts.port_names()}."
    return None


@rule(
    "MVAPICH is pointed at an adapter that is not there.",
    "Correct or remove the setting.",
    commands=clear(*HCA_VARIABLES),
)
def mvapich_hca_unmatched(facts: JobFacts) -> str | None:
    named = {name for variable in HCA_VARIABLES for name in facts.get(variable).split(":") if name}
    if (
        named
        and facts.uses(MVAPICH)
        and facts.active
        and named.isdisjoint(port.id.device for port in facts.active)
    ):
        return f"{facts.show(*HCA_VARIABLES)} matches none of {facts.port_names()}."
    return None


# Intel MPI has tried its RDMA providers in vain. A line that names one would only stop the job.
@rule(
    "Intel MPI found no RDMA provider, and settled on sockets.",
    "Check that FI_PROVIDER_PATH holds the adapter's provider: mlx, which needs UCX installed, psm2 for "
    "Omni-Path, efa from AWS's own libfabric, or else verbs. Before 2019, Omni-Path needs tmi.conf, or TMI_CONFIG.",
    confirm="I_MPI_DEBUG=4 mpirun ...",
)
def intel_mpi_socket_provider(facts: JobFacts) -> str | None:
    if facts.uses(INTEL_MPI) and not facts.holds_device:
        return f"The ranks use {facts.mpi}, and have no RDMA device open."
    return None


@rule(
    "This MPICH or MVAPICH was built without an RDMA device.",
    "Use a build with --with-device=ch4:ucx, or ch4:ofi with libfabric's verbs provider.",
    OPERATOR,
    confirm="mpichversion",
)
def mpich_without_rdma(facts: JobFacts) -> str | None:
    if facts.uses(MPICH, MVAPICH) and not facts.library("libucp|libibverbs|libpsm2"):
        return f"The ranks use {facts.mpi}, and have loaded neither UCX nor verbs."
    return None
