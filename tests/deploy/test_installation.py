"""The ways to install it, outside the checkout."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import daemon
from tests.support.building import PROJECT, build_wheel, output
from tests.support.daemon import Daemon
from tests.support.scrape import fetch


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


def serves(processes, tree, command, directory):
    tree.device().move(4000)
    running = Daemon(processes, *daemon.on(tree), command=command, cwd=directory)
    return (
        running.scrape().value("ib_port_data_transmitted_bytes_total") == 4000
        and b"<table" in fetch(running.url).read()
    )


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Shared, so that the libraries are installed once."""
    directory = tmp_path_factory.mktemp("venv")
    output(sys.executable, "-m", "venv", "--without-pip", directory)
    return directory


@pytest.mark.needs("git")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pip(tree, tmp_path, processes, wheel, venv, source):
    pip = (sys.executable, "-m", "pip", "--quiet", "--python", venv / "bin/python")
    assert not (venv / "bin/ibexporter").exists()
    processes.callback(output, *pip, "uninstall", "--yes", "ibexporter")
    output(*pip, "install", "--no-compile", wheel if source == "wheel" else f"git+{PROJECT.as_uri()}")
    assert serves(processes, tree, [venv / "bin/ibexporter"], tmp_path)


@pytest.mark.parametrize("name", ["alerts.yml", "recording.yml"])
def test_a_rule_file_is_kept_once_and_the_wheel_carries_it_for_the_demo(wheel, name):
    original = PROJECT / "deploy/prometheus" / name
    for directory in ("ibexporter/demo", "deploy/helm/files"):
        assert (PROJECT / directory / name).samefile(original)
    with zipfile.ZipFile(wheel) as archive:
        assert archive.read(f"ibexporter/demo/{name}") == original.read_bytes()


@pytest.mark.needs("promtool", "amtool")
def test_rules_and_example_configurations():
    for command in (
        "promtool check config prometheus.yml",
        "promtool test rules alerts.test.yml",
        "amtool check-config alertmanager.yml",
    ):
        result = subprocess.run(
            command.split(), cwd=PROJECT / "deploy/prometheus", capture_output=True, text=True
        )
        assert (result.returncode, "FAILED" in result.stdout + result.stderr) == (0, False), result


def test_every_alert_has_a_test():
    rules, tests = (
        (PROJECT / "deploy/prometheus" / name).read_text() for name in ("alerts.yml", "alerts.test.yml")
    )
    assert set(re.findall(r"- alert: (\w+)", rules)) == set(re.findall(r"- name: (\w+)", tests))


@pytest.mark.needs("shellcheck")
def test_shell_scripts():
    result = subprocess.run(
        ["shellcheck", *PROJECT.glob("deploy/**/*.sh"), PROJECT / ".ci/run"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "")


@pytest.mark.needs("ansible-lint")
def test_the_ansible_role(tmp_path):
    shutil.copytree(PROJECT / "deploy/ansible", tmp_path / "ansible")
    result = subprocess.run(
        ["ansible-lint", "--offline"],
        cwd=tmp_path / "ansible",
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
    )
    assert result.returncode == 0, result.stdout + result.stderr
