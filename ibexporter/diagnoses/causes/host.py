"""Causes in the node or the container, whatever the stack."""

from ibexporter.diagnoses.causes.cause_rule import rule
from ibexporter.diagnoses.entry import OPERATOR
from ibexporter.diagnoses.facts import JobFacts

LOW_MEMLOCK = 64 << 20
PROVIDERS = {"hfi1": "hfi1verbs", "qib": "ipathverbs", "irdma": "(irdma|i40iw)"}


@rule(
    "No RDMA port is active.",
    "Repair the link or the subnet manager, then restart the job.",
    OPERATOR,
)
def no_active_port(facts: JobFacts) -> str | None:
    if facts.active:
        return None
    states = [
        f"{p.id} {'has no subnet manager' if 'no_subnet_manager' in p.problems else 'is down'}"
        for p in facts.ports
    ]
    return f"No port is active: {', '.join(states) or 'the adapter is gone'}."


def _sees_no_device(facts: JobFacts) -> bool:
    return bool(facts.active) and facts.runtime.device_files == {} and not facts.holds_device


@rule(
    "enroot was told to hide the adapters.",
    "Let enroot pass the adapters in.",
    commands=lambda facts: ["export MELLANOX_VISIBLE_DEVICES=all"] if facts.has_mellanox else [],
)
def enroot_hides_devices(facts: JobFacts) -> str | None:
    if _sees_no_device(facts) and facts.get("MELLANOX_VISIBLE_DEVICES") in ("none", "void"):
        return f"{facts.show('MELLANOX_VISIBLE_DEVICES')}, and the ranks see no /dev/infiniband/uverbs*."
    return None


@rule(
    "The container has no RDMA device files.",
    "Pass /dev/infiniband into the container. With enroot set MELLANOX_VISIBLE_DEVICES=all; "
    "on Kubernetes request the RDMA resource.",
)
def no_device_in_container(facts: JobFacts) -> str | None:
    # In a container with its own PIDs there is no outside to compare with, but the kernel has made the files.
    is_contained = facts.runtime.in_container or any(
        p.device.is_live and p.device.files for p in facts.active
    )
    if _sees_no_device(facts) and is_contained and not enroot_hides_devices.test(facts):
        return "The ranks run in a container that has no /dev/infiniband/uverbs*."
    return None


@rule(
    "The job's user may not open the RDMA device files.",
    "Make /dev/infiniband/uverbs* readable and writable by all, as rdma-core's udev rules do.",
    OPERATOR,
)
def device_not_accessible(facts: JobFacts) -> str | None:
    files = facts.runtime.device_files
    if files and not any(files.values()) and not facts.holds_device:
        return f"The ranks' user may not open /dev/infiniband/{min(files)}."
    return None


@rule(
    "libibverbs has no provider for this adapter.",
    "Install the provider where the job runs: ibverbs-providers on Debian and Ubuntu, libibverbs on EL.",
    confirm="ibv_devinfo, where the job runs",
)
def no_verbs_provider(facts: JobFacts) -> str | None:
    names = [PROVIDERS.get(driver, driver) for driver in facts.drivers if driver != "unknown"]
    has_provider = not names or facts.library(f"lib({'|'.join(names)})[.-]")
    if not has_provider and facts.library("libibverbs") and not facts.holds_device:
        return f"libibverbs is loaded, but no provider for {' or '.join(facts.drivers)}."
    return None


@rule(
    "The node has no RDMA device files.",
    "Load the ib_uverbs module, and have rdma-core load it at boot.",
    OPERATOR,
    confirm="ls /dev/infiniband; lsmod | grep ib_uverbs",
)
def no_device_files(facts: JobFacts) -> str | None:
    if _sees_no_device(facts) and not any(port.device.files for port in facts.active):
        return "The adapter has no /dev/infiniband/uverbs* file."
    return None


@rule(
    "The container's verbs provider does not match the node's driver.",
    "Use the provider that matches the node's driver: bind the node's own into the container.",
    confirm="ibv_devinfo, in the container",
)
def verbs_provider_mismatch(facts: JobFacts) -> str | None:
    provider = facts.library(
        f"lib({'|'.join(PROVIDERS.get(name, name) for name in facts.drivers) or '-'})[.-]"
    )
    if facts.uses_nccl and facts.runtime.in_container and provider and not facts.holds_device:
        return f"{provider} is loaded and a port is active, yet no device is open."
    return None


@rule(
    "The MPI inside the Apptainer image cannot drive the fabric.",
    "Bind the node's MPI and verbs libraries into the container, or rebuild the image with UCX and rdma-core.",
    confirm="ucx_info -d; fi_info -l, in the container",
)
def container_mpi_without_rdma(facts: JobFacts) -> str | None:
    in_apptainer = not {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"}.isdisjoint(facts.runtime.environment)
    if facts.uses_mpi and in_apptainer and not facts.holds_device:
        return f"The ranks use {facts.mpi} under Apptainer, and have no RDMA device open."
    return None


@rule(
    "The limit on locked memory is too low to register buffers.",
    "Raise the limit. If it cannot be raised, the operator sets LimitMEMLOCK=infinity for the "
    "scheduler's daemon, and under Slurm PropagateResourceLimitsExcept=MEMLOCK.",
    commands=lambda facts: [f"ulimit -l {(facts.runtime.memlock_ceiling or 0) >> 10 or 'unlimited'}"],
    needs_operator=lambda facts: (
        facts.runtime.memlock_ceiling is not None and facts.runtime.memlock_ceiling < LOW_MEMLOCK
    ),
)
def low_memlock(facts: JobFacts) -> str | None:
    limit = facts.runtime.memlock
    return (
        f"The ranks may lock only {limit >> 10} KiB." if limit is not None and limit < LOW_MEMLOCK else None
    )
