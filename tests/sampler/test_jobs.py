"""When jobs are read."""

import pytest

from ibexporter.kernel import processes
from ibexporter.model.networking import Socket
from ibexporter.views.node.answers import Question, answer
from tests.support.tree import SLURM_SCOPE, write


def test_a_new_user_of_a_device_is_its_jobs_before_the_job_is_read_again(tree, node):
    for job in (1, 11):
        tree.slurm_job(job, tree.process(100 + job))
    node.sample()
    write(
        tree.proc,
        {"7/cgroup": f"0::/{SLURM_SCOPE}/job_1/step_0/user/task_3", "8/cgroup": "0::/user.slice/job_1"},
    )
    jobs = node.sampler._jobs
    jobs.adopt({7, 8, 9})
    assert {reading.id: reading.pids for reading in jobs.readings(node.now)} == {"1": (101, 7), "11": (111,)}


def test_a_job_is_nobodys_until_a_process_of_its_own_is_seen(tree, node):
    node.config = {"jobs": {"labels": ["user"]}}
    tree.cgroup(f"{SLURM_SCOPE}/job_1/step_extern/user/task_special", tree.process(10, "sleep", uid=0))
    assert [series.labels.get("user", "") for series in node.tick().find("ib_job_info")] == [""]
    assert answer(Question("job", "1"), node.snapshot, 54321).job
    tree.slurm_job(1, tree.process(11, uid=54321))
    assert node.tick(times=3).labels("ib_job_info", "user") == {"54321"}
    assert not answer(Question("job", "1"), node.snapshot, 1000).job


def test_a_new_step_is_read_at_once_however_costly_the_other_jobs_are(tree, node):
    for job in (1, 2):
        tree.slurm_job(job, tree.process(100 + job))
    node.tick(times=300)
    for entry in node.sampler._jobs._entries.values():
        entry.source.duration = 0.1
    tree.cgroup(f"{SLURM_SCOPE}/job_1/step_1/user/task_0", tree.process(200, mapped=["/lib/libmpi.so.40"]))
    node.tick(times=2)
    assert [job.state.ranks for job in node.snapshot.jobs] == [1, 0]


def test_a_job_past_a_limit_is_unknown(tree, node, monkeypatch):
    monkeypatch.setattr(processes, "MOST_DESCRIPTORS", 2)
    tree.slurm_job(1, tree.process(10, holds=[tree.device()] * 3))
    assert node.tick(times=2).labels("ib_job_unknown_reason", "reason") == {"too_large"}


@pytest.mark.parametrize("is_open", [True, False])
def test_a_socket_in_the_place_of_a_file_is_found_if_it_lasts(tree, node, is_open):
    tree.slurm_job(1, tree.process(10))
    for number in range(100):
        (tree.proc / f"10/fd/{number}").symlink_to("/data/shard")
    node.tick(times=3)
    (tree.proc / "10/fd/50").unlink()
    (tree.proc / "10/fd/50").symlink_to("socket:[77]")
    jobs, sockets = node.sampler._jobs, node.sampler._sockets
    sockets.new_sockets = [Socket(1, 77, 1000, 0, False, b"", 0, b"", 0, 0, 0, 0)]
    sockets.is_open = lambda socket: is_open
    node.tick(times=3)
    assert jobs.readings(node.now)[0].processes[0].sockets == (77,) * is_open
