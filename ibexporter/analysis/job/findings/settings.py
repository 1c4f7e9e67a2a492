"""Findings that can be known before a job has moved a byte."""

from collections.abc import Iterator, Sequence

from ibexporter.analysis.job.causes.case import USER, Case, clear
from ibexporter.analysis.job.causes.nccl import hca_selects
from ibexporter.analysis.job.causes.transports import ucx_selects
from ibexporter.analysis.job.findings.kinds import BAD_GID, GPUDIRECT_OFF
from ibexporter.analysis.job.profile import MVAPICH, NCCL
from ibexporter.model.hardware import GID_SLOTS, GpuDirect
from ibexporter.model.snapshot import Finding, PortState

# No adapter is as close to a GPU as these.
GDR_LEVEL, TOO_CLOSE = "NCCL_NET_GDR_LEVEL", ("0", "LOC", "NVL", "NVB")


def from_settings(case: Case) -> Iterator[Finding]:
    yield from filter(None, (bad_gid(case), gpudirect_off(case)))


def restriction(case: Case) -> tuple[str, list[PortState]]:
    """The variable that picks the job's ports, if one does, and the active ports that it leaves."""
    choices = {
        "NCCL_IB_HCA": (case.uses_nccl, hca_selects),
        "UCX_NET_DEVICES": (case.carries("libucp"), ucx_selects),
    }
    for variable, (applies, selects) in choices.items():
        left = [port for port in case.active if selects(case.get(variable), port)]
        if applies and case.get(variable) and len(left) < len(case.active):
            return variable, left
    return "", case.active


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


def bad_gid(case: Case) -> Finding | None:
    readers = {
        "NCCL_IB_GID_INDEX": case.uses_nccl,
        "UCX_IB_GID_INDEX": case.carries("libucp"),
        "FI_VERBS_GID_IDX": case.carries("libfabric"),
        "OMPI_MCA_btl_openib_gid_index": case.carries("mca_btl_openib"),
        "MV2_DEFAULT_GID_INDEX": case.uses(MVAPICH),
    }
    for variable, is_read in readers.items():
        text = case.get(variable)
        if not (is_read and text.isascii() and text.isdecimal() and int(text) < GID_SLOTS):
            continue
        for port in restriction(case)[1]:
            chosen = next((gid for gid in port.info.gids if gid.slot == int(text)), None)
            good = [gid for gid in port.info.gids if gid.is_v2 and gid.is_routable]
            if good and chosen not in good:
                best = max(good, key=lambda gid: gid.is_ipv4).slot
                fault = "empty" if not chosen else "RoCE v1" if not chosen.is_v2 else "link-local"
                evidence = f"{case.show(variable)} is {fault} on {port.id}. Index {best} is routable RoCE v2."
                return BAD_GID.found(evidence, [f"export {variable}={best}"])
    return None


def sparse_gids(case: Case) -> Finding | None:
    """As in a pod with macvlan. NCCL before 2.26 stops looking at an empty slot."""
    for port in restriction(case)[1] if case.uses_nccl and not case.get("NCCL_IB_GID_INDEX") else ():
        good = [gid.slot for gid in port.info.gids if gid.is_v2 and gid.is_ipv4]
        if good and port.info.gids[0].slot:
            evidence = f"The first GIDs of {port.id} are empty, which older NCCL trips over. Index {good[0]} is good."
            return BAD_GID.found(evidence, [f"export NCCL_IB_GID_INDEX={good[0]}"])
    return None


def gpudirect_off(case: Case) -> Finding | None:
    # EFA has a way of its own to GPU memory.
    support = {port.device.gpu_direct for port in case.active if port.device.driver != "efa"} - {None}
    if not (case.uses(NCCL) and case.library(r"libcuda\.so") and support):
        return None
    if case.get(GDR_LEVEL) in TOO_CLOSE:
        return GPUDIRECT_OFF.found(
            f"The ranks have {case.show(GDR_LEVEL)}.", clear(GDR_LEVEL)(case), actor=USER
        )
    if support == {GpuDirect.DMA_BUF} and case.get("NCCL_DMABUF_ENABLE") == "0":
        evidence = f"The ranks have {case.show('NCCL_DMABUF_ENABLE')}, and nvidia_peermem is not loaded."
        return GPUDIRECT_OFF.found(evidence, clear("NCCL_DMABUF_ENABLE")(case), actor=USER)
    if support == {GpuDirect.NEITHER}:
        evidence = "nvidia_peermem is not loaded, and NVIDIA's closed kernel module cannot do DMA-BUF."
        return GPUDIRECT_OFF.found(evidence, ["modprobe nvidia_peermem"])
    return None
