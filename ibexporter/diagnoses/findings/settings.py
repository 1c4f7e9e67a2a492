"""Findings that can be known before a job has moved a byte."""

import re
from collections.abc import Iterator, Sequence

from ibexporter.diagnoses.causes.nccl import hca_selects
from ibexporter.diagnoses.causes.transports import ucx_selects
from ibexporter.diagnoses.entry import OPERATOR, USER, Diagnosis
from ibexporter.diagnoses.facts import JobFacts, JobOnFabric
from ibexporter.model.hardware import GID_SLOTS, GpuDirect
from ibexporter.model.profile import MVAPICH, NCCL
from ibexporter.model.snapshot import Finding, PortState

NCCL_GID = "NCCL_IB_GID_INDEX"
UCX_GID = "UCX_IB_GID_INDEX"
GDR_LEVEL = "NCCL_NET_GDR_LEVEL"
# No adapter is as close to a GPU as these.
TOO_CLOSE = ("0", "LOC", "NVL", "NVB")
ACS = "Ask the operator before you remove it: a node with PCIe ACS on may need it."


def from_settings(facts: JobFacts) -> Iterator[Finding]:
    yield from filter(None, (bad_gid(facts), gpudirect_off(facts)))


def restriction(facts: JobFacts) -> tuple[str, list[PortState]]:
    """The variable that picks the job's ports, if one does, and the active ports that it leaves."""
    choices = {
        "NCCL_IB_HCA": (facts.uses_nccl, hca_selects),
        "UCX_NET_DEVICES": (facts.carries("libucp"), ucx_selects),
    }
    for variable, (applies, selects) in choices.items():
        left = [port for port in facts.active if selects(facts.get(variable), port)]
        if applies and facts.get(variable) and len(left) < len(facts.active):
            return variable, left
    return "", facts.active


def card(port: PortState) -> str:
    return port.device.pci_address[:-1] or port.device.name


def like_ports(port: PortState, ports: Sequence[PortState]) -> list[PortState]:
    """Those that would add to its bandwidth. Two on one card share a slot."""

    def kind(of: PortState) -> object:
        return (
            of.device.driver,
            of.info.link_layer,
            of.link.rate,
            of.info.manager_lid,
            of.device.is_virtual_function,
        )

    return [
        p
        for p in ports
        if p.link.active
        and set(p.problems) <= {"below_supported"}
        and kind(p) == kind(port)
        and card(p) != card(port)
    ]


BAD_GID = Diagnosis(
    "bad_gid",
    "The GID index that is set is empty, link-local or RoCE v1, although a routable RoCE v2 one exists.",
    "Use the routable one. Indexes differ between nodes, so it is safest to let a recent stack choose.",
    condition="It is read from the stack's variable and the first 16 slots of the port's table. A job in a network "
    "namespace of its own, such as a macvlan pod, has other GIDs and is not judged.",
)


def bad_gid_in_use(job: JobOnFabric) -> Iterator[Finding]:
    if job.has_resources and (finding := bad_gid(job.facts)):
        yield finding


def bad_gid(facts: JobFacts) -> Finding | None:
    # A macvlan or ipvlan pod has GIDs of its own, which the node's table may hide or hold beside other pods'.
    if facts.has_own_network:
        return None
    readers = {
        NCCL_GID: facts.uses_nccl,
        UCX_GID: facts.carries("libucp"),
        "FI_VERBS_GID_IDX": facts.carries("libfabric"),
        "OMPI_MCA_btl_openib_gid_index": facts.carries("mca_btl_openib"),
        "MV2_DEFAULT_GID_INDEX": facts.uses(MVAPICH),
    }
    for variable, is_read in readers.items():
        text = facts.numeral(variable)
        if not (is_read and text.isascii() and text.isdecimal() and int(text) < GID_SLOTS):
            continue
        for port in _ports_of(facts, variable):
            chosen = next((gid for gid in port.info.gids if gid.slot == int(text)), None)
            good = [gid for gid in port.info.gids if gid.is_v2 and gid.is_routable]
            if good and chosen not in good:
                best = max(good, key=lambda gid: gid.is_ipv4).slot
                fault = "empty" if not chosen else "RoCE v1" if not chosen.is_v2 else "link-local"
                evidence = (
                    f"{facts.show(variable)} is {fault} on {port.id}. Index {best} is routable RoCE v2."
                )
                return BAD_GID.found(evidence, _mend_gid(facts, variable, best))
    return None


def _ports_of(facts: JobFacts, variable: str) -> list[PortState]:
    """Those of the stack that reads this GID index. Another stack in the process may be given others."""
    if variable == NCCL_GID:
        return [port for port in facts.active if hca_selects(facts.get("NCCL_IB_HCA"), port)]
    if variable == UCX_GID:
        return [port for port in facts.active if ucx_selects(facts.get("UCX_NET_DEVICES") or "all", port)]
    return restriction(facts)[1]


def _nccl_chooses_gid(facts: JobFacts) -> bool:
    """It does so well from 2.26. A wheel's library does not show its version, and a package's does."""
    version = re.search(r"\.so\.2\.([0-9]{1,3})\.[0-9]+$", facts.library(r"libnccl\.so"))
    return bool(version and int(version[1]) >= 26)


def _mend_gid(facts: JobFacts, variable: str, slot: int) -> Sequence[str]:
    """Indexes differ between nodes, so a stack that can choose is left to. Else one must do for all its ports."""
    can_choose = variable == UCX_GID or (variable == NCCL_GID and _nccl_chooses_gid(facts))
    if can_choose and not facts.file_of(variable):
        return [f"unset {variable}"]
    tables = [port.info.gids for port in _ports_of(facts, variable)]
    fits = all(any(gid.slot == slot and gid.is_v2 and gid.is_routable for gid in gids) for gids in tables)
    return [f"export {variable}={slot}"] if fits else []


def sparse_gids(facts: JobFacts) -> Finding | None:
    """NCCL before 2.26 stops looking at an empty slot."""
    if not facts.uses_nccl or facts.get(NCCL_GID) or facts.has_own_network or _nccl_chooses_gid(facts):
        return None
    for port in _ports_of(facts, NCCL_GID):
        good = [gid.slot for gid in port.info.gids if gid.is_v2 and gid.is_ipv4]
        if good and port.info.gids[0].slot:
            evidence = f"The first GIDs of {port.id} are empty, which older NCCL trips over. Index {good[0]} is good."
            return BAD_GID.found(evidence, _mend_gid(facts, NCCL_GID, good[0]))
    return None


GPUDIRECT_OFF = Diagnosis(
    "gpudirect_off",
    "NCCL cannot use GPUDirect RDMA, so it copies GPU data through the host's memory.",
    "Remove any setting that turns it off. The node needs the nvidia_peermem module, or NVIDIA's open kernel "
    "module.",
    OPERATOR,
    condition="NCCL with CUDA is on RDMA, and a setting turns it off, or the node has neither module. An adapter that "
    "is too far from its GPU, and a kernel too old for DMA-BUF, are not noticed.",
)


def gpudirect_off_in_use(job: JobOnFabric) -> Iterator[Finding]:
    if job.has_resources and not job.avoids_fabric and (finding := gpudirect_off(job.facts)):
        yield finding


def gpudirect_off(facts: JobFacts) -> Finding | None:
    """It has no line to paste. With PCIe ACS on, which is not read here, a job may work only without GPUDirect."""
    # EFA has a way of its own to GPU memory.
    support = {port.device.gpu_direct for port in facts.active if port.device.driver != "efa"} - {None}
    if not (facts.uses(NCCL) and facts.library(r"libcuda\.so") and support):
        return None
    if facts.get(GDR_LEVEL) in TOO_CLOSE:
        return GPUDIRECT_OFF.found(f"The ranks have {facts.show(GDR_LEVEL)}. {ACS}", actor=USER)
    if support == {GpuDirect.DMA_BUF} and facts.numeral("NCCL_DMABUF_ENABLE") == "0":
        evidence = f"The ranks have {facts.show('NCCL_DMABUF_ENABLE')}, and nvidia_peermem is not loaded."
        return GPUDIRECT_OFF.found(f"{evidence} {ACS}", actor=USER)
    if support == {GpuDirect.NEITHER}:
        return GPUDIRECT_OFF.found(
            "nvidia_peermem is not loaded, and NVIDIA's closed kernel module cannot do DMA-BUF."
        )
    return None
