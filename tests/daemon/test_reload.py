"""A changed configuration, while the daemon runs."""

import signal

import msgspec

from ibexporter.config import Config
from tests.support import daemon
from tests.support.waiting import wait_for

RELOADED = "ibexporter_config_last_reload_successful"


def test_sighup_applies_a_file_keeps_counters_and_refuses_a_bad_one(tree, processes, tmp_path):
    port, file = tree.device("mlx5_0"), tmp_path / "config.yml"
    tree.device("mlx5_1")
    tree.slurm_job(1, tree.process(10, holds=[port], environment={"SLURM_JOB_NAME": "sweep"}))
    tree.cgroup("site/task-5", tree.process(11))
    file.write_text("")
    running = daemon.Daemon(processes, *daemon.on(tree), "--config.file", file)

    def reload(text, until):
        file.write_text(text)
        running.process.send_signal(signal.SIGHUP)
        return wait_for(lambda: until(metrics := running.scrape()) and metrics)

    port.move(4000)
    wait_for(lambda: running.scrape().total("ib_job_rdma_transmitted_bytes_total") == 4000)
    seen = running.scrape().value("ib_job_first_seen_timestamp_seconds")
    changed = "devices: {exclude: mlx5_1}\nsampling: {traffic_seconds: 0.25}\n"
    changed += "jobs: {labels: [name], cgroup_patterns: ['/task-(?P<id>5)']}"
    metrics = reload(changed, lambda m: m.verdict("5") and not m.find("ib_info", device="mlx5_1"))
    assert (metrics.value("ib_job_info", name="sweep"), metrics.find("ib_device_lost")) == (1, [])

    metrics = reload("devices: {exlude: x}", lambda m: m.value(RELOADED) == 0)
    assert metrics.labels("ib_info", "device") == {"mlx5_0"}
    wait_for(lambda: "did you mean 'exclude'" in running.log)
    port.move(4000)
    metrics = reload(
        "",
        lambda m: (
            m.value(RELOADED)
            and m.find("ib_info", device="mlx5_1")
            and m.total("ib_job_rdma_transmitted_bytes_total") == 8000
        ),
    )
    assert metrics.value("ib_job_first_seen_timestamp_seconds", job_id="1") == seen


def test_a_new_pace_takes_effect_at_once(tree, node):
    port = tree.device()
    node.config = {"sampling": {"counters_seconds": 3600}}
    node.tick(times=3)
    port.counters(symbol_error=5)
    node.pipeline.reconfigure(
        msgspec.convert({"sampling": {"counters_seconds": 1, "quiet_counters_seconds": 1}}, Config)
    )
    assert node.tick().value("ib_symbol_error_total") == 5


def test_a_file_can_be_checked_without_starting_anything(tmp_path):
    for text, status, said in (
        ("exempt: {users: [a]}", 0, "valid"),
        ("exempt: {user: a}", 2, "did you mean"),
    ):
        (tmp_path / "config.yml").write_text(text)
        result = daemon.run("--config.check", "--config.file", tmp_path / "config.yml")
        assert (result.returncode, said in result.stdout + result.stderr) == (status, True)
