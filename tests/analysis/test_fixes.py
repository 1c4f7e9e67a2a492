"""The lines to paste: each is offered only where the node shows that it helps."""

import pytest
from msgspec.structs import replace

from ibexporter.diagnoses import causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.diagnoses.findings import settings
from ibexporter.model import profile
from ibexporter.model.hardware import Gid, GpuDirect
from ibexporter.model.workload import Runtime, SettingsFile

VERBS = ("/lib/libibverbs.so.1", "/lib/libmlx5.so.1")
UCX = ("/lib/libucp.so.0", "/lib/libuct_ib.so.0", *VERBS)
OFI = ("/lib/libfabric.so.1", *VERBS)
OMPI = ("/lib/libmpi.so.40",)
NCCL = ("/lib/libnccl.so.2", "/lib/libcuda.so.1", "nccl-", *VERBS)
NEW_NCCL = ("/lib/libnccl.so.2.27.5", *NCCL[1:])
STORE = ("/mooncake/store.so", *VERBS)

MLX5 = {"name": "mlx5_0"}
ROCE = {"name": "mlx5_1", "link_layer": "Ethernet", "netdev": "eth1"}
DEAD = {"name": "mlx5_2", "state": "1: DOWN"}
EFA = {"name": "rdmap0s0", "module": "efa"}
INTEL = {"name": "irdma0", "module": "ice", "link_layer": "Ethernet"}
BROADCOM = {"name": "bnxt_re0", "module": "bnxt_en", "link_layer": "Ethernet"}
SOFT = {"name": "rxe0", "module": "rdma_rxe", "link_layer": "Ethernet"}
THROUGH_OFI = [
    "export OMPI_MCA_pml=ob1 OMPI_MCA_btl=^uct,openib OMPI_MCA_btl_ofi_mode=2",
    "export FI_UNIVERSE_SIZE=4 FI_OFI_RXM_USE_SRX=0",
    "export FI_OFI_RXM_MSG_TX_SIZE=128 FI_OFI_RXM_MSG_RX_SIZE=128",
]
FORCED = "OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self"


def parse(text):
    return dict(setting.split("=", 1) for setting in text.split())


@pytest.fixture
def case_of(tree, node):
    def make(adapters, mapped, exported="", in_file=""):
        for adapter in adapters:
            tree.device(**adapter)
        file = SettingsFile(
            "/etc/site.conf", prefix="", settings={name: (value, 1) for name, value in parse(in_file).items()}
        )
        runtime = Runtime(parse(exported), mapped, device_files={"uverbs0": True}, files=(file,))
        return JobFacts(profile.stacks_of(runtime), runtime, node.sample().ports, holds_device=False)

    return make


FIXES = {
    "shared memory stays": ([SOFT], OMPI + OFI, FORCED, "", THROUGH_OFI),
    "nor does cm stay": (
        [SOFT],
        OMPI + OFI,
        "OMPI_MCA_pml=cm FI_PROVIDER=tcp",
        "",
        ["unset FI_PROVIDER", *THROUGH_OFI],
    ),
    "around UCX on Soft-RoCE": ([SOFT], OMPI + OFI + UCX, "OMPI_MCA_pml=ucx UCX_TLS=tcp", "", THROUGH_OFI),
    "no way around UCX": ([SOFT], UCX, "UCX_NET_DEVICES=eth1", "", []),
    "libfabric may lose to TCP on hardware": ([INTEL], OMPI + OFI, FORCED, "", []),
    "no provider for the adapter": ([SOFT], (*OMPI, *OFI, "/lib/libsiw-rdmav34.so"), FORCED, "", []),
    "UCX with verbs": ([BROADCOM], OMPI + UCX, FORCED, "", ["export OMPI_MCA_pml=ucx"]),
    "UCX without verbs": ([BROADCOM], (*OMPI, UCX[0], *VERBS), FORCED, "", []),
    "nothing added on mlx5": ([MLX5], OMPI + UCX, FORCED, "", ["unset OMPI_MCA_pml", "unset OMPI_MCA_btl"]),
    "NCCL_NET is removed": ([MLX5], NCCL, "NCCL_NET=Socket", "", ["unset NCCL_NET"]),
    "no value undoes NCCL_NET": ([EFA], NCCL, "", "NCCL_NET=Socket", []),
    "the site's ports come back": (
        [MLX5],
        NCCL,
        "NCCL_IB_HCA=x",
        "NCCL_IB_HCA=mlx5_0",
        ["unset NCCL_IB_HCA"],
    ),
    "a file is overridden": ([MLX5], UCX, "", "UCX_TLS=tcp", ["export UCX_TLS=all"]),
    "NCCL on two networks": ([MLX5, ROCE], NCCL, "NCCL_IB_HCA=mlx4", "", []),
    "UCX on two networks": ([MLX5, ROCE], UCX, "UCX_NET_DEVICES=eth9", "", []),
    "NCCL's port is down": ([MLX5, DEAD], NCCL, "NCCL_IB_HCA=mlx5_2", "", []),
    "UCX's port is down": ([MLX5, DEAD], UCX, "UCX_NET_DEVICES=mlx5_2:1", "", []),
    "Mooncake's port is down": ([MLX5, DEAD], STORE, "MOONCAKE_DEVICE=mlx5_2", "", []),
    "only the wrong name goes": (
        [ROCE],
        OMPI + OFI,
        "OMPI_MCA_pml=cm FI_VERBS_IFACE=eth1 FI_VERBS_DEVICE_NAME=hfi1_0",
        "",
        ["unset FI_VERBS_DEVICE_NAME"],
    ),
    "the store": ([MLX5], STORE, "MOONCAKE_PROTOCOL=tcp", "", ["export MOONCAKE_PROTOCOL=rdma"]),
    "the store on EFA": ([EFA], STORE, "MOONCAKE_PROTOCOL=tcp", "", []),
    "two stacks": (
        [MLX5],
        NCCL + UCX,
        "UCX_TLS=tcp NCCL_IB_DISABLE=1",
        "",
        ["unset UCX_TLS", "unset NCCL_IB_DISABLE"],
    ),
}


@pytest.mark.parametrize("name", FIXES)
def test_a_fix_is_offered_only_where_it_helps(case_of, name):
    *situation, lines = FIXES[name]
    cause = causes.explain(case_of(*situation))[0]
    assert (list(cause.commands), cause.inferred, cause.code == "undetermined") == (lines, False, False)


@pytest.mark.parametrize(
    ("support", "exported", "in_file"),
    [
        (GpuDirect.PEER_MEMORY, "NCCL_NET_GDR_LEVEL=LOC", ""),
        (GpuDirect.PEER_MEMORY, "", "NCCL_NET_GDR_LEVEL=0"),
        (GpuDirect.DMA_BUF, "NCCL_DMABUF_ENABLE=0", ""),
        (GpuDirect.DMA_BUF, "", "NCCL_DMABUF_ENABLE=0#why"),
        (GpuDirect.NEITHER, "", ""),
    ],
)
def test_no_line_turns_gpudirect_on_as_acs_may_forbid_it(case_of, support, exported, in_file):
    case = case_of([MLX5], NCCL, exported, in_file)
    ports = [replace(port, device=replace(port.device, gpu_direct=support)) for port in case.ports]
    finding = settings.gpudirect_off(replace(case, ports=ports))
    assert (finding.code, finding.commands) == ("gpudirect_off", ())


def with_gids(case, *first_slots):
    """Each port gets the four GIDs of one IPv4 address, of which the last is routable RoCE v2."""
    tables = [tuple(Gid(first + n, n % 2 == 1, n > 1, n > 1) for n in range(4)) for first in first_slots]
    pairs = zip(case.ports, tables, strict=True)
    return replace(case, ports=[replace(port, info=replace(port.info, gids=gids)) for port, gids in pairs])


@pytest.mark.parametrize(
    ("check", "mapped", "exported", "first_slot"),
    [
        (settings.bad_gid, NCCL, "NCCL_IB_GID_INDEX=7", 0),
        (settings.bad_gid, UCX, "UCX_IB_GID_INDEX=7", 0),
        (settings.sparse_gids, NCCL, "", 4),
    ],
)
def test_a_pod_is_not_judged_by_the_nodes_gids(case_of, check, mapped, exported, first_slot):
    case = with_gids(case_of([ROCE], mapped, exported), first_slot)
    assert check(case).code == "bad_gid"
    assert check(replace(case, has_own_network=True)) is None


def test_a_pod_is_not_judged_by_the_nodes_interfaces(case_of):
    case = case_of([ROCE], OMPI + OFI, "OMPI_MCA_pml=cm FI_VERBS_IFACE=net1")
    assert causes.explain(case)[0].code == "libfabric_device_unmatched"
    assert causes.explain(replace(case, has_own_network=True))[0].code != "libfabric_device_unmatched"


@pytest.mark.parametrize(
    ("mapped", "exported", "first_slots", "lines"),
    [
        (NCCL, "NCCL_IB_GID_INDEX=0", (0, 0), ("export NCCL_IB_GID_INDEX=3",)),
        (NCCL, "NCCL_IB_GID_INDEX=0#why", (0, 4), ()),
        (NEW_NCCL, "NCCL_IB_GID_INDEX=0", (0, 4), ("unset NCCL_IB_GID_INDEX",)),
        (UCX, "UCX_IB_GID_INDEX=0", (0, 4), ("unset UCX_IB_GID_INDEX",)),
        (NCCL + UCX, "NCCL_IB_HCA=mlx5_1 UCX_NET_DEVICES=mlx5_3:1 UCX_IB_GID_INDEX=7", (0, 4), None),
    ],
)
def test_a_gid_index_must_fit_every_port_of_its_stack(case_of, mapped, exported, first_slots, lines):
    case = case_of([ROCE, ROCE | {"name": "mlx5_3", "netdev": "eth3"}], mapped, exported)
    finding = settings.bad_gid(with_gids(case, *first_slots))
    assert (finding and finding.commands) == lines
