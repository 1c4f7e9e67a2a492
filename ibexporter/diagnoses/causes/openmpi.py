"""Causes in Open MPI."""

from collections.abc import Sequence

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.causes.host import no_verbs_provider
from ibexporter.diagnoses.entry import OPERATOR
from ibexporter.diagnoses.facts import JobFacts, clear, selects
from ibexporter.model.profile import OPEN_MPI, is_under

# The PML is Open MPI's messaging layer: ucx uses UCX, ob1 uses the BTL transports, and cm uses the MTL ones.
# Each variable lists the components to use, or after a ^ those to leave out.
PML = "OMPI_MCA_pml"
BTL = "OMPI_MCA_btl"
MTL = "OMPI_MCA_mtl"
# The ways in which Open MPI reaches each adapter by itself. UCX is its way to the rest.
MTLS = {"efa": ("ofi",), "hfi1": ("psm2", "ofi"), "qib": ("psm",)}
BUILT_WITH = {"efa": "libfabric", "hfi1": "PSM2", "qib": "PSM, which only Open MPI 4 and older have"}
THROUGH_LIBFABRIC = ("irdma", "erdma", "siw", "rxe")

CONDA_DIRECTORIES = ("(ana|mini|bio)?conda", "(micro)?mamba", "(mini|mamba)forge", "pixi")

# The PML cm would send even a node's own messages through libfabric's verbs provider. With ob1, shared memory stays,
# and so does TCP in case libfabric cannot start. Mode 2 lets the BTL ofi carry messages.
_OFI = (f"export {PML}=ob1 {BTL}=^uct,openib {BTL}_ofi_mode=2",)
# Soft-RoCE cannot make queues as long as libfabric's defaults.
_SHORT_QUEUES = (
    "export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_USE_SRX=0",
    "export FI_OFI_RXM_MSG_TX_SIZE=128 FI_OFI_RXM_MSG_RX_SIZE=128",
)


def _own_mtls(facts: JobFacts) -> Sequence[str]:
    return () if facts.has_mellanox else next((MTLS[d] for d in facts.drivers if d in MTLS), ())


def _needs_telling(facts: JobFacts) -> bool:
    return bool(facts.active) and not facts.has_mellanox and not _own_mtls(facts)


def _needed_layer(facts: JobFacts) -> str:
    """The library through which Open MPI must be told to reach this adapter, if the ranks have loaded it."""
    if not (facts.uses(OPEN_MPI) and _needs_telling(facts)):
        return ""
    is_iwarp = any(port.device.is_iwarp for port in facts.active)
    if facts.library("libucp") and not is_iwarp and set(facts.drivers).isdisjoint(THROUGH_LIBFABRIC):
        return "libucp"
    return "libfabric" if facts.library("libfabric") else ""


def choose_a_path(facts: JobFacts) -> Sequence[str]:
    """Only one that the ranks show to be there: naming another would stop the job."""
    layer = _needed_layer(facts)
    # libibverbs loads its providers only once it is asked for a device, so to have none at all says nothing.
    lacks_provider = facts.library(r"lib\w+-rdmav") and no_verbs_provider.test(facts)
    if not facts.may_open_device or not facts.library("libibverbs") or lacks_provider:
        return ()
    if layer == "libfabric":
        # In Open MPI 5.0 this way sends twice the data's bytes, so on a real adapter it may well lose to TCP.
        return (*_OFI, *_SHORT_QUEUES) if facts.is_soft_roce else ()
    return (f"export {PML}=ucx",) if layer and facts.library("libuct_ib") else ()


def _asks_for_ofi(facts: JobFacts) -> bool:
    return facts.get(f"{BTL}_ofi_mode") in ("1", "2") and selects(facts.get(BTL), "ofi")


def _asks_for_openib(facts: JobFacts) -> bool:
    named = "openib" in facts.get(BTL) or facts.get("OMPI_MCA_btl_openib_allow_ib") in ("1", "true")
    # Open MPI 5 and later, whose libopen-pal is numbered 80 or 90, have no openib.
    return named and selects(facts.get(BTL), "openib") and not facts.library(r"libopen-pal(-\w+)?\.so\.[89]0")


def _to_blame(facts: JobFacts) -> list[str]:
    """Returns the variables that bar every way to the adapter, if any do. Some of them may not be set."""
    pml, mtl = facts.get(PML), facts.get(MTL)
    if not facts.uses(OPEN_MPI) or _asks_for_openib(facts) or _asks_for_ofi(facts):
        return []
    own = _own_mtls(facts)
    has_cm = selects(pml, "cm") and any(selects(mtl, name) for name in own or ["ofi"])
    # On an adapter with an MTL of its own, Open MPI takes UCX only when it is told to.
    has_ucx = pml == "ucx" if own else selects(pml, "ucx")
    # On mlx, libfabric is a way only if it is asked for.
    if has_ucx or (has_cm and not (facts.has_mellanox and pml.startswith("^"))):
        return []
    # Packages ship a list of BTLs to leave out, such as ^openib, which is not to blame.
    blamed = {PML: pml, BTL: not facts.get(BTL).startswith("^"), MTL: not facts.has_mellanox}
    return [name for name, is_blamed in blamed.items() if is_blamed]


def _leave_tcp(facts: JobFacts) -> Sequence[str]:
    """The path's own lines replace the settings. Clearing the MTL's too could hand the job to the PML cm."""
    if path := choose_a_path(facts):
        return path
    return () if _needs_telling(facts) else clear(*_to_blame(facts))(facts)


@rule(
    "Open MPI's settings leave it only TCP.",
    "Remove the settings, also from mpirun's --mca options. The environment overrides a file.",
    commands=_leave_tcp,
    needs_operator=lambda facts: any(
        (file := facts.file_of(name)) and file.overrides for name in _to_blame(facts)
    ),
)
def openmpi_forced_tcp(facts: JobFacts) -> str | None:
    shown = facts.show(*_to_blame(facts))
    return f"The ranks have {shown}." if shown else None


@rule(
    "Open MPI has not picked this kind of adapter by itself.",
    "Choose the RDMA path yourself: pml=ucx where UCX drives the adapter. Otherwise time both ways through libfabric "
    "against TCP: pml=cm with mtl=ofi has no shared memory, and pml=ob1 with btl_ofi_mode=2 has less bandwidth. The "
    "operator can make the choice the default in openmpi-mca-params.conf.",
    commands=choose_a_path,
    confirm="mpirun --mca pml_base_verbose 10 --mca mtl_base_verbose 10 ...",
)
def openmpi_prefers_tcp(facts: JobFacts) -> str | None:
    has_chosen = (
        facts.get(PML) in ("ucx", "cm")
        or facts.get("OMPI_MCA_opal_common_ucx_devices")
        or _asks_for_openib(facts)
        or _asks_for_ofi(facts)
    )
    if not has_chosen and _needed_layer(facts):
        return f"Open MPI ranks UCX above TCP only on mlx adapters, and this one is {' or '.join(facts.drivers)}."
    return None


@rule(
    "conda-forge's Open MPI uses UCX only if the ucx package is installed beside it.",
    "Install ucx and rdma-core in the same environment, and update openmpi.",
    confirm="ompi_info | grep 'pml: ucx'; ucx_info -v",
)
def conda_openmpi(facts: JobFacts) -> str | None:
    is_conda = is_under(facts.mpi, *CONDA_DIRECTORIES)
    if facts.uses(OPEN_MPI) and is_conda and not facts.library("libucp") and not _own_mtls(facts):
        return f"The ranks use {facts.mpi}, and have not loaded UCX."
    return None


def _mend_openib(facts: JobFacts) -> Sequence[str]:
    on_infiniband = any(port.info.is_infiniband for port in facts.active)
    name, value = ("allow_ib", "1") if on_infiniband else ("cpc_include", "rdmacm")
    can_connect = on_infiniband or any(
        port.info.has_ip_gid for port in facts.active
    )  # rdmacm needs an address
    return (
        [f"export {BTL}_openib_{name}={value}"]
        if can_connect and not facts.get(f"{BTL}_openib_{name}")
        else []
    )


@rule(
    "The openib transport could not connect over this port.",
    "Use an Open MPI built with UCX. Until then, allow openib on InfiniBand, or have it use rdmacm on RoCE.",
    commands=_mend_openib,
    confirm="mpirun --mca btl_base_verbose 100 ...",
)
def openib_cannot_connect(facts: JobFacts) -> str | None:
    on_roce = facts.library("mca_btl_openib") and not any(port.info.is_infiniband for port in facts.active)
    if facts.uses(OPEN_MPI) and (_asks_for_openib(facts) or on_roce) and not facts.library("mca_pml_ucx"):
        return "The ranks were to use openib and a port is active, yet they use TCP."
    return None


@rule(
    "This Open MPI lacks the library that drives the adapter.",
    "Use an Open MPI built with it: UCX for most adapters (in Spack: fabrics=ucx), libfabric for EFA and iWARP, "
    "PSM2 for Omni-Path.",
    OPERATOR,
    confirm="ompi_info | grep -E 'pml|mtl'",
)
def openmpi_without_ucx(facts: JobFacts) -> str | None:
    if not facts.uses(OPEN_MPI):
        return None
    if _own_mtls(facts):
        needed = next(BUILT_WITH[driver] for driver in facts.drivers if driver in BUILT_WITH)
        return f"The ranks use {facts.mpi}, and have not reached the adapter through {needed}."
    is_ofi = bool(facts.drivers) and set(facts.drivers) <= set(THROUGH_LIBFABRIC)
    name, library = ("libfabric", "libfabric") if is_ofi else ("UCX", "libucp")
    return None if facts.library(library) else f"The ranks use {facts.mpi}, and have not loaded {name}."
