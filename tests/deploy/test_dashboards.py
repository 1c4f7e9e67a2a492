"""Every dashboard query, and job totals, against real Prometheus."""

import time

import pytest

from grafana import generate
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.dashboards import choices, dashboards, query_variables, run, selections
from tests.support.monitoring import Prometheus, targets
from tests.support.processes import Processes
from tests.support.waiting import wait_for


def test_the_committed_json_is_what_the_code_generates():
    assert {path: path.read_text() for path in generate.DIRECTORY.iterdir()} == generate.files(), (
        "run `make generate`"
    )


def test_panels_are_core_ones_that_use_the_data_source_variable_and_explain_emptiness():
    for dashboard in dashboards().values():
        assert dashboard["links"][0]["tags"] == dashboard["tags"]
        for panel in dashboard["panels"]:
            assert panel["type"] in ("stat", "table", "timeseries", "state-timeline")
            assert panel["datasource"]["uid"] == "${datasource}"
            assert panel["fieldConfig"]["defaults"]["noValue"]
            assert all('cluster="$cluster"' in target["expr"] for target in panel["targets"])


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Two clusters with the same job IDs: one with the opt-in labels, and one without."""
    directory = tmp_path_factory.mktemp("dashboards")
    (directory / "labels.yml").write_text("jobs: {labels: [user, account, name]}")
    with Processes() as processes:
        labelled = [
            Daemon(processes, "demo", "--config.file", directory / "labels.yml").address for _ in range(2)
        ]
        plain = [Daemon(processes, "demo").address]
        scraping = [targets(labelled, "labelled"), targets(plain, "plain")]
        yield Prometheus(processes, directory / "prometheus", scraping, interval="2s")


@pytest.mark.needs("prometheus")
@pytest.mark.parametrize("cluster", ["labelled", "plain"])
@pytest.mark.parametrize("name", dashboards())
def test_every_query_returns_data(prometheus, name, cluster):
    dashboard = dashboards()[name]
    variables = query_variables(dashboard)
    wait_for(lambda: cluster in choices(prometheus, variables[0], {}), every=1)
    waiting = [(panel["title"], target) for panel in dashboard["panels"] for target in panel["targets"]]
    deadline = time.monotonic() + 120
    while waiting and time.monotonic() < deadline:
        for values in selections(prometheus, variables, {"cluster": cluster}):
            waiting = [
                (title, target) for title, target in waiting if not run(prometheus, target, values, 120, 2)
            ]
        time.sleep(1 if waiting else 0)
    assert not [(title, target["expr"]) for title, target in waiting]


@pytest.mark.needs("prometheus")
def test_two_clusters_do_not_mix_their_jobs(prometheus):
    def nodes_by_cluster():
        return {
            labels["cluster"]: nodes for labels, nodes in prometheus.query("job_id:ib_fallback_nodes:count")
        }

    wait_for(lambda: nodes_by_cluster() == {"labelled": 2, "plain": 1}, every=1)
    assert not [
        rule
        for group in prometheus.api("rules")["groups"]
        for rule in group["rules"]
        if rule["health"] == "err"
    ]


@pytest.mark.needs("prometheus")
def test_totals_of_a_job_shorter_than_a_scrape_and_of_one_that_outlives_the_daemon(tree, tmp_path, processes):
    short, long = tree.device("mlx5_0"), tree.device("mlx5_1")
    tree.slurm_job(2, tree.process(11, holds=[long]))
    running = Daemon(processes, *daemon.on(tree))
    prometheus = Prometheus(
        processes, tmp_path / "prometheus", [targets([running.address], "a")], interval="5s"
    )
    (panel,) = [panel for panel in dashboards()["job"]["panels"] if panel["title"] == "Sent in all"]

    def total(job):
        return sum(
            float(row["value"][1])
            for row in run(prometheus, panel["targets"][0], {"cluster": "a", "job": job}, 3600, 0)
        )

    tree.slurm_job(1, tree.process(10, holds=[short]))
    wait_for(lambda: running.scrape().find("ib_job_port_info", job_id="1"))
    short.move(7_000_000)
    tree.end_slurm_job(1)
    long.move(5_000_000)
    wait_for(lambda: (total("1"), total("2")) == (7_000_000, 5_000_000), every=1)

    running.stop()
    long.move(400)  # lost: nobody was watching
    Daemon(processes, *daemon.on(tree), address=running.address)
    # More than before the restart, so that it does not look like a reset.
    long.move(6_000_000)
    wait_for(lambda: total("2") == 11_000_000, every=1)
