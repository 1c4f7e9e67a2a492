"""RoCE priorities, errors and pauses."""

import pytest

from ibexporter.kernel import ethtool
from ibexporter.sampler.ports.lanes import Lanes
from tests.support.tree import write


@pytest.fixture
def statistics(tree, monkeypatch):
    """Of each interface behind one RoCE port."""
    values, find_obstacle = {}, Lanes._find_obstacle
    monkeypatch.setattr(
        ethtool,
        "_read_raw",
        lambda _: (b"".join(n.encode().ljust(32, b"\0") for n in values), [*values.values()]),
    )
    monkeypatch.setattr(
        Lanes, "_find_obstacle", lambda *given: find_obstacle(*given).replace("captured_tree", "")
    )
    tree.device(link_layer="Ethernet", **{"gid_attrs/ndevs/0": "eth0"})
    return values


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
    counter = ethtool.statistic(name)
    assert (counter.quantity.metric, counter.index) == (f"ib_priority_{metric}_total", priority)


def test_a_bonds_members_are_summed_and_a_changed_list_is_followed(tree, node, statistics):
    write(tree.sys / "class/net/eth0", {"lower_eth1": "", "lower_eth2": ""})
    statistics |= {
        "rx_bytes": 1,
        "rx_prio3_pause_transition": 2,
        "rx_prio3_bytes": 30,
        "rx_prio3_pause_duration": 500_000,
    }
    metrics, paused = node.tick(), "ib_priority_received_pause_seconds_total"
    assert (metrics.value("ib_priority_received_bytes_total"), metrics.value(paused, priority="3")) == (60, 1)
    statistics["rx_prio4_pause_duration"] = statistics.pop("rx_prio3_pause_duration")
    assert node.tick(61).labels(paused, "priority") == {"4"}


def test_a_queue_that_several_priorities_share_is_counted_once(node, statistics):
    for priority in range(8):
        queue = {3: 7000, 7: 50}.get(priority, 900)
        statistics |= {f"rx_bytes_pri{priority}": queue, f"rx_packets_pri{priority}": queue // 10}
    statistics |= {"rx_bytes_cos0": 7000, "rx_bytes_cos1": 50, "rx_bytes_cos4": 900}
    found = node.tick().find("ib_priority_received_bytes_total")
    assert {sample.labels["priority"]: sample.value for sample in found} == {"0": 900, "3": 7000, "7": 50}


@pytest.mark.parametrize(
    ("name", "step", "metric", "value", "problems"),
    [
        ("rx_crc_errors_phy", 10, "crc_errors", 10, {"errors"}),
        ("rx_fcs_err_frames", 10, "crc_errors", 10, {"errors"}),
        ("rx_crc_errors.nic", 10, "crc_errors", 10, {"errors"}),
        ("rx_symbol_err_phy", 10, "symbol_errors", 10, {"errors"}),
        ("rx_discards_phy", 10, "received_discards", 10, set()),
        ("tx_discards_phy", 10, "transmitted_discards", 10, set()),
        ("link_down_events_phy", 3, "link_down", 3, {"flapping"}),
        ("rx_global_pause", 10, "received_pause_frames", 10, set()),
        ("rx_global_pause_duration", 20_000_000, "received_pause_seconds", 20, {"congestion"}),
        ("rx_global_pause_duration", 1_000_000, "received_pause_seconds", 1, set()),
    ],
)
def test_errors_and_pauses_of_the_whole_link(node, statistics, name, step, metric, value, problems):
    statistics |= {name: 0, "rx_corrected_bits_phy": 0, "rx_global_pause_transition": 0}
    node.tick()
    statistics |= {name: step, "rx_corrected_bits_phy": 10**6, "rx_global_pause_transition": 99}
    metrics = node.tick(61)
    assert {s.name: s.value for s in metrics.samples if "ethernet" in s.name} == {
        f"ib_ethernet_{metric}_total": value
    }
    assert metrics.labels("ib_port_problem", "problem") == problems


def test_an_interface_without_statistics_has_no_lanes():
    reader = ethtool.EthernetReader(["lo"])
    assert (reader.read(), reader.status) == ({}, "unsupported")
