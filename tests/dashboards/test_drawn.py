"""Every panel, drawn in Chromium from real Prometheus on the demo, against what the simulator was told to do."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from pytest import approx

from ibexporter.demo.gpu_node import LINK_BYTES_PER_SECOND
from ibexporter.demo.templates import ODD_NODE_SHARE, TEMPLATES
from ibexporter.diagnoses.catalogue import CAUSES, FINDINGS, REQUEST_FAULTS
from ibexporter.diagnoses.link_health import PROBLEMS
from tests.dashboards import drawing
from tests.dashboards.drawing import View, amount
from tests.support.dashboards import dashboards, demo_cluster
from tests.support.demo import DEMO_FINDINGS
from tests.support.monitoring import Prometheus
from tests.support.processes import Processes
from tests.support.waiting import wait_for

NODES, HEADERS = 4, 1.006
JOBS = {template.name: template for template in TEMPLATES}
IDS = {template.name: str(100 + index) for index, template in enumerate(TEMPLATES)}
GREEN, RED = "#73bf69", "#f2495c"
# No job of the demo is on RoCE.
NEVER_FILLED = {("job", "Congestion: time paused")}
# Long enough for the graphs' rates to be whole, and for the short job to have ended.
SETTLED = (
    "count_over_time(cluster:ib_rules:time[10m]) >= 35",
    f'life:ib_job:summary{{job_id="{IDS["sweep"]}", measure="running"}} offset 10s == 0',
    "job_id:ib_fallback_nodes:count",
)


def near(value, part=0.05):
    return approx(value, rel=part)


def true_rate(name):
    """On all its nodes and rails."""
    job = JOBS[name]
    return HEADERS * len(job.rails) * sum(job.rate_on(node, NODES) for node in job.nodes(NODES))


def by(column, panel):
    return {row[column]: row for row in panel["rows"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Views end at one moment, so that what they show does not depend on how long the tests take."""
    assert not [name for name in ("prometheus", "npm", "chromium") if not shutil.which(name)]
    directory = tmp_path_factory.mktemp("drawn")
    with Processes() as processes, ThreadPoolExecutor() as pool:
        built = pool.submit(drawing.build)
        scraping = [demo_cluster(processes, directory / "demo", NODES, labels=["user", "account", "name"])]
        ruled = Prometheus(processes, directory / "ruled", scraping, interval="2s")
        bare = Prometheus(processes, directory / "bare", scraping, interval="5s", rules=())
        began = time.time()
        wait_for(lambda: all(map(ruled.query, SETTLED)), seconds=600, every=1)
        period = f"from={began * 1000:.0f}&to={time.time() * 1000:.0f}"
        built.result()
        yield SimpleNamespace(
            site=drawing.site(processes, ruled),
            bare_site=drawing.site(processes, bare),
            period=period,
        )


@pytest.fixture(scope="module")
def visit(cluster, browser):
    context = browser.new_context()
    context.set_default_timeout(120_000)

    def visit(path, site=cluster.site):
        for page in context.pages:
            page.close()
        return View(context.new_page(), site + path)

    return visit


@pytest.fixture(scope="module")
def show(cluster, visit):
    def show(name, site=cluster.site, **variables):
        chosen = "".join(f"&var-{key}={IDS.get(value, value)}" for key, value in variables.items())
        return visit(f"/d/ibexporter-{name}?{cluster.period}{chosen}", site)

    return show


@pytest.mark.parametrize("name", dashboards())
def test_every_panel_is_drawn_with_data_and_nothing_is_cut_off(show, name):
    choices = {
        "job": [
            {"job": job} for job in ("train-llm", "finetune", "molecules", "seismic", "airflow", "inference")
        ],
        "node": [{"node": "gpu01"}],
    }
    unfilled = {panel["title"]: panel for panel in dashboards()[name]["panels"]}
    for variables in choices.get(name, [{}]):
        view = show(name, **variables)
        view.photograph("-".join((name, *variables.values())))
        for title, panel in view.panels.items():
            assert panel["is_on_screen"] and not panel["clipped"], (title, panel["clipped"])
            assert not [column for column in panel["columns"] if "Value #" in column or "_" in column], title
            assert len(view.lines.get(title, ())) <= 16, title
            assert "newer than the dashboard" not in panel["text"]
            if title in unfilled and panel["text"] != unfilled[title]["fieldConfig"]["defaults"]["noValue"]:
                assert panel["rows"] or panel["is_plotted"] or panel["colour"], title
                del unfilled[title]
    assert {(name, title) for title in unfilled} <= NEVER_FILLED


def test_the_list_has_every_job_running_or_ended(show):
    (panel,) = show("jobs").panels.values()
    assert panel["columns"][:8] == [
        "Job",
        "User",
        "Name",
        "Partition",
        "Nodes",
        "Started",
        "Ended",
        "Verdict",
    ]
    rows = {name: by("Job", panel)[job_id] for name, job_id in IDS.items()}
    for name, row in rows.items():
        assert (row["Name"], int(row["Nodes"])) == (name, len(JOBS[name].nodes(NODES)))
    order = list(by("Job", panel))
    assert order.index(IDS["sweep"]) < order.index(IDS["dask-etl"]) < order.index(IDS["train-llm"])
    assert rows["train-llm"]["Ended"] == "Running" != rows["sweep"]["Ended"]
    verdicts = {
        "train-llm": "On RDMA",
        "finetune": "Fell back to TCP",
        "dask-etl": "TCP by design",
        "notebook": "Within one node",
    }
    assert {name: rows[name]["Verdict"] for name in verdicts} == verdicts
    assert amount(rows["sweep"]["RDMA sent"]) == near(true_rate("sweep") * JOBS["sweep"].seconds, 0.1)
    assert amount(rows["train-llm"]["Mean use"]) == near(0.8 * (NODES - 1 + ODD_NODE_SHARE) / NODES)
    assert amount(rows["train-llm"]["Peak use"]) == near(0.8)
    # Unknown is not zero.
    assert (rows["airflow"]["RDMA sent"], rows["airflow"]["Mean use"]) == ("-", "-")
    assert amount(rows["airflow"]["At most"]) > 0.7 * JOBS["airflow"].rdma_rate / LINK_BYTES_PER_SECOND


def test_a_row_opens_its_job_on_the_job_s_own_period(show, visit):
    (panel,) = show("jobs").panels.values()
    running, ended = (parse_qs(urlsplit(panel["links"][IDS[name]]).query) for name in ("train-llm", "sweep"))
    assert running["to"] == ["now"]
    assert (int(ended["to"][0]) - int(ended["from"][0])) / 1000 == approx(JOBS["sweep"].seconds + 90, abs=10)
    view = visit(panel["links"][IDS["sweep"]])
    assert (view.variables["cluster"], view["Job"]["rows"][0]["Name"]) == ("demo", "sweep")
    assert view["Verdict"]["text"] == "On RDMA"
    assert set(by("Node", view["Nodes, the odd one first"])) == {"gpu01", "gpu02"}


def test_a_healthy_job_and_its_odd_node(show):
    view = show("job", job="train-llm")
    assert (view["Verdict"]["text"], view["Verdict"]["colour"].lower()) == ("On RDMA", GREEN)
    assert amount(view["Peak use"]["text"]) == near(0.8)
    assert amount(view["RDMA sent"]["text"]) == near(amount(view["RDMA received"]["text"]))
    for word in ("sent", "received"):
        assert view.level("RDMA, sent and received", word) == near(true_rate("train-llm"))
        assert view.level("Lanes", f"VL 1 {word}") == near(true_rate("train-llm"), 0.15)
        assert view.level("Packets", word) == near(true_rate("train-llm") / 4096, 0.4)
        assert view.level("Mean packet size", word) == near(4096, 0.3)
    assert {line[:4] for line in view.lines["Lanes"]} == {"VL 1"}
    assert view.level("Utilisation by node", "median") == near(0.8)
    assert view.level("Utilisation by node", "quietest") == near(0.8 * ODD_NODE_SHARE, 0.1)
    assert view.level("Nodes by verdict", "On RDMA") == NODES
    odd = view["Nodes, the odd one first"]["rows"][0]
    assert (odd["Node"], amount(odd["Of median"])) == ("gpu04", near(ODD_NODE_SHARE, 0.1))


@pytest.mark.parametrize(("job", "rail"), [("train-llm", "mlx5_1/1"), ("weather", "mlx5_2/1")])
def test_a_rail_shows_its_true_use_on_the_chosen_nodes(show, job, rail):
    view = show("job", job=job, nodes="gpu02")
    assert view.level("Utilisation by rail", rail) == near(
        JOBS[job].rdma_rate * HEADERS / LINK_BYTES_PER_SECOND
    )
    assert list(by("Node", view["Nodes, the odd one first"])) == ["gpu02"]


def test_a_fallback_has_its_cause_and_fix_in_words(show):
    view, rule = show("job", job="finetune"), CAUSES["nccl_ib_disabled"]
    assert (view["Verdict"]["text"], view["Verdict"]["colour"].lower()) == ("Fell back to TCP", RED)
    assert view["What to fix"]["rows"][0] == {
        "Cause or finding": rule.summary,
        "Fix": rule.fix,
        "Who": "user",
        "Nodes": "2",
    }
    (line,) = [line for line in view.lines["Sent over RDMA and TCP"] if "its nodes" in line]
    assert view.level("Sent over RDMA and TCP", line) == near(2 * JOBS["finetune"].tcp_rate, 0.15)


def test_findings_faults_and_sick_links_are_in_words(show):
    view = show("job", job="seismic")
    fixes = {row["Cause or finding"]: row["Fix"] for row in view["What to fix"]["rows"]}
    for code in ("sick_link", "congested", "retransmitting", "shared_slot"):
        assert fixes[FINDINGS[code].summary] == FINDINGS[code].fix
    assert by("Problem", view["Problems on its links"])[PROBLEMS["errors"].summary]["Device"] == "mlx5_7"
    assert set(view.lines["Congestion: waiting for credit"]) == {"mlx5_6/1", "mlx5_7/1"}
    assert not [line for line in view.lines["Who else sent on its ports"] if line.startswith("job ")]
    assert REQUEST_FAULTS["pkey_absent"].summary in by(
        "Cause or finding", show("job", job="molecules")["What to fix"]
    )


def test_a_key_stays_hexadecimal_and_a_neighbour_is_named(show):
    view = show("job", job="weather")
    assert by("Setting", view["Requested"])["Partition key"]["Value"] == "0x8002"
    assert view.level("Who else sent on its ports", f"job {IDS['molecules']}") == near(
        true_rate("molecules"), 0.1
    )


def test_a_shared_port_gives_a_range_that_holds_the_truth(show):
    view = show("job", job="airflow")
    own, other = (true_rate(name) * (1 - JOBS[name].jitter / 2) for name in ("airflow", "lattice"))
    assert view.level("RDMA, sent and received", "sent, at most") == near(own + other, 0.25)
    assert view["Mean use"]["text"] == "-"


def test_a_choice_outside_the_period_is_not_swapped_for_another(show):
    view = show("job", job="999999")
    assert (view.variables["job"], view["Verdict"]["text"]) == ("999999", "No such job in this period")
    assert not any(view.lines.values()) and not any(panel["rows"] for panel in view.panels.values())
    for name, value, kept in (
        ("job", "sweep", IDS["sweep"]),
        ("node", "gpu03", "gpu03"),
        ("node", "gone", "gone"),
    ):
        view = show(name, **{name: value})
        view.change_period("now-2d", "now-1d")
        assert (view.variables["cluster"], view.variables[name]) == ("demo", kept)


def test_the_cluster_tells_sick_links_from_busy_ones(show):
    view = show("cluster")
    counts = {"Nodes": "4", "Jobs fallen back to TCP": "1", "Sick links": "1", "Congested links": "4"}
    assert {title: view[title]["text"] for title in counts} == counts
    assert view["Congested links"]["colour"].lower() != RED == view["Sick links"]["colour"].lower()
    assert {(row["Node"], row["Device"]) for row in view["Links to repair"]["rows"]} == {("gpu01", "mlx5_7")}
    assert {row["Finding"] for row in view["Findings now"]["rows"]} == {
        FINDINGS[code].summary for code in DEMO_FINDINGS
    }
    assert view["Jobs by fabric use"]["rows"][0]["Name"] == "train-llm"
    link = parse_qs(urlsplit(view["Jobs on TCP now"]["links"][IDS["finetune"]]).query)
    assert {"from", "to"} < set(link) and link["var-cluster"] == ["demo"]


def test_without_the_rules_nothing_is_a_green_zero(show, cluster):
    for name, title in (("cluster", "Jobs fallen back to TCP"), ("history", "Jobs that fell back")):
        panel = show(name, cluster.bare_site)[title]
        assert panel["text"] == "No recording rules" and panel["colour"].lower() != GREEN


def test_a_node_s_ports_and_lanes(show):
    view = show("node", node="gpu01")
    assert view["Ports"]["columns"][:4] == ["Device", "Port", "State", "Rate"]
    ports = by("Device", view["Ports"])
    assert {row["State"] for row in ports.values()} == {"Active"}
    assert (ports["mlx5_1"]["Rate"], ports["mlx5_7"]["Rate"]) == ("400 Gb/s", "200 Gb/s")
    assert amount(ports["mlx5_1"]["Sent"]) == near(0.8)
    assert view.level("Traffic", "mlx5_1/1 received") == near(0.8 * LINK_BYTES_PER_SECOND)
    assert view.level("InfiniBand lanes", "VL 2 sent") == near(JOBS["weather"].rdma_rate, 0.15)
    assert set(view.lines["RoCE priorities"]) == {"priority 3 sent", "priority 3 received"}


def test_the_history_names_the_cause(show):
    view = show("history")
    assert view["Jobs that fell back"]["text"] == "1"
    assert view["By job"]["rows"][0]["Job"] == IDS["finetune"]
    assert view["By cause"]["rows"][0]["Fix"] == CAUSES["nccl_ib_disabled"].fix
    assert view.level("Nodes on TCP, by cause", "nccl_ib_disabled") == 2
