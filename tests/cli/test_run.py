"""`run` must be invisible to the command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import daemon
from tests.support import testbed as net
from tests.support.testbed import Bed, library_files
from tests.support.waiting import wait_for

RUN = (*daemon.COMMAND, "run", "--")
# Prints each signal as it comes, until the last real-time one, which is delivered after all others.
LISTENER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
exec(sys.argv[1])
print(os.getpid(), flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGRTMAX:
    print(int(number), flush=True)
"""


def listener(processes, first=""):
    process = processes.start([*RUN, sys.executable, "-c", LISTENER, first], stdout=subprocess.PIPE)
    return process, int(process.stdout.readline())


def test_streams_and_status_pass_through_and_no_rank_is_unknown():
    result = daemon.run("run", "--", "sh", "-c", "cat; echo complaint >&2; exit 7", input="data\n")
    assert (result.returncode, result.stdout) == (7, "data\n")
    assert result.stderr.startswith("complaint\nsh on ")
    assert ": unknown\nNo MPI or NCCL rank" in result.stderr


@pytest.mark.parametrize(
    "caller",
    [
        (),
        ("env", "--ignore-signal=CHLD,INT,HUP", "--block-signal=USR1"),
        ("env", "-i", "LC_CTYPE=C", f"PATH={os.environ['PATH']}"),
        ("sh", "-c", 'exec "$@" <&- 2>&- 7</dev/null', "sh"),
    ],
)
@pytest.mark.parametrize(
    "probe", [("grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"), ("ls", "/proc/self/fd"), ("env",)]
)
def test_the_command_inherits_what_it_would_without_the_wrapper(caller, probe):
    wrapped = daemon.run("run", "--", *probe, prefix=caller)
    assert wrapped.returncode == 0
    assert wrapped.stdout == subprocess.run([*caller, *probe], capture_output=True, text=True).stdout


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full", ">/dev/full"])
def test_the_status_gets_through_whatever_becomes_of_the_report(redirection, status):
    caller = ("sh", "-c", f'exec "$@" {redirection}', "sh")
    result = daemon.run("run", "--", "sh", "-c", f"exit {status}", prefix=caller)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)


def test_other_commands_take_closed_streams_too(tree):
    # Only its owner and root may see a job's report.
    tree.slurm_job(1, tree.process(10, uid=os.getuid(), environment={"SLURM_JOB_NUM_NODES": 1}))
    result = daemon.run("job", 1, *daemon.on(tree), prefix=("sh", "-c", 'exec "$@" <&- >&-', "sh"))
    assert (result.returncode, result.stderr) == (0, "")


def test_a_pipe_closes_when_the_command_closes_it(processes):
    process = processes.start([*RUN, "sh", "-c", "echo done; exec >&-; sleep 600"], stdout=subprocess.PIPE)
    assert process.stdout.read() == "done\n"
    assert process.poll() is None


@pytest.mark.parametrize("first", ["", "os.setpgid(0, 0)"])
def test_each_signal_arrives_once_however_it_is_sent(processes, first):
    process, _ = listener(processes, first)
    numbers = (
        signal.SIGTERM,
        signal.SIGXCPU,
        signal.SIGINT,
        signal.SIGWINCH,
        signal.SIGPIPE,
        signal.SIGRTMIN,
    )
    for number in numbers:
        for send in (os.killpg, os.kill):
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
            # A copy that was passed on would come before this.
            os.kill(process.pid, signal.SIGRTMAX - 1)
            assert int(process.stdout.readline()) == signal.SIGRTMAX - 1
    process.send_signal(signal.SIGRTMAX)
    assert (process.stdout.read(), process.wait(timeout=60)) == ("", 0)


def test_a_signal_for_the_commands_parent_goes_to_the_caller():
    caller = ("sh", "-c", 'trap "echo told" USR1; "$@"; echo $?', "sh")
    assert (
        daemon.run("run", "--", "sh", "-c", "kill -USR1 $PPID; sleep 5", prefix=caller).stdout == "told\n0\n"
    )


def test_killing_the_wrapper_kills_the_command(processes):
    process, command = listener(processes)
    process.kill()
    assert process.stdout.read() == ""
    wait_for(lambda: not Path(f"/proc/{command}/exe").exists())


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
