"""What leaves a job's process, and what never does."""

import os
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibexporter.kernel import allowlist, descriptors, processes
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model.workload import KnownProcess
from tests.support.testbed import start_rank
from tests.support.tree import write

ALLOWED = sorted(allowlist.VARIABLES)
names = (
    st.sampled_from(ALLOWED)
    | st.sampled_from(ALLOWED).map(lambda name: name + b"_KEY")
    | st.binary(max_size=20)
)


@given(st.lists(st.tuples(names, st.binary(max_size=600))))
def test_only_allowed_variables_are_kept_and_all_of_it_is_text(items):
    kept = processes.parse_environment(b"".join(name + b"=" + value + b"\0" for name, value in items))
    assert {name.encode() for name in kept} <= allowlist.VARIABLES | allowlist.MARKER_VARIABLES
    assert msgspec.json.decode(msgspec.json.encode(kept)) == kept


def test_a_real_process(processes, tmp_path):
    environment = {
        "UCX_TLS": "tcp",
        "AWS_SECRET": "hunter2",
        "UCX_TOKEN": "hunter2",
        "APPTAINER_CONTAINER": "/hunter2.sif",
    }
    maps = ("lib/libmpi.so.40", "lib/libhunter2.so", "shm/sm_segment.hunter2.0")
    rank = start_rank(
        processes,
        tmp_path,
        maps,
        environment,
        ("prlimit", "--memlock=65536"),
        threads=["pt_nccl_watchdg", "hunter2"],
    )
    (process,) = ProcessReader("/proc").read_all({rank.pid: KnownProcess()})
    assert b"hunter2" not in msgspec.json.encode(process)
    assert process.runtime.environment == {"UCX_TLS": "tcp", "APPTAINER_CONTAINER": ""}
    assert process.runtime.mapped == (str(tmp_path / maps[0]), "sm_segment")
    assert (process.runtime.threads, process.runtime.memlock, process.uid) == (
        ("pt_nccl_watchdg",),
        65536,
        os.getuid(),
    )
    assert ProcessReader("/proc").read_all({rank.pid: process.known})[0].runtime is None


def test_a_process_that_has_ended_is_left_out(processes, tmp_path):
    rank = start_rank(processes, tmp_path)
    rank.process.kill()
    rank.process.wait()
    assert ProcessReader("/proc").read_all({rank.pid: KnownProcess()}) == []


def test_a_link_in_a_jobs_own_root_is_not_followed(tree):
    tree.process(7)
    write(tree.root / "secret", {"infiniband/uverbs0": ""})
    (tree.proc / "7/root").mkdir()
    (tree.proc / "7/root/dev").symlink_to(tree.root / "secret")
    assert ProcessReader(str(tree.proc)).read_all({7: KnownProcess()})[0].runtime.device_files is None


def test_an_oversized_host_list_is_dropped_whole_not_cut():
    data = b"SLURM_JOB_NODELIST=" + b"n1," * 30_000 + b"\0UCX_TLS=" + b"x" * 9000 + b"\0"
    assert processes.parse_environment(data) == {"UCX_TLS": "x" * processes.MOST_VALUE_BYTES}


@pytest.mark.parametrize(
    ("ranks", "lines", "descriptors"), [(1, 60_000, 1), (128, 20_000, 1), (256, 1, 1200)]
)
def test_ranks_of_ordinary_size_are_read_whole(tree, ranks, lines, descriptors):
    padding = f"/{'site-packages/' * 10}libtorch_cuda.so"
    tree.process(1000, mapped=[padding] * lines + ["/lib/libmpi.so.40"])
    for number in range(descriptors):
        (tree.proc / f"1000/fd/{number}").symlink_to(f"socket:[{number}]")
    for pid in range(1001, 1000 + ranks):
        (tree.proc / str(pid)).symlink_to("1000")
    read = ProcessReader(str(tree.proc)).read_all(dict.fromkeys(range(1000, 1000 + ranks), KnownProcess()))
    assert len(read) == ranks
    assert {(p.runtime.mapped, len(p.sockets), p.is_cut_short) for p in read} == {
        (("/lib/libmpi.so.40",), descriptors, False)
    }


def test_long_runs_of_files_are_not_looked_at_again_but_new_descriptors_are(processes, monkeypatch):
    script = """if True:
        import os, socket, sys
        files, kept = [os.open(os.devnull, os.O_RDONLY) for _ in range(500)], [socket.socket()]
        for line in sys.stdin:
            exec(line)
            print(os.fstat(kept[-1].fileno()).st_ino, flush=True)
    """
    process = processes.start([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def after(line, earlier):
        print(line, file=process.stdin, flush=True)
        inode = int(process.stdout.readline())
        links.clear()
        found = descriptors.read(f"/proc/{process.pid}", 10_000, earlier)
        return inode in found.sockets, len(links) < 20, found.runs

    links, readlink = [], os.readlink
    monkeypatch.setattr(os, "readlink", lambda *name, **place: links.append(name) or readlink(*name, **place))
    *first, runs = after("pass", None)
    assert first == [True, False]
    assert after("pass", runs) == (True, True, runs)
    assert after("kept.append(socket.socket())", runs)[:2] == (True, True)
    assert after("os.close(files[99]); kept.append(socket.socket())", runs)[:2] == (False, True)
    assert after("pass", None)[:2] == (True, False)


@pytest.mark.parametrize(
    ("capabilities", "uid_map", "memlock"),
    [
        ("a80465fb", "0 0 4294967295", None),
        ("a80425fb", "0 0 4294967295", 65536),
        ("a80465fb", "0 1000 1", 65536),
    ],
    ids=["IPC_LOCK", "the usual capabilities", "a user namespace"],
)
def test_a_container_may_be_exempt_from_its_limit_on_locked_memory(tree, capabilities, uid_map, memlock):
    path = tree.proc / str(tree.process(10))
    (path / "root").mkdir()
    status = f"{(path / 'status').read_text()}CapEff:\t00000000{capabilities}"
    write(path, {"status": status, "uid_map": uid_map, "limits": "Max locked memory  65536  65536  bytes"})
    (process,) = ProcessReader(str(tree.proc)).read_all({10: KnownProcess()})
    assert process.runtime.memlock == memlock
