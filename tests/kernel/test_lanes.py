"""Lanes by management datagram and by ethtool."""

import errno
import shutil
import struct
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.inspector import datagrams
from ibexporter.inspector.client import UmadHelper
from ibexporter.kernel import mad, umad
from tests.support.tree import write

MELLANOX, PERFORMANCE, SUBNET = umad.MELLANOX, umad.PERFORMANCE, umad.DIRECTED_SUBNET


class Firmware:
    """Refuses what it does not have, and is silent on the classes that a key protects."""

    def __init__(self, attributes=(), mask=0x5A00, second_mask=0, otherwise=b"", keyed=()):
        info = struct.pack(">HHI", 0x0101, mask, second_mask << 5)
        self.attributes = {(PERFORMANCE, 1): info, (SUBNET, mad.PORT_INFO): bytes(64), **dict(attributes)}
        self.otherwise, self.keyed = otherwise, keyed
        self.traps, self.lids = 0, set()

    def get(self, mad_class, attribute, modifier, lid, pkey_index):
        self.lids.add(lid)
        if mad_class in self.keyed:
            self.traps += 1
            return None
        data = self.attributes.get((mad_class, attribute), self.otherwise)
        return data and data.ljust(192, b"\0")

    def close(self):
        pass


def add_umad(tree, device, number=0):
    write(tree.sys / f"class/infiniband_mad/umad{number}", {"ibdev": device, "port": 1})


@pytest.fixture
def adapter(tree, node, monkeypatch):
    """Gives every InfiniBand port this firmware, behind a helper that runs in this process."""
    reader = datagrams.PortReader(tree.sys)
    monkeypatch.setattr(datagrams, "time", SimpleNamespace(monotonic=lambda: node.now))
    monkeypatch.setattr(UmadHelper, "read", lambda _, request: reader.read(request))
    node.umad_socket = "in this process"

    def plug_in(firmware, name="mlx5_0", module="mlx5_core", **options):
        monkeypatch.setattr(umad, "Umad", lambda device, port: firmware)
        add_umad(tree, name, name[-1])
        return tree.device(name, module, **options)

    return plug_in


def lanes(metrics):
    found = (
        s for s in metrics.samples if s.name.startswith(("ib_vl_", "ib_sl_", "ib_priority_")) and s.value
    )
    return {(s.name, s.labels.get("vl") or s.labels.get("sl")): s.value for s in found}


def status(metrics, feature="lanes"):
    (found,) = metrics.labels("ib_port_feature", "status", feature=feature)
    return found


WIDE = bytes(4) + struct.pack(">16Q", 0, 2**40, *[0] * 14)


def test_wide_attributes_win_and_are_read_at_their_own_offsets(node, adapter):
    narrow = bytes(4) + struct.pack(">16I", *[1] * 16)
    adapter(Firmware({
        (MELLANOX, 0x74): WIDE, (MELLANOX, 0x61): narrow, (MELLANOX, 0x75): WIDE, (MELLANOX, 0x77): WIDE,
        (PERFORMANCE, 0x1C): narrow, (PERFORMANCE, 0x39): bytes(4) + WIDE, (PERFORMANCE, 0x37): narrow,
    }))  # fmt: skip
    assert lanes(node.tick()) == {
        ("ib_vl_transmitted_bytes_total", "1"): 4 * 2**40,
        ("ib_vl_received_packets_total", "1"): 2**40,
        ("ib_vl_transmit_wait_total", "1"): 2**40,
        ("ib_sl_received_bytes_total", "1"): 4 * 2**40,
    }


def test_a_narrow_attribute_at_its_ceiling_is_flagged_and_left_out(node, adapter):
    adapter(Firmware({(PERFORMANCE, 0x36): bytes(4) + struct.pack(">II", 2**32 - 1, 10)}))
    metrics = node.tick()
    assert lanes(metrics) == {("ib_sl_transmitted_bytes_total", "1"): 40}
    assert metrics.labels("ib_port_saturated", "counter") == {"PortXmitDataSL0"}


def test_mlx5s_false_success_is_discarded(node, adapter):
    adapter(Firmware(mask=0x0200, second_mask=2, otherwise=bytes(24) + struct.pack(">4I", 11, 22, 33, 44)))
    metrics = node.tick()
    assert (lanes(metrics).keys() - {("ib_sl_vl_info", "0")}, status(metrics)) == (set(), "unsupported")


@pytest.mark.parametrize(
    ("keyed", "expected"),
    [
        ([SUBNET], "available"),
        ([SUBNET, MELLANOX], "available"),
        ([SUBNET, MELLANOX, PERFORMANCE], "unanswered"),
    ],
)
def test_a_fabric_with_keys_gets_one_trap_from_a_node_with_four_ports(node, adapter, keyed, expected):
    firmware = Firmware({(PERFORMANCE, 0x38): bytes(4) + WIDE}, keyed=keyed)
    ports = [adapter(firmware, f"mlx5_{n}") for n in range(4)]
    for state in ("4: ACTIVE", "1: DOWN", "4: ACTIVE"):
        ports[0].set(state=state)
        metrics = node.tick(60, times=30)
    assert (firmware.traps, status(metrics)) == (1, expected)


def test_a_port_that_falls_silent_is_asked_ever_more_seldom_and_comes_back(node, adapter):
    adapter(firmware := Firmware({(MELLANOX, 0x74): WIDE, (MELLANOX, 0x73): WIDE}))
    assert status(node.tick()) == "available"
    firmware.keyed = [PERFORMANCE, MELLANOX, SUBNET]
    assert (status(node.tick(60, times=60)), firmware.traps) == ("unanswered", 4)
    firmware.keyed = []
    assert status(node.tick(60, times=60)) == "available"


def test_a_module_that_is_missing_is_told_from_a_permission_and_may_load_late(
    tree, node, adapter, monkeypatch
):
    adapter(firmware := Firmware({(MELLANOX, 0x74): WIDE, (SUBNET, mad.PORT_INFO): port_info(mtu=4)}))
    shutil.rmtree(tree.sys / "class/infiniband_mad")
    assert status(node.tick()) == "no_umad_module"
    add_umad(tree, "mlx5_0")
    monkeypatch.setattr(
        umad, "Umad", Mock(side_effect=OSError(errno.EIO, "as libibumad reports a failed open"))
    )
    assert status(node.tick(61)) == "no_permission"
    monkeypatch.setattr(umad, "Umad", lambda device, port: firmware)
    metrics = node.tick(61)
    assert (status(metrics), metrics.value("ib_port_mtu_bytes")) == ("available", 2048)
    assert node.snapshot.ports[0].info.mtu == 2048


def test_requests_go_to_the_ports_own_lid_even_once_that_has_changed(node, adapter):
    port = adapter(firmware := Firmware({(MELLANOX, 0x74): WIDE}))
    node.tick()
    port.set(lid="0x22")
    firmware.lids.clear()
    node.tick(61)
    assert firmware.lids == {0x22}


def test_a_helper_that_is_not_there_loses_only_the_lanes(tree, node):
    tree.device().move(4000)
    add_umad(tree, "mlx5_0")
    node.umad_socket = str(tree.root / "absent")
    metrics = node.tick()
    assert (status(metrics), metrics.value("ib_port_data_received_bytes_total")) == (
        "helper_unreachable",
        4000,
    )


def port_info(widths=3, speeds=7, extended=0, masks=(0x4000, 0), xdr=0, mtu=5):
    info = bytearray(64)
    info[20:24], info[60:62] = masks[0].to_bytes(4), masks[1].to_bytes(2)
    info[30], info[32], info[36], info[56], info[62] = widths, speeds << 4, mtu << 4, xdr << 3, extended
    return bytes(info)


@pytest.mark.parametrize(
    ("info", "gigabits"),
    [
        (port_info(), 40),
        (port_info(widths=19, extended=7), 200),
        (port_info(widths=17, extended=15), 200),
        (port_info(extended=15, masks=(0, 0)), 40),
        (port_info(extended=15, masks=(0xC000, 0x800), xdr=1), 800),
        (bytes(64), 0),
    ],
)
def test_supported_rates(info, gigabits):
    assert mad.parse_port_info(info).supported_rate == gigabits * 125e6


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        (["200 Gb/sec (2X NDR)"], {"below_supported"}),
        (["200 Gb/sec (4X HDR)"], set()),
        (["100 Gb/sec (1X NDR)"], {"below_capability"}),
        (["400 Gb/sec (4X NDR)"], set()),
        (["200 Gb/sec (2X NDR)"] * 2, set()),
    ],
)
def test_a_link_that_has_been_slow_since_boot(node, adapter, rates, expected):
    for number, rate in enumerate(rates):
        adapter(Firmware({(SUBNET, mad.PORT_INFO): port_info(extended=15)}), f"mlx5_{number}", rate=rate)
    assert node.tick().labels("ib_port_problem", "problem") == expected


@pytest.mark.parametrize(
    ("mad_class", "attribute", "offset"), [(PERFORMANCE, mad.EXTENDED_COUNTERS, 168), (MELLANOX, 0x77, 12)]
)
def test_a_wide_wait_counter_stands_in_for_one_that_is_stuck(node, adapter, mad_class, attribute, offset):
    firmware = Firmware({(mad_class, attribute): bytes(192)}, second_mask=2 * (mad_class == PERFORMANCE))
    port = adapter(firmware)
    port.counters(port_xmit_wait=2**32 - 1)
    node.tick()
    port.move(40 * 10**9 * 15)
    firmware.attributes[mad_class, attribute] = bytes(offset) + struct.pack(">Q", 2**35)
    node.tick(14)
    metrics = node.tick()
    assert (metrics.labels("ib_port_problem", "problem"), status(metrics, "congestion")) == (
        {"congestion"},
        "available",
    )
    assert metrics.value("ib_port_transmit_wait_total") == (2**35 if mad_class == PERFORMANCE else 2**32 - 1)


def test_a_wide_wait_counter_that_comes_late_makes_no_jump(tree, node, adapter):
    wide = bytes(168) + struct.pack(">Q", 10**15)
    adapter(Firmware({(PERFORMANCE, mad.EXTENDED_COUNTERS): wide}, second_mask=2)).counters(port_xmit_wait=77)
    shutil.rmtree(tree.sys / "class/infiniband_mad")
    node.tick()
    add_umad(tree, "mlx5_0")
    assert node.tick(61).value("ib_port_transmit_wait_total") == 77


@pytest.mark.parametrize(
    ("keys", "index"), [((0x7FFF, 0x8002, 0xFFFF), 2), ((0x7FFF, 0x8000, 0x8002), 2), ((), 0)]
)
def test_requests_use_a_full_membership(keys, index):
    assert mad.pkey_index(keys) == index


@given(
    st.sampled_from([MELLANOX, PERFORMANCE, SUBNET]),
    st.integers(0, 0xFFFF),
    st.binary(min_size=256, max_size=256),
)
def test_only_gets_are_sent_and_only_their_clean_replies_taken(mad_class, attribute, noise):
    request = umad.build_request(mad_class, attribute, 0, 1, 7)
    reply = request[:3] + b"\x81" + request[4:24] + noise[24:]
    assert request[3] == umad.GET
    assert noise.endswith(umad.reply_data(request, reply))
    assert umad.reply_data(request, reply[:5] + b"\x0c" + reply[6:]) == b""
    assert umad.reply_data(request, request) == umad.reply_data(request, reply[:100]) == b""
