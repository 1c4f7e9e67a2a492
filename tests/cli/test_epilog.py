"""`epilog`, with a real daemon and jobs."""

import os

import pytest

from tests.support import daemon
from tests.support import testbed as net
from tests.support.monitoring import free_port
from tests.support.testbed import Bed, start_rank
from tests.support.waiting import wait_for


@pytest.fixture(scope="module")
def bed(tmp_path_factory):
    with Bed(tmp_path_factory.mktemp("bed")) as bed:
        port = bed.tree.device(netdev="ib0")
        bed.keep_busy(port)
        bed.start_daemon()
        bed.outputs = {job: bed.directory / f"out 7_{job} %j $(x).txt" for job in (1, 2)}
        for job, flows, options in ((1, [{"host": net.N2}], {}), (2, [], {"holds": port})):
            script = start_rank(
                bed,
                bed.directory,
                (),
                net.TWO_NODES,
                bed.inside,
                name="slurm_script",
                output=str(bed.outputs[job]),
            )
            wait_for(bed.outputs[job].exists)
            bed.tree.cgroup(f"system.slice/slurmstepd.scope/job_{job}/step_batch/user/task_0", script.pid)
            bed.job(job, *flows, **options)
        bed.verdict_becomes(1, "tcp_fallback")
        bed.verdict_becomes(2, "rdma")
        yield bed


def epilog(bed, job, **variables):
    bed.outputs.get(job, bed.directory / "none").write_text("the job's own\n")
    environment = os.environ | {"SLURM_JOB_ID": str(job)} | variables
    result = daemon.run("epilog", "--path.socket", bed.socket, prefix=bed.inside, env=environment)
    assert result.returncode == 0
    return result


@pytest.mark.parametrize("url", ["", f"127.0.0.1:{free_port()}"], ids=["alone", "Prometheus is down"])
def test_a_fallback_reaches_the_output_without_blaming_the_user(bed, url):
    result = epilog(bed, 1, IBEXPORTER_PROMETHEUS_URL=url)
    output = bed.outputs[1].read_text()
    assert output == f"the job's own\n\n{result.stdout}"
    assert "tcp_fallback" in output
    assert "A dead link on any other node" in output
    assert "for the user to fix" not in output
    assert ("cannot reach Prometheus" in result.stderr) == bool(url)


@pytest.mark.parametrize("job", [2, 9], ids=["on RDMA", "never seen"])
def test_it_says_nothing_of_other_jobs(bed, job):
    assert epilog(bed, job).stdout == ""
    assert job not in bed.outputs or bed.outputs[job].read_text() == "the job's own\n"
