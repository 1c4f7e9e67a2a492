"""Open MPI's, UCX's and NCCL's files: what is read of them, and what never is."""

import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from ibexporter.cli.job import with_own_files
from ibexporter.diagnoses import causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.kernel import allowlist, stack_files
from ibexporter.kernel.processes import ProcessReader
from ibexporter.model import profile
from ibexporter.model.snapshot import JobLife, JobState, JobView
from ibexporter.model.verdicts import Verdict
from ibexporter.model.workload import KnownProcess, Runtime, SettingsFile
from ibexporter.views.node.answers import JobReport
from tests.support.tree import write

UCX = ("/opt/ompi/lib/libmpi.so.40", "/opt/ucx/lib/libucp.so.0", "/opt/ucx/lib/libuct_ib.so.0")
DEBIAN = ("/usr/lib/x86_64-linux-gnu/libmpi.so.40",)
NCCL = ("/lib/libnccl.so.2", "/dev/shm/nccl-a")
OVERRIDE = "opt/ompi/etc/openmpi-mca-params-override.conf"


def read(tree, mapped, files, **environment):
    """As the inspector reads another user's rank."""
    path = tree.proc / str(
        tree.process(7, uid=os.getuid() + 1, environment={"HOME": "/home/u", **environment}, mapped=mapped)
    )
    write(path / "root", {"dev/infiniband/uverbs0": "", "home/u/other": ""})
    (path / "root/dev/infiniband/uverbs0").chmod(0o666)
    (path / "cwd").symlink_to("/scratch")
    files(path / "root") if callable(files) else write(path / "root", files)
    return ProcessReader(str(tree.proc)).read_all({7: KnownProcess()})[0].runtime


@pytest.mark.parametrize(
    ("mapped", "files", "environment", "cause", "place", "commands"),
    [
        (
            UCX,
            {"home/u/ucx.conf": "# mine\r\nUCX_TLS = tcp,self ; why\r"},
            {},
            "ucx_forced_tcp",
            "/home/u/ucx.conf:2",
            ["export UCX_TLS=all"],
        ),
        (
            UCX,
            {"home/u/ucx.conf": "UCX_TLS=rc", "scratch/ucx.conf": "UCX_TLS=tcp"},
            {},
            "ucx_forced_tcp",
            "/scratch/ucx.conf:1",
            ["export UCX_TLS=all"],
        ),
        (UCX, {"home/u/ucx.conf": "UCX_TLS=tcp"}, {"UCX_TLS": "all"}, "ucx_verbs_mismatch", "", []),
        (
            UCX,
            {"opt/ucx/etc/ucx/ucx.conf": "[Grace]\nCPU model=Grace\nUCX_TLS=tcp"},
            {},
            "ucx_verbs_mismatch",
            "",
            [],
        ),
        (
            DEBIAN,
            {"etc/openmpi/openmpi-mca-params.conf": "btl = ^uct,ofi\npml = ^ucx"},
            {},
            "openmpi_forced_tcp",
            "conf:2",
            ["export OMPI_MCA_pml="],
        ),
        (
            UCX,
            {"home/u/.openmpi/mca-params.conf": "pml=ob1", "opt/ompi/etc/openmpi-mca-params.conf": "pml=ucx"},
            {},
            "openmpi_forced_tcp",
            "/home/u/",
            ["export OMPI_MCA_pml="],
        ),
        (UCX, {OVERRIDE: "pml=ob1"}, {"OMPI_MCA_pml": "ucx"}, "openmpi_forced_tcp", "override.conf:1", []),
        (
            NCCL,
            {"etc/nccl.conf": "NCCL_IB_DISABLE=1\nNCCL_IB_DISABLE=0"},
            {},
            "nccl_ib_disabled",
            "/etc/nccl.conf:1",
            ["export NCCL_IB_DISABLE=0"],
        ),
        (
            NCCL,
            {"etc/nccl.conf": "NCCL_IB_DISABLE=1", "n": "NCCL_IB_DISABLE=0"},
            {"NCCL_CONF_FILE": "/n"},
            "no_verbs_library",
            "",
            [],
        ),
    ],
)
def test_a_setting_in_a_file_is_named_with_its_line(
    tree, node, mapped, files, environment, cause, place, commands
):
    tree.device()
    runtime = read(tree, mapped, files, **environment)
    main = causes.explain(JobFacts(profile.stacks_of(runtime), runtime, node.sample().ports, False))[0]
    assert (main.code, list(main.commands)) == (cause, commands)
    assert place in main.evidence


@pytest.mark.parametrize("trap", ["private file", "private directory", "fifo", "the user's link"])
def test_what_a_privileged_reader_leaves_alone(tree, trap):
    def lay(root):
        write(root, {"secret/ucx.conf": "UCX_TLS=hunter2"})
        own = root / "home/u/ucx.conf"
        if trap == "private file":
            write(root, {"home/u/ucx.conf": "UCX_TLS=hunter2"})
            own.chmod(0o600)
        elif trap == "private directory":
            write(root, {"home/u/ucx.conf": "UCX_TLS=hunter2"})
            own.parent.chmod(0o700)
        elif trap == "fifo":
            os.mkfifo(own)
        else:
            own.parent.chmod(0o777)
            own.symlink_to("../../secret/ucx.conf")

    assert b"hunter2" not in msgspec.json.encode(read(tree, UCX, lay))


@pytest.mark.needs("root")
def test_roots_link_is_followed_within_the_jobs_own_root(tree):
    def lay(root):
        write(root, {"lustre/u/ucx.conf": "UCX_TLS=tcp"})
        (root / "users").symlink_to("/../../lustre")

    assert [file.settings for file in read(tree, UCX, lay, HOME="/users/u").files] == [
        {"UCX_TLS": ("tcp", 1)}
    ]


def test_job_reads_as_the_user_what_the_daemon_could_not(tree, node, tmp_path):
    tree.device()
    write(tmp_path, {"ucx.conf": "UCX_TLS=tcp,self"})
    runtime = Runtime(mapped=UCX, files=(SettingsFile(f"{tmp_path}/ucx.conf", "UCX_"),))
    case = JobFacts(["Open MPI"], runtime, node.sample().ports, False)
    life = JobLife(Verdict.TCP_FALLBACK, causes.explain(case))
    job = JobView(JobState("1", "slurm", 0, os.getuid()), life, incomplete_setup=case)
    sent = msgspec.json.decode(msgspec.json.encode(JobReport("n1", False, job, ())), type=JobReport)
    assert (life.causes[0].inferred, with_own_files(sent).job.life.causes[0].code) == (True, "ucx_forced_tcp")
    others = replace(sent, job=replace(job, state=replace(job.state, uid=os.getuid() + 1)))
    assert with_own_files(others) == others


lines = st.binary(max_size=30) | st.builds(
    b"%s=%s".__mod__,
    st.tuples(st.sampled_from([b"pml", b"UCX_TLS", b"NCCL_NET", b"NCCL_KEY"]), st.binary(max_size=9)),
)


@given(st.sampled_from([stack_files.OPEN_MPI, stack_files.UCX, stack_files.NCCL]), st.lists(lines))
def test_only_the_stacks_own_allowed_keys_are_kept(prefix, content):
    data = b"\n".join(content)
    for name, (value, line) in stack_files.parse(prefix, data).items():
        assert name.startswith(prefix)
        assert name.encode() in allowlist.VARIABLES
        assert value in data.split(b"\n")[line - 1].decode(errors="replace")
