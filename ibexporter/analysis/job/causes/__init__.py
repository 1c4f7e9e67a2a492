"""Why a job is on TCP, and what to change. Settings only explain: the verdict is already in."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from ibexporter.analysis.job.causes import host, mpich, nccl, openmpi, transports
from ibexporter.analysis.job.causes.case import OPERATOR, Case, Rule
from ibexporter.analysis.job.profile import NCCL, RCCL
from ibexporter.model.snapshot import Finding

# The first that applies is the main cause.
RULES = (
    host.no_active_port,
    host.enroot_hides_devices,
    host.no_device_in_container,
    host.device_not_accessible,
    nccl.nccl_ib_disabled,
    nccl.nccl_forced_sockets,
    nccl.nccl_hca_unmatched,
    nccl.nccl_plugin_missing,
    nccl.gloo_backend,
    openmpi.openmpi_forced_tcp,
    mpich.intel_mpi_forced_tcp,
    mpich.dapl_provider_unmatched,
    mpich.mvapich_hca_unmatched,
    transports.ucx_forced_tcp,
    transports.ucx_devices_unmatched,
    transports.libfabric_forced_tcp,
    transports.libfabric_device_unmatched,
    transports.psm3_forced_sockets,
    # Inferences, the most specific first.
    host.no_device_files,
    nccl.no_verbs_library,
    host.container_mpi_without_rdma,
    openmpi.conda_openmpi,
    host.no_verbs_provider,
    host.verbs_provider_mismatch,
    openmpi.openib_cannot_connect,
    openmpi.openmpi_prefers_tcp,
    transports.ucx_skips_iwarp,
    openmpi.openmpi_without_ucx,
    mpich.mpich_without_rdma,
    mpich.intel_mpi_socket_provider,
    transports.ucx_without_verbs,
    transports.ucx_verbs_mismatch,
    # More often a crash than a fallback, so it comes last: it is the next thing to go wrong.
    host.low_memlock,
)

UNDETERMINED = Rule(
    "undetermined",
    "No known cause fits.",
    lambda case: "Nothing in the ranks' settings, libraries or limits explains it.",
    "Look for settings that the program makes itself. To see the stack's reasons, rerun with NCCL_DEBUG=INFO, "
    "UCX_LOG_LEVEL=info or FI_LOG_LEVEL=info.",
    OPERATOR,
)

BY_CODE = {rule.code: rule for rule in (*RULES, UNDETERMINED)}
PRECEDENCE = {code: position for position, code in enumerate(BY_CODE, start=1)}


def explain(case: Case) -> tuple[Finding, ...]:
    """Every cause of a fallback. The main one comes first, and has the commands of them all."""
    # Where NCCL has started it carries the data, and MPI only starts it.
    found = _causes(carrier(case))
    if not found and case.uses_nccl and case.uses_mpi:
        beside = replace(case, stacks=[stack for stack in case.stacks if stack not in (NCCL, RCCL)])
        confirm = "NCCL_DEBUG=INFO, to see that NCCL itself does not use sockets"
        found = [replace(cause, inferred=True, confirm=cause.confirm or confirm) for cause in _causes(beside)]
    if memlock := host.low_memlock.apply(case):
        # By itself it more often crashes a job, so it only fits.
        found.append(
            memlock if found else replace(memlock, inferred=True, confirm="a rerun with a higher limit")
        )
    main, *others = found or filter(None, [UNDETERMINED.apply(case)])
    block = one_block([command for cause in (main, *others) for command in cause.commands])
    return replace(main, commands=block), *(replace(cause, commands=()) for cause in others)


def carrier(case: Case) -> Case:
    """With only the stack that carries the data."""
    return replace(case, stacks=[stack for stack in case.stacks if stack in (NCCL, RCCL)] or case.stacks)


def _causes(case: Case) -> list[Finding]:
    """Only the first inference counts, and only if no other rule applies."""
    found: list[Finding] = []
    for rule in RULES:
        if rule is not host.low_memlock and not (rule.confirm and found) and (finding := rule.apply(case)):
            found.append(finding)
    return found


def one_block(commands: Sequence[str]) -> tuple[str, ...]:
    """Without the lines whose every variable a later line sets again."""
    names = [
        set(re.findall(r"(?:^unset | )(\w+)(?:=|$)", line)) if "ulimit" not in line else {line}
        for line in commands
    ]
    return tuple(line for at, line in enumerate(commands) if not names[at] <= set().union(*names[at + 1 :]))


def explain_design(case: Case) -> tuple[Finding, ...]:
    """TCP by design is no fault, but sometimes there is a faster choice."""
    return tuple(filter(None, [nccl.gloo_backend.apply(case)]))


def foresee(case: Case) -> tuple[Finding, ...]:
    """What would keep a job that starts now off RDMA, as far as that is certain before it runs."""
    return tuple(filter(None, (rule.apply(case) for rule in RULES if not rule.confirm)))
