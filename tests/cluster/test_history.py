"""`report` and `jobs`, on what real Prometheus and the rules kept of simulated nodes."""

import csv
import io
import json
import subprocess

import pytest
from msgspec.structs import replace

from ibexporter.demo.simulation import MPI, VERBS
from ibexporter.model.hardware import DOWN
from ibexporter.model.workload import Hints, Runtime
from tests.support import daemon
from tests.support.fleet import Fleet
from tests.support.processes import Processes
from tests.support.simulation import GB, KERNEL, MB

pytestmark = pytest.mark.needs("prometheus")

NAME = '=HYPERLINK("x")<script>document.title="run"</script>[bold]\x1b[31m'
ODD_ID = '7"} or vector(1) # \\.*<b>'
FORCED = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "tcp,self"}


def start(node, job_id, tcp=0, rdma=0, user="user1", settings=FORCED, nodes=4, **hints):
    runtime = Runtime(settings if tcp else {}, MPI + VERBS * bool(rdma))
    node.start_job(job_id, runtime, Hints(nodes, ("gpu[01-04]",), **hints), user=user).tcp_rate = tcp
    if rdma:
        node.flow(job_id, rdma)


def end(fleet, *job_ids):
    for node in fleet.nodes.values():
        node.rest(3)
        for job_id in job_ids:
            node.end_job(job_id)
    fleet.run(3)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Processes() as processes:
        clusters = {"n1": "a", "n2": "a", "n3": "a", "n4": "a", "m1": "b"}
        fleet = Fleet(processes, tmp_path_factory.mktemp("fleet"), clusters)
        *four, other = n1, n2, n3, n4, _ = fleet.nodes.values()

        # Two steps. Its labels change, because the first has no name.
        for node in four:
            start(node, "100", tcp=100 * MB)
        start(other, "100", rdma=GB)
        fleet.run(30)
        fleet.show()
        for node in four:
            start(node, "100", rdma=GB, name=NAME, partition="gpu")
        fleet.run(30)
        end(fleet, "100")

        # These all begin and end between two scrapes.
        for job_id, task, seconds in (("111", 1, 8), ("110", 2, 22)):
            start(n1, job_id, tcp=100 * MB, user="user2", nodes=2, array_id=f"110_{task}")
            fleet.run(seconds)
            n1.end_job(job_id)
        working, n3.adapters[0].link = n3.adapters[0].link, replace(n3.adapters[0].link, state=DOWN)
        for node in four:
            start(node, "102", tcp=100 * MB, settings={})
        fleet.run(40)
        end(fleet, "102")
        n3.adapters[0].link = working
        start(n1, ODD_ID, rdma=GB, nodes=2)
        fleet.run(10)
        end(fleet, ODD_ID)

        # Still running, with one slow node, one neighbour, and one restart of a daemon.
        for node in four:
            start(node, "101", rdma=GB if node is n4 else 10 * GB)
        start(n1, "103", rdma=5 * GB, nodes=2)
        for node in fleet.nodes.values():
            node.play(30) if node is n1 else node.rest(5).run(30).rest(2)
        fleet.show()
        n2.restart()
        n2.rest(2).run(30).rest(2)
        n3.flow(KERNEL, 0, 5 * GB, resent=0.05)
        n3.play(30)
        latest = max(node.now for node in fleet.nodes.values())
        for node in fleet.nodes.values():
            node.rest(round(latest - node.now) + 1)
        fleet.show()
        yield fleet


@pytest.fixture
def url(fleet):
    return fleet.prometheus.address


def whole_job(ask, *arguments):
    result = ask("report", "--json", *arguments)
    assert not result.stderr
    return json.loads(result.stdout) | {"status": result.returncode}


def listed(ask, *arguments):
    return json.loads(ask("jobs", "--json", "--cluster", "a", *arguments).stdout)


def test_a_fallback_in_the_first_step_speaks_for_the_job(ask, fleet):
    told = whole_job(ask, 100, "--cluster", "a")
    assert (told["status"], told["verdict"], told["ended"]) == (1, "tcp_fallback", True)
    assert [(cause["code"], cause["nodes"]) for cause in told["causes"]] == [
        ("openmpi_forced_tcp", ["n1", "n2", "n3", "n4"])
    ]
    assert (told["partition"], told["user"]) == ("gpu", "user1")
    for node in told["nodes"]:
        assert node["seconds_by_verdict"]["tcp_fallback"] == pytest.approx(30, abs=2)
        assert node["tcp_transmitted_bytes"] == pytest.approx(3 * GB, rel=0.04)
        assert node["rdma"]["transmitted_bytes"] == pytest.approx(
            fleet.nodes[node["node"]].true("100", 0), rel=0.04
        )


def test_clusters_are_kept_apart(ask):
    result = ask("report", 100)
    assert (result.returncode, result.stderr) == (
        2,
        "ibexporter: job 100 is on several clusters; name one with --cluster: a, b\n",
    )
    told = whole_job(ask, 100, "--cluster", "b")
    assert (told["status"], told["verdict"], [node["node"] for node in told["nodes"]]) == (0, "rdma", ["m1"])


@pytest.mark.parametrize(
    ("name", "job_id", "seconds"), [("110_1", "111", 8), ("110_2", "110", 22), ("111", "111", 8)]
)
def test_an_array_task_that_lived_between_two_scrapes(ask, name, job_id, seconds):
    told = whole_job(ask, name)
    assert (told["job_id"], told["verdict"]) == (job_id, "tcp_fallback")
    assert told["nodes"][0]["seconds_by_verdict"]["tcp_fallback"] == pytest.approx(seconds, abs=1.5)


def test_an_arrays_own_id_points_to_its_tasks(ask):
    assert "jobs --array 110" in whole_job(ask, 110)["notes"][0]
    assert [job["array_id"] for job in listed(ask, "--array", 110, "--sort", "tcp")] == ["110_2", "110_1"]


def test_one_dead_link_is_the_whole_jobs_cause(ask):
    told = whole_job(ask, 102)
    assert (told["causes"][0]["code"], told["causes"][0]["nodes"]) == ("no_active_port", ["n3"])
    assert told["causes"][1]["inferred"]
    assert {fault["node"] for fault in told["faults"]} == {"n3"}
    assert told["summary"].startswith("Job 102 fell back to TCP on 4 nodes")
    assert told["summary"].endswith("(on n3).")


def test_a_running_job_with_an_odd_node_neighbours_and_a_restart(ask, fleet):
    told = whole_job(ask, 101)
    assert (told["status"], told["ended"], told["odd_node"], told["simulated"]) == (0, False, "n4", True)
    assert [node["node"] for node in told["nodes"] if node["partial"]] == ["n2"]
    for node in told["nodes"]:
        true, use = fleet.nodes[node["node"]].true("101", 0), node["rdma"]
        assert use["transmitted_bytes"] <= 1.1 * true
        assert use["transmitted_bytes"] + use["possible_transmitted_bytes"] >= 0.97 * true
    assert told["nodes"][1]["rdma"]["peak_use"] == pytest.approx(0.2, abs=0.02)
    assert {neighbour["job_id"] for neighbour in told["neighbours"]} == {"103", ""}
    assert [(found["code"], found["nodes"]) for found in told["findings"]] == [("retransmitting", ["n3"])]
    assert not whole_job(ask, ODD_ID)["neighbours"]


def test_the_terminal_leads_with_one_sentence_and_shows_text_as_text(ask):
    result = ask("report", 100, "--cluster", "a")
    assert result.stdout.startswith("Job 100 fell back to TCP on 4 nodes for ")
    for part in (
        "openmpi_forced_tcp",
        "Fix",
        "Over time",
        "RDMA by rail",
        "By node",
        "simulated",
        "[bold]\\x1b[31m",
    ):
        assert part in result.stdout
    assert "\x1b" not in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_an_id_is_never_part_of_a_query(ask):
    assert whole_job(ask, ODD_ID)["job_id"] == ODD_ID
    assert ODD_ID in [job["job_id"] for job in listed(ask, "--limit", 5)]
    for pattern in ("10.", ".*", '"}'):
        assert ask("report", pattern).returncode == 4
        assert listed(ask, "--node", pattern) == listed(ask, "--array", pattern) == []


@pytest.mark.needs("chromium")
def test_the_page_in_chromium(ask, tmp_path):
    page = tmp_path / "job.html"
    assert ask("report", 100, "--cluster", "a", "--html", page).returncode == 1
    options = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
    command = ["chromium", *options, f"--user-data-dir={tmp_path}/profile", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    for part in ("<title>Job 100</title>", "&lt;script&gt;", "<polyline", "openmpi_forced_tcp", ">n4</td>"):
        assert part in shown
    assert not [part for part in ("<script", "src=", "href=", "url(") if part in shown]


def test_the_noisy_neighbour(ask):
    assert [job["job_id"] for job in listed(ask)][:2] == ["101", "103"]
    assert sorted(job["job_id"] for job in listed(ask, "--node", "n4")) == ["100", "101", "102"]


def test_who_wastes_most_node_hours(ask):
    assert [job["job_id"] for job in listed(ask, "--sort", "tcp")] == ["102", "100", "110", "111"]
    users = listed(ask, "--sort", "tcp", "--group-by", "user")
    assert [(user["user"], 3600 * user["tcp_fallback_node_hours"]) for user in users] == [
        ("user1", pytest.approx(4 * (30 + 43), abs=12)),
        ("user2", pytest.approx(30, abs=3)),
    ]
    causes = {row["cause"]: row["jobs"] for row in listed(ask, "--group-by", "cause")}
    assert causes == {"no_active_port": 1, "openmpi_forced_tcp": 3}
    assert "jobs.labels" in ask("jobs", "--group-by", "account").stderr


def test_the_table_and_the_csv(ask):
    assert "no_active_port" in ask("jobs").stdout
    rows = list(csv.DictReader(io.StringIO(ask("jobs", "--csv", "--cluster", "a").stdout)))
    names = {row["job_id"]: row["name"] for row in rows}
    assert names["100"] == "'" + NAME.replace("\x1b", "\\x1b")
    assert ODD_ID in names


def test_job_falls_back_on_prometheus(ask, tree):
    result = ask("job", 102, *daemon.on(tree))
    assert (result.returncode, result.stdout[:17]) == (1, "Job 102 fell back")
