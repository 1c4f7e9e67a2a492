"""The partition key, service level and traffic class that a job asks for, checked against the port.

The kernel does not show what a queue pair really got, so these are requests and never measurements.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ibexporter.diagnoses.entry import OPERATOR, Diagnosis
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.model.hardware import FULL_MEMBER, PARTITION, LaneRequest
from ibexporter.model.profile import MVAPICH
from ibexporter.model.snapshot import Finding, PortState, Requested

PKEY = "pkey"
SERVICE_LEVEL = "service_level"
TRAFFIC_CLASS = "traffic_class"
LARGEST = {PKEY: 0xFFFF, SERVICE_LEVEL: 15, TRAFFIC_CLASS: 255}
# InfiniBand keeps this lane for management, and drops data that is mapped to it.
DROPPING_LANE = 15
# This is UCX's default on RoCE.
UCX_TRAFFIC_CLASS = 106

PKEY_ABSENT = Diagnosis(
    "pkey_absent",
    "The requested partition key is not in the port's table.",
    "Use one of the port's keys, or ask the operator to add this one.",
)
PKEY_BYTE_SWAPPED = Diagnosis(
    "pkey_byte_swapped",
    "The requested key is in the table only with its two bytes swapped.",
    "Swap the key's two bytes. Only DAPL 2.0.29 wanted them swapped.",
)
PKEY_LIMITED_MEMBER = Diagnosis(
    "pkey_limited_member",
    "The port is only a limited member of the requested partition.",
    "Make the job's nodes full members.",
    OPERATOR,
)
SERVICE_LEVEL_DROPPED = Diagnosis(
    "service_level_dropped",
    "The requested service level maps to VL 15, where data is dropped.",
    "Ask the operator which service levels are in use.",
)
VALUE_INVALID = Diagnosis(
    "value_invalid",
    "The requested value is not a number in range.",
    "Give a key up to 0xffff, a service level up to 15, or a traffic class up to 255.",
)
VARIABLE_IGNORED = Diagnosis(
    "variable_ignored",
    "The job's stack or provider does not read this variable.",
    "Set the variable that this stack reads.",
)
FAULTS = (
    PKEY_ABSENT,
    PKEY_BYTE_SWAPPED,
    PKEY_LIMITED_MEMBER,
    SERVICE_LEVEL_DROPPED,
    VALUE_INVALID,
    VARIABLE_IGNORED,
)


@dataclass(frozen=True)
class Variable:
    name: str
    setting: str
    # Why this job ignores it, or "" if it does not.
    ignored: Callable[[JobFacts], str]
    is_index: bool = False  # into the port's table of keys
    is_hex: bool = False  # even with no 0x
    needs_exact_key: bool = False  # the membership bit included


def _needs(what: str, pattern: str) -> Callable[[JobFacts], str]:
    return lambda facts: "" if facts.carries(pattern) else f"the ranks do not use {what}"


def _dapl(facts: JobFacts) -> str:
    if facts.get("I_MPI_DAPL_PROVIDER").startswith("OpenIB-") or facts.library(r"libdat\.so\.1"):
        return "DAPL 1.2's OpenIB providers do not read it; choose an ofa-v2 provider"
    if facts.library("libdaplofa") and not facts.library("libdaplo[su]cm"):
        return "DAPL's rdma_cm provider takes the partition from its IPoIB interface"
    return _needs("DAPL", "libdat")(facts)


def _nccl(facts: JobFacts) -> str:
    return "" if facts.uses_nccl else "the ranks do not use NCCL"


def _mvapich(facts: JobFacts) -> str:
    return "" if facts.uses(MVAPICH) else "the ranks do not use MVAPICH2"


def _misnamed(right: str) -> Callable[[JobFacts], str]:
    return lambda facts: f"no current release reads it; the name is {right}"


_ucx = _needs("UCX", "libucp")
_openib = _needs("the openib transport, which Open MPI 5 no longer has", "mca_btl_openib")
_libfabric = _needs("libfabric", "libfabric")
_psm2 = _needs("PSM2", "libpsm2")
_OPENIB = "OMPI_MCA_btl_openib_"

VARIABLES = (
    Variable("UCX_IB_PKEY", PKEY, _ucx, is_hex=True),
    Variable("UCX_IB_SL", SERVICE_LEVEL, _ucx),
    Variable("UCX_IB_TRAFFIC_CLASS", TRAFFIC_CLASS, _ucx),
    Variable("NCCL_IB_PKEY", PKEY, _nccl, is_index=True),
    Variable("NCCL_IB_SL", SERVICE_LEVEL, _nccl),
    Variable("NCCL_IB_TC", TRAFFIC_CLASS, _nccl),
    Variable(f"{_OPENIB}pkey", PKEY, _openib),
    Variable(f"{_OPENIB}ib_pkey_val", PKEY, _openib),
    Variable(f"{_OPENIB}ib_pkey", PKEY, _misnamed(f"{_OPENIB}pkey")),
    Variable(f"{_OPENIB}ib_service_level", SERVICE_LEVEL, _openib),
    Variable("MV2_DEFAULT_PKEY", PKEY, _mvapich),
    Variable("MV2_DEFAULT_SERVICE_LEVEL", SERVICE_LEVEL, _mvapich),
    Variable("DAPL_IB_PKEY", PKEY, _dapl, needs_exact_key=True),
    Variable("DAPL_IB_SL", SERVICE_LEVEL, _dapl),
    Variable("DAPL_TCLASS", TRAFFIC_CLASS, _dapl),
    Variable("DAPL_IB_PKEY_INDEX", PKEY, _misnamed("DAPL_IB_PKEY"), is_index=True),
    Variable("DAPL_IB_SERVICE_LEVEL", SERVICE_LEVEL, _misnamed("DAPL_IB_SL")),
    Variable("PSM2_PKEY", PKEY, _psm2),
    Variable("HFI_SL", SERVICE_LEVEL, _psm2),
    Variable("PSM3_PKEY", PKEY, _libfabric),
    Variable("PSM3_NIC_SL", SERVICE_LEVEL, _libfabric),
    Variable("FI_OPX_PKEY", PKEY, _libfabric),
    Variable("FI_OPX_SL", SERVICE_LEVEL, _libfabric),
)


def _number(text: str, is_hex: bool) -> int | None:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}", text) or (is_hex and re.fullmatch("[0-9a-fA-F]{1,8}", text)):
        return int(text, 16)
    return int(text) if re.fullmatch("[0-9]{1,8}", text) else None


def check_requests(facts: JobFacts) -> tuple[tuple[Requested, ...], tuple[Finding, ...]]:
    ports = [port for port in facts.active if port.info.is_infiniband]
    requested: list[Requested] = []
    faults: list[Finding] = []
    ignored: list[tuple[Variable, str]] = []
    for variable in VARIABLES:
        text, shown = facts.numeral(variable.name), facts.show(variable.name)
        number = _number(text, variable.is_hex)
        if text.lower() in ("", "auto", "-1") or (
            variable.setting == PKEY and number == 0 and not variable.is_index
        ):
            continue
        if reason := variable.ignored(facts):
            ignored.append((variable, f"{shown} has no effect: {reason}."))
        elif number is None or number > LARGEST[variable.setting]:
            fix = f"Give a number from 0 to {LARGEST[variable.setting]}."
            faults.append(VALUE_INVALID.found(f"{shown} is out of range.", fix=fix))
        elif variable.setting == PKEY:
            key, fault = _check_key(variable, number, shown, ports)
            requested.append(
                Requested(PKEY, f"index {number}" if key is None else f"0x{key:04x}", variable.name)
            )
            if fault:
                faults.append(fault)
        else:
            is_level = variable.setting == SERVICE_LEVEL
            lane = next((p.tables.sl_to_vl[number] for p in ports if is_level and p.tables.sl_to_vl), None)
            requested.append(
                Requested(variable.setting, str(number), variable.name, "" if lane is None else str(lane))
            )
            if lane == DROPPING_LANE:
                faults.append(SERVICE_LEVEL_DROPPED.found(f"{shown} maps to VL 15."))
    # Sites set one value for several stacks at once. That is fine as long as one of them reads it.
    heeded = {request.setting for request in requested}
    faults += [VARIABLE_IGNORED.found(text) for variable, text in ignored if variable.setting not in heeded]
    return tuple(requested), tuple(faults)


def lane_request_of(requested: Sequence[Requested], facts: JobFacts) -> LaneRequest:
    asked = {request.setting: int(request.value) for request in requested if request.setting != PKEY}
    default_class = UCX_TRAFFIC_CLASS if facts.carries("libucp") and not facts.uses_nccl else 0
    return LaneRequest(asked.get(SERVICE_LEVEL, 0), asked.get(TRAFFIC_CLASS, default_class))


def _check_key(
    variable: Variable, number: int, shown: str, ports: Sequence[PortState]
) -> tuple[int | None, Finding | None]:
    tables = [port.tables.pkeys for port in ports if port.tables.pkeys]
    keys = {key for table in tables for key in table if key & PARTITION}
    key: int | None = number
    if variable.is_index:
        key = next(
            (table[number] for table in tables if number < len(table) and table[number] & PARTITION), None
        )
    if not tables:
        return key, None
    listed = ", ".join(f"0x{known:04x}" for known in sorted(keys))
    mask = 0xFFFF if variable.needs_exact_key else PARTITION
    matching = [known for known in keys if key is not None and known & mask == key & mask]
    if matching and max(matching) & FULL_MEMBER:
        return key, None
    if matching:
        evidence = (
            f"{shown}: the port holds 0x{matching[0]:04x}, and limited members cannot talk to each other."
        )
        return key, PKEY_LIMITED_MEMBER.found(evidence)
    if not variable.is_index and (swapped := (number >> 8 | number << 8) & 0xFFFF) in keys:
        fix = f"Use 0x{swapped:04x}. Only DAPL 2.0.29 wanted the bytes swapped."
        return key, PKEY_BYTE_SWAPPED.found(f"{shown}: the port holds 0x{swapped:04x}.", fix=fix)
    meaning = " is an index, and that slot is empty" if variable.is_index else " is not in the port's table"
    return key, PKEY_ABSENT.found(f"{shown}{meaning}. The port holds {listed}.")
