"""Causes in Mooncake's transfer engine and store."""

from collections.abc import Sequence

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.facts import JobFacts, clear
from ibexporter.model.profile import MOONCAKE

FORCE_TCP, PROTOCOL = "MC_FORCE_TCP", "MOONCAKE_PROTOCOL"


def _reads_environment(facts: JobFacts) -> bool:
    """A configuration file takes the place of every MOONCAKE_ variable."""
    return "MOONCAKE_CONFIG_PATH" not in facts.runtime.environment


def _tcp_protocol(facts: JobFacts) -> str:
    if not _reads_environment(facts):
        return ""
    if facts.get(PROTOCOL) == "tcp":
        return f"The ranks have {facts.show(PROTOCOL)}."
    # Without MOONCAKE_MASTER, the program itself sets up the store.
    if (
        not facts.get(PROTOCOL)
        and "MOONCAKE_MASTER" in facts.runtime.environment
        and facts.library(r"store\.")
    ):
        return f"{PROTOCOL} is not set, and the store's default is tcp."
    return ""


def _allow_rdma(facts: JobFacts) -> Sequence[str]:
    lines = [f"unset {FORCE_TCP}"] if FORCE_TCP in facts.runtime.environment else []
    # With this protocol the store stops if it can use no adapter. EFA has a protocol of its own.
    if _tcp_protocol(facts) and facts.active and facts.may_open_device and "efa" not in facts.drivers:
        lines.append(f"export {PROTOCOL}=rdma")
    return lines


@rule(
    "Mooncake is told to use TCP.",
    "Remove MC_FORCE_TCP, which counts even as 0. For the store, set MOONCAKE_PROTOCOL to rdma, or to efa on EFA.",
    commands=_allow_rdma,
)
def mooncake_forced_tcp(facts: JobFacts) -> str | None:
    if not facts.uses(MOONCAKE):
        return None
    return (
        f"The ranks have {FORCE_TCP} set." if FORCE_TCP in facts.runtime.environment else _tcp_protocol(facts)
    )


def _named(facts: JobFacts, variable: str) -> set[str]:
    return {name.strip() for name in facts.get(variable).split(",")} - {"", "auto-discovery"}


def _unmatched(facts: JobFacts) -> list[str]:
    """The lists of devices that name no active one."""
    variables = ["MC_TE_FILTERS"]
    if facts.library(r"store\."):
        variables.append("MC_MS_FILTERS")
    if _reads_environment(facts):
        variables.append("MOONCAKE_DEVICE")
    active = {port.id.device for port in facts.active}
    return [
        variable for variable in variables if (names := _named(facts, variable)) and names.isdisjoint(active)
    ]


@rule(
    "Mooncake is given the names of adapters that are absent or down.",
    "Name the compute fabric's adapters, or remove the setting. If those that it names are down, repair them.",
    commands=lambda facts: clear(*_unmatched(facts))(facts),
    needs_operator=lambda facts: any(
        port.id.device in _named(facts, variable) for variable in _unmatched(facts) for port in facts.ports
    ),
)
def mooncake_devices_unmatched(facts: JobFacts) -> str | None:
    if facts.uses(MOONCAKE) and facts.active and (variables := _unmatched(facts)):
        devices = ", ".join(dict.fromkeys(port.id.device for port in facts.active))
        return f"{facts.show(*variables)} matches none of {devices}."
    return None


@rule(
    "Mooncake takes TCP if its program asks for that, or names only adapters that do not exist.",
    "Check the protocol and the adapters' names in the program's options and in Mooncake's configuration file, such "
    "as SGLang's --disaggregation-ib-device. `ibv_devices` lists the names.",
    confirm="the program's log, for 'Topology discovery complete. Found 0 HCAs'",
)
def mooncake_without_adapter(facts: JobFacts) -> str | None:
    if facts.uses(MOONCAKE) and facts.active:
        return f"The ranks have loaded Mooncake, and the active ports are {facts.port_names()}."
    return None
