"""Builds, boots and tears down the lab. n1 gets the exporter from its wheel, n2 from its .deb."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import cluster, image
from tests.lab.jobs import Jobs
from tests.support.building import PROJECT, build_package, build_wheel
from tests.support.monitoring import Alertmanager, Prometheus
from tests.support.processes import Processes

FROM_WHEEL = """set -e
/opt/ibexporter/bin/pip install --quiet --no-index --no-deps --force-reinstall /lab/*.whl
ln -sf /opt/ibexporter/bin/ibexporter /usr/local/bin/
cp /lab/systemd/*.service /lab/systemd/*.socket /etc/systemd/system/
systemd-sysusers /lab/systemd/ibexporter.sysusers
systemctl daemon-reload
systemctl restart ibexporter
"""
FROM_PACKAGE = "dpkg --install /lab/*.deb && systemctl is-active ibexporter"

_figures = []


@pytest.fixture(scope="session")
def lab():
    # Socket paths must be short, which pytest's own directories are not.
    with tempfile.TemporaryDirectory(prefix="lab-") as name, Processes() as processes:
        disk = image.cached_image()
        lab = cluster.Cluster(Path(name))
        wheel = build_wheel(lab.share)
        build_package("deb", wheel)
        shutil.copytree(PROJECT / "systemd", lab.share / "systemd", dirs_exist_ok=True)

        cluster.enter_private_network()
        lab.boot(disk, processes)
        with ThreadPoolExecutor() as pool:
            list(pool.map(cluster.Node.run, lab.nodes, (FROM_WHEEL, FROM_PACKAGE)))
        lab.alertmanager = Alertmanager(processes, Path(name) / "alertmanager")
        named = [
            {"targets": [f"{node.address}:10415"], "labels": {"cluster": "lab", "instance": node.name}}
            for node in lab.nodes
        ]
        scraping = [{"job_name": "ibexporter", "static_configs": named}]
        lab.prometheus = Prometheus(
            processes,
            Path(name) / "prometheus",
            scraping,
            interval="5s",
            alertmanager=lab.alertmanager.address,
        )
        yield lab


@pytest.fixture
def jobs(lab):
    with Jobs(lab) as started:
        yield started
        started.cancel_all()


@pytest.fixture
def figure(request):
    """Reports a measurement at the end of the run."""
    return lambda text: _figures.append(f"{request.node.name}: {text}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("measured in the lab")
    for line in _figures:
        terminalreporter.write_line(line)
