"""The node's page, in a real browser."""

import html
import os
import re
import subprocess

import pytest

from tests.support import daemon
from tests.support.daemon import Daemon

pytestmark = pytest.mark.needs("chromium")

QUIET = (
    "--disable-gpu --disable-quic --no-first-run"
    " --disable-background-networking --disable-component-update --disable-sync"
)


def rendered(url, profile):
    flags = [
        *QUIET.split(),
        f"--user-data-dir={profile}",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["chromium", "--headless", *flags, "--virtual-time-budget=4000", "--dump-dom", url]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=180).stdout


def test_it_shows_ports_jobs_and_growing_plots_with_nothing_from_outside(processes, tmp_path):
    page = rendered(Daemon(processes, "demo").url, tmp_path)
    assert re.search(r'<span id="simulated" class="badge warn">', page)
    assert "mlx5_7/1" in page
    assert '<span class="badge bad">below_siblings</span>' in page
    assert '<span class="badge good">rdma</span>' in page
    assert len(re.findall(r'<polyline class="first" points="\S+ \S+', page)) >= 9
    assert not re.search(r'(src|href)="(\w+:)?//', page)


def test_a_jobs_name_stays_text(tree, processes, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    tree.slurm_job(7, tree.process(10, environment={"SLURM_JOB_NAME": name}))
    (tmp_path / "config.yml").write_text("jobs: {labels: [name]}")
    page = rendered(
        Daemon(processes, *daemon.on(tree), "--config.file", tmp_path / "config.yml").url,
        tmp_path / "profile",
    )
    assert html.escape(name) in page
    assert "<img" not in page
    assert '<p id="no-ports">' in page
