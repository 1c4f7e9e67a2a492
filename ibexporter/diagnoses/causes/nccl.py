"""Causes in NCCL, RCCL and PyTorch."""

import re
from functools import partial

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.model.snapshot import PortState


def hca_selects(setting: str, port: PortState) -> bool:
    """NCCL_IB_HCA: `^` negates, `=` asks for whole names, and each item is `name[:port[:...]]`."""
    negated = setting.startswith("^")
    items = setting.removeprefix("^")
    exact = items.startswith("=")

    def matches(item: str) -> bool:
        name, number, *_ = (*item.split(":"), "")
        same_device = port.id.device == name if exact else port.id.device.startswith(name)
        return same_device and number in ("", port.id.number)

    listed = [item for item in items.removeprefix("=").split(",") if item]
    return (not listed or any(map(matches, listed))) != negated


@rule(
    "NCCL_IB_DISABLE turns off InfiniBand and RoCE.",
    "Remove the setting. A launcher or the platform may have added it.",
    commands=clear("NCCL_IB_DISABLE"),
)
def nccl_ib_disabled(facts: JobFacts) -> str | None:
    is_set = re.match(
        r"[+-]?(0[xX]0*[1-9a-fA-F]|0*[1-9])", facts.get("NCCL_IB_DISABLE")
    )  # a word counts as 0
    return f"The ranks have {facts.show('NCCL_IB_DISABLE')}." if facts.uses_nccl and is_set else None


@rule(
    "NCCL_NET asks for sockets.",
    "Remove the setting. If it is in a file, delete it there: no value undoes it.",
    commands=clear("NCCL_NET"),
)
def nccl_forced_sockets(facts: JobFacts) -> str | None:
    is_set = facts.get("NCCL_NET").lower() == "socket"
    return f"The ranks have {facts.show('NCCL_NET')}." if facts.uses_nccl and is_set else None


@rule(
    "NCCL_IB_HCA matches no active port.",
    "Name the compute fabric's ports, or remove the setting. If the ports that it names are down, repair them.",
    commands=clear("NCCL_IB_HCA"),
    needs_operator=lambda facts: facts.names_only_dead_ports(partial(hca_selects, facts.get("NCCL_IB_HCA"))),
)
def nccl_hca_unmatched(facts: JobFacts) -> str | None:
    setting = facts.get("NCCL_IB_HCA")
    if (
        facts.uses_nccl
        and setting
        and facts.active
        and not any(hca_selects(setting, port) for port in facts.active)
    ):
        return f"{facts.show('NCCL_IB_HCA')} matches none of {facts.port_names()}."
    return None


@rule(
    "NCCL needs a network plugin for this fabric, and has none.",
    "Install aws-ofi-nccl and libfabric, put both on LD_LIBRARY_PATH, and do not set NCCL_NET_PLUGIN=none.",
)
def nccl_plugin_missing(facts: JobFacts) -> str | None:
    if facts.uses_nccl and facts.drivers == ["efa"]:
        for name, pattern in (("network plugin", "lib[nr]ccl-net"), ("libfabric", "libfabric")):
            if not facts.library(pattern):
                return f"The adapter is EFA, and the ranks have loaded no {name}."
    return None


@rule(
    "NCCL has not loaded libibverbs: it is missing, or the program itself turns InfiniBand off.",
    "Install rdma-core with its providers where the job runs, which may be a container image. If it is there, look "
    "for NCCL_IB_DISABLE or NCCL_NET in the program.",
    confirm="NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,NET, then read the NET/IB lines",
)
def no_verbs_library(facts: JobFacts) -> str | None:
    return (
        "NCCL has started, but libibverbs is not loaded."
        if facts.uses_nccl and not facts.library("libibverbs")
        else None
    )


@rule(
    "PyTorch moves its data with Gloo, which uses TCP.",
    'For GPU tensors, call init_process_group(backend="nccl").',
)
def gloo_backend(facts: JobFacts) -> str | None:
    if not facts.stacks and (facts.library("libtorch|libgloo") or "gloo_tcp_loop" in facts.runtime.threads):
        return "PyTorch is loaded, and has made no NCCL process group."
    return None
