"""Causes in Mooncake's transfer engine and store."""

from collections.abc import Sequence

from ibexporter.analysis.job.profile import MOONCAKE
from ibexporter.diagnoses.facts import Case, clear, rule

FORCE_TCP, PROTOCOL = "MC_FORCE_TCP", "MOONCAKE_PROTOCOL"


def _reads_environment(case: Case) -> bool:
    """A configuration file takes the place of every MOONCAKE_ variable."""
    return "MOONCAKE_CONFIG_PATH" not in case.runtime.environment


def _tcp_protocol(case: Case) -> str:
    if not _reads_environment(case):
        return ""
    if case.get(PROTOCOL) == "tcp":
        return f"The ranks have {case.show(PROTOCOL)}."
    # Without MOONCAKE_MASTER, the program itself sets up the store.
    if not case.get(PROTOCOL) and "MOONCAKE_MASTER" in case.runtime.environment and case.library(r"store\."):
        return f"{PROTOCOL} is not set, and the store's default is tcp."
    return ""


def _allow_rdma(case: Case) -> Sequence[str]:
    lines = [f"unset {FORCE_TCP}"] if FORCE_TCP in case.runtime.environment else []
    # With this protocol the store stops if it can use no adapter. EFA has a protocol of its own.
    if _tcp_protocol(case) and case.active and case.may_open_device and "efa" not in case.drivers:
        lines.append(f"export {PROTOCOL}=rdma")
    return lines


@rule(
    "Mooncake is told to use TCP.",
    "Remove MC_FORCE_TCP, which counts even as 0. For the store, set MOONCAKE_PROTOCOL to rdma, or to efa on EFA.",
    commands=_allow_rdma,
)
def mooncake_forced_tcp(case: Case) -> str | None:
    if not case.uses(MOONCAKE):
        return None
    return (
        f"The ranks have {FORCE_TCP} set." if FORCE_TCP in case.runtime.environment else _tcp_protocol(case)
    )


def _named(case: Case, variable: str) -> set[str]:
    return {name.strip() for name in case.get(variable).split(",")} - {"", "auto-discovery"}


def _unmatched(case: Case) -> list[str]:
    """The lists of devices that name no active one."""
    variables = ["MC_TE_FILTERS"]
    if case.library(r"store\."):
        variables.append("MC_MS_FILTERS")
    if _reads_environment(case):
        variables.append("MOONCAKE_DEVICE")
    active = {port.id.device for port in case.active}
    return [
        variable for variable in variables if (names := _named(case, variable)) and names.isdisjoint(active)
    ]


@rule(
    "Mooncake is given the names of adapters that are absent or down.",
    "Name the compute fabric's adapters, or remove the setting. If those that it names are down, repair them.",
    commands=lambda case: clear(*_unmatched(case))(case),
    needs_operator=lambda case: any(
        port.id.device in _named(case, variable) for variable in _unmatched(case) for port in case.ports
    ),
)
def mooncake_devices_unmatched(case: Case) -> str | None:
    if case.uses(MOONCAKE) and case.active and (variables := _unmatched(case)):
        devices = ", ".join(dict.fromkeys(port.id.device for port in case.active))
        return f"{case.show(*variables)} matches none of {devices}."
    return None


@rule(
    "Mooncake takes TCP if its program asks for that, or names only adapters that do not exist.",
    "Check the protocol and the adapters' names in the program's options and in Mooncake's configuration file, such "
    "as SGLang's --disaggregation-ib-device. `ibv_devices` lists the names.",
    confirm="the program's log, for 'Topology discovery complete. Found 0 HCAs'",
)
def mooncake_without_adapter(case: Case) -> str | None:
    if case.uses(MOONCAKE) and case.active:
        return f"The ranks have loaded Mooncake, and the active ports are {case.port_names()}."
    return None
