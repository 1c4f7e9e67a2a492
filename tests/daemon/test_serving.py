"""The daemon as a process: start, serve, stop, and refuse bad input in one line."""

import gzip
import socket
import subprocess
import sys
import urllib.error
import zlib

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ibexporter.errors import UsageError
from ibexporter.listeners import listen_unix
from ibexporter.metrics.exposition import OPENMETRICS, TEXT, Encoder
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.scrape import Metrics, fetch
from tests.support.waiting import wait_for

SENT = "ib_port_data_transmitted_bytes_total"
PROMETHEUS = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"


def test_with_no_adapter_it_serves_says_so_and_stops_cleanly(tree, processes):
    running = Daemon(processes, *daemon.on(tree))
    assert running.scrape().value("ib_devices") == 0
    assert [fetch(f"{running.url}/-/{check}").status for check in ("healthy", "ready")] == [200, 200]
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(f"{running.url}/../pyproject.toml")
    assert running.stop() == 0
    assert "found no RDMA adapter" in running.log
    assert "Traceback" not in running.log


def test_both_formats_plain_and_gzipped_follow_the_counters(tree, processes):
    port = tree.device()
    running = Daemon(processes, *daemon.on(tree))
    port.move(4000)
    wait_for(lambda: running.scrape().value(SENT) == 4000)
    for accept, content_type in (
        ("*/*", "text/plain; version=0.0.4"),
        (PROMETHEUS, "application/openmetrics-text"),
    ):
        for encoding in ("identity", "gzip"):
            response = fetch(f"{running.url}/metrics", **{"Accept": accept, "Accept-Encoding": encoding})
            assert response.headers["Content-Type"].startswith(content_type)
            assert response.headers["Content-Encoding"] == (encoding if encoding == "gzip" else None)
            text = (gzip.decompress(response.read()) if encoding == "gzip" else response.read()).decode()
            assert text.endswith("# EOF\n") == (accept == PROMETHEUS)
            assert f'{SENT}{{device="mlx5_0",port="1"}} 4000\n' in text


def test_what_is_reused_equals_a_fresh_encoding_as_things_come_and_go(tree, node):
    port = tree.device()
    changes = (
        lambda: port.move(4000),
        lambda: tree.slurm_job(1, tree.process(10, holds=[port])),
        lambda: (port.move(400), port.counters(symbol_error=3)),
        lambda: tree.device("mlx5_1"),
        lambda: tree.end_slurm_job(1),
        lambda: tree.remove_device("mlx5_0"),
    )
    for change in changes:
        change()
        node.sample(61)
        for form in (TEXT, OPENMETRICS):
            # zlib, unlike the gzip module, stops at the end of the first member.
            reused = zlib.decompress(node.encode(form, compress=True), 31)
            fresh = Encoder(form, ()).encode(node.snapshot, compress=False)
            assert sorted(reused.splitlines()) == sorted(fresh.splitlines())
        plain = [
            s for family in text_string_to_metric_families(node.encode(TEXT).decode()) for s in family.samples
        ]
        assert [s[:3] for s in plain] == [s[:3] for s in Metrics(node.encode(OPENMETRICS).decode()).samples]


def test_on_the_real_sysfs_it_starts_no_process(processes):
    watched = """if True:
        import runpy, sys
        starts = ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "os.exec", "ctypes.dlopen")
        sys.addaudithook(lambda event, details: event in starts and print(event, details, file=sys.stderr))
        runpy.run_module("ibexporter", run_name="__main__")
    """
    running = Daemon(
        processes, "--path.socket=", "--no-collector.jobs", command=(sys.executable, "-c", watched)
    )
    assert running.stop() == 0
    assert "libudev" in running.log
    assert "Popen" not in running.log
    assert "\nos." not in running.log


def test_a_collector_can_be_turned_off(tree, processes):
    tree.device(hardware=["out_of_buffer"])
    tree.slurm_job(1, tree.process(10))
    text = Daemon(processes, *daemon.on(tree), "--no-collector.hardware", "--no-collector.jobs").scrape().text
    assert (SENT in text, "out_of_buffer" in text, "ib_job" in text) == (True, False, False)


def refusal(*arguments):
    result = daemon.run("--web.listen-address", "127.0.0.1:0", "--path.socket=", *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    return result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--path.sysfs", "/no/such"), "--path.sysfs: /no/such is not a directory"),
        (("--config.file", "/no/such.yml"), "/no/such.yml: No such file or directory"),
        (("--web.config.file", "/"), "/: Is a directory"),
        (("--web.listen-address", "10415"), "is not [host]:port"),
        (("--web.listen-address", "127.0.0.1:99999"), "is not [host]:port"),
        (("--path.socket", "/proc/a/b"), "cannot listen on /proc/a/b"),
        (("--colector.tcp",), "unrecognized arguments: --colector.tcp"),
    ],
)
def test_a_bad_flag(arguments, cause):
    assert cause in refusal(*arguments)


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in refusal(
            "--web.listen-address", f"127.0.0.1:{taken.getsockname()[1]}"
        )


def test_a_bad_configuration(tmp_path):
    (tmp_path / "config.yml").write_text("sampling:\n  traffic_secs: 1\n")
    assert "unknown key 'sampling.traffic_secs'; did you mean 'traffic_seconds'?" in refusal(
        "--config.file", tmp_path / "config.yml"
    )


@pytest.mark.needs("promtool")
def test_the_demo_has_everything_in_its_first_scrape(processes, sockets):
    running = Daemon(processes, "demo", "--path.demo", sockets)
    metrics = running.scrape()
    assert metrics.value("ibexporter_simulated") == 1
    assert metrics.labels("ib_port_problem", "device", problem="errors") == {"mlx5_7"}
    assert metrics.labels("ib_job_rdma_received_bytes_total", "attribution") == {"exclusive", "estimated"}
    assert metrics.total("ib_vl_transmitted_bytes_total") > 0
    assert metrics.labels("ib_job_main_cause", "cause") == {"nccl_ib_disabled"}
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=fetch(f"{running.url}/metrics").read(), capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_file_at_the_sockets_path_is_kept(sockets):
    path = sockets / "config.yml"
    path.write_text("kept")
    with pytest.raises(UsageError, match="Address already in use"):
        listen_unix(str(path))
    assert path.read_text() == "kept"
