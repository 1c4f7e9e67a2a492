"""Every view gives one figure for a link's use: its share of the data that the link can carry."""

import json
from functools import partial

import pytest
from msgspec.structs import replace

from ibexporter.cli import asking
from ibexporter.cli.main import main
from ibexporter.views.node.answers import Question, answer
from tests.support import daemon
from tests.support.fleet import Fleet
from tests.support.simulation import GB, Node
from tests.support.waiting import wait_for

# Both state 40 Gb/s, or 5 GB/s, but QDR spends a fifth of that on its encoding. The job moves 2 GB/s.
USE = {"QDR": 0.5, "FDR10": 0.4}


def start_job(node, generation):
    adapter = node.adapters[0]
    adapter.link = replace(adapter.link, rate=5_000_000_000, generation=generation)
    node.flow(generation, 2 * GB, jitter=0)


@pytest.mark.parametrize("generation", USE)
def test_the_page_top_and_job(generation, monkeypatch, capsys):
    node = Node()
    start_job(node, generation)
    answered = answer(Question("overview"), node.run(30).snapshot, 0)
    (port,), (job,) = answered.overview.ports, answered.overview.jobs
    assert (max(port.rates) / port.capacity, job.use) == pytest.approx((USE[generation],) * 2, abs=0.01)
    monkeypatch.setattr(asking, "ask_daemon", lambda question, _: answer(question, node.snapshot, 0))
    assert main(["top", "--once"]) == 0
    assert f" {USE[generation]:.0%} " in capsys.readouterr().out
    assert main(["job", generation]) == 0
    assert f" {USE[generation]:.0%}\n" in capsys.readouterr().out


@pytest.mark.needs("prometheus")
def test_the_metrics_the_rules_and_the_report(processes, tmp_path):
    fleet = Fleet(processes, tmp_path, dict.fromkeys(USE, "a"))
    for generation, node in fleet.nodes.items():
        start_job(node, generation)
    fleet.run(100)
    fleet.show()
    value = fleet.prometheus.value
    assert value("min(ib_rate_bytes_per_second)") == value("min(ib_job_link_rate_bytes_per_second)") == 5 * GB
    assert value("max(ib_data_rate_bytes_per_second)") == 4 * GB
    for job_id, use in USE.items():
        report = daemon.run("report", job_id, "--json", "--prometheus.url", fleet.prometheus.address)
        for measure in ("mean_use", "peak_use"):
            assert json.loads(report.stdout)["rdma"][measure] == pytest.approx(use, abs=0.03)
            summary = f'max(life:ib_job:summary{{job_id="{job_id}", measure="{measure}"}})'
            assert wait_for(partial(value, summary)) == pytest.approx(use, abs=0.03)
