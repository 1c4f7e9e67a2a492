"""Counter wraps, bursts and link health."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.analysis.link.deltas import CounterTracker
from ibexporter.analysis.link.history import PortHistory
from ibexporter.analysis.link.loads import Count, Loads
from ibexporter.diagnoses.link_health import HARMLESS_PROBLEMS
from ibexporter.kernel import drivers
from ibexporter.model.hardware import Device, DeviceReading, Link, PortId, PortInfo, PortReading
from ibexporter.model.port_load import WINDOW_SECONDS
from ibexporter.sampler.ports.port_files import TrafficFiles
from tests.support.tree import MLX5_HARDWARE, write

MLX5 = drivers.identify("mlx5_core", (), "")
WRITES, READS, WIDE = map(MLX5.hardware_counter, ("rx_write_requests", "rx_read_requests", "np_cnp_sent"))
PEAK = "ib_port_transmitted_peak_bytes_per_second"


def after(*readings):
    slow = CounterTracker()
    for reading in readings:
        slow.update(reading)
    return slow.values


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(0, 2**28), max_size=60))
def test_wraps_are_extended(start, steps):
    totals = [start + sum(steps[:n]) for n in range(len(steps) + 1)]
    assert after(*({WRITES: total % 2**32} for total in totals)) == {WRITES: totals[-1]}


def test_a_fast_counter_wraps_by_its_own_pace():
    assert after(*({WRITES: n * 10**9 % 2**32} for n in range(7))) == {WRITES: 6 * 10**9}


def test_a_reset_is_not_taken_for_a_wrap():
    assert after({WRITES: 3 * 10**9}, {WRITES: 5}) == {WRITES: 5}
    assert after({WIDE: 2**32 - 9}, {WIDE: 5}) == {WIDE: 5}
    assert after({WRITES: 2**32 - 9, READS: 1000}, {WRITES: 5, READS: 0}) == {WRITES: 5, READS: 0}


def test_a_wrap_across_a_failed_read():
    assert after({WRITES: 2**32 - 9}, {}, {WRITES: 5}) == {WRITES: 2**32 + 5}


def test_a_burst_shows_in_the_peak_and_the_bands_for_every_scraper(tree, node):
    port = tree.device()
    node.tick()
    for second in range(60):
        port.move(40 * 10**9 if second in (3, 4) else 10**9)
        node.sample()
    for metrics in (node.tick(0.001), node.tick(0.001)):
        assert metrics.value(PEAK) == 40e9
        assert metrics.value("ib_port_transmitted_utilisation_seconds_total", band="75-90") == 2
        assert metrics.value("ib_port_transmitted_utilisation_seconds_total", band="1-25") == 58
    assert node.tick(10, times=8).value(PEAK) == 0


def test_finer_sampling_sees_a_shorter_burst(tree, node):
    port = tree.device()
    node.tick()
    for tenth in range(9):
        port.move(4 * 10**9 if tenth == 4 else 0)
        node.now += 0.1
        node.sampler.glance(is_checked=False)
    metrics = node.tick(0.1)
    assert metrics.value(PEAK) == pytest.approx(40e9)
    assert metrics.value("ib_unattributed_transmitted_bytes_total") == 4e9


@pytest.mark.parametrize("step", [0.1, 1])
def test_slow_reads_make_no_peak_above_the_true_rate(tree, node, monkeypatch, step):
    port, chance, read = tree.device(), random.Random(1), TrafficFiles.read_bytes

    def slow_read(files, now):
        node.now += chance.uniform(0.0005, 0.025)
        port.move(int(50e9 * (node.now - 1000)) - port.sent)
        read(files, now)
        node.now += chance.uniform(0.0005, 0.025)

    monkeypatch.setattr(TrafficFiles, "read_bytes", slow_read)
    for beat in range(1, 70):
        node.sample(1000 + beat * step - node.now)
    assert 45e9 < node.tick(step).value(PEAK) <= 50e9


@pytest.mark.parametrize("glitch", [0, 2**32 - 1, 2**64 - 1])
@pytest.mark.parametrize(
    ("file", "family", "unit"),
    [
        ("port_xmit_data", "ib_port_data_transmitted_bytes_total", 4),
        ("port_xmit_packets", "ib_port_packets_transmitted_total", 1),
    ],
)
def test_one_wrong_reading_is_not_exported(tree, node, glitch, file, family, unit):
    port, seen = tree.device(), []
    for value in (10**14, glitch, 10**14 + 5, 7, 9):
        port.counters(**{file: value})
        seen.append(node.tick(61).value(family))
    assert seen[1] in (None, unit * 10**14)
    assert (seen[2], seen[4]) == (unit * (10**14 + 5), unit * 9)


def problems(node, seconds=61, **labels):
    return node.tick(seconds).labels("ib_port_problem", "problem", **labels)


def test_a_port_that_was_never_cabled_is_quiet(tree, node):
    tree.device("mlx5_0")
    tree.device("mlx5_1", state="1: DOWN", phys_state="2: Polling", rate="10 Gb/sec (4X SDR)")
    assert problems(node) == set()


def test_a_port_that_has_been_up_is_down_even_across_a_restart(tree, node):
    tree.device(state="1: DOWN").move(4000)
    assert problems(node) == {"down"}


def test_no_subnet_manager(tree, node):
    tree.device(state="2: INIT", sm_lid="0x0")
    assert problems(node) == {"no_subnet_manager"}


def test_flaps_that_are_seen(tree, node):
    port = tree.device()
    node.tick(times=2)
    for expected in (set(), set(), {"flapping"}):
        port.set(state="1: DOWN")
        assert problems(node, 6) == expected | {"down"}
        port.set(state="4: ACTIVE")
        assert problems(node, 6) == expected
    assert problems(node, 900) == set()


def test_flaps_between_samples(tree, node):
    port = tree.device()
    node.tick()
    port.counters(link_downed=3)
    assert problems(node) == {"flapping"}


def test_slower_than_before(tree, node):
    port = tree.device()
    node.tick()
    port.set(rate="200 Gb/sec (2X NDR)")
    assert problems(node) == {"below_capability"}


def test_narrower_than_siblings_of_the_same_model_and_link_layer_only(tree, node):
    tree.device("mlx5_0")
    tree.device("mlx5_1", rate="200 Gb/sec (2X NDR)")
    tree.device("mlx5_2", rate="200 Gb/sec (2X NDR)", link_layer="Ethernet")
    write(tree.device("mlx5_3", rate="200 Gb/sec (2X NDR)").device_path, {"board_id": "OTHER"})
    assert [(s.labels["device"], s.labels["problem"]) for s in node.tick().find("ib_port_problem")] == [
        ("mlx5_1", "below_siblings")
    ]


@pytest.mark.parametrize(
    ("speed", "width", "expected"),
    [
        ("32.0 GT/s PCIe", 16, set()),
        ("32.0 GT/s PCIe", 8, {"pcie_limited"}),
        ("16 GT/s", 16, {"pcie_limited"}),
        ("Unknown", 0, set()),
    ],
)
def test_pcie(tree, node, speed, width, expected):
    write(tree.device().device_path / "device", {"current_link_speed": speed, "current_link_width": width})
    assert problems(node) == expected


def test_errors_that_rise_but_not_old_or_lone_ones(tree, node):
    port = tree.device()
    for count, expected in ((500, set()), (501, set()), (502, {"errors"})):
        port.counters(symbol_error=count)
        assert problems(node) == expected
    assert problems(node, 301) == set()


@pytest.mark.parametrize(("waits", "expected"), [(10**6, set()), (10**8, {"congestion"})])
def test_congestion(tree, node, waits, expected):
    port = tree.device(hardware=MLX5_HARDWARE)
    node.tick()
    port.move(10**9)
    node.tick()
    port.counters(port_xmit_wait=waits)
    assert problems(node) == expected


@pytest.mark.parametrize(("waits", "expected"), [(5 * 10**6, set()), (7 * 10**6, {"congestion"})])
def test_an_omni_path_tick_is_sixteen_bytes(tree, node, waits, expected):
    port = tree.device("hfi1_0", "hfi1", hardware=("TxWaitVL0",))
    node.tick()
    port.counters(port_xmit_data=10**9 // 8)
    node.tick()
    port.hardware(TxWaitVL0=waits)
    assert problems(node) == expected


@pytest.mark.parametrize(("notifications", "expected"), [(10**3, set()), (10**5, {"congestion"})])
@pytest.mark.parametrize(
    ("module", "name"),
    [("bnxt_en", "rx_cnp_pkts"), ("bnxt_en", "rp_cnp_handled"), ("ionic", "rx_rdma_cnp_pkts"), ("ice", "cnpHandled")],
)  # fmt: skip
def test_congestion_notifications_of_each_driver(tree, node, module, name, notifications, expected):
    port = tree.device("roce0", module, hardware=(name,), link_layer="Ethernet")
    node.tick()
    port.move(10**9)
    port.counters(port_xmit_packets=250_000)
    port.hardware(**{name: notifications})
    assert problems(node) == expected


def test_packets_spoilt_by_an_earlier_hop_do_not_make_this_link_sick(tree, node):
    port = tree.device()
    node.tick()
    port.counters(port_rcv_remote_physical_errors=500)
    assert problems(node) == {"remote_errors"} <= set(HARMLESS_PROBLEMS)
    assert problems(node, 301) == set()


@pytest.mark.parametrize(
    ("module", "names", "losses", "not_ready"),
    [
        ("mlx5_core", "packet_seq_err", 10, 0),
        ("mlx5_core", "rnr_nak_retry_err", 0, 10),
        ("mlx5_core", "rnr_nak_retry_err local_ack_timeout_err", 10, 10),
        ("bnxt_en", "to_retransmits seq_err_naks_rcvd", 20, 0),
        ("bnxt_en", "local_ack_timeout_err packet_seq_err", 20, 0),
        ("bnxt_en", "rnr_naks_rcvd", 0, 10),
        ("ionic", "tx_rdma_retx_pkts", 10, 0),
        ("ionic", "req_rx_pkt_seq_err", 10, 0),
        ("ionic", "req_rx_rnr_retry_err tx_rdma_retx_pkts", 0, 10),
        ("efa", "retrans_pkts", 10, 0),
        ("ice", "tcpRetransSegs", 10, 0),
    ],
)
def test_a_slow_receiver_is_not_loss(module, names, losses, not_ready):
    files = [drivers.identify(module, (), "").hardware_counter(name) for name in names.split()]
    still, risen = dict.fromkeys(files, 0), dict.fromkeys(files, 100)

    def read(time, values):
        port = PortReading(PortId("a", "1"), PortInfo(), Link(4), (0, 0), values)
        return DeviceReading(time, Device("a"), (port,)), port

    history = PortHistory(*read(0, still))
    history.update(*read(0, still))
    history.update(*read(10, risen))
    assert (history.retry_rate, history.not_ready_rate) == (losses, not_ready)
    interval, _ = history.update(*read(11, risen))
    assert interval.retries == 10 * len(files)
    history.update(*read(60, risen))
    assert (history.retry_rate, history.not_ready_rate) == (0, 0)


def test_an_owners_load_is_of_the_last_window_alone():
    loads, port = Loads(), PortId("hca0", "1")
    for now in range(4 * WINDOW_SECONDS):
        owners = {"steady": (100 * now, 10 * now), "finished": (10**9, 10**9)}
        found = loads.update(now, {port: Count((0, 0), owners, 0, 0, 0)})
    assert found[port].owners == {"steady": (100, 10), "finished": (0, 0)}
