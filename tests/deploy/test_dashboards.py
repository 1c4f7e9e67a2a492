"""Every dashboard query, and job totals, against real Prometheus."""

import re
import time

import pytest

from grafana import generate
from ibexporter.model.verdicts import BY_SEVERITY, LEAST_VERDICT_SHARE
from tests.support import daemon, history
from tests.support.daemon import Daemon
from tests.support.dashboards import choices, dashboards, demo_cluster, query_variables, run, selections
from tests.support.monitoring import EXAMPLES, Prometheus, targets
from tests.support.processes import Processes
from tests.support.waiting import wait_for

NOT_IN_THE_DEMO = 'ib_job_(sl|priority|pause)_|ib_(ethernet_.*|priority_transmitted)_pause_|peer!="job"'


def targets_of(name):
    return [
        (panel["title"], each["expr"]) for panel in dashboards()[name]["panels"] for each in panel["targets"]
    ]


def test_the_committed_json_is_what_the_code_generates():
    assert {path: path.read_text() for path in generate.DIRECTORY.iterdir()} == generate.files(), (
        "run `make generate`"
    )


def test_panels_are_core_ones_that_use_the_data_source_variable_and_explain_emptiness():
    for dashboard in dashboards().values():
        assert dashboard["links"][0]["tags"] == dashboard["tags"]
        for panel in dashboard["panels"]:
            assert panel["type"] in ("stat", "table", "timeseries")
            assert panel["datasource"]["uid"] == "${datasource}"
            assert panel["fieldConfig"]["defaults"]["noValue"]
            assert all('cluster="$cluster"' in target["expr"] for target in panel["targets"])


def test_links_keep_the_period_and_the_cluster():
    for name, dashboard in dashboards().items():
        assert dashboard["links"][0]["keepTime"] and dashboard["links"][0]["includeVars"]
        for url in re.findall(r"'url': '(/d/[^']*)'", str(dashboard["panels"])):
            assert "${cluster:queryparam}" in url
            assert ("&from=" if name == "jobs" else "${__url_time_range}") in url


def test_the_list_of_jobs_reads_nothing_of_each_node():
    read = {name for _, query in targets_of("jobs") for name in re.findall(r"([\w:]+){", query)}
    assert read == {"life:ib_job:info", "life:ib_job:sum", "life:ib_job:summary"}


@pytest.mark.parametrize(("name", "choice"), [("job", "$nodes"), ("node", "$device")])
def test_every_series_of_a_node_follows_the_choice(name, choice):
    for title, query in targets_of(name):
        for series, selector in re.findall(r"([\w:]+){([^}]*)}", query):
            assert series.startswith("life:") or choice in selector, (title, series)


def test_the_rules_rank_verdicts_as_the_code_does():
    rules = (EXAMPLES / "recording.yml").read_text()
    ranks = re.findall(r'(\d) \* life:ib_job_verdict:one{verdict="(\w+)"}', rules)
    assert ranks == [(str(rank), verdict) for rank, verdict in enumerate(BY_SEVERITY, start=1)]
    assert f"group_left () {LEAST_VERDICT_SHARE} * sum" in rules


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """Two clusters with the same job IDs: one with the opt-in labels, and one without."""
    directory = tmp_path_factory.mktemp("dashboards")
    with Processes() as processes:
        scraping = [
            demo_cluster(processes, directory / "labelled", 4, "labelled", ["user", "account", "name"]),
            demo_cluster(processes, directory / "plain", 6, "plain"),
        ]
        yield Prometheus(processes, directory / "prometheus", scraping, interval="2s")


@pytest.mark.needs("prometheus")
@pytest.mark.parametrize("cluster", ["labelled", "plain"])
@pytest.mark.parametrize("name", dashboards())
def test_every_query_returns_data(prometheus, name, cluster):
    dashboard = dashboards()[name]
    variables = query_variables(dashboard)
    wait_for(lambda: cluster in choices(prometheus, variables[0], {}), every=1)
    # Graphs leave out what stays at zero.
    waiting = [
        (panel["title"], target | {"expr": target["expr"].replace(" > 0", " >= 0")})
        for panel in dashboard["panels"]
        for target in panel["targets"]
        if not re.search(NOT_IN_THE_DEMO, target["expr"])
    ]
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

    wait_for(lambda: nodes_by_cluster() == {"labelled": 2, "plain": 3}, every=1)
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
    (panel,) = [panel for panel in dashboards()["job"]["panels"] if panel["title"] == "RDMA sent"]
    documented = {"expr": 'max_over_time(run:ib_job_bytes:sum{job_id="$job"}[1h])', "instant": True}

    def total(job):
        shown, queried = (
            sum(
                float(row["value"][1])
                for row in run(prometheus, target, {"cluster": "a", "job": job}, 3600, 0)
            )
            for target in (panel["targets"][0], documented)
        )
        return shown if shown == queried else None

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


@pytest.mark.needs("prometheus")
def test_a_port_s_attributions_add_up_and_a_reused_id_shows_its_last_job(tmp_path, processes):
    end = int(time.time()) // 15 * 15
    job = {"cluster": "a", "job_id": 1}
    port = job | {"instance": "n1", "device": "mlx5_0", "port": 1}
    values = {
        history.series("ib_job_link_rate_bytes_per_second", **port): (125, 0),
        history.series("ib_job_link_data_rate_bytes_per_second", **port): (100, 0),
        history.series("ib_job_rdma_transmitted_bytes_total", **port, attribution="exclusive"): (5, 0),
        history.series("ib_job_rdma_transmitted_bytes_total", **port, attribution="estimated"): (0, 80),
    }
    for life, peak in ((1000, 0.9), (2000, 0.3)):
        values[history.series("life:ib_job:summary", **job, life=life, measure="start")] = life, 0
        values[history.series("life:ib_job:summary", **job, life=life, measure="peak_use")] = peak, 0
    lines = [
        f"{name} {first + pace * age} {end - 300 + age}\n"
        for name, (first, pace) in values.items()
        for age in range(0, 301, 15)
    ]
    history.backfill(tmp_path / "prometheus", lines)
    prometheus = Prometheus(processes, tmp_path / "prometheus", [], rules=())
    panels = {panel["title"]: panel["targets"][0] for panel in dashboards()["job"]["panels"]}
    chosen = {"cluster": "a", "job": "1", "nodes": "n1"}
    for title, truth in (("Utilisation by rail", 0.8), ("Utilisation by node", 0.8), ("Peak use", 0.3)):
        (row,) = run(prometheus, panels[title], chosen, 60, 15, end)
        assert float((row.get("value") or row["values"][-1])[1]) == pytest.approx(truth), title
