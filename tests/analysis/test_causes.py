"""Each cause, from the environment, maps and limits of a real process, read from outside it."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ibexporter.cli.checks import ANY_LIBRARY, ANY_STACK
from ibexporter.diagnoses import catalogue, causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.requests import check_requests
from ibexporter.kernel import allowlist
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model import profile
from ibexporter.model.hardware import GpuDirect
from ibexporter.model.workload import KnownProcess, Runtime
from tests.support.node import Node
from tests.support.testbed import start_rank
from tests.support.tree import Tree, write

VERBS = ("lib/libibverbs.so.1", "lib/libmlx5.so.1")
UCX = ("lib/libucp.so.0", "lib/ucx/libuct_ib.so.0", *VERBS)
OMPI, OFI = ("ompi/libmpi.so.40",), ("lib/libfabric.so.1", *VERBS)
NCCL = ("torch/libtorch_cpu.so", "torch/libnccl.so.2", "shm/nccl-Ab12Cd")
INTEL = ("oneapi/mpi/lib/libmpi.so.12",)
MOONCAKE, STORE = ("mooncake/engine.so", *VERBS), ("mooncake/store.so", *VERBS)
NIXL = ("nixl/libplugin_UCX.so", "nixl.libs/libucp-0a1b2c3d.so.0")
MLX5, BROADCOM = {}, {"name": "bnxt_re0", "module": "bnxt_en", "link_layer": "Ethernet"}
EFA, OMNI_PATH = {"name": "rdmap0s0", "module": "efa"}, {"name": "hfi1_0", "module": "hfi1"}

# The cause, the adapter, what the rank has mapped, its settings, and anything else about its situation.
CASES = [
    ("no_verbs_library", MLX5, NCCL, "", ""),
    ("no_verbs_provider", MLX5, (*NCCL, VERBS[0]), "", ""),
    ("verbs_provider_mismatch", BROADCOM, (*NCCL, VERBS[0], "lib/libbnxt_re-rdmav25.so"), "", "container"),
    ("no_device_in_container", MLX5, NCCL + VERBS, "", "container without devices"),
    (
        "enroot_hides_devices",
        MLX5,
        NCCL + VERBS,
        "MELLANOX_VISIBLE_DEVICES=none",
        "container without devices",
    ),
    ("container_mpi_without_rdma", MLX5, OMPI, "APPTAINER_CONTAINER=/a.sif", "container"),
    ("nccl_ib_disabled", MLX5, NCCL, "NCCL_IB_DISABLE=1", ""),
    ("nccl_ib_disabled", MLX5, ("rocm/librccl.so.1", NCCL[2]), "NCCL_IB_DISABLE=1", ""),
    ("nccl_forced_sockets", MLX5, NCCL, "NCCL_NET=SOCKET", ""),
    ("nccl_hca_unmatched", MLX5, NCCL + VERBS, "NCCL_IB_HCA=mlx5_4,mlx5_0:2", ""),
    ("nccl_hca_unmatched", MLX5, NCCL + VERBS, "NCCL_IB_HCA=^mlx5", ""),
    ("nccl_hca_unmatched", MLX5, NCCL + VERBS, "NCCL_IB_HCA==mlx5", ""),
    ("no_active_port", {"state": "2: INIT"}, NCCL + VERBS, "", ""),
    ("nccl_plugin_missing", {"name": "rdmap0s0", "module": "efa"}, NCCL + VERBS, "", ""),
    ("ucx_without_verbs", MLX5, OMPI + UCX[:1], "", ""),
    ("conda_openmpi", MLX5, ("miniconda3/envs/a/lib/libmpi.so.40",), "", ""),
    ("openmpi_without_ucx", MLX5, OMPI, "", ""),
    ("openmpi_prefers_tcp", BROADCOM, (*OMPI, *UCX, "lib/libbnxt_re-rdmav34.so"), "OMPI_MCA_btl=^openib", ""),
    ("no_verbs_library", MLX5, NCCL + OMPI, "OMPI_MCA_pml=ob1 OMPI_MCA_btl=^openib", ""),
    ("no_verbs_library", MLX5, NCCL + OMPI + UCX[:2], "UCX_TLS=tcp NCCL_IB_DISABLE=false", ""),
    ("ucx_forced_tcp", MLX5, UCX, "UCX_TLS=tcp", ""),
    ("openmpi_forced_tcp", MLX5, ("shm/sm_segment.n1",), "OMPI_MCA_pml=ob1", ""),
    ("openmpi_forced_tcp", EFA, OMPI, "OMPI_MCA_mtl=^ofi", ""),
    ("openmpi_without_ucx", OMNI_PATH, OMPI + UCX[:1], "OMPI_MCA_pml=^ucx", ""),
    ("openmpi_without_ucx", MLX5, (*OMPI, "lib/libopen-pal.so.80"), "OMPI_MCA_btl=openib,tcp", ""),
    ("ucx_devices_unmatched", MLX5, OMPI + UCX, "UCX_NET_DEVICES=mlx5_0", ""),
    ("ucx_devices_unmatched", MLX5, OMPI + UCX, "UCX_NET_DEVICES=mlx5_*", ""),
    ("ucx_forced_tcp", BROADCOM, OMPI + UCX, "OMPI_MCA_pml=ucx UCX_TLS=dc,tcp", ""),
    ("libfabric_forced_tcp", EFA, INTEL + OFI, "FI_PROVIDER=^efa", ""),
    ("intel_mpi_socket_provider", MLX5, INTEL + OFI, "I_MPI_FABRICS=shm:tcp FI_PROVIDER=^verbs", ""),
    ("openmpi_forced_tcp", MLX5, OMPI + UCX, "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self", ""),
    ("openmpi_forced_tcp", MLX5, OMPI, "OMPI_MCA_pml=^ucx", ""),
    ("ucx_devices_unmatched", MLX5, OMPI + UCX, "UCX_NET_DEVICES=ib0", ""),
    ("ucx_forced_tcp", MLX5, OMPI + UCX, "UCX_TLS=tcp,sm,self", ""),
    ("ucx_forced_tcp", MLX5, OMPI + UCX, "UCX_TLS=^ib", ""),
    ("ucx_verbs_mismatch", MLX5, OMPI + UCX, "UCX_TLS=^rc UCX_NET_DEVICES=mlx5_0:1", ""),
    ("device_not_accessible", MLX5, OMPI + UCX, "", "devices for root only"),
    (
        "ucx_skips_iwarp",
        {"name": "iwp0", "module": "ice"},
        (*OMPI, *UCX, "lib/libirdma-rdmav34.so"),
        "OMPI_MCA_pml=ucx",
        "iwarp",
    ),
    (
        "low_memlock",
        MLX5,
        NCCL + VERBS,
        "NCCL_IB_DISABLE=0 NCCL_IB_HCA=mlx5 NCCL_SOCKET_IFNAME=eth0",
        "low limit",
    ),
    ("intel_mpi_socket_provider", MLX5, INTEL + OFI, "", ""),
    ("intel_mpi_forced_tcp", MLX5, INTEL, "I_MPI_FABRICS=shm:tcp", ""),
    ("dapl_provider_unmatched", MLX5, INTEL, "I_MPI_DAPL_PROVIDER=ofa-v2-mlx4_0-1", ""),
    ("libfabric_forced_tcp", MLX5, INTEL + OFI, "FI_PROVIDER=tcp;ofi_rxm", ""),
    ("libfabric_device_unmatched", MLX5, INTEL + OFI, "FI_VERBS_DEVICE_NAME=hfi1_0", ""),
    ("psm3_forced_sockets", MLX5, INTEL + OFI, "FI_PROVIDER=psm3 PSM3_HAL=sockets", ""),
    ("mpich_without_rdma", MLX5, ("lib/libmpich.so.12",), "", ""),
    ("mvapich_hca_unmatched", MLX5, ("mvapich2/libmpi.so.12", *VERBS), "MV2_IBA_HCA=mlx4_0", ""),
    ("openib_cannot_connect", MLX5, OMPI + VERBS, "OMPI_MCA_btl_openib_allow_ib=1", ""),
    ("gloo_backend", MLX5, NCCL[:2], "", ""),
    ("no_device_files", MLX5, NCCL + VERBS, "", "no uverbs"),
    ("mooncake_forced_tcp", MLX5, MOONCAKE, "MC_FORCE_TCP=0", ""),
    ("mooncake_forced_tcp", MLX5, STORE, "MOONCAKE_MASTER=n1:50051", ""),
    ("mooncake_without_adapter", MLX5, STORE, "MOONCAKE_PROTOCOL=tcp MOONCAKE_CONFIG_PATH=/a.json", ""),
    # NCCL is up within the node, and another stack moves the data between nodes.
    ("ucx_without_verbs", MLX5, NCCL + VERBS + NIXL, "", ""),
    ("ucx_without_verbs", MLX5, (*NCCL, *VERBS, "lib/libnccl-net.so", *NIXL), "", ""),
    ("ucx_without_verbs", MLX5, (*NCCL, *VERBS, UCX[0], "lib/ucx/libuct_cuda.so.0"), "", ""),
    ("ucx_without_verbs", MLX5, NCCL + NIXL, "NCCL_IB_DISABLE=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=8", ""),
    ("ucx_forced_tcp", MLX5, NCCL + UCX, "UCX_TLS=tcp,cuda_copy", ""),
    ("mooncake_devices_unmatched", MLX5, NCCL + MOONCAKE, "MOONCAKE_DEVICE=mlx5_8,mlx5_9", ""),
    ("mooncake_devices_unmatched", MLX5, NCCL + MOONCAKE, "MC_TE_FILTERS=ib0 UCX_TLS=tcp", ""),
    ("mooncake_without_adapter", MLX5, NCCL + MOONCAKE, "MOONCAKE_DEVICE=mlx5_0", ""),
    ("nccl_ib_disabled", MLX5, NCCL + MOONCAKE, "NCCL_IB_DISABLE=1", ""),
    ("undetermined", MLX5, (*NCCL, *VERBS, "other/engine.so", UCX[0]), "UCX_TLS=tcp", ""),
    # A directory counts by its name, and not by letters within it.
    ("openmpi_without_ucx", MLX5, ("secondary/openmpi/lib/libmpi.so.40",), "", ""),
    ("openmpi_without_ucx", MLX5, ("spack/envs/a/lib/libmpi.so.40",), "", ""),
    ("mpich_without_rdma", MLX5, ("scimpi/lib/libmpi.so.12",), "", ""),
    ("mpich_without_rdma", MLX5, ("oneapi-2025/mpich-4.2/lib/libmpi.so.12",), "", ""),
    ("mpich_without_rdma", MLX5, ("openmpi-port/mpich/lib/libmpi.so.12",), "", ""),
    ("undetermined", MLX5, NCCL + VERBS, "", ""),
]


def observe(tree, processes, adapter, maps, settings, situation="", **plan):
    """The rank's environment, maps and threads are the kernel's. Its user, root and limits are made up."""
    port = tree.device(**adapter)
    environment = dict(setting.split("=", 1) for setting in settings.split())
    rank = start_rank(processes, tree.root / "files", maps, environment, **plan)
    path = tree.proc / str(tree.process(rank.pid, uid=os.getuid() + 1))
    for name in ("environ", "maps", "task"):
        (path / name).unlink(missing_ok=True)
        (path / name).symlink_to(f"/proc/{rank.pid}/{name}")
    write(path, {"limits": f"Max locked memory         {65536 if situation == 'low limit' else 'unlimited'}"})
    (path / "root").mkdir()
    (tree.proc / "1").mkdir()
    (tree.proc / "1/root").symlink_to(tree.root if "container" in situation else path / "root")
    if situation == "no uverbs":
        write(port.device_path / "device", {"infiniband_verbs/uverbs0/ibdev": None})
    elif "without devices" not in situation:
        write(path, {"root/dev/infiniband/uverbs0": ""})
        (path / "root/dev/infiniband/uverbs0").chmod(0o600 if "root only" in situation else 0o666)
    write(port.device_path, {"node_type": "4: RNIC" if situation == "iwarp" else "1: CA"})
    (process,) = ProcessReader(str(tree.proc)).read_all({rank.pid: KnownProcess()})
    return JobFacts(
        profile.stacks_of(process.runtime), process.runtime, Node(tree).sample().ports, holds_device=False
    )


@pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])
def test_the_cause_is_named_and_no_other(tree, processes, case):
    findings = causes.explain(observe(tree, processes, *case[1:]))
    assert [finding.code for finding in findings] == [case[0]]
    assert "unset " not in findings[0].commands


def test_every_cause_has_a_case():
    assert {case[0] for case in CASES} == set(catalogue.CAUSES)


def test_nccl_is_in_use_when_pytorch_has_its_watchdog(tree, processes):
    assert observe(tree, processes, MLX5, NCCL[:2], "", threads=["pt_nccl_watchdg"]).stacks == ("NCCL",)


@pytest.mark.parametrize(
    ("adapter", "maps", "settings", "commands", "is_inferred"),
    [
        (MLX5, OMPI + UCX, "UCX_NET_DEVICES=mlx5_0", ["export UCX_NET_DEVICES=mlx5_0:1"], True),
        (MLX5, OMPI + UCX, "UCX_NET_DEVICES=mlx5_*", ["export UCX_NET_DEVICES=mlx5_0:1"], False),
        (BROADCOM, OMPI, "", [], True),
        ({"name": "qib0", "module": "ib_qib"}, OMPI, "", [], True),
        (OMNI_PATH, (*INTEL, OFI[0], "lib/libpsm2.so.2"), "", [], True),
        (EFA, INTEL + OFI[:1], "", [], True),
        (MLX5, NCCL, "", [], True),
    ],
)
def test_a_fix_names_only_what_would_work(tree, processes, adapter, maps, settings, commands, is_inferred):
    cause = causes.explain(observe(tree, processes, adapter, maps, settings))[0]
    assert (list(cause.commands), cause.inferred, bool(cause.confirm)) == (commands, is_inferred, is_inferred)


@pytest.mark.parametrize(
    ("ceiling", "actor", "block"),
    [(None, "user", ("unset NCCL_IB_DISABLE", "ulimit -l unlimited")), (1 << 23, "operator", ())],
)
def test_a_fix_is_one_block_and_is_whole_or_withheld(tree, processes, ceiling, actor, block):
    case = observe(tree, processes, MLX5, NCCL + VERBS, "NCCL_IB_DISABLE=1", "low limit")
    main, memlock = causes.explain(replace(case, runtime=replace(case.runtime, memlock_ceiling=ceiling)))
    assert (main.commands, memlock.actor, memlock.commands) == (block, actor, ())


@pytest.mark.parametrize(
    ("maps", "settings", "threads", "can_hide"),
    [
        (NCCL, "", [], False),
        (NCCL, "", ["NCCL Progress 0"], False),
        (NCCL, "", ["NCCL GIN P0-0"], True),
        (NCCL, "NCCL_GIN_TYPE=3", [], True),
        (NCCL[:2], "NCCL_GIN_TYPE=3", [], False),
        ((*NCCL, "lib/libnccl_ep.so"), "", [], True),
        ((*NCCL, "lib/libgdrapi.so.2.5"), "", [], True),
        ((*NCCL, "lib/libgdrapi.so.2.5"), "NCCL_GDRCOPY_ENABLE=1", [], False),
        ((*NCCL, "lib/libgdrapi.so.2.5"), "NCCL_GIN_ENABLE=0", [], False),
        (NCCL, "NCCL_GIN_TYPE=2", ["NCCL GIN P0-0"], False),
    ],
)
def test_nccl_can_hide_its_queue_pairs_only_with_gin(tree, processes, maps, settings, threads, can_hide):
    case = observe(tree, processes, MLX5, maps + VERBS, settings, threads=threads)
    assert profile.can_hide(case.runtime) is can_hide


@pytest.mark.parametrize(
    ("files", "support"),
    [
        ({"nvidia/taint": "POE"}, GpuDirect.NEITHER),
        ({"nvidia/taint": "OE"}, GpuDirect.DMA_BUF),
        ({"nvidia/taint": "POE", "nvidia_peermem/version": "1"}, GpuDirect.PEER_MEMORY),
        ({}, None),
    ],
)
def test_the_nvidia_driver_is_told_from_sysfs(tree, node, files, support):
    tree.device()
    write(tree.sys / "module", files)
    assert node.sample().devices[0].gpu_direct is support


def test_another_stacks_settings_are_not_blamed(tree, processes):
    case = observe(
        tree, processes, MLX5, OMPI, "NCCL_IB_DISABLE=1 UCX_TLS=tcp I_MPI_FABRICS=tcp FI_PROVIDER=tcp"
    )
    assert [finding.code for finding in causes.explain(case)] == ["openmpi_without_ucx"]


TABLES = {"pkeys/1": "0x8002", "pkeys/2": "0x0003", **{f"sl2vl/{level}": level for level in range(16)}}
DAPL = (*INTEL, "lib/libdat2.so.2", "lib/libdaploscm.so.2")


@pytest.mark.parametrize(
    ("maps", "settings", "requested", "faults"),
    [
        (OMPI + UCX, "UCX_IB_PKEY=0x2 UCX_IB_SL=3 UCX_IB_TRAFFIC_CLASS=106", ["0x0002", "3 on 3", "106"], []),
        (OMPI + UCX, "UCX_IB_PKEY=auto UCX_IB_SL=auto", [], []),
        (OMPI + UCX, "UCX_IB_PKEY=0x8005", ["0x8005"], ["pkey_absent"]),
        (OMPI + UCX, "UCX_IB_PKEY=0x8003", ["0x8003"], ["pkey_limited_member"]),
        (OMPI + UCX, "UCX_IB_SL=15", ["15 on 15"], ["service_level_dropped"]),
        (OMPI + UCX, "UCX_IB_SL=16", [], ["value_invalid"]),
        (OMPI + UCX, "OMPI_MCA_btl_openib_ib_service_level=2", [], ["variable_ignored"]),
        (OMPI + UCX, "NCCL_IB_SL=2 UCX_IB_SL=2", ["2 on 2"], []),
        (NCCL + OMPI + UCX, "NCCL_IB_SL=2 UCX_IB_SL=3", ["2 on 2"], []),
        (NCCL, "NCCL_IB_SL=2#why", ["2 on 2"], []),
        (NCCL + NIXL, "UCX_IB_SL=3", ["3 on 3"], []),
        (NCCL, "NCCL_IB_PKEY=1 NCCL_IB_TC=41", ["0x8002", "41"], []),
        (NCCL, "NCCL_IB_PKEY=0x8002", ["index 32770"], ["pkey_absent"]),
        (DAPL, "DAPL_IB_PKEY=0x8002 DAPL_IB_SL=1", ["0x8002", "1 on 1"], []),
        (DAPL, "DAPL_IB_PKEY=0x0280", ["0x0280"], ["pkey_byte_swapped"]),
        (DAPL, "DAPL_IB_PKEY=0x0002", ["0x0002"], ["pkey_absent"]),
        (DAPL, "DAPL_IB_SERVICE_LEVEL=1", [], ["variable_ignored"]),
        (DAPL, "DAPL_IB_PKEY=0x8002 I_MPI_DAPL_PROVIDER=OpenIB-mlx5_0-1", [], ["variable_ignored"]),
    ],
)
def test_requests_are_checked_against_the_port(tree, processes, maps, settings, requested, faults):
    found, wrong = check_requests(causes.carrier(observe(tree, processes, TABLES, maps, settings)))
    assert [f"{r.value} on {r.lane}" if r.lane else r.value for r in found] == requested
    assert [fault.code for fault in wrong] == faults


def test_two_jobs_service_levels_can_be_compared_in_the_metrics(tree, node):
    tree.device(**TABLES)
    for job, level in ((1, 2), (2, 5)):
        environment = {"UCX_IB_SL": level, "UCX_IB_PKEY": "0x8005"}
        tree.slurm_job(
            job, tree.process(10 + job, environment=environment, mapped=("/libmpi.so.40", "/libucp.so.0"))
        )
    metrics = node.tick()
    levels = metrics.find("ib_job_requested_info", setting="service_level")
    assert [(s.labels["job_id"], s.labels["requested"], s.labels["vl"]) for s in levels] == [
        ("1", "2", "2"),
        ("2", "5", "5"),
    ]
    assert metrics.labels("ib_job_request_fault", "job_id", fault="pkey_absent") == {"1", "2"}

    write(tree.sys / "class/infiniband/mlx5_0/ports/1", {"pkeys/3": "0x8005"})
    assert not node.tick(16, times=4).find("ib_job_request_fault")


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    tree = Tree(tmp_path_factory.mktemp("ports"))
    tree.device(netdev="ib0", **TABLES)
    return Node(tree).sample().ports


values = st.text(max_size=20) | st.text("^=,:;x0189af[]*\\", max_size=8)


@given(settings=st.dictionaries(st.sampled_from(allowlist.TRANSPORT_VARIABLES), values, min_size=10))
def test_any_settings_get_a_known_answer(ports, settings):
    case = JobFacts(ANY_STACK, Runtime(settings, ANY_LIBRARY), ports, holds_device=False)
    assert {finding.code for finding in causes.explain(case)} <= set(catalogue.CAUSES)
    assert {fault.code for fault in check_requests(case)[1]} <= set(catalogue.REQUEST_FAULTS)
