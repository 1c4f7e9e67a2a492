"""Why a job is on TCP, and what to change. Settings only explain: the verdict is already in."""

from ibexporter.analysis.job.causes import host, mpich, nccl, openmpi, transports
from ibexporter.analysis.job.causes.case import OPERATOR, Case, Rule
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
    openmpi.openmpi_prefers_tcp,
    # Inferences, the most specific first.
    host.no_device_files,
    nccl.no_verbs_library,
    host.container_mpi_without_rdma,
    openmpi.conda_openmpi,
    host.no_verbs_provider,
    host.verbs_provider_mismatch,
    openmpi.openib_cannot_connect,
    openmpi.openmpi_without_ucx,
    mpich.mpich_without_rdma,
    mpich.intel_mpi_socket_provider,
    transports.ucx_skips_iwarp,
    transports.ucx_without_verbs,
    transports.ucx_verbs_mismatch,
    # More often a crash than a fallback, so it comes last: it is the next thing to go wrong.
    host.low_memlock,
)

UNDETERMINED = Rule(
    "undetermined",
    "No known cause fits.",
    lambda case: "Nothing in the ranks' settings, libraries or limits explains it.",
    "Look for settings that cannot be seen from outside: mca-params.conf, ucx.conf, nccl.conf, or the program's "
    "own. To see the stack's reasons, rerun with NCCL_DEBUG=INFO, UCX_LOG_LEVEL=info or FI_LOG_LEVEL=info.",
    OPERATOR,
)

BY_CODE = {rule.code: rule for rule in (*RULES, UNDETERMINED)}
PRECEDENCE = {code: position for position, code in enumerate(BY_CODE, start=1)}


def _finding(rule: Rule, case: Case) -> Finding | None:
    evidence = rule.test(case)
    return (
        Finding(rule.code, evidence, rule.fix, rule.actor, tuple(rule.commands(case))) if evidence else None
    )


def explain(case: Case) -> tuple[Finding, ...]:
    """Every cause of a fallback, the main one first."""
    found: list[Finding] = []
    for rule in RULES:
        if not (rule.is_inference and found) and (finding := _finding(rule, case)):
            found.append(finding)
    return tuple(found or filter(None, [_finding(UNDETERMINED, case)]))


def explain_design(case: Case) -> tuple[Finding, ...]:
    """TCP by design is no fault, but sometimes there is a faster choice."""
    return tuple(filter(None, [_finding(nccl.gloo_backend, case)]))


def foresee(case: Case) -> tuple[Finding, ...]:
    """What would keep a job that starts now off RDMA, as far as that is certain before it runs."""
    return tuple(filter(None, (_finding(rule, case) for rule in RULES if not rule.is_inference)))
