"""Adapters as they are really built."""

import random
from unittest.mock import Mock

import pytest

from ibexporter.kernel.rdma_netlink import RdmaNetlink
from ibexporter.sampler.ports import device
from tests.support.simulation import GB, KERNEL, Node, assert_own
from tests.support.tree import MLX5_HARDWARE, Port, write

SENT = "ib_port_data_transmitted_bytes_total"
RATE = "ib_rate_bytes_per_second"
GIGABIT = 125e6
PLANES = (3, 6, 9, 12)


def problems(metrics, **labels):
    return metrics.labels("ib_port_problem", "problem", **labels)


def feature(metrics, name):
    return metrics.labels("ib_port_feature", "status", feature=name)


def roce(tree, name="mlx5_0", module="mlx5_core", netdev="eth0", gigabits=200, **options):
    files = {"gid_attrs/ndevs/0": netdev} if netdev else {}
    return tree.device(name, module, link_layer="Ethernet", rate=f"{gigabits} Gb/sec", **files | options)


def four_planes(tree):
    first = roce(tree, netdev="", ports=12, state="1: DOWN", phys_state="3: Disabled")
    planes = [Port(first.device_path, number, first.uverbs) for number in PLANES]
    for plane in planes:
        plane.set(state="4: ACTIVE", phys_state="5: LinkUp")
    return planes


def test_four_planes_are_four_active_ports_and_one_that_fails_stays(tree, node):
    planes = four_planes(tree)
    metrics = node.tick()
    assert {s.labels["port"]: s.value for s in metrics.find("ib_state_id")} == dict.fromkeys(
        map(str, PLANES), 4
    )
    assert not problems(metrics)
    planes[0].set(state="1: DOWN")
    assert node.tick(130, times=2).labels("ib_port_problem", "port", problem="down") == {"3"}


@pytest.mark.parametrize("amounts", [(4000,) * 4, (4000, 8000, 2000, 400)], ids=["repeated", "their own"])
def test_planes_bytes_are_counted_once(tree, node, amounts):
    planes = four_planes(tree)
    tree.slurm_job(1, tree.process(10, holds=planes[:1]))
    node.tick(times=3)
    for _ in range(2):
        for plane, amount in zip(planes, amounts, strict=True):
            plane.move(amount)
        metrics = node.tick()
    total = 2 * sum(set(amounts))
    assert metrics.total(SENT) == metrics.total("ib_job_rdma_transmitted_bytes_total") == total
    assert metrics.value(RATE, port="3") == 200 * GIGABIT * (4 if len(set(amounts)) == 1 else 1)
    assert not problems(metrics)


def test_uplinks_are_told_from_representors_by_their_interfaces(tree, node, monkeypatch):
    roce(tree, netdev="", ports=6)
    names = {1: "pf0vf0", 2: "pf0vf1", 3: "p0", 4: "pf1vf0", 5: "pf1vf1", 6: "p1"}
    for number, name in names.items():
        write(tree.sys / f"class/net/eth{number}", {"phys_port_name": name})
    netlink = Mock(
        RdmaNetlink, has_parent=False, interfaces=lambda: {number: f"eth{number}" for number in names}
    )
    begin = device.DeviceSampler.__init__
    monkeypatch.setattr(
        device.DeviceSampler,
        "__init__",
        lambda self, *given: begin(self, *given) or setattr(self, "_netlink", netlink),
    )
    assert {(s.labels["port"], s.labels["netdev"]) for s in node.tick().find("ib_port_info")} == {
        ("3", "eth3"),
        ("6", "eth6"),
    }


def bond(tree, speed=400_000, states=("up", "up"), own_devices=1):
    write(
        tree.sys / "class/net/bond1",
        {"speed": speed, "bonding/mode": "802.3ad", "lower_eth0": "", "lower_eth1": ""},
    )
    write(tree.sys / "class/net/bond1.7", {"lower_bond1": ""})
    for number, state in enumerate(states):
        files = {"device/infiniband/rdma": ""} if number < own_devices else {}
        write(tree.sys / f"class/net/eth{number}", {"operstate": state, **files})


@pytest.mark.parametrize("netdev", ["bond1", "bond1.7"])
def test_a_bond_has_the_rate_of_its_members_and_a_lost_one_is_a_problem(tree, node, netdev):
    port = roce(tree, "mlx5_bond_0", netdev=netdev)
    write(port.device_path / "device", {"current_link_speed": "16.0 GT/s", "current_link_width": 16})
    bond(tree)
    node.tick()
    port.move(int(372 * GIGABIT))
    metrics = node.tick()
    assert metrics.value("ib_port_transmitted_peak_bytes_per_second") / metrics.value(RATE) == pytest.approx(
        0.93
    )
    assert not problems(metrics)
    bond(tree, 200_000, ("up", "down"))
    metrics = node.tick(61)
    assert (metrics.value(RATE), problems(metrics)) == (200 * GIGABIT, {"bond_degraded"})


def test_a_bond_whose_members_have_devices_of_their_own_changes_no_rate(tree, node):
    roce(tree, netdev="bond1")
    bond(tree, own_devices=2)
    assert node.tick().value(RATE) == 200 * GIGABIT


@pytest.mark.parametrize(
    ("addresses", "guids", "best", "expected"),
    [
        (("0000:01:00.0", "0002:01:00.0"), "aa", 16, set()),  # one card on two links
        (("0000:01:00.0",), "a", 4, set()),  # the other link is another host's
        (("0000:01:00.0", "0000:01:00.1"), "aa", 16, {"pcie_limited"}),  # two ports on one link
        (("0000:01:00.0", "0002:01:00.0"), "ab", 16, {"pcie_limited"}),
    ],
)
def test_a_port_behind_several_pcie_links(tree, node, addresses, guids, best, expected):
    for number, (address, guid) in enumerate(zip(addresses, guids, strict=True)):
        path = roce(tree, f"mlx5_{number}", pci=address).device_path
        write(path, {"sys_image_guid": f"0200:0000:0000:000{guid}"})
        speeds = dict.fromkeys(("current_link_speed", "max_link_speed"), "32.0 GT/s PCIe")
        write(path / "device", {"current_link_width": 4, "max_link_width": best, **speeds})
    assert problems(node.tick()) == expected


@pytest.mark.parametrize(("start", "expected"), [(0, {"congestion"}), (0.58, {"congestion"}), (0.999, set())])
def test_a_wait_counter_that_runs_into_its_ceiling_at_40_gigabytes_a_second(tree, node, start, expected):
    port = tree.device(hardware=(*MLX5_HARDWARE, "rp_cnp_handled"))
    port.counters(port_xmit_wait=int(start * 2**32))
    assert feature(node.tick(), "congestion") == {"available"}
    port.counters(port_xmit_wait=2**32 - 1)
    for _ in range(15):
        port.move(40 * 10**9)
        metrics = node.tick()
    assert (problems(metrics), feature(metrics, "congestion")) == (expected, {"saturated"})


@pytest.mark.parametrize("step", [1, 0.1])
def test_a_counter_that_is_refreshed_once_a_second_gives_no_doubled_peak(tree, node, step):
    port, chance = roce(tree, "bnxt_re0", "bnxt_en"), random.Random(1)
    node.tick()
    node.tick(2)
    began = node.now
    for beat in range(1, int(60 / step)):
        now = began + beat * step + chance.uniform(-0.004, 0.004)
        port.move(10**10 * int(now - began) - port.sent)
        node.sample(now - node.now)
    assert node.tick(0.01).value("ib_port_transmitted_peak_bytes_per_second") == pytest.approx(1e10, rel=0.02)


@pytest.mark.parametrize("name", ["hfi1_0", "opap24s0"])
def test_a_psm_job_holds_an_omni_path_device_under_any_name(tree, node, name):
    port = tree.device(name, "hfi1")
    write(tree.sys / "class/hfi1_user/hfi1_0", {"dev": "240:0"})
    tree.slurm_job(1, tree.process(10))
    (tree.proc / "10/fd/3").symlink_to("/dev/hfi1_0")
    node.tick(times=2)
    port.counters(port_xmit_data=1000)
    assert node.tick().value("ib_job_rdma_transmitted_bytes_total") == 8000
    assert node.snapshot.ports[0].info.mtu == 8192


def test_lustre_beside_a_hidden_job_with_8_kib_packets():
    node = Node(mtu=8192, gigabits=100)
    node.ucx("A", 2.9 * GB)
    node.flow(KERNEL, 7.1 * GB, pairs=20)
    assert_own(node.play(), "A", KERNEL, within=0.03)


@pytest.mark.parametrize(
    ("module", "stated", "speed", "expected"),
    [
        ("bnxt_en", 100, 400_000, 400),
        ("ice", 100, 50_000, 50),
        ("ice", 100, -1, None),
        ("efa", 100, None, None),
        ("efa", 400, None, 400),
        ("mlx5_core", 100, None, 100),
    ],
)
def test_a_rate_that_may_be_a_guess(tree, node, module, stated, speed, expected):
    roce(tree, "rdma0", module, "eth0" if speed else "", stated)
    write(tree.sys / "class/net/eth0", {"speed": speed})
    assert node.tick().value(RATE) == (expected and expected * GIGABIT)


def test_a_control_file_is_no_counter_and_a_read_that_fails_is_counted(tree, node):
    port = tree.device(hardware=("clear_counters", "lifespan", "own"))
    (port.path / "counters/VL15_dropped").unlink()
    (port.path / "counters/VL15_dropped").symlink_to("/sys/class/net/lo/speed")  # gives EINVAL
    metrics = node.tick()
    assert metrics.labels("ib_port_hw_total", "counter") == {"own"}
    assert metrics.value("ibexporter_source_errors_total", device="mlx5_0") == 1
    assert metrics.value("ibexporter_source_success", device="mlx5_0") == 1


def test_ionics_multicast_bytes_are_part_of_its_total(tree, node):
    roce(tree, "ionic_0", "ionic", standard=()).hardware(tx_rdma_ucast_bytes=700, tx_rdma_mcast_bytes=50)
    assert node.tick().value(SENT) == 750


@pytest.mark.parametrize(("is_counted", "status"), [(True, "counted"), (False, "not_counted")])
def test_whether_a_port_counts_ipoib_is_noticed(tree, node, is_counted, status):
    port, sent = tree.device(netdev="ib0"), 0

    def run(seconds, rdma):
        nonlocal sent
        for _ in range(seconds):
            sent += 500
            write(
                port.device_path / "device/net/ib0/statistics", {"tx_bytes": 2044 * sent, "tx_packets": sent}
            )
            port.move(rdma + 500 * 2076 * is_counted, 0)
            metrics = node.tick()
        return metrics

    run(35, rdma=0)
    tree.slurm_job(1, tree.process(10, holds=[port]))
    run(16, rdma=0)
    metrics = run(10, rdma=10**7)
    assert (metrics.value("ib_job_rdma_transmitted_bytes_total"), feature(metrics, "ipoib")) == (
        10**8,
        {status},
    )
