"""`record` and `replay`, as a user runs them."""

import json
import os
import signal
import stat
import subprocess

import pytest

from ibexporter.cli.main import main
from ibexporter.errors import UsageError
from ibexporter.recording import private_file
from tests.support import daemon
from tests.support.recording import play, record_demo, text_of
from tests.support.scrape import fetch


@pytest.fixture(scope="module")
def demo_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("recording") / "demo.rec"
    path.write_bytes(record_demo(20)[0])
    return path


@pytest.mark.parametrize("flags", [(), ("--keep-names",)])
def test_ctrl_c_leaves_a_whole_private_file(tree, processes, tmp_path, flags):
    port = tree.device()
    environment = {"SLURM_JOB_NAME": "zorba"}
    tree.slurm_job(7, tree.process(20, uid=os.getuid(), environment=environment, holds=[port]))
    path = tmp_path / "node.rec"
    command = [*daemon.COMMAND, "record", "--log.level=debug", *flags, *daemon.on(tree), path]
    process = processes.start(command, stderr=subprocess.PIPE, umask=0)
    assert any("sampling every" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert "differs" not in process.stderr.read()
    assert process.wait(timeout=60) == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(play(path.read_bytes()).reports) == ["7"]
    assert ("zorba" in text_of(path.read_bytes())) == bool(flags)


def test_replay_prints_each_job(demo_file, capsys):
    assert main(["replay", str(demo_file)]) == 0
    assert "Job 101 (finetune) on gpu01, simulated: tcp_fallback" in capsys.readouterr().out
    assert main(["replay", "--json", str(demo_file)]) == 0
    verdicts = {
        job["job_id"]: job["verdict"] for job in map(json.loads, capsys.readouterr().out.splitlines())
    }
    assert (verdicts["100"], verdicts["101"], len(verdicts)) == ("rdma", "tcp_fallback", 6)


def test_replay_serves_the_metrics_and_the_page(demo_file, processes):
    server = daemon.Daemon(processes, "replay", demo_file, stdout=subprocess.DEVNULL)
    assert server.scrape().verdict("101") == "tcp_fallback"
    assert fetch(f"{server.url}/").status == 200
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay", "missing"], "cannot read missing: No such file"),
        (["replay", "."], "cannot read .: Is a directory"),
        (["replay", __file__], "is not a recording"),
        (["record", "--seconds", "0", "new"], "--seconds: give a number from 1 to 3600"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["old", "link"])
def test_nothing_is_overwritten_or_written_through_a_link(tmp_path, name):
    (tmp_path / "old").write_text("kept")
    (tmp_path / "link").symlink_to("target")
    with pytest.raises(UsageError, match="File exists"), private_file.create(str(tmp_path / name)):
        pass
    assert (tmp_path / "old").read_text() == "kept"
    assert not (tmp_path / "target").exists()


@pytest.mark.needs("root")
def test_only_ones_own_links_lead_to_the_directory(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "inner").symlink_to(tmp_path / "real")
    (tmp_path / "outer").symlink_to("inner")
    with private_file.create(str(tmp_path / "outer/first")):
        pass
    os.lchown(tmp_path / "inner", 12345, 12345)
    with (
        pytest.raises(UsageError, match="belongs to another user"),
        private_file.create(f"{tmp_path}/outer/second"),
    ):
        pass
    assert os.listdir(tmp_path / "real") == ["first"]


def test_a_failure_leaves_no_file(tmp_path):
    with pytest.raises(OSError, match="full"), private_file.create(str(tmp_path / "new")):
        raise OSError("the disk is full")
    assert not (tmp_path / "new").exists()
