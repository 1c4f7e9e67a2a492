"""`doctor` on made-up trees. The lab checks device files and providers."""

import json
import os
from importlib.resources import files
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from ibexporter.cli import checks
from ibexporter.diagnoses import node_checks
from ibexporter.model.counters import HARMLESS_WHEN_FULL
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


def warnings(node):
    """Of the checks on ports, with this node as the daemon too."""
    snapshot = node.sample(61)
    return [(c.topic, c.message) for c in node_checks.ports(snapshot, snapshot.ports) if c.status != "ok"]


def roce(tree, name, has_address):
    address = "0000:0000:0000:0000:0000:ffff:c000:0201" if has_address else "fe80:0000"
    return tree.device(
        name, link_layer="Ethernet", netdev=name, **{"gid_attrs/ndevs/0": name, "gids/0": address}
    )


def test_ports_that_are_odd_but_healthy(tree, node):
    tree.device("rail").counters(symbol_error=3, port_xmit_wait=2**32 - 1, port_xmit_discards=65535)
    tree.device("storage", rate="200 Gb/sec (4X HDR)")
    tree.device("spare", state="1: DOWN")
    tree.device("efa", "efa", standard=(), link_layer="Unspecified", sm_lid="0x0")
    write(tree.device("bridge", state="2: INIT").device_path, {"board_id": "MT_0000001121"})
    tree.device("released", state="1: DOWN").make_virtual(roce(tree, "pf", False)).move(4000)
    roce(tree, "guest", False).enslave()
    roce(tree, "bond_member", False)
    assert warnings(node) == []


def test_errors_that_rise_or_can_rise_no_more(tree, node):
    port = tree.device()
    node.sample()
    port.counters(symbol_error=12, link_error_recovery=255)
    assert [message for topic, message in warnings(node) if topic == "errors"] == [
        "mlx5_0/1 has counted link_error_recovery 255, symbol_error 12.",
        "mlx5_0/1: link_error_recovery can count no higher.",
    ]


def test_the_alert_ignores_the_same_full_counters():
    assert f'counter!~"{HARMLESS_WHEN_FULL}"' in (files("ibexporter.demo") / "alerts.yml").read_text()


@pytest.mark.parametrize("others", [0, 2])
def test_a_rail_without_an_address(tree, node, others):
    roce(tree, "bare", False)
    for number in range(others):
        roce(tree, f"rail{number}", True)
    assert warnings(node) == [("gids", "bare/1 has no RoCE GID with an IP address.")]


def test_a_host_whose_addresses_are_in_its_pods(tree, node):
    roce(tree, "vf", False).make_virtual(roce(tree, "pf", False))
    assert warnings(node) == []


def test_a_link_on_one_lane(tree, node):
    tree.device(rate="25 Gb/sec (1X EDR)")
    assert [topic for topic, _ in warnings(node)] == ["ports"]


def test_dat_conf_matters_only_to_dapl(tree, node, monkeypatch):
    write(tree.root, {"dat.conf": DAT})
    monkeypatch.setattr(checks, "DAT_FILES", [str(tree.root / "dat.conf")])
    assert list(checks.dat_conf(node.sample(), {})) == []
    assert [c.status for c in checks.dat_conf(node.snapshot, {"I_MPI_FABRICS": "shm:dapl"})] == ["fail"]


@pytest.mark.parametrize(("lanes", "status"), [("no_umad_module", "ok"), ("helper_unreachable", "warn")])
def test_lanes_are_optional(tree, node, lanes, status):
    tree.device()
    port = replace(node.sample().ports[0], lanes_status=lanes)
    report = SimpleNamespace(sources=(), unknown_reasons=(), unrecognised=(), ports=[port])
    assert [check.status for check in checks.exporter(report)] == ["ok", status]


@pytest.mark.parametrize(
    ("board", "commands"), [("BOARD", ("unset UCX_NET_DEVICES",)), ("STORAGE", ()), ("MT_0000001121", ())]
)
def test_a_selection_is_dropped_only_where_every_port_is_a_rail(tree, node, board, commands):
    for number in range(3):
        tree.device(f"mlx5_{number}")
    write(tree.device("mlx5_3").device_path, {"board_id": board})
    found = checks.environment(node.sample(), {b"UCX_NET_DEVICES": b"mlx5_0:1"})
    assert [check.commands for check in found if check.topic == "speed"] == [commands]


def test_the_unit_is_named_only_where_it_is_installed(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "UNIT_FILES", [tmp_path / "ibexporter.service"])
    assert [check.commands for check in checks.exporter(None)] == [()]
    (tmp_path / "ibexporter.service").touch()
    assert [check.commands for check in checks.exporter(None)] == [("systemctl start ibexporter",)]


@pytest.mark.parametrize(("link_layer", "is_offered"), [("InfiniBand", True), ("Ethernet", False)])
def test_perfquery_is_offered_for_the_one_infiniband_port(tree, node, link_layer, is_offered):
    tree.device("mlx5_3", link_layer=link_layer).counters(link_error_recovery=255)
    (fix,) = [check.fix for check in node_checks.ports(node.sample(), ()) if "no higher" in check.message]
    assert fix.startswith("perfquery -R -C mlx5_3 -P 1") if is_offered else not fix


@pytest.mark.parametrize(("reason", "status"), [("traffic_unattributable", "ok"), ("no_permission", "warn")])
def test_a_job_that_cannot_be_judged(reason, status):
    report = SimpleNamespace(sources=(), unknown_reasons=(reason,), unrecognised=(), ports=())
    assert [check.status for check in checks.exporter(report)] == [status]


def test_storage_ports_are_not_idle_rails(tree):
    tree.device("mlx5_0")
    for name in ("mlx5_1", "mlx5_2"):
        write(tree.device(name).device_path, {"board_id": "STORAGE"})
    assert not complaints(tree, UCX_NET_DEVICES="mlx5_0:1")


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


@pytest.mark.parametrize("variables", [{b"MC_FORCE_TCP": b"0"}, {b"MOONCAKE_DEVICE": b"mlx5_9"}])
def test_mooncakes_settings(tree, node, variables):
    tree.device()
    for given, status in (({}, "ok"), (variables, "fail")):
        assert [c.status for c in checks.environment(node.sample(), given) if c.topic == "settings"] == [
            status
        ]
