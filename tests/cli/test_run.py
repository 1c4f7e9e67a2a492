"""`run` must be invisible to the command."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support import daemon
from tests.support import testbed as net
from tests.support.testbed import Bed, library_files


def test_streams_and_status_pass_through_and_no_rank_is_unknown():
    result = daemon.run("run", "--", "sh", "-c", "cat; echo complaint >&2; exit 7", input="data\n")
    assert (result.returncode, result.stdout) == (7, "data\n")
    assert result.stderr.startswith("complaint\nsh on ")
    assert ": unknown\nNo MPI or NCCL rank" in result.stderr


def test_the_command_inherits_no_blocked_or_ignored_signal_and_no_descriptor():
    probe = ("sh", "-c", "ls /proc/self/fd; exec grep -E 'Sig(Blk|Ign)' /proc/self/status")

    def facts(output):
        # glibc's posix_spawn ignores its own two internal signals, 32 and 33, which no program can use.
        return [int(line.split()[-1], 16) & 0x7FFFFFFF for line in output.splitlines()]

    assert facts(daemon.run("run", *probe).stdout) == facts(
        subprocess.run(probe, capture_output=True, text=True).stdout
    )


@pytest.mark.parametrize(("script", "status"), [("trap 'exit 5' TERM", 5), ("", -signal.SIGTERM)])
def test_a_signal_reaches_the_command_and_its_death_is_ours(processes, script, status):
    command = [*daemon.COMMAND, "run", "--", "sh", "-c", f"{script}\necho ready; while :; do sleep 0.1; done"]
    process = processes.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process.stdout.readline()
    process.terminate()
    assert process.wait(timeout=60) == status
    assert "unknown" in process.stderr.read()


@pytest.mark.parametrize(("arguments", "status"), [(("no-such-program",), 127), (("/",), 126), ((), 2)])
def test_a_command_that_cannot_start(arguments, status):
    result = daemon.run("run", "--", *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (status, 1)


def test_a_fallback_can_be_made_a_failure_and_its_late_start_is_timed(tmp_path):
    with Bed(tmp_path) as bed:
        bed.tree.device(netdev="ib0")
        plan = {
            "maps": library_files(tmp_path, net.MPI),
            "flows": [{"host": net.N2_FABRIC, "delay": 3, "seconds": 7}],
        }
        options = (
            "--fail-on-fallback",
            "--json",
            "--output",
            tmp_path / "report",
            "--path.sysfs",
            bed.tree.sys,
        )
        result = daemon.run(
            "run", *options, "--", sys.executable, net.RANK, json.dumps(plan), prefix=bed.inside, input=""
        )
    report = json.loads((tmp_path / "report").read_text())
    assert (result.returncode, result.stderr, report["verdict"]) == (1, "", "tcp_fallback")
    assert report["tcp"][0]["transmitted_bytes"] == json.loads(result.stdout.splitlines()[1])["sent"] + 2
    assert report["first_traffic_after_seconds"] >= 1.5
