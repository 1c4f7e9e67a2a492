"""Why a job is on TCP, and what to change. Settings only explain: the verdict is already in."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from ibexporter.diagnoses.causes import host, mooncake, mpich, nccl, openmpi, transports
from ibexporter.diagnoses.entry import OPERATOR, Diagnosis
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.model.profile import MOONCAKE, NCCL, RCCL, UCX, spans_nodes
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
    mooncake.mooncake_forced_tcp,
    mooncake.mooncake_devices_unmatched,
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
    mooncake.mooncake_without_adapter,
    # More often a crash than a fallback, so it comes last: it is the next thing to go wrong.
    host.low_memlock,
)

# A program loads these to move data between nodes, while its NCCL may well stay within one.
TRANSFER_STACKS = (UCX, MOONCAKE)

UNDETERMINED = Diagnosis(
    "undetermined",
    "No known cause fits.",
    "Look for settings that the program makes itself. To see the stack's reasons, rerun with NCCL_DEBUG=INFO, "
    "UCX_LOG_LEVEL=info or FI_LOG_LEVEL=info.",
    OPERATOR,
    severity="bad",
)


def explain(facts: JobFacts) -> tuple[Finding, ...]:
    """Every cause of a fallback. The main one comes first, and has the commands of them all."""
    found = _causes_by_stack(carrier(facts))
    if not found and facts.uses_nccl and facts.uses_mpi:
        beside = replace(facts, stacks=[stack for stack in facts.stacks if stack not in (NCCL, RCCL)])
        confirm = "NCCL_DEBUG=INFO, to see that NCCL itself does not use sockets"
        found = [replace(cause, inferred=True, confirm=cause.confirm or confirm) for cause in _causes(beside)]
    if memlock := host.low_memlock.apply(facts):
        # By itself it more often crashes a job, so it only fits.
        found.append(
            memlock if found else replace(memlock, inferred=True, confirm="a rerun with a higher limit")
        )
    main, *others = found or [
        UNDETERMINED.found("Nothing in the ranks' settings, libraries or limits explains it.")
    ]
    block = one_block([command for cause in (main, *others) for command in cause.commands])
    # On TCP the job at least runs. Sent to an adapter, it would fail to register its buffers.
    # A container is often given CAP_IPC_LOCK, which lifts the limit.
    is_bound = memlock and memlock.actor == OPERATOR and not facts.runtime.in_container
    if is_bound and any((facts.runtime.device_files or {}).values()):
        block = ()
    return replace(main, commands=block), *(replace(cause, commands=()) for cause in others)


def carrier(facts: JobFacts) -> JobFacts:
    """With only the stacks that carry the data. Where NCCL has started, MPI only launches it."""
    if not facts.uses_nccl:
        return facts
    return replace(facts, stacks=[stack for stack in facts.stacks if stack in (NCCL, RCCL, *TRANSFER_STACKS)])


def _causes_by_stack(facts: JobFacts) -> list[Finding]:
    """Nothing shows which stack owns a socket, so each is judged apart. What is certain comes first."""
    transfer = [stack for stack in facts.stacks if stack in TRANSFER_STACKS]
    if not transfer:
        return _causes(facts)
    found = [cause for stack in transfer for cause in _causes(replace(facts, stacks=[stack]))]
    others = [stack for stack in facts.stacks if stack not in transfer]
    if others and spans_nodes(facts.runtime) is not False:
        is_explained = any(not cause.inferred for cause in found)
        found += [c for c in _causes(replace(facts, stacks=others)) if not (c.inferred and is_explained)]
    # This one fits any job that has loaded Mooncake, so it counts only where nothing else does.
    found = [cause for cause in found if cause.code != mooncake.mooncake_without_adapter.code] or found
    return sorted({cause.code: cause for cause in found}.values(), key=lambda cause: cause.inferred)


def _causes(facts: JobFacts) -> list[Finding]:
    """Only the first inference counts, and only if no other rule applies."""
    found: list[Finding] = []
    for rule in RULES:
        if rule is not host.low_memlock and not (rule.confirm and found) and (finding := rule.apply(facts)):
            found.append(finding)
    return found


def one_block(commands: Sequence[str]) -> tuple[str, ...]:
    """Without the lines whose every variable a later line sets again."""
    names = [
        set(re.findall(r"(?:^unset | )(\w+)(?:=|$)", line)) if "ulimit" not in line else {line}
        for line in commands
    ]
    return tuple(line for at, line in enumerate(commands) if not names[at] <= set().union(*names[at + 1 :]))


def explain_design(facts: JobFacts) -> tuple[Finding, ...]:
    """TCP by design is no fault, but sometimes there is a faster choice."""
    return tuple(filter(None, [nccl.gloo_backend.apply(facts)]))


def foresee(facts: JobFacts) -> tuple[Finding, ...]:
    """What would keep a job that starts now off RDMA, as far as that is certain before it runs."""
    return tuple(filter(None, (rule.apply(facts) for rule in RULES if not rule.confirm)))
