"""Jobs' whole lives: in their own output, and from Prometheus once the daemons have stopped."""

import json
import shlex
import shutil
import time

import pytest

from tests.lab.jobs import UNLIMITED, VERBS, error, settled
from tests.support import daemon
from tests.support.building import PROJECT
from tests.support.waiting import wait_for

EXCHANGE = "srun python3 /lab/exchange.py --seconds 12"


def submit(lab, script, *options):
    (lab.share / "batch.sh").write_text(f"#!/bin/bash\n{UNLIMITED}\n{script}\n")
    return lab.n1.run(f"sbatch --parsable -N2 -n2 {' '.join(options)} /lab/batch.sh", "user1").strip()


def output(lab, name, holding):
    def read():
        return lab.n1.attempt(f"cat '{name}'", "user1").stdout

    return wait_for(lambda: holding in (text := read()) and text, 240, every=1)


def counted(text):
    """By rank 0, for each step."""
    lines = [json.loads(line) for line in text.splitlines() if line.startswith('{"node"')]
    return [line["bytes"] for line in lines if "bytes" in line and line["rank"] == 0]


def wait_until_recorded(lab):
    for node in lab.nodes:
        settled(node)
    scraped = f"count(timestamp(ib_devices) > {time.time()})"
    wait_for(lambda: lab.prometheus.value(scraped) == len(lab.nodes), every=0.5)
    lab.prometheus.wait_for_rules()


def install_scripts(lab, jobs):
    for script in (PROJECT / "deploy/slurm").iterdir():
        shutil.copy(script, lab.share)
        (lab.share / script.name).chmod(0o755)
    reconfigure = "scontrol reconfigure; until [ $(sinfo -h -t idle -o %D) = 2 ]; do sleep 1; done"
    jobs.callback(lab.n1.run, reconfigure)
    jobs.callback(lab.run_everywhere, "cp /lab/slurm.conf /etc/slurm/")
    lab.run_everywhere("printf 'Prolog=/lab/prolog.sh\\nEpilog=/lab/epilog.sh\\n' >> /etc/slurm/slurm.conf")
    lab.n1.run(reconfigure)


def run_two_steps_around_a_restart(lab):
    job_id = submit(
        lab, f"{EXCHANGE}; echo between; until [ -e /lab/go-on ]; do sleep 1; done; {VERBS}; {EXCHANGE}"
    )
    output(lab, f"slurm-{job_id}.out", "between")
    wait_until_recorded(lab)
    lab.n2.run("systemctl restart ibexporter")
    (lab.share / "go-on").touch()
    text = output(lab, f"slurm-{job_id}.out", "Cause")
    assert f"Job {job_id} (batch.sh) on n1: tcp_fallback" in text
    return job_id, text


def run_with_a_dead_link(lab):
    with lab.n2.link_down():
        job_id = submit(lab, f"export OMPI_MCA_btl_tcp_if_include=eth0; {EXCHANGE}")
        return job_id, output(lab, f"slurm-{job_id}.out", "Cause")


def test_three_jobs_are_told_of_after_their_daemons_have_stopped(lab, jobs, figure):
    install_scripts(lab, jobs)
    stepped, stepped_output = run_two_steps_around_a_restart(lab)
    array = submit(lab, EXCHANGE, "--array=1-2", "--job-name=sweep", "--output='%x %u.%A_%3a.log'")
    tasks = {f"{array}_{n}": output(lab, f"sweep user1.{array}_00{n}.log", "Cause") for n in (1, 2)}
    broken, broken_output = run_with_a_dead_link(lab)
    assert "for the user to fix" not in broken_output
    figure(f"the output of the job with two steps:\n{stepped_output}")
    wait_until_recorded(lab)
    jobs.callback(lab.run_everywhere, "systemctl start ibexporter")
    lab.run_everywhere("systemctl stop ibexporter")

    def report(job_id, *options):
        result = daemon.run("report", job_id, "--prometheus.url", lab.prometheus.address, *options)
        assert result.returncode == 1, result.stderr
        return result.stdout

    for job_id, text in {stepped: stepped_output, **tasks, broken: broken_output}.items():
        whole_job = json.loads(report(job_id, "--json"))
        cause = ("no_active_port", ["n2"]) if job_id == broken else ("openmpi_forced_tcp", ["n1", "n2"])
        assert (whole_job["causes"][0]["code"], whole_job["causes"][0]["nodes"]) == cause
        assert [node["verdict"] for node in whole_job["nodes"]] == ["tcp_fallback"] * 2
        assert [node["partial"] for node in whole_job["nodes"]] == [False, job_id == stepped]
        sent = [
            (node["tcp_transmitted_bytes"], node["rdma"]["transmitted_bytes"]) for node in whole_job["nodes"]
        ]
        errors = [error(paths[step], truth) for paths in sent for step, truth in enumerate(counted(text))]
        figure(f"job {job_id}: bytes are off by {', '.join(f'{each:+.2%}' for each in errors)}")
        assert errors == pytest.approx([0] * (4 if job_id == stepped else 2), abs=0.03)
    figure(f"\n{report(stepped)}\n{report(broken)}")


def test_an_allocation_with_no_process_of_its_user_yet(lab):
    asking = "for attempt in $(seq 30); do ibexporter job --json 2>&1 | grep -v 'no job' && break; done"
    result = lab.n1.run(f"salloc -N2 bash -c {shlex.quote(asking)}", "user1")
    assert json.loads(result)["user"] != "root"
