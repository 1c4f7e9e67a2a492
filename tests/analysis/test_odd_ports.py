"""Ports that are down, gone or slow by design, beside those that are so by a fault."""

import pytest
from msgspec.structs import replace

from ibexporter.analysis.link.inventory import DeviceTable
from ibexporter.kernel import drivers
from ibexporter.model.hardware import Device, DeviceReading, Link, PortId, PortInfo, PortReading
from ibexporter.model.records import TX
from tests.support.simulation import MB, Node
from tests.support.tree import write

DOWN = {"state": "1: DOWN", "phys_state": "3: Disabled"}
UP = {"state": "4: ACTIVE", "phys_state": "5: LinkUp"}
HALF_WIDTH, OLDER_SWITCH = "200 Gb/sec (2X NDR)", "200 Gb/sec (4X HDR)"


def problems(node):
    node.sample(6)
    return {(port.id.device, name) for port in node.snapshot.ports for name in port.problems}


def flap(node, *ports):
    """Leaves them down, for the third time."""
    node.tick(times=2)
    for state in (UP, DOWN) * 3:
        for port in ports:
            port.set(**state)
        found = problems(node)
    return found


def test_a_virtual_function_that_pods_give_back(tree, node):
    physical = tree.device("pf", link_layer="Ethernet")
    assert flap(node, tree.device("vf", link_layer="Ethernet").make_virtual(physical)) == set()
    assert node.tick().labels("ib_port_transient", "device") == {"vf"}
    tree.remove_device("vf")
    metrics = node.tick()
    assert (metrics.value("ib_devices"), metrics.find("ib_device_lost")) == (1, [])


def test_a_virtual_function_shares_the_outages_of_its_own_physical_port(tree, node):
    broken, sound = tree.device("broken"), tree.device("sound")
    virtual = tree.device("vf").make_virtual(broken), tree.device("released").make_virtual(sound)
    assert flap(node, broken, *virtual) == {
        (device, name) for device in ("broken", "vf") for name in ("down", "flapping")
    }


def test_a_subfunction(tree, node):
    tree.device("pf", pci="0000:10:00.0")
    assert flap(node, tree.device("sf", "mlx5_core.sf", pci="0000:10:00.0/mlx5_core.sf.2")) == set()
    assert [device.physical_function for device in node.snapshot.devices] == ["", "0000:10:00.0"]


@pytest.mark.parametrize("driver", ["hv_netvsc", "virtio_net"])
def test_a_cloud_host_replaces_a_guests_function(tree, node, driver):
    tree.device("fabric")
    port = tree.device("ethernet", link_layer="Ethernet", netdev="eth1").enslave(driver)
    node.sample()
    (port.device_path / "device/net/eth1/master").unlink()
    node.sample(700)
    assert flap(node, port) == set()
    assert node.tick().value("ib_devices") == 1
    tree.remove_device("ethernet")
    assert not node.tick().find("ib_device_lost")


def test_a_guests_function_that_is_its_fabric_port(tree, node):
    port = tree.device("fabric", netdev="ib0")
    write(port.device_path / "device", {"vendor": "0x15b3", "device": "0x101e"})
    assert flap(node, port) == {("fabric", "down"), ("fabric", "flapping")}
    tree.remove_device("fabric")
    assert node.tick().labels("ib_device_lost", "device") == {"fabric"}


@pytest.mark.parametrize("board", ["MT_0000001121", "NVD0000000079"])
def test_nvswitch_management_ports_keep_only_their_identity(tree, node, board):
    tree.device("rail")
    write(tree.device("bridge", state="2: INIT").device_path, {"board_id": board})
    metrics = node.tick()
    assert [port.id.device for port in node.snapshot.ports] == ["rail"]
    assert metrics.labels("ib_info", "device") == {"rail", "bridge"}
    assert metrics.value("ib_devices") == 1
    tree.remove_device("bridge")
    assert not node.tick().find("ib_device_lost")


def test_an_unknown_bridge_is_known_by_the_mark_on_any_function_of_its_slot(tree, node):
    for slot, text in (("a3", b"SMDL=SW_MNG"), ("a4", b"MODL=CX755106A")):
        ports = [tree.device(f"mlx5_{slot}_{n}", pci=f"0000:{slot}:00.{n}") for n in range(2)]
        (ports[1].device_path / "device/vpd").write_bytes(
            b"\x82\x02\x00C7\x90\xff\x00VA\x0b" + text + b"\x78"
        )
    assert {port.id.device for port in node.sample().ports} == {"mlx5_a4_0", "mlx5_a4_1"}


@pytest.mark.parametrize("is_adapter", [False, True])
def test_a_management_port_is_no_adapter(is_adapter):
    table, port = DeviceTable(), PortReading(PortId("a", "1"), PortInfo("InfiniBand"), Link(4), (0, 0))
    table.keep({"a"}, ())
    assert table.has_had_adapter
    list(table.update(DeviceReading(0, Device("a", is_management=not is_adapter), (port,))))
    assert (table.has_had_adapter, bool(table.ports)) == (is_adapter, is_adapter)


@pytest.mark.parametrize(
    ("others", "degraded"),
    [
        ([{"rate": OLDER_SWITCH}], []),
        ([{"rate": "100 Gb/sec (2X HDR)"}], []),
        ([{"rate": HALF_WIDTH, "sm_lid": "0x7"}], []),
        ([{"rate": HALF_WIDTH}, {"rate": HALF_WIDTH}], []),
        ([{"rate": HALF_WIDTH}], [0]),
        ([{"rate": OLDER_SWITCH}, {"rate": HALF_WIDTH}], [1]),
    ],
)
def test_a_slower_port_of_the_same_model(tree, node, others, degraded):
    for number in range(3):
        tree.device(f"rail{number}")
    for number, files in enumerate(others):
        tree.device(f"other{number}", **files)
    assert problems(node) == {(f"other{number}", "below_siblings") for number in degraded}


def test_a_narrow_rail_where_each_rail_is_a_subnet(tree, node):
    tree.device("rail0", sm_lid="0x1")
    tree.device("rail1", sm_lid="0x2")
    tree.device("rail2", sm_lid="0x3", rate=HALF_WIDTH)
    assert problems(node) == {("rail2", "below_siblings")}


@pytest.mark.parametrize(
    ("module", "name", "finding"),
    [
        ("bnxt_en", "to_retransmits", "retransmitting"),
        ("bnxt_en", "rnr_naks_rcvd", "slow_receiver"),
        ("ionic", "tx_rdma_retx_pkts", "retransmitting"),
        ("ionic", "req_rx_rnr_retry_err", "slow_receiver"),
    ],
)
def test_a_job_is_told_of_retries_on_other_drivers(module, name, finding):
    node, counter = Node(), drivers.identify(module, (), "").hardware_counter(name)
    node.slow_counters = lambda adapter: {counter: int(adapter.carrier.total.packets[TX] / 100)}
    node.flow("A", 2 * MB)
    assert [found.code for found in node.run(60).view("A").findings] == [finding]


def test_a_dead_second_port_without_counters_causes_no_queries(monkeypatch):
    node, dead = Node(), PortReading(PortId("hca0", "2"), PortInfo("InfiniBand"), Link(), (None, None))
    read = node._read

    def with_dead_port(adapter):
        reading = read(adapter)
        return replace(reading, ports=(*reading.ports, dead))

    monkeypatch.setattr(node, "_read", with_dead_port)
    node.flow("A", 100 * MB)
    node.run(20)
    assert (node.labels("A"), node.queries) == ({"exclusive"}, 0)
