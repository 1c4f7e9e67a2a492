"""The demo cluster, as a newcomer starts it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import daemon
from tests.support.building import PROJECT
from tests.support.monitoring import free_port
from tests.support.scrape import fetch
from tests.support.waiting import wait_for


@pytest.mark.needs("prometheus")
def test_one_script_gives_a_cluster_on_which_every_command_and_the_alerts_work(processes, sockets):
    address = f"127.0.0.1:{free_port()}"
    environment = os.environ | {"XDG_RUNTIME_DIR": str(sockets), "PROMETHEUS_ADDRESS": address}
    command = [
        PROJECT / "deploy/demo.sh",
        Path(sys.executable).with_name("ibexporter"),
        "--web.listen-address=127.0.0.1:0",
    ]
    script = processes.start(command, env=environment, stdout=subprocess.PIPE)
    assert "is running" in script.stdout.readline()

    def run(*arguments):
        return json.loads(daemon.run(*arguments, "--json", env=environment).stdout or "{}")

    assert (run("job", 101)["causes"][0]["code"], run("job", 110)["node"]) == ("nccl_ib_disabled", "gpu04")
    assert run("top")["simulated"]
    whole_job = wait_for(
        lambda: len((found := run("report", 100)).get("nodes", ())) == 6 and found, 120, every=2
    )
    assert (whole_job["verdict"], whole_job["odd_node"], whole_job["simulated"]) == ("rdma", "gpu06", True)
    wait_for(lambda: "finetune" in daemon.run("jobs", "--sort=tcp", "--csv", env=environment).stdout, every=2)

    def firing():
        alerts = json.load(fetch(f"http://{address}/api/v1/alerts"))["data"]["alerts"]
        return [
            a["labels"].get("job_id")
            for a in alerts
            if a["labels"]["alertname"] == "IBJobTcpFallback" and a["state"] == "firing"
        ]

    wait_for(lambda: firing() == ["101"], 120, every=2)
    script.terminate()
    assert script.wait(timeout=60) == 0
    assert "no Prometheus is named" in daemon.run("jobs", env=environment).stderr


@pytest.mark.parametrize("nodes", [0, 65])
def test_a_number_of_nodes_out_of_range_is_refused(nodes):
    result = daemon.run("demo", "--nodes", nodes)
    assert (result.returncode, result.stderr) == (2, "ibexporter: --nodes: give a number from 1 to 64\n")
