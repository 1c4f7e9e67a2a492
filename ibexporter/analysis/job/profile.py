"""What a job's processes show about it: which are ranks, and what they run on."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum

from msgspec.structs import replace

from ibexporter.model.records import Record
from ibexporter.model.workload import Process, Runtime, count

OPEN_MPI, INTEL_MPI, MVAPICH, MPICH, NCCL, RCCL = "Open MPI", "Intel MPI", "MVAPICH", "MPICH", "NCCL", "RCCL"
UCX, LIBFABRIC = "UCX", "libfabric"
SEGMENTS = {"sm_segment": OPEN_MPI, "vader_segment": OPEN_MPI, "Intel_MPI_": INTEL_MPI, "mpich_shm": MPICH}

# They carry a job's start-up, standard streams and file copies, which never use RDMA.
LAUNCHERS = re.compile(
    r"srun|sbcast|slurmstepd|ssh|sshd.*|scp|sftp.*|rsync|mpirun.*|mpiexec.*|orted|orterun|prte.*"
    r"|hydra_.*|pmi_proxy|flux-.*|pbs_tmrsh|pbsdsh|blaunch|res"
)
# The size of the job, and of its part on this node, as each kind of launcher states them.
WORLD_SIZES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
NO_RUNTIME = Runtime()


class Role(Enum):
    """Of a socket's process. Where several share a socket, the highest counts."""

    LAUNCHER = 0
    OTHER = 1
    RANK = 2  # uses a stack that can do RDMA


class Profile(Record, frozen=True):
    sockets: dict[int, Role] = {}  # by inode
    ranks: frozenset[tuple[int, int]] = frozenset()  # PID and start time
    ranks_on_shared_memory: int = 0
    stacks: tuple[str, ...] = ()
    runtime: Runtime = NO_RUNTIME  # of the process that speaks for the job
    device_files: frozenset[str] = frozenset()
    can_hide: bool = False
    networks: frozenset[int] = frozenset()  # where its traffic can be
    spans_nodes: bool | None = None  # as its launcher says


def library(runtime: Runtime, pattern: str) -> str:
    """The path of a mapped library whose file name starts with the pattern, or ""."""
    return next((path for path in runtime.mapped if re.match(pattern, path.rpartition("/")[2])), "")


def uses_shared_memory(runtime: Runtime) -> bool:
    return any("/" not in entry for entry in runtime.mapped)


def can_hide(runtime: Runtime) -> bool:
    """Whether it makes queue pairs through DEVX, where the device allows that. The kernel does not list those."""
    return bool(library(runtime, "nvshmem_transport|libdoca_gpunetio")) or (
        bool(library(runtime, "libuct_ib")) and not ucx_avoids_devx(runtime.environment)
    )


def ucx_avoids_devx(settings: Mapping[str, str]) -> bool:
    is_off = settings.get("UCX_IB_MLX5_DEVX", "").lower() in ("n", "no", "0", "off")
    uses_verbs = is_off or "rcqp" not in settings.get("UCX_IB_MLX5_DEVX_OBJECTS", "rcqp").lower()
    # DC targets are not listed however they are made.
    return uses_verbs and not ucx_allows(settings.get("UCX_TLS", "all"), ("dc", "dc_x", "dc_mlx5"))


def ucx_allows(setting: str, aliases: Sequence[str]) -> bool:
    """Whether UCX_TLS lets through the RDMA transport that goes by these names."""
    names = {name.lstrip("\\").partition(":")[0] for name in setting.removeprefix("^").split(",")}
    return names.isdisjoint(("all", "ib", *aliases)) == setting.startswith("^")


def stacks_of(runtime: Runtime) -> tuple[str, ...]:
    found = []
    # PyTorch loads MPI and NCCL whether it uses them or not.
    is_bystander = "gloo_tcp_loop" in runtime.threads and not library(runtime, "mca_")
    if (path := library(runtime, "libmpi")) and not is_bystander:
        found.append(_mpi_flavour(path.lower(), runtime))
    elif not path and not is_bystander:  # linked statically, and known by its shared memory
        found += sorted({stack for segment, stack in SEGMENTS.items() if segment in runtime.mapped})[:1]
    if "nccl-" in runtime.mapped or "pt_nccl_watchdg" in runtime.threads or "NCCL " in runtime.threads:
        found.append(RCCL if library(runtime, r"librccl\.") else NCCL)
    # These load their modules only when they are started.
    if not found and ("ucx_shm_posix" in runtime.mapped or library(runtime, "libuct_")):
        found.append(UCX)
    if not found and library(runtime, r"lib\w+-fi\.so"):
        found.append(LIBFABRIC)
    return tuple(found)


def _mpi_flavour(path: str, runtime: Runtime) -> str:
    if library(runtime, "libopen-pal") or re.search(r"libmpi(-\w+)?\.so\.[24]0|open-?mpi", path):
        return OPEN_MPI
    if "mvapich" in path:
        return MVAPICH
    is_intel = re.search("oneapi|impi|intel-?mpi|intel/.*mpi/", path) or "Intel_MPI_" in runtime.mapped
    # Only Intel's libfabric has this provider.
    return INTEL_MPI if is_intel or library(runtime, "libmlx-fi") else MPICH


def may_use_fabric(processes: Sequence[Process]) -> bool:
    return any(process.devices or (process.runtime and stacks_of(process.runtime)) for process in processes)


def build_profile(processes: Sequence[Process], uid: int | None) -> Profile:
    """Only the processes of `uid` may speak for the job, or any if that is None."""
    # Ranks share one runtime object where theirs are equal, so each kind is looked at once.
    runtimes = {id(p.runtime): p.runtime for p in processes if p.runtime}
    stacks = {key: stacks_of(runtime) for key, runtime in runtimes.items()}
    by_role: dict[Role, list[Process]] = {role: [] for role in Role}
    for process in processes:
        # A name is the process's own to choose, so it excuses nothing that has a stack loaded.
        other = Role.LAUNCHER if LAUNCHERS.fullmatch(process.name) else Role.OTHER
        by_role[Role.RANK if stacks.get(id(process.runtime)) else other].append(process)
    ranks = by_role[Role.RANK]
    workers = ranks or by_role[Role.OTHER]
    runtime = _speaker(*([p for p in group if uid in (p.uid, None)] for group in (workers, processes)))
    return Profile(
        sockets={inode: role for role in Role for process in by_role[role] for inode in process.sockets},
        ranks=frozenset((process.pid, process.started) for process in ranks),
        ranks_on_shared_memory=sum(uses_shared_memory(p.runtime or NO_RUNTIME) for p in ranks),
        stacks=tuple(sorted({stack for found in stacks.values() for stack in found})),
        runtime=runtime,
        device_files=frozenset(device for process in processes for device in process.devices),
        can_hide=any(map(can_hide, runtimes.values())),
        networks=frozenset(process.network for process in workers if process.network and process.sockets),
        spans_nodes=_spans_nodes(runtime),
    )


def _speaker(workers: Sequence[Process], everyone: Sequence[Process]) -> Runtime:
    runtime = max(workers, key=lambda p: len(p.sockets), default=Process(0)).runtime or NO_RUNTIME
    if runtime.environment:
        return runtime
    # Setting a process's title wipes the environment that /proc shows. Its parent's is the next best.
    inherited = next((p.runtime.environment for p in everyone if p.runtime and p.runtime.environment), {})
    return replace(runtime, environment=inherited) if workers else runtime


def _spans_nodes(runtime: Runtime) -> bool | None:
    for names in WORLD_SIZES:
        world, local = (count(runtime.environment.get(name, "")) for name in names)
        if world and local:
            return world > local
    return None
