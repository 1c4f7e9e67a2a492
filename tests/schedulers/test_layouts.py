"""Every scheduler's layout, found with no configuration."""

import json
import os

import pytest

from ibexporter.sampler.jobs import finder
from tests.support import daemon
from tests.support.tree import SLURM_SCOPE, write

POD = "0a1b2c3d-1111-2222-3333-444455556666"
POD_ = POD.replace("-", "_")
BURSTABLE = "kubepods.slice/kubepods-burstable.slice"
SLUID = "sEKNKTV3WPV500"

LAYOUTS = [
    ("freezer/slurm/uid_1000/job_123/step_0", "slurm", "123"),
    ("memory/slurm/uid_1000/job_123/step_0/task_3", "slurm", "123"),
    ("freezer/slurm_n01/uid_1000/job_123/step_batch", "slurm", "123"),
    (f"{SLURM_SCOPE}/job_123/step_0/user/task_0", "slurm", "123"),
    (f"{SLURM_SCOPE}/job_123/step_0+1/user/task_0", "slurm", "123"),
    (f"{SLURM_SCOPE}/job_123/step_extern/user/task_special", "slurm", "123"),
    (f"{SLURM_SCOPE}/job_123/step_0/user/task_0/slurmstepd.scope/job_9", "slurm", "123"),
    (f"{SLURM_SCOPE}/{SLUID}/step_0/user/task_0", "slurm", SLUID),
    ("system.slice/n01_slurmstepd.scope/job_123/step_0/user/task_0", "slurm", "123"),
    ("hpc.slice/slurmstepd.scope/job_123/step_0/user/task_0", "slurm", "123"),
    (f"unified/{SLURM_SCOPE}/job_123/step_0/user/task_0", "slurm", "123"),
    (
        f"{BURSTABLE}/kubepods-burstable-pod{POD_}.slice/cri-containerd-a.scope/{SLURM_SCOPE}/job_123/step_0",
        "slurm",
        "123",
    ),
    ("cpuset/pbs_jobs.service/jobid/123.srv", "pbs", "123.srv"),
    ("cpuset/site_prefix.service/jobid/123[4].srv", "pbs", "123[4].srv"),
    ("memory/pbspro.slice/pbspro-123\\x5b4\\x5d.srv.slice", "pbs", "123[4].srv"),
    ("cpuset/torque/123.srv", "torque", "123.srv"),
    ("cpuset/torque/123.srv/R0.t0", "torque", "123.srv"),
    ("memory/lsf/cluster1/job.123.4567.1700000000", "lsf", "123"),
    ("memory/lsf/cluster1/job.123[7].4567.1700000000/task.1", "lsf", "123[7]"),
    ("system.slice/imp-shell-3-f2Ab9xQz.service", "flux", "f2Ab9xQz"),
    ("system.slice/shell-0-f2Ab9xQz.service", "flux", "f2Ab9xQz"),
    (f"{BURSTABLE}/kubepods-burstable-pod{POD_}.slice/cri-containerd-abc.scope", "kubernetes", POD),
    (f"kubepods.slice/kubepods-pod{POD_}.slice/crio-abc.scope", "kubernetes", POD),
    (f"memory/kubepods/burstable/pod{POD}/abc", "kubernetes", POD),
    (
        f"system.slice/containerd.service/kubepods-burstable-pod{POD_}.slice:cri-containerd:abc",
        "kubernetes",
        POD,
    ),
]


def jobs(metrics):
    return {(s.labels["scheduler"], s.labels["job_id"]) for s in metrics.find("ib_job_info")}


@pytest.mark.parametrize(("path", "scheduler", "job_id"), LAYOUTS)
def test_a_job_is_found_with_its_processes(tree, node, path, scheduler, job_id):
    tree.cgroup(path, tree.process(10, holds=[tree.device()]))
    for metrics in (node.tick(0.01), node.tick(0.01), node.tick(20)):
        assert jobs(metrics) == {(scheduler, job_id)}
        assert metrics.value("ib_job_port_info", job_id=job_id) == 1


@pytest.mark.parametrize(
    "path",
    [
        f"{SLURM_SCOPE}/system",
        "cpuset/pbs_jobs.service/jobid/123.srv.orphan",
        "user.slice/user-1000.slice/user@1000.service/slurmstepd.scope/job_123/step_0",
        "user.slice/user-1000.slice/user@1000.service/app.slice/shell-0-f2Ab9xQz.service",
        "system.slice/job_123",
    ],
)
def test_what_is_not_a_job(tree, node, path):
    tree.cgroup(path, tree.process(10))
    assert not jobs(node.tick())


@pytest.mark.needs("root")
def test_a_cgroup_that_a_user_owns_is_not_searched(tree, node):
    tree.cgroup("delegated/slurmstepd.scope/job_123", tree.process(10))
    os.chown(tree.cgroups / "delegated", 1000, 1000)
    assert not jobs(node.tick())


def test_flux_units_under_its_own_user(tree, node, monkeypatch):
    monkeypatch.setattr(finder.JobFinder, "_flux_uid", 990)
    tree.cgroup(
        "user.slice/user-990.slice/user@990.service/app.slice/imp-shell-3-f2Ab9xQz.service", tree.process(10)
    )
    assert jobs(node.tick()) == {("flux", "f2Ab9xQz")}


def test_an_empty_leftover_is_not_a_job(tree, node):
    tree.cgroup("freezer/slurm/uid_1000/job_5/step_0")
    assert not jobs(node.tick())


def test_a_new_job_is_seen_at_the_next_sample_however_large_the_tree(tree, node):
    for number in range(300):
        tree.cgroup(f"system.slice/unit{number}.service")
    tree.cgroup("freezer/slurm")
    node.tick()
    tree.cgroup("freezer/slurm/uid_1000/job_5/step_0", tree.process(10))
    assert jobs(node.tick()) == {("slurm", "5")}


@pytest.mark.parametrize("title", ["[123.0]", "[123.batch]", "[123.0+1]", "[123.extern stepmgr]"])
def test_a_sluid_is_resolved_by_the_step_daemon_and_never_by_the_job(tree, node, title):
    tree.cgroup(
        f"{SLURM_SCOPE}/{SLUID}/step_0/slurm", tree.process(9, uid=0, title="slurmstepd: [7:namespace]")
    )
    tree.cgroup(f"{SLURM_SCOPE}/{SLUID}/step_1/slurm", tree.process(10, uid=0, title=f"slurmstepd: {title}"))
    forger = tree.process(8, title="slurmstepd: [666.0]", environment={"SLURM_JOB_ID": 666})
    tree.cgroup(f"{SLURM_SCOPE}/{SLUID}/step_0/user/task_0/step_0/slurm", forger)
    assert jobs(node.tick()) == {("slurm", "123")}


def test_a_sluid_waits_for_its_title(tree, node):
    node.tick()
    tree.cgroup(f"{SLURM_SCOPE}/{SLUID}/step_0/slurm", tree.process(10, uid=0, title="/usr/sbin/slurmstepd"))
    assert not jobs(node.tick())
    tree.process(10, uid=0, title="slurmstepd: [123.0]")
    assert jobs(node.tick()) == {("slurm", "123")}


def test_arrays_and_heterogeneous_jobs(tree, node):
    tree.slurm_job(127, tree.process(10, environment={"SLURM_ARRAY_JOB_ID": 120, "SLURM_ARRAY_TASK_ID": 7}))
    component = {
        "SLURM_JOB_ID": 200,
        "SLURM_HET_SIZE": 2,
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_JOB_NODELIST": "a1",
    }
    groups = {"SLURM_JOB_NODELIST_HET_GROUP_0": "a1", "SLURM_JOB_NODELIST_HET_GROUP_1": "b[1-3]"}
    tree.slurm_job(201, tree.process(11, environment=component | groups))
    metrics = node.tick()
    assert metrics.labels("ib_job_info", "job_id", array_id="120_7") == {"127"}
    assert metrics.value("ib_job_nodes", job_id="201") == 4


def test_a_requeued_job_keeps_its_counters_and_loses_its_verdict(tree, node):
    port = tree.device()
    tree.slurm_job(5, tree.process(10, holds=[port]))
    node.tick()
    port.move(4000)
    node.tick()
    tree.end_slurm_job(5)
    metrics = node.tick()
    assert (metrics.verdict(5), metrics.total("ib_job_rdma_transmitted_bytes_total")) == (None, 4000)
    tree.slurm_job(5, tree.process(11, holds=[port]))
    node.tick()
    port.move(400)
    assert node.tick().total("ib_job_rdma_transmitted_bytes_total", job_id="5") == 4400


def test_slurm_without_cgroups(tree, node):
    port = tree.device()
    tree.process(10, "slurmstepd", uid=0, title="slurmstepd: [123.batch]")
    tree.process(11, "bash", parent=10)
    tree.process(12, parent=11, holds=[port])
    tree.process(20, "slurmstepd", uid=1000, title="slurmstepd: [666.0]")
    metrics = node.tick()
    assert jobs(metrics) == {("slurm", "123")}
    assert metrics.value("ib_job_port_info", job_id="123") == 1
    assert not metrics.find("ibexporter_unrecognised_processes")


@pytest.mark.parametrize(
    ("parent", "scheduler"),
    [("pbs_mom", "pbs"), ("sbatchd", "lsf"), ("flux-shell", "flux"), ("sge_shepherd", "gridengine")],
)
def test_a_schedulers_processes_with_no_job_are_reported(tree, node, parent, scheduler):
    tree.process(10, parent, uid=0)
    assert not node.tick().find("ibexporter_unrecognised_processes")
    tree.process(11, parent=10)
    assert node.tick().value("ibexporter_unrecognised_processes", scheduler=scheduler) == 1


def test_a_configured_pattern(tree, node):
    node.config = {"jobs": {"cgroup_patterns": [r"/ocs\d+\.(?P<id>\d+)(\.master)?\.scope"]}}
    tree.cgroup("ocs6444.slice/ocs6444-jobs.slice/ocs6444.123.scope", tree.process(10))
    assert jobs(node.tick()) == {("custom", "123")}


def test_private_labels_are_opt_in(tree, node):
    environment = {"SLURM_JOB_NAME": "secret-plan", "SLURM_JOB_ACCOUNT": "secret-fund"}
    tree.slurm_job(5, tree.process(10, uid=54321, environment=environment))
    assert "secret" not in node.tick().text
    assert node.tick().find("ib_job_info")[0].labels == {"job_id": "5", "scheduler": "slurm"}


def test_labels_of_each_scheduler(tree, node):
    write(tree.root / "pods", {f"team-a_trainer-0_{POD}/log": ""})
    node.config = {"jobs": {"labels": ["user", "account", "name"], "pod_logs": str(tree.root / "pods")}}
    tree.cgroup(f"kubepods/pod{POD}/abc", tree.process(10, uid=54321, mapped=["/lib/libmpi.so.40"]))
    tree.cgroup("cpuset/torque/1.srv", tree.process(11, environment={"PBS_JOBNAME": "a", "PBS_NUM_NODES": 3}))
    tree.cgroup(
        "memory/lsf/c/job.2.1.1",
        tree.process(12, environment={"LSB_JOBNAME": "b", "LSB_MCPU_HOSTS": "x 4 y 4"}),
    )
    metrics = node.tick()
    assert metrics.value("ib_job_info", job_id=POD, account="team-a", name="trainer-0") == 1
    assert metrics.labels("ib_job_info", "name") == {"trainer-0", "a", "b"}
    assert {s.labels["job_id"]: s.value for s in metrics.find("ib_job_nodes")} == {"1.srv": 3, "2": 2}


@pytest.fixture
def mom(tree, monkeypatch):
    """OpenPBS with no cgroup hook."""
    write(tree.root, {"pbs.conf": f"PBS_HOME=/elsewhere\nPBS_MOM_HOME={tree.root}/mom"})
    write(tree.root / "mom/aux", {"7[2].srv": "n1.site\nn1.site\nn2.site", "8.srv": "n1\nn1"})
    monkeypatch.setenv("PBS_CONF_FILE", str(tree.root / "pbs.conf"))
    return tree.process(2, "pbs_mom", uid=0)


def pids_by_job(node):
    node.tick(4, times=3)
    return {reading.id: set(reading.pids) for reading in node.sampler._jobs.readings(node.now)}


def test_pbs_without_cgroups_has_its_jobs_and_their_nodes(tree, node, mom):
    for pid, job in ((10, "7[2].srv"), (11, "7[2].srv"), (20, "8.srv")):
        tree.process(pid, parent=mom, environment={"PBS_JOBID": job, "PBS_NODEFILE": "/etc/passwd"})
    tree.process(12, parent=10)
    tree.process(21, parent=tree.process(3, "pbs_mom", uid=0, parent=mom), environment={"PBS_JOBID": "8.srv"})
    assert pids_by_job(node) == {"7[2].srv": {10, 11, 12}, "8.srv": {20, 21}}
    metrics = node.tick()
    assert {s.labels["job_id"]: s.value for s in metrics.find("ib_job_nodes")} == {"7[2].srv": 2, "8.srv": 1}
    assert not metrics.find("ibexporter_unrecognised_processes")


def test_a_forged_pbs_job_id_joins_no_other_users_job(tree, node, mom):
    tree.process(10, parent=mom, environment={"PBS_JOBID": "8.srv"})
    tree.process(11, parent=mom, uid=1001, environment={"PBS_JOBID": "8.srv"})
    tree.process(12, parent=mom, environment={"PBS_JOBID": "../aux/8.srv"})
    tree.process(13, parent=tree.process(4, "pbs_mom", uid=1001), environment={"PBS_JOBID": "7[2].srv"})
    assert pids_by_job(node) == {"8.srv@1000": {10}, "8.srv@1001": {11}}


@pytest.mark.parametrize(
    ("cgroup", "environment", "job_id"),
    [
        ("system.slice/imp-shell-0-f2Ab9xQz.service", {"FLUX_JOB_ID": "ƒ2Ab9xQz"}, "f2Ab9xQz"),
        ("memory/lsf/c/job.5[3].1.1", {"LSB_JOBID": "5", "LSB_JOBINDEX": "3"}, "5[3]"),
        ("memory/lsf/c/job.5.1.1", {"LSB_JOBID": "5", "LSB_JOBINDEX": "0"}, "5"),
    ],
)
def test_job_finds_the_job_that_its_shell_is_in(tree, cgroup, environment, job_id):
    tree.cgroup(cgroup, tree.process(10, uid=os.getuid()))
    result = daemon.run("job", "--json", *daemon.on(tree), env=environment)
    assert json.loads(result.stdout)["job_id"] == job_id
