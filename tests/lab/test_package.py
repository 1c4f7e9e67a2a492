"""The installed package under a running systemd."""

import os
import shutil
import sys

import pytest

from ibexporter import __version__
from tests.support.building import PROJECT, output
from tests.support.waiting import wait_for

CONFIG = "/etc/ibexporter/config.yml"
INSTALL = "dpkg --install --force-confold /lab/*.deb"
# The last commit whose package ran on the system's Python.
SYSTEM_PYTHON_RELEASE = "6416b06"

# One script, since logging in may hang too. Version 3, since a delegation of 4 answers for a dead server.
WHILE_HUNG = """set -e
PATH=/usr/sbin:/usr/bin
mkdir -p /srv/hung
echo '/srv/hung 127.0.0.1(ro,fsid=0,no_subtree_check)' > /etc/exports
systemctl restart nfs-server
trap 'systemctl start nfs-server; umount --no-canonicalize --lazy /home /mnt; systemctl stop nfs-server' EXIT
for place in /home /mnt; do
    mount -t nfs -o vers=3,nolock,hard,noac,timeo=20 127.0.0.1:/srv/hung $place
done
systemctl stop nfs-server
if timeout -s KILL 3 stat /home; then exit 1; fi
"""
RESTART = """
timeout 100 systemctl restart ibexporter ibexporter-inspector ibexporter-umad
for unit in ibexporter ibexporter-inspector ibexporter-umad; do
    # A helper counts as started while systemd is still making its mounts.
    timeout 60 sh -c "until grep -qx ibexporter /proc/$(systemctl show -P MainPID $unit)/comm; do sleep 1; done"
done
timeout 60 sh -c 'until curl -s 127.0.0.1:10415/metrics | grep -q ^ib_state_id; do sleep 1; done'
systemctl stop ibexporter-umad.service
"""


def test_reload_takes_a_good_file_and_refuses_a_bad_one(lab):
    node = lab.n2
    started = node.scrape().value("process_start_time_seconds")
    node.run(f"cp {CONFIG} /root/config.yml")
    try:
        node.run(f"echo 'no_such_key: 1' > {CONFIG}")
        assert node.attempt("systemctl reload ibexporter").returncode != 0
        wait_for(lambda: "no_such_key" in node.run("journalctl -u ibexporter -n 20"), every=1)
        node.run("systemctl kill --kill-whom=main --signal=HUP ibexporter")
        wait_for(lambda: node.scrape().value("ibexporter_config_last_reload_successful") == 0, every=1)
    finally:
        node.run(f"cp /root/config.yml {CONFIG} && systemctl reload ibexporter")
    wait_for(lambda: node.scrape().value("ibexporter_config_last_reload_successful") == 1, every=1)
    assert node.scrape().value("process_start_time_seconds") == started


@pytest.mark.exhaustive
def test_the_units_start_while_a_network_file_system_hangs(lab):
    lab.n1.run(WHILE_HUNG + RESTART)


@pytest.mark.exhaustive
def test_an_upgrade_from_the_package_that_used_the_systems_python(lab, tmp_path):
    output("sh", "-c", f'git archive {SYSTEM_PYTHON_RELEASE} | tar -xC "$0"', tmp_path, cwd=PROJECT)
    # The lab's own namespace reaches no registry, so this builds in that of the process that started the tests.
    outside = ("nsenter", f"--net=/proc/{os.getppid()}/ns/net")
    output(*outside, sys.executable, "-m", "build", "--wheel", cwd=tmp_path)
    python = lab.n2.run("py3versions --default --version").strip()
    build = (sys.executable, "deploy/packages/build.py", "deb", *tmp_path.glob("dist/*.whl"))
    shutil.copy(output(*outside, *build, "--python", python, cwd=tmp_path).strip(), lab.share / "old")

    state = "ibexporter --version; systemctl is-enabled ibexporter; systemctl is-active ibexporter"
    lab.n2.run(f"dpkg --purge ibexporter && dpkg --install /lab/old && echo '# mine' >> {CONFIG}")
    assert lab.n2.run(state).split() == ["ibexporter", "0.1.0", "enabled", "active"]
    assert "downgrading" not in lab.n2.run(f"{INSTALL} 2>&1")
    assert lab.n2.run(state).split() == ["ibexporter", __version__, "enabled", "active"]
    assert lab.n2.run(f"tail -1 {CONFIG}; ls /usr/lib/ibexporter") == "# mine\nbin\nlib\nlicenses\nssl\n"
    for unit in ("ibexporter", "ibexporter-inspector"):
        program = f"readlink /proc/$(systemctl show -P MainPID {unit})/exe"
        wait_for(lambda p=program: lab.n2.attempt(p).stdout.startswith("/usr/lib/ibexporter/"), every=1)

    lab.n2.run(f"dpkg --remove ibexporter && test ! -e /usr/lib/ibexporter && {INSTALL}")
    assert lab.n2.run(state).split() == ["ibexporter", __version__, "enabled", "active"]
