"""Every driver gives the same families, in bytes, and nothing is counted twice."""

import pytest

from ibexporter.kernel import drivers
from tests.support.tree import TRAFFIC, write

FAMILIES = (
    *("ib_port_data_transmitted_bytes_total", "ib_port_data_received_bytes_total"),
    *("ib_port_packets_transmitted_total", "ib_port_packets_received_total"),
)
EXPECTED = [8000, 16000, 30, 40]


def standard(unit):
    return {
        f"counters/{name}": value
        for name, value in zip(TRAFFIC, (8000 // unit, 16000 // unit, 30, 40), strict=True)
    }


def hardware(names):
    return {f"hw_counters/{name}": value for name, value in zip(names.split(), EXPECTED, strict=True)}


IRDMA = {
    "ip4OutOctets": 5000,
    "ip6OutOctets": 3000,
    "ip4InOctets": 16000,
    "ip6InOctets": 0,
    "ip4OutMcastOctets": 7,
}
IRDMA |= {"ip4OutPkts": 20, "ip6OutPkts": 10, "ip4InPkts": 1, "ip6InPkts": 39}
PLAIN = hardware("tx_bytes rx_bytes tx_pkts rx_pkts")
CASES = [
    ("mlx5", "mlx5_core", standard(4)),
    ("mlx4", "mlx4_core", standard(4)),
    ("mthca", "ib_mthca", standard(4)),
    ("qib", "ib_qib", standard(4)),
    ("hfi1", "hfi1", standard(8)),
    (
        "hfi1",
        "hfi1",
        hardware("TxWords RxWords TxPkt RxPkt") | {"hw_counters/TxWords": 2000, "hw_counters/RxWords": 4000},
    ),
    ("bnxt_re", "bnxt_en", PLAIN),
    (
        "bnxt_re",
        "bnxt_en",
        dict.fromkeys(PLAIN, 9)
        | hardware("tx_roce_only_bytes rx_roce_only_bytes tx_roce_only_pkts rx_roce_only_pkts"),
    ),
    ("irdma", "ice", {f"hw_counters/{name}": value for name, value in IRDMA.items()}),
    ("efa", "efa", PLAIN),
    ("erdma", "erdma", hardware("tx_bytes_cnt rx_bytes_cnt tx_packets_cnt rx_packets_cnt")),
    ("mana", "mana", hardware("tx_bytes rx_bytes tx_packets rx_packets")),
    (
        "ionic",
        "ionic",
        hardware("tx_rdma_ucast_bytes rx_rdma_ucast_bytes tx_rdma_ucast_pkts rx_rdma_ucast_pkts"),
    ),
    ("rxe", None, hardware("sent_bytes rcvd_bytes sent_pkts rcvd_pkts")),
    ("unknown", "future_driver", standard(4)),
]


@pytest.mark.parametrize(("driver", "module", "files"), CASES, ids=[case[0] for case in CASES])
def test_bytes_and_packets_of_a_renamed_device(tree, node, driver, module, files):
    write(tree.device("renamed0", module, standard=()).path, files)
    metrics = node.tick()
    assert [metrics.value(family) for family in FAMILIES] == EXPECTED
    assert metrics.value("ib_port_info", driver=driver) == 1


def test_every_driver_is_tested():
    assert {driver.name for driver in drivers.DRIVERS} == {case[0] for case in CASES} - {"unknown"} | {"siw"}


@pytest.mark.parametrize(("name", "files"), [("siw0", ()), ("rxe0", ("sent_pkts", "rcvd_pkts"))])
def test_a_driver_with_no_byte_counter_says_so(tree, node, name, files):
    tree.device(name, None, standard=(), hardware=files)
    metrics = node.tick()
    assert metrics.value("ib_port_feature", feature="bytes", status="no_counter") == 1
    assert metrics.value("ib_port_info", driver=name[:3]) == 1
    assert not metrics.find(FAMILIES[0])


def test_hardware_counters_are_named_generic_or_gauges(tree, node):
    port = tree.device("bnxt_re0", "bnxt_en")
    port.hardware(out_of_buffer=3, active_qps=7, seq_err_naks_rcvd=9, lifespan=10)
    metrics = node.tick()
    assert metrics.value("ib_out_of_buffer_drops_total") == 3
    assert metrics.value("ib_port_hw_value", counter="active_qps") == 7
    assert metrics.labels("ib_port_hw_total", "counter") == {"seq_err_naks_rcvd"}


def test_hfi1_lanes(tree, node):
    port = tree.device("hfi1_0", "hfi1")
    port.hardware(TxFlitVL1=10, TxPktVL1=2, TxWaitVL15=5, **{"XmitDscdVl0,32": 4})
    write(port.device_path / "hw_counters", {"DcRxFlitVl1": 20, "DcRxPktVl1": 3, "DcRcvFlits": 99})
    port.set(**{f"sl2sc/{n}": n + 1 for n in range(16)}, **{f"sc2vl/{n + 1}": n % 2 for n in range(16)})
    metrics = node.tick()
    lane = {"port": "1", "vl": "1"}
    assert [metrics.value(f"ib_vl_{d}_bytes_total", **lane) for d in ("transmitted", "received")] == [80, 160]
    assert [metrics.value(f"ib_vl_{d}_packets_total", **lane) for d in ("transmitted", "received")] == [2, 3]
    assert metrics.value("ib_vl_transmit_wait_total", vl="15") == 5
    assert metrics.value("ib_vl_transmit_discards_total", vl="0") == 4
    assert metrics.value("ib_device_hw_total", counter="DcRcvFlits") == 99
    assert metrics.value("ib_sl_vl_info", sl="3", vl="1") == 1
    assert metrics.value("ib_port_feature", feature="lanes", status="available") == 1


def test_labels_to_join_on(tree, node):
    tree.device(netdev="ib0", pci="0000:3b:00.0", **{"gids/0": "fe80:0000:0000:0000:0002:c903:0001:0203"})
    assert node.tick().find("ib_port_info")[0].labels == {
        "device": "mlx5_0",
        "port": "1",
        "driver": "mlx5",
        "link_layer": "InfiniBand",
        "netdev": "ib0",
        "pci_address": "0000:3b:00.0",
        "numa_node": "1",
        "guid": "0002:c903:0001:0203",
        "lid": "17",
    }


def test_switchdev_ports_and_plane_views_do_not_repeat_bytes(tree, node):
    tree.device("mlx5_0", ports=40, link_layer="Ethernet")
    tree.device("mlx5_1", pci="0000:77:00.0")
    tree.device("smi0", pci="0000:77:00.0", ports=2)
    tree.device("mlx4_0", "mlx4_core", ports=2)
    ports = {(s.labels["device"], s.labels["port"]) for s in node.tick().find(FAMILIES[0])}
    assert ports == {("mlx5_0", "1"), ("mlx5_1", "1"), ("mlx4_0", "1"), ("mlx4_0", "2")}


def test_a_virtual_function_has_its_own_bytes_but_not_the_physical_ports_errors(tree, node):
    physical, virtual = tree.device("mlx5_0"), tree.device("mlx5_4")
    (virtual.device_path / "device/physfn").symlink_to((physical.device_path / "device").resolve())
    metrics = node.tick()
    assert metrics.labels(FAMILIES[0], "device") == {"mlx5_0", "mlx5_4"}
    assert metrics.labels("ib_symbol_error_total", "device") == {"mlx5_0"}


def test_a_rename_or_a_bond_replaces_devices_and_loses_none(tree, node):
    for name, pci in (("mlx5_0", "0000:10:00.0"), ("mlx5_2", "0000:20:00.0"), ("mlx5_3", "0000:20:00.1")):
        tree.device(name, pci=pci)
    node.tick()
    for name in ("mlx5_0", "mlx5_2", "mlx5_3"):
        tree.remove_device(name)
    assert len(node.tick().find("ib_device_lost")) == 3
    tree.device("ibp16s0", pci="0000:10:00.0")
    tree.device("mlx5_bond_0", pci="0000:20:00.0")
    metrics = node.tick()
    assert metrics.labels(FAMILIES[0], "device") == {"ibp16s0", "mlx5_bond_0"}
    assert not metrics.find("ib_device_lost")


def test_a_device_that_is_made_anew_between_two_samples_is_described_anew(tree, node, tmp_path):
    tree.device()
    node.tick(times=30)
    # The old link is kept, so that the new one cannot get its inode.
    (tree.sys / "class/infiniband/mlx5_0").rename(tmp_path / "old")
    write(tree.device().device_path, {"fw_ver": "4.5.6"})
    assert [device.firmware_version for device in node.sample().devices] == ["4.5.6"]
