"""What a job's processes show about it: which are ranks, and what they run on."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum

from msgspec.structs import replace

from ibexporter.model.records import Record
from ibexporter.model.workload import Process, Runtime, count

OPEN_MPI, INTEL_MPI, MVAPICH, MPICH, NCCL, RCCL = "Open MPI", "Intel MPI", "MVAPICH", "MPICH", "NCCL", "RCCL"
UCX, LIBFABRIC, MOONCAKE = "UCX", "libfabric", "Mooncake"
SEGMENTS = {"sm_segment": OPEN_MPI, "vader_segment": OPEN_MPI, "Intel_MPI_": INTEL_MPI, "mpich_shm": MPICH}
MPI_DIRECTORIES = {
    OPEN_MPI: "open-?mpi",
    MVAPICH: "mvapich",
    MPICH: "mpich",
    INTEL_MPI: "impi|intel-?(oneapi-)?mpi",
}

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
# The value of NCCL_GIN_TYPE for the backend GDAKI. The other backend, a proxy, makes listed queue pairs.
GIN_THROUGH_DEVX = "3"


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


def is_under(path: str, *names: str) -> bool:
    """Whether a directory of the path has one of these names, which are patterns, as a word of its own.

    So `impi` matches `impi/` and `impi-2021.9/`, and not `scimpi/`. A version may follow at once: `mvapich2/`.
    """
    directories = path.lower().rpartition("/")[0]
    return bool(re.search(f"(?<![a-z0-9])(?:{'|'.join(names)})(?![a-z])", directories))


def can_hide(runtime: Runtime) -> bool:
    """Whether it makes queue pairs through DEVX, where the device allows that. The kernel does not list those."""
    return (
        bool(library(runtime, "nvshmem_transport|libdoca_gpunetio"))
        or (bool(library(runtime, "libuct_ib")) and not ucx_avoids_devx(runtime.environment))
        or shows_gin(runtime)
    )


def shows_gin(runtime: Runtime) -> bool:
    """Whether NCCL seems to let the GPU drive the adapter (GIN), for which it makes queue pairs through DEVX.

    NCCL can from 2.28.7, but does so only when asked to, so its version says nothing. It may also leave no sign.
    """
    settings = runtime.environment
    backend = settings.get("NCCL_GIN_TYPE", "")
    if settings.get("NCCL_GIN_ENABLE") == "0" or backend not in ("", "-1", GIN_THROUGH_DEVX):
        return False
    # NCCL loads GDRCopy as GIN starts. Otherwise it does so only if it is told to.
    has_gdrcopy = library(runtime, "libgdrapi") and settings.get("NCCL_GDRCOPY_ENABLE", "0") == "0"
    is_asked_for = backend == GIN_THROUGH_DEVX or settings.get("NCCL_GIN_ENABLE") == "1"
    return _has_started_nccl(runtime) and bool(
        is_asked_for or has_gdrcopy or "NCCL GIN" in runtime.threads or library(runtime, "libnccl_ep")
    )


def _has_started_nccl(runtime: Runtime) -> bool:
    return "nccl-" in runtime.mapped or "pt_nccl_watchdg" in runtime.threads or "NCCL " in runtime.threads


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
        found.append(_mpi_flavour(path, runtime))
    elif not path and not is_bystander:  # linked statically, and known by its shared memory
        found += sorted({stack for segment, stack in SEGMENTS.items() if segment in runtime.mapped})[:1]
    # UCX and libfabric load their modules only when they are started. MPI or NCCL's plugin may have done that.
    has_ucx = "ucx_shm_posix" in runtime.mapped or library(runtime, "libuct_")
    is_lower_layer = bool(found) or (_has_started_nccl(runtime) and library(runtime, "lib[nr]ccl-net"))
    if _has_started_nccl(runtime):
        found.append(RCCL if library(runtime, r"librccl\.") else NCCL)
    if library(runtime, "libplugin_UCX") or (has_ucx and not is_lower_layer):  # the first is NIXL's
        found.append(UCX)
    if library(runtime, r"libtransfer_engine|engine\.|store\."):
        found.append(MOONCAKE)
    if not found and library(runtime, r"lib\w+-fi\.so"):
        found.append(LIBFABRIC)
    return tuple(found)


def _mpi_flavour(path: str, runtime: Runtime) -> str:
    # What the ranks have loaded counts before the name of a directory.
    if library(runtime, r"libopen-pal|libmpi(-\w+)?\.so\.[24]0"):
        return OPEN_MPI
    # Only Intel's libfabric has this provider.
    if "Intel_MPI_" in runtime.mapped or library(runtime, "libmlx-fi"):
        return INTEL_MPI
    # The nearest directory counts: an MPICH may be built with Intel's compiler, or lie in a project named for another.
    for directory in reversed(path.split("/")[:-1]):
        for flavour, pattern in MPI_DIRECTORIES.items():
            if is_under(f"{directory}/", pattern):
                return flavour
    return INTEL_MPI if re.search("/(intel|oneapi)/(.*/)?mpi/", path.lower()) else MPICH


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
        spans_nodes=spans_nodes(runtime),
    )


def _speaker(workers: Sequence[Process], everyone: Sequence[Process]) -> Runtime:
    runtime = max(workers, key=lambda p: len(p.sockets), default=Process(0)).runtime or NO_RUNTIME
    if runtime.environment:
        return runtime
    # Setting a process's title wipes the environment that /proc shows. Its parent's is the next best.
    inherited = next((p.runtime.environment for p in everyone if p.runtime and p.runtime.environment), {})
    return replace(runtime, environment=inherited) if workers else runtime


def spans_nodes(runtime: Runtime) -> bool | None:
    for names in WORLD_SIZES:
        world, local = (count(runtime.environment.get(name, "")) for name in names)
        if world and local:
            return world > local
    return None
