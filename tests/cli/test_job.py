"""`job` and `top`."""

import json
import os
import shlex
import socket
import subprocess
from argparse import Namespace

import msgspec
import pytest

from ibexporter.cli import asking
from ibexporter.errors import UsageError
from ibexporter.views.node.answers import Question, answer
from tests.support import daemon
from tests.support import testbed as net
from tests.support.daemon import Daemon
from tests.support.scrape import fetch
from tests.support.testbed import Bed
from tests.support.waiting import wait_for

NASTY = os.fsdecode(b'\x1b[31m"\xff\r\n[bold]:smile:\xe2\x80\xae$(x)')
SHOWN = '\\x1b[31m"\ufffd\\r\\n[bold]:smile:\\u202e$(x)'


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("bed")) as bed:
        port = bed.tree.device(netdev="ib0")
        bed.keep_busy(port)
        bed.start_daemon(
            jobs={"labels": ["name"]}, sampling={"counters_seconds": 1, "quiet_counters_seconds": 1}
        )
        settings = {"SLURM_JOB_NAME": NASTY, "NCCL_IB_HCA": NASTY, "API_KEY": "hunter2"}
        bed.job(1, {"host": net.N2_FABRIC}, maps=net.NCCL, environment=net.TWO_NODES | settings)
        bed.job(2, holds=port)
        bed.verdict_becomes(2, "rdma")
        port.counters(symbol_error=7)
        wait_for(lambda: bed.scrape().value("ib_symbol_error_total"), every=0.3)
        bed.verdict_becomes(1, "tcp_fallback")
        bed.run = lambda *arguments, **options: daemon.run(
            *arguments, "--path.socket", bed.socket, prefix=bed.inside, **options
        )
        yield bed


def test_a_fallback_with_its_cause_and_fix(bed):
    result = bed.run("job", 1)
    assert result.returncode == 1
    for part in ("tcp_fallback", "nccl_hca_unmatched", "unset NCCL_IB_HCA", "TCP to peers, ib0", "(NCCL)"):
        assert part in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_an_rdma_job_with_its_rate_and_errors_from_inside_the_job(bed):
    result = bed.run("job", "--json", env=os.environ | {"SLURM_JOB_ID": "2"})
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"]) == (0, "rdma")
    assert (report["rdma"][0]["port"], report["rdma"][0]["link_rate"]) == ("mlx5_0/1", 50e9)
    assert report["rdma"][0]["transmit_rate"] > 0
    assert report["link_errors"] == [{"port": "mlx5_0/1", "counter": "symbol_error", "count": 7}]


def test_a_jobs_text_stays_text_and_its_secrets_stay_in(bed):
    outputs = [
        bed.run(*arguments).stdout
        for arguments in (("job", 1), ("job", 1, "--json"), ("top",), ("top", "--json"))
    ]
    outputs += [bed.scrape().text, bed.daemon.log]
    assert SHOWN in outputs[0]
    assert json.loads(outputs[1])["name"] == os.fsencode(NASTY).decode(errors="replace")
    assert bed.scrape().labels("ib_job_info", "name", job_id="1") == {SHOWN}
    assert not [text for text in outputs if any(part in text for part in ("\x1b", "\r", "\u202e", "hunter2"))]
    assert net.N2_FABRIC not in bed.scrape().text


@pytest.mark.parametrize(
    ("arguments", "message"), [((9,), "no job 9 on this node"), ((), "name one of these jobs: 1, 2")]
)
def test_no_such_job(bed, arguments, message):
    result = bed.run("job", *arguments)
    assert (result.returncode, result.stderr) == (4, f"ibexporter: {message}\n")


def test_with_no_daemon_it_watches_for_itself(bed):
    result = daemon.run("job", 1, "--json", "--path.sysfs", bed.tree.sys, prefix=bed.inside)
    assert (result.returncode, json.loads(result.stdout)["causes"][0]["code"]) == (1, "nccl_hca_unmatched")


def test_a_socket_that_was_named_but_is_not_there():
    result = daemon.run("top", "--path.socket", "/no/such")
    assert (result.returncode, result.stderr) == (
        2,
        "ibexporter: the daemon at /no/such does not answer: No such file or directory\n",
    )


def test_evidence_is_for_the_owner_and_root_only(tree, node):
    tree.slurm_job(1, tree.process(10, uid=1000, environment={"SLURM_JOB_NAME": "private"}))
    tree.slurm_job(
        2, tree.process(11, uid=2000, environment={"SLURM_ARRAY_JOB_ID": 5, "SLURM_ARRAY_TASK_ID": 1})
    )
    node.sample()
    tree.end_slurm_job(1)
    snapshot = node.sample()

    def job_seen(job_id, uid):
        report = answer(Question("job", job_id), snapshot, uid).job
        return report and report.job.state.id

    assert [job_seen("1", uid) for uid in (0, 1000, 2000)] == ["1", "1", None]
    assert [job_seen("5_1", uid) for uid in (0, 1000, 2000)] == ["2", None, "2"]
    assert [job_seen("", uid) for uid in (1000, 2000, 3000)] == ["1", "2", None]
    for about in ("job", "overview", "node"):
        assert b"private" not in msgspec.json.encode(answer(Question(about, "1"), snapshot, 2000))


def test_the_page_shows_no_name_by_default(tree, processes):
    tree.slurm_job(1, tree.process(10, uid=54321, environment={"SLURM_JOB_NAME": "private"}))
    (job,) = json.load(fetch(f"{Daemon(processes, *daemon.on(tree)).url}/overview.json"))["jobs"]
    assert (job["id"], job["user"], job["name"]) == ("1", "", "")


@pytest.mark.needs("tmux")
def test_top_in_a_terminal_redraws_and_quits(processes, sockets):
    Daemon(processes, "demo", "--path.socket", sockets / "s")

    def tmux(*arguments):
        return subprocess.run(
            ["tmux", "-S", sockets / "tmux", *arguments], capture_output=True, text=True
        ).stdout

    processes.callback(tmux, "kill-server")
    command = shlex.join([*daemon.COMMAND, "top", "--path.socket", str(sockets / "s")])
    tmux("new-session", "-d", "-x", "80", "-y", "24", f"{command}; echo status $?; sleep 100")
    first = wait_for(lambda: "mlx5_bond_0/1" in (screen := tmux("capture-pane", "-p")) and screen)
    assert "(simulated)" in first
    wait_for(lambda: tmux("capture-pane", "-p") != first)
    tmux("send-keys", "q")
    wait_for(lambda: "status 0" in tmux("capture-pane", "-p"))


def test_the_socket_of_a_dead_daemon_is_an_error_only_if_it_was_named(sockets, monkeypatch):
    path = str(sockets / "dead")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(path)
    monkeypatch.setattr(asking, "DEFAULT_SOCKET", path)
    assert asking.ask_daemon(Question("node"), Namespace(socket=None, sysfs="/sys")) is None
    with pytest.raises(UsageError, match="does not answer"):
        asking.ask_daemon(Question("node"), Namespace(socket=path, sysfs="/sys"))
