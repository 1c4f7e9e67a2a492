"""Faults that users have reported of other tools. Each loses only itself."""

import os
import shutil
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.kernel.identity import parse_link
from tests.support.tree import ERRORS, MLX5_HARDWARE, TRAFFIC, write

SENT = "ib_port_data_transmitted_bytes_total"
# Opens like any attribute, and fails every read with EINVAL.
EINVAL = "/sys/class/net/lo/speed"


def spoil(path, how):
    path.unlink()
    if how == "EINVAL":
        path.symlink_to(EINVAL)
    elif how == "directory":
        path.mkdir()
    elif how != "missing":
        path.write_bytes(how)


@pytest.fixture
def reads(monkeypatch):
    counted = Counter()

    def count(name):
        original = getattr(os, name)

        def counting(descriptor, *arguments):
            counted[os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}"))] += 1
            return original(descriptor, *arguments)

        monkeypatch.setattr(os, name, counting)

    count("read")
    count("pread")
    return counted


@pytest.mark.parametrize(
    "how", ["EINVAL", b"N/A (no PMA)\n", b"", b"-1", b"\xff\xfe", b"9" * 30, "directory", "missing"]
)
@pytest.mark.parametrize(
    ("file", "family"),
    [
        ("counters/VL15_dropped", "ib_vl15_dropped_total"),
        ("counters/port_xmit_data", SENT),
        ("hw_counters/out_of_buffer", "ib_out_of_buffer_drops_total"),
        ("rate", "ib_rate_bytes_per_second"),
    ],
)
def test_a_bad_file_loses_only_itself(tree, node, how, file, family):
    tree.device("mlx5_0", hardware=MLX5_HARDWARE)
    spoil(tree.device("mlx5_1", hardware=MLX5_HARDWARE).path / file, how)
    metrics = node.tick(times=2)
    good, bad = (
        {s.name for s in metrics.samples if s.labels.get("device") == name} for name in ("mlx5_0", "mlx5_1")
    )
    assert family in good - bad
    derived = {SENT: ("transmitted",), "ib_rate_bytes_per_second": ("utilisation",)}.get(family, ())
    assert all(any(word in name for word in derived) for name in good - bad - {family})


@pytest.mark.parametrize(
    "missing", ["board_id", "hca_type", "fw_ver", "ports/1/counters", "ports/1/link_layer", "device"]
)
def test_a_device_lacks_something(tree, node, missing):
    path = tree.device().device_path / missing
    shutil.rmtree(path) if missing.endswith("counters") else path.unlink()
    metrics = node.tick()
    assert (metrics.value("ib_info"), metrics.value("ib_state_id")) == (1, 4)


def test_dangling_links(tree, node):
    link = tree.device().device_path / "device"
    link.unlink()
    link.symlink_to("../../gone")
    (tree.sys / "class/infiniband/ghost0").symlink_to("../../devices/gone")
    (tree.sys / "class/infiniband/loop0").symlink_to("loop0")
    metrics = node.tick()
    assert metrics.labels(SENT, "device") == metrics.labels("ib_info", "device") == {"mlx5_0"}


def test_hardware_counters_stand_in_for_a_standard_file_that_fails(tree, node):
    port = tree.device("bnxt_re0", "bnxt_en")
    port.hardware(tx_bytes=777, rx_bytes=888)
    spoil(port.path / "counters/port_xmit_data", "EINVAL")
    assert node.tick().value(SENT) == 777


def test_a_change_of_route_is_not_traffic(tree, node):
    port = tree.device("bnxt_re0", "bnxt_en")
    port.hardware(tx_bytes=10**12, rx_bytes=0)
    port.move(4000)
    node.tick()
    spoil(port.path / "counters/port_xmit_data", "EINVAL")
    node.tick(times=2)
    port.hardware(tx_bytes=10**12 + 500)
    metrics = node.tick()
    assert metrics.value(SENT) == 4500
    assert metrics.value("ib_unattributed_transmitted_bytes_total") == 500


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("0 GB/sec", 0),
        ("2.5 Gb/sec (1X SDR)", 312.5e6),
        ("10 Gb/sec (4X)", 1.25e9),
        ("800 Gb/sec", 1e11),
        ("fast", None),
    ],
)
def test_rates(text, rate):
    assert parse_link("4: ACTIVE", "5: LinkUp", text).rate == rate


@given(st.text(), st.text(), st.text() | st.from_regex(r"\d+(\.\d+)? Gb/sec \(\d+X \w+\)"))
def test_any_link_text_parses(state, physical, rate):
    assert (parse_link(state, physical, rate).rate or 0) >= 0


def test_odd_names_and_the_largest_values(tree, node):
    port = tree.device(os.fsdecode(b'odd"\xff\\0'), "hfi1")
    port.hardware(**{"SwLinkUp,32": 5, "a b%s": 2**64 - 1})
    port.counters(port_xmit_data=2**64 - 2)
    write(port.device_path, {"board_id": 'two\nlines "quoted" 100%'})
    metrics = node.tick()
    assert metrics.value("ib_port_hw_total", counter="SwLinkUp,32", device='odd"\ufffd\\0') == 5
    assert metrics.value("ib_port_hw_total", counter="a b%s") == 2**64 - 1
    assert metrics.value(SENT) == 8 * (2**64 - 2)
    assert metrics.value("ib_info", board_id='two\nlines "quoted" 100%') == 1


def test_a_narrow_byte_counter_is_left_out_while_it_is_stuck(tree, node):
    port = tree.device("qib0", "ib_qib", standard=TRAFFIC + ERRORS)
    node.tick()
    port.counters(port_xmit_data=2**32 - 1)
    metrics = node.tick()
    assert (metrics.value(SENT), metrics.value("ib_port_saturated", counter="port_xmit_data")) == (None, 1)
    port.counters(port_xmit_data=5)
    metrics = node.tick()
    assert (metrics.value(SENT), metrics.find("ib_port_saturated")) == (20, [])


def test_a_wide_counter_passes_the_32_bit_ceiling(tree, node):
    port = tree.device()
    for value in (2**32 - 2, 2**32 - 1, 2**32):
        port.counters(port_xmit_data=value)
        assert not (metrics := node.tick()).find("ib_port_saturated")
    assert metrics.value(SENT) == 4 * 2**32


def test_a_failing_file_is_retried_rarely_and_recovers(tree, node, reads):
    port = tree.device()
    spoil(port.path / "counters/VL15_dropped", "EINVAL")
    node.tick(15, times=240)
    assert 2 <= reads[os.path.basename(EINVAL)] <= 5
    port.counters(VL15_dropped=None)
    port.counters(VL15_dropped=3)
    assert node.tick(60, times=61).value("ib_vl15_dropped_total") == 3


def test_an_excluded_device_is_never_read(tree, node):
    tree.device("mlx5_0")
    hanging = tree.device("mlx5_1").device_path / "fw_ver"
    hanging.unlink()
    os.mkfifo(hanging)
    tree.device("other0")
    node.config = {"devices": {"include": "mlx5_.*", "exclude": "mlx5_1"}}
    assert node.tick().labels("ibexporter_source_success", "device", source="device") == {"mlx5_0"}


def test_a_busy_port_costs_no_more_reads_than_a_scrape_of_every_file_each_15_seconds(tree, node, reads):
    port = tree.device(hardware=MLX5_HARDWARE)
    for second in range(720):
        if second == 120:
            reads.clear()
        port.move(10**9)
        port.counters(**dict.fromkeys(("port_xmit_packets", "port_rcv_packets", "port_xmit_wait"), second))
        port.hardware(rx_write_requests=second, rx_read_requests=second)
        node.sample()
    assert reads["port_xmit_data"] == 600
    assert reads["port_xmit_wait"] == 40
    assert sum(reads[path.name] for path in port.path.rglob("*")) <= 40 * (
        len(list(port.path.glob("*counters/*"))) + 3
    )
