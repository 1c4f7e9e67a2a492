"""Lanes by management datagram and by ethtool."""

import json
import os
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.analysis.link.deltas import SlowCounters
from ibexporter.kernel import ethtool, mad, umad
from tests.support.waiting import wait_for

MELLANOX, PERFORMANCE, SUBNET = umad.MELLANOX, umad.PERFORMANCE, umad.DIRECTED_SUBNET


class Firmware:
    def __init__(self, attributes, mask=0x5A00, otherwise=None):
        self.attributes = {(PERFORMANCE, 1): struct.pack(">HH", 0x0101, mask), **attributes}
        self.otherwise = otherwise
        self.asked = []

    def get(self, mad_class, attribute, modifier, lid, pkey_index):
        self.asked.append((mad_class, attribute))
        data = self.attributes.get((mad_class, attribute), self.otherwise)
        return data and data.ljust(192, b"\0")


def exported(raw):
    slow = SlowCounters()
    slow.update(raw)
    return {(c.quantity.metric, c.index): value for c, value in slow.values.items() if value}, slow.saturated


def test_wide_attributes_win_and_are_read_at_their_own_offsets():
    wide, narrow = struct.pack(">16Q", 0, 2**40, *[0] * 14), struct.pack(">16I", *[1] * 16)
    firmware = Firmware({
        (MELLANOX, 0x74): bytes(4) + wide, (MELLANOX, 0x61): bytes(4) + narrow, (MELLANOX, 0x75): bytes(4) + wide,
        (MELLANOX, 0x77): bytes(4) + wide, (PERFORMANCE, 0x39): bytes(8) + wide, (PERFORMANCE, 0x37): bytes(4) + narrow,
    })  # fmt: skip
    assert exported(mad.LaneReader(firmware.get, "mlx5").read(1, ()))[0] == {
        ("ib_vl_transmitted_bytes_total", "1"): 4 * 2**40,
        ("ib_vl_received_packets_total", "1"): 2**40,
        ("ib_vl_transmit_wait_total", "1"): 2**40,
        ("ib_sl_received_bytes_total", "1"): 4 * 2**40,
    }


def test_a_narrow_attribute_at_its_ceiling_is_flagged_and_left_out():
    firmware = Firmware({(PERFORMANCE, 0x36): bytes(4) + struct.pack(">II", 2**32 - 1, 10)})
    values, saturated = exported(mad.LaneReader(firmware.get, "mlx4").read(1, ()))
    assert (values, saturated) == ({("ib_sl_transmitted_bytes_total", "1"): 40}, ("PortXmitDataSL0",))


def test_mlx5s_false_success_is_discarded():
    port_counters = bytes(24) + struct.pack(">4I", 11, 22, 33, 44)
    reader = mad.LaneReader(Firmware({}, mask=0x0200, otherwise=port_counters).get, "mlx5")
    assert (reader.read(1, ()), reader.status) == ({}, "unsupported")


def test_a_refused_subnet_request_is_never_repeated():
    firmware = Firmware({})
    reader = mad.LaneReader(firmware.get, "mlx5")
    reader.read_tables()
    reader.read_tables()
    assert firmware.asked == [(SUBNET, mad.PORT_INFO)]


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
    assert umad.reply_data(request, reply[:5] + b"\x0c" + reply[6:]) is None
    assert umad.reply_data(request, request) is umad.reply_data(request, reply[:100]) is None


FABRIC = """Switch 4 "switch"
[1] "hca1"[1]

Hca 1 "hca1"
[1] "switch"[1]
"""
PARTITIONS = "Default=0x7fff : ALL=full ;\nfast=0x0002 : ALL=full ;\nslow=0x0003 : ALL=limited ;\n"
READER = """
import json, sys
from ibexporter.kernel import mad, umad
port, asked = umad.Umad("ibsim0", 1), []
reader = mad.LaneReader(lambda *request: asked.append(request[1]) or port.get(*request), "mlx4")
reader.read_tables()
reader.read(int(sys.argv[1]), reader.pkeys)
probed, asked[:] = list(asked), []
values = {counter.name: value for counter, value in reader.read(int(sys.argv[1]), reader.pkeys).items()}
print(json.dumps([values, reader.sl_to_vl, reader.pkeys, probed, asked]))
"""


@pytest.mark.needs("ibsim", "opensm", "perfquery", "smpquery")
def test_results_equal_perfquery_and_smpquery_on_a_simulated_fabric(processes, tmp_path):
    (tmp_path / "fabric").write_text(FABRIC)
    (tmp_path / "partitions").write_text(PARTITIONS)
    (tmp_path / "opensm.conf").write_text("qos TRUE\nqos_sl2vl 0,3,2,1,0,1,2,3,0,1,2,3,0,1,2,15\n")
    environment = os.environ | {
        "IBSIM_SOCKNAME": f"test{os.getpid()}",
        "OSM_CACHE_DIR": str(tmp_path),
        "OSM_TMP_DIR": str(tmp_path),
    }
    simulator = processes.start(
        ["ibsim", "-s", tmp_path / "fabric"],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
    )
    wait_for(lambda: environment["IBSIM_SOCKNAME"] in Path("/proc/net/unix").read_text())
    environment |= {
        "SIM_HOST": "hca1",
        "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"))),
    }

    def ask(*command):
        return subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=120
        ).stdout

    ask("opensm", "-o", "-F", "opensm.conf", "-P", "partitions", "-f", "opensm.log")
    lid = re.search(r"^Lid:\.+(\d+)", ask("smpquery", "-D", "portinfo", "0"), re.MULTILINE)[1]
    for lane, ticks in ((0, 7), (1, 1234), (3, 40000)):
        simulator.stdin.write(
            f'PerformanceSet "hca1"[1] PortVLXmitWaitCounters.PortVLXmitWaitCounters{lane}={ticks}\n'
        )
    simulator.stdin.flush()
    perfquery = wait_for(lambda: "40000" in (text := ask("perfquery", "--vlxmitcounters", lid, "1")) and text)
    values, sl_to_vl, pkeys, probed, asked_again = json.loads(ask(sys.executable, "-c", READER, lid))

    waits = {name: int(value) for name, value in re.findall(r"(PortVLXmitWait\d+):\.+(\d+)", perfquery)}
    assert values.items() <= waits.items()
    assert {name: value for name, value in values.items() if value} == {
        "PortVLXmitWait0": 7,
        "PortVLXmitWait1": 1234,
        "PortVLXmitWait3": 40000,
    }
    assert sl_to_vl == [
        int(lane) for lane in re.findall(r"\| ?(\d+)", ask("smpquery", "sl2vl", lid).splitlines()[-1])
    ]
    assert sl_to_vl[:4] == [0, 3, 2, 1]
    listed = [int(key, 16) for key in re.findall(r"0x\w{4}", ask("smpquery", "pkeys", lid))]
    assert pkeys == listed[: len(pkeys)]
    assert {key for key in pkeys if key} == {key for key in listed if key} == {0xFFFF, 0x8002, 0x0003}
    assert probed.count(0x36) == 1
    assert asked_again == [0x1C]


@pytest.mark.parametrize(
    ("name", "metric", "priority"),
    [
        ("rx_prio3_bytes", "received_bytes", "3"),
        ("tx_prio_4_packets", "transmitted_packets", "4"),
        ("tx_bytes_pri5", "transmitted_bytes", "5"),
        ("rx_prio3_pause", "received_pause_frames", "3"),
        ("rx_pause_prio_2", "received_pause_frames", "2"),
        ("tx_pfc_ena_frames_pri1", "transmitted_pause_frames", "1"),
        ("tx_priority_6_xoff.nic", "transmitted_pause_frames", "6"),
        ("tx_prio3_pause_duration", "transmitted_pause_seconds", "3"),
        ("pfc_pri7_rx_duration_us", "received_pause_seconds", "7"),
        ("rx_prio0_discards", "received_discards", "0"),
        ("rx_prio0_marked", "ecn_marked_packets", "0"),
    ],
)
def test_each_drivers_priority_names(name, metric, priority):
    counter = ethtool.priority_counter(name)
    assert (counter.quantity.metric, counter.index) == (f"ib_priority_{metric}_total", priority)


def test_a_bonds_members_are_summed_and_a_changed_list_is_followed(monkeypatch):
    names = ["rx_bytes", "rx_prio3_pause_transition", "rx_prio3_bytes", "rx_prio3_pause_duration"]

    def statistics(netdev):
        return b"".join(name.encode().ljust(32, b"\0") for name in names), [1, 2, 30, 500_000]

    monkeypatch.setattr(ethtool, "_read_raw", statistics)
    reader = ethtool.PriorityReader(["eth0", "eth1"])
    paused = "ib_priority_received_pause_seconds_total"
    assert exported(reader.read())[0] == {("ib_priority_received_bytes_total", "3"): 60, (paused, "3"): 1.0}
    names[3] = "rx_prio4_pause_duration"
    assert (paused, "4") in exported(reader.read())[0]


def test_an_interface_without_statistics_has_no_lanes():
    reader = ethtool.PriorityReader(["lo"])
    assert (reader.read(), reader.status) == ({}, "unsupported")
