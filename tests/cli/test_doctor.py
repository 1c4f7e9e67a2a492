"""`doctor` on made-up trees. The lab checks device files and providers."""

import json
import os

import pytest

from tests.support import daemon
from tests.support.tree import write

pytestmark = pytest.mark.needs("prlimit")

DAT = """# a comment
ofa-v2-mlx4_0-1 u2.0 nonthreadsafe default libdaploscm.so.2 dapl.2.0 "mlx4_0 1" ""
ofa-v2-mlx5_0-1 u2.0 nonthreadsafe default libdaploscm.so.2 dapl.2.0 "mlx5_0 1" ""
"""


def doctor(tree, *flags, **environment):
    environment = {"PATH": os.environ["PATH"], **environment}
    return daemon.run(
        "doctor", *daemon.on(tree), *flags, prefix=("prlimit", "--memlock=65536"), env=environment
    )


def complaints(tree, **environment):
    checks = json.loads(doctor(tree, "--json", **environment).stdout)["checks"]
    return {
        (c["status"], c["topic"]): c["message"]
        for c in checks
        if c["status"] != "ok" and c["topic"] not in ("memlock", "exporter")
    }


def test_a_healthy_node_fails_only_on_its_low_limit(tree):
    tree.device()
    tree.device("mlx5_1", state="1: DOWN")
    result = doctor(tree)
    assert result.returncode == 1
    assert "mlx5_0/1 is active at 400 Gb/s" in result.stdout
    assert [line[:35] for line in result.stdout.splitlines() if line.startswith("fail")] == [
        "fail memlock    Only 64 KiB of memo"
    ]
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_no_adapter(tree):
    assert complaints(tree) == {("fail", "ports"): "No RDMA adapter is visible."}


def test_no_subnet_manager(tree):
    tree.device(state="2: INIT")
    assert "no subnet manager" in complaints(tree)["fail", "ports"]


def test_errors_rates_and_gids(tree):
    tree.device(rate="25 Gb/sec (1X EDR)").counters(symbol_error=12)
    roce = tree.device(
        "mlx5_1", link_layer="Ethernet", **{"gid_attrs/ndevs/0": "eth0", "gids/0": "fe80:0000"}
    )
    found = complaints(tree)
    assert set(found) == {("warn", "ports"), ("warn", "errors"), ("warn", "gids")}
    assert "symbol_error 12" in found["warn", "errors"]
    roce.set(**{"gid_attrs/ndevs/2": "eth0", "gids/2": "0000:0000:0000:0000:0000:ffff:c000:0201"})
    assert ("warn", "gids") not in complaints(tree)


@pytest.mark.parametrize(
    "setting", ["NCCL_IB_DISABLE=1", "UCX_NET_DEVICES=ib0", "UCX_IB_PKEY=0x8005", "FI_PROVIDER=tcp"]
)
def test_the_environment(tree, setting):
    tree.device()
    assert setting in complaints(tree, **dict([setting.split("=")]))["fail", "settings"]


def test_dat_conf(tree):
    tree.device()
    write(tree.root, {"dat.conf": DAT})
    path = str(tree.root / "dat.conf")
    assert complaints(tree, DAT_OVERRIDE=path) == {
        ("warn", "dat.conf"): f"{path} names absent or down ports in ofa-v2-mlx4_0-1."
    }
    assert ("fail", "dat.conf") in complaints(tree, DAT_OVERRIDE=path, I_MPI_DAPL_PROVIDER="ofa-v2-mlx4_0-1")


def test_a_file_in_the_home_directory(tree):
    tree.device()
    write(tree.root, {"ucx.conf": "UCX_TLS=tcp,self"})
    assert f"{tree.root}/ucx.conf:1" in complaints(tree, HOME=str(tree.root))["fail", "settings"]


def test_what_would_slow_a_job_down(tree):
    for number in range(4):
        tree.device(f"mlx5_{number}")
    assert not complaints(tree)
    assert "leaves 3 like ports idle" in complaints(tree, UCX_NET_DEVICES="mlx5_0:1")["warn", "speed"]
    write(tree.sys, {"module/nvidia/taint": "POE"})
    assert "nvidia_peermem" in complaints(tree)["warn", "speed"]


def test_a_bad_gid_index(tree):
    addresses = {"gids/0": "fe80:0000", "gids/1": "0000:0000:0000:0000:0000:ffff:c000:0201"}
    types = {"gid_attrs/types/0": "IB/RoCE v1", "gid_attrs/types/1": "RoCE v2", "gid_attrs/ndevs/1": "eth0"}
    tree.device(link_layer="Ethernet", **addresses, **types)
    assert "Index 1 is routable" in complaints(tree, NCCL_IB_GID_INDEX="0")["warn", "speed"]
    assert not complaints(tree, NCCL_IB_GID_INDEX="1")


@pytest.mark.parametrize(
    "setting", [{"I_MPI_FABRICS": "shm:tcp"}, {"I_MPI_DAPL_PROVIDER": "ofa-v2-mlx4_0-1"}]
)
def test_a_setting_that_only_an_old_intel_mpi_obeys_is_a_warning(tree, setting):
    tree.device()
    assert next(iter(setting)) in complaints(tree, **setting)["warn", "settings"]
