"""When jobs are read."""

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
