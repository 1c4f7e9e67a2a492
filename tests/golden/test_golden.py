"""What users see of the simulated demo cluster, byte for byte. `GOLDEN=write make test` accepts a change."""

import gzip
import json
import os
import resource
import time
from pathlib import Path
from unittest import mock

import pytest

from ibexporter.cli import asking
from ibexporter.cli.main import main
from ibexporter.config import Config
from ibexporter.demo.stand_in import DemoSampler
from ibexporter.metrics.exposition import TEXT, Encoder
from ibexporter.views.node.answers import answer
from tests.support.history import backfill
from tests.support.monitoring import Prometheus

FILES = Path(__file__).with_name("files")
LABELS = ("user", "account", "name")
CLUSTER_SIZE, BEGAN, SECONDS = 4, 1000, 60
WALL_TIME = 1_800_000_000


def assert_golden(name, text):
    if os.environ.get("GOLDEN") == "write":
        (FILES / name).write_text(text)
    assert text == (FILES / name).read_text()


def demo_snapshot(index):
    with mock.patch("time.time", lambda: WALL_TIME), mock.patch("time.monotonic", lambda: BEGAN):
        node = DemoSampler(Config(), BEGAN, index, CLUSTER_SIZE)
    list(node.warm_up())
    return [node.sample(BEGAN + second) for second in range(SECONDS)][-1]


@pytest.fixture(scope="module", params=[0, 3], ids=["gpu01", "gpu04"])
def snapshot(request):
    return demo_snapshot(request.param)


@pytest.fixture
def transcript(capsys, monkeypatch):
    """Runs a command, and returns it with its output and its exit status."""

    def run(*arguments, unshown=()):
        status = main([*arguments, *map(str, unshown)])
        output = capsys.readouterr().out
        if "--json" in arguments:
            output = json.dumps(json.loads(output), indent=1) + "\n"
        return f"$ ibexporter {' '.join(arguments)}\n{output}[exit {status}]\n\n"

    with mock.patch.dict(os.environ, {"TZ": "UTC", "GOLDEN": os.environ.get("GOLDEN", "")}, clear=True):
        time.tzset()
        yield run
    time.tzset()


def answer_from(snapshot, monkeypatch):
    monkeypatch.setattr(asking, "ask_daemon", lambda question, _: answer(question, snapshot, 0))


def test_scrape(snapshot):
    lines = Encoder(TEXT, LABELS).encode(snapshot, False).decode().splitlines(keepends=True)
    # That series holds the versions of ibexporter and Python.
    stable = [line for line in lines if not line.startswith("ibexporter_build_info")]
    assert_golden(f"scrape-{snapshot.node}.txt", "".join(stable))


def test_job(snapshot, transcript, monkeypatch):
    answer_from(snapshot, monkeypatch)
    ids = [job.state.id for job in snapshot.jobs]
    assert_golden(f"job-{snapshot.node}.txt", "".join(transcript("job", job_id) for job_id in ids))
    assert_golden(f"job-{snapshot.node}-json.txt", "".join(transcript("job", i, "--json") for i in ids))


def test_top(snapshot, transcript, monkeypatch):
    answer_from(snapshot, monkeypatch)
    assert_golden(f"top-{snapshot.node}.txt", transcript("top") + transcript("top", "--json"))


def test_doctor(tree, transcript, monkeypatch):
    """It reads the node itself, so a made-up tree stands in for the demo's first node."""
    answer_from(demo_snapshot(0), monkeypatch)
    for name in ("mlx5_0", "mlx5_6", "mlx5_7"):
        tree.device(name)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    paths = ("--path.sysfs", tree.sys, "--path.procfs", tree.proc)
    text = transcript("doctor", unshown=paths)
    for name, value in {"NCCL_IB_DISABLE": "1", "UCX_NET_DEVICES": "ib0", "UCX_IB_SL": "99"}.items():
        monkeypatch.setenv(name, value)
    text += transcript("doctor", unshown=paths) + transcript("doctor", "--json", unshown=paths)
    assert_golden("doctor.txt", text)


@pytest.mark.needs("prometheus", "promtool")
def test_report_and_jobs(transcript, processes, tmp_path, monkeypatch):
    """`history.om.gz` holds what Prometheus and the rules recorded of `ibexporter demo --nodes 4`."""
    lines = gzip.decompress((FILES / "history.om.gz").read_bytes()).decode().splitlines(keepends=True)
    backfill(tmp_path, lines)
    prometheus = Prometheus(processes, tmp_path, [], rules=[])
    end = max(float(line.rpartition(" ")[2]) for line in lines)
    monkeypatch.setenv("IBEXPORTER_PROMETHEUS_URL", prometheus.address)
    monkeypatch.setattr(time, "time", lambda: end)
    ids = ("100", "101", "103", "104", "105", "107", "110")
    assert_golden("report.txt", "".join(transcript("report", job_id) for job_id in ids))
    assert_golden("report-json.txt", "".join(transcript("report", job_id, "--json") for job_id in ids[:4]))
    assert_golden("jobs.txt", transcript("jobs") + transcript("jobs", "--sort=tcp", "--csv"))
    transcript("report", "101", "--html", str(tmp_path / "report.html"))
    assert_golden("report.html", (tmp_path / "report.html").read_text())
