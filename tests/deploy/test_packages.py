"""The .deb and the .rpm: what they carry, and the .deb on systems with no Python."""

import importlib.metadata
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from ibexporter import __version__
from tests.lab.image import mirror_arguments
from tests.support import daemon
from tests.support.building import PROJECT, build_package, build_wheel, output
from tests.support.daemon import Daemon
from tests.support.scrape import fetch

pytestmark = pytest.mark.needs("micromamba", "strip", "dpkg-deb")

PREFIX = "usr/lib/ibexporter"
PYTHON = f"{PREFIX}/bin/python3.13"
GLIBC = re.compile(r"(ld-linux-[\w-]+|lib(c|dl|m|pthread|rt|util))\.so\.\d")
ELF_MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}
BARE = ("env", "-i", "PATH=/usr/sbin:/usr/bin")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def deb(wheel):
    return build_package("deb", wheel)


@pytest.fixture(scope="module", params=["x86_64", "aarch64"])
def unpacked(request, wheel, deb, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param, numbered=False)
    is_native = request.param == os.uname().machine
    package = deb if is_native else build_package("deb", wheel, f"--architecture={request.param}")
    output("dpkg-deb", "--extract", package, root)
    return root


def files(root):
    return [path for path in root.rglob("*") if not path.is_symlink() and path.is_file()]


def serves(processes, tree, command):
    tree.device().move(4000)
    running = Daemon(processes, *daemon.on(tree), command=command)
    counted = running.scrape().value("ib_port_data_transmitted_bytes_total")
    return counted == 4000 and b"<table" in fetch(running.url).read() and running.stop() == 0


@pytest.mark.needs("readelf")
def test_it_needs_only_glibc_2_28(unpacked):
    programs = [path for path in files(unpacked) if path.read_bytes().startswith(b"\x7fELF")]
    assert unpacked / PYTHON in programs
    bundled = {path.name for path in (unpacked / PREFIX / "lib").iterdir()}
    for program in programs:
        facts = output(*BARE, "readelf", "--file-header", "--dynamic", "--version-info", "--wide", program)
        assert ELF_MACHINES[unpacked.name] in facts, program
        needed = set(re.findall(r"\(NEEDED\).*\[(.+)\]", facts)) - bundled
        assert all(map(GLIBC.fullmatch, needed)), (program, needed)
        for version in re.findall(r"Name: GLIBC_(\S+)", facts):
            assert tuple(map(int, version.split("."))) <= (2, 28), program


def test_no_path_of_the_build_machine_remains(unpacked):
    paths = (PROJECT, Path.home() / ".cache", "ibexporter-packages/", f"/root/{PREFIX}")
    for path in files(unpacked):
        content = path.read_bytes()
        assert not [own for own in paths if os.fsencode(own) in content], path


def test_bytecode_and_licences_are_there(unpacked):
    for source in (unpacked / PREFIX).rglob("*.py"):
        assert (source.parent / f"__pycache__/{source.stem}.cpython-313.pyc").exists()
    licensed = {path.name.split("-")[0] for path in (unpacked / PREFIX / "licenses").iterdir()}
    assert licensed == {"gcc", "libffi", "libmpdec", "libzlib", "openssl", "python"}
    for library in unpacked.rglob("*.dist-info"):
        assert any(re.match("LICEN[CS]E|COPYING", path.name) for path in files(library)), library


def test_the_locked_libraries_meet_every_requirement(unpacked):
    site = str(next(unpacked.rglob("site-packages")))
    for library in importlib.metadata.distributions(path=[site]):
        for need in map(Requirement, library.requires or []):
            if not need.marker or need.marker.evaluate({"python_version": "3.13", "extra": ""}):
                found = importlib.metadata.distributions(name=need.name, path=[site])
                assert any(each.version in need.specifier for each in found), f"requirements.txt: {need}"


@pytest.mark.needs("dpkg")
def test_it_sorts_above_the_packages_that_used_the_systems_python(deb):
    version = output("dpkg-deb", "--field", deb, "Version").strip()
    output("dpkg", "--compare-versions", version, "gt", "0.1.0-py3.13")


@pytest.mark.needs("rpmbuild", "rpm2cpio", "cpio")
def test_the_rpm_carries_all_that_it_imports(tree, tmp_path, processes, wheel):
    """No system here installs an .rpm, so it is unpacked and run."""
    package = build_package("rpm", wheel)
    assert "python" not in output("rpm", "-qp", "--requires", package)
    assert output("rpm", "-qp", "--recommends", package) == "libibumad\n"
    output("sh", "-c", 'rpm2cpio "$0" | cpio --quiet -id', package, cwd=tmp_path)
    command = [tmp_path / PYTHON, "-IB", tmp_path / "usr/bin/ibexporter"]
    assert serves(processes, tree, command)
    modules = [path for path in (PROJECT / "ibexporter").rglob("*.py") if not path.name.startswith("__")]
    names = [".".join(path.relative_to(PROJECT).with_suffix("").parts) for path in modules]
    output(tmp_path / PYTHON, "-IB", "-c", f"import {', '.join(names)}")


class System:
    def __init__(self, root):
        self.root = root

    def command(self, *shared):
        """Its mounts are in a namespace of their own, and so end with it."""
        mounts = 'mount -t proc proc "$0/proc" && mount --bind /dev "$0/dev"'
        for path in shared:
            mounts += f' && mount --bind --mkdir {path} "$0{path}"'
        return [*BARE, "unshare", "--mount", "sh", "-c", f'{mounts} && exec chroot "$0" "$@"', self.root]

    def run(self, script):
        return output(*self.command(), "sh", "-ec", script)

    def python(self, program):
        return output(*self.command(), f"/{PYTHON}", "-IB", "-c", program)


SUITES = [
    pytest.param(name, marks=pytest.mark.needs("root", "mmdebstrap")) for name in ("bookworm", "trixie")
]


@pytest.fixture(scope="module", params=SUITES)
def system(request, deb):
    (source, *_), options = mirror_arguments(request.param)
    wanted = "--include=systemd,ca-certificates,libibumad3,libibverbs1,libnss-extrausers"
    with tempfile.TemporaryDirectory() as name:
        root = Path(name) / "root"
        output("mmdebstrap", "--quiet", "--variant=essential", *options, wanted, request.param, root, source)
        assert not list(root.glob("usr/bin/python*"))
        shutil.copy(deb, root / "package.deb")
        made = System(root)
        made.run("dpkg --install /package.deb")
        yield made


def test_it_serves_on_a_system_with_no_python(system, tree, tmp_path, processes):
    assert system.run("ibexporter --version") == f"ibexporter {__version__}\n"
    assert serves(processes, tree, [*system.command(tmp_path), "ibexporter"])


def test_it_finds_the_systems_libraries_and_users(system):
    system.python(
        "import ctypes, pyudev; ctypes.CDLL('libibumad.so.3').umad_init;"
        "ctypes.CDLL('libibverbs.so.1').ibv_get_device_list; ctypes.CDLL('libudev.so.1').udev_new"
    )
    system.run(
        "echo 'remote:x:4321:4321::/:/bin/sh' > /var/lib/extrausers/passwd;"
        "sed -i 's/^passwd:.*/& extrausers/' /etc/nsswitch.conf"
    )
    assert system.python("import pwd; print(pwd.getpwuid(4321).pw_name)") == "remote\n"


# Shakes hands with itself, in memory.
HANDSHAKE = """
import ssl
server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
server.load_cert_chain("/site.crt", "/site.key")
there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
client = ssl.create_default_context().wrap_bio(back, there, server_hostname="site")
try:
    for end in (client, server.wrap_bio(there, back, server_side=True), client):
        try:
            end.do_handshake()
        except ssl.SSLWantReadError:
            pass
    print(client.getpeercert()["subjectAltName"][0][1])
except ssl.SSLCertVerificationError:
    print("refused")
"""


def test_it_trusts_the_systems_certificates(system):
    system.run(
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=site -addext subjectAltName=DNS:site"
        " -keyout /site.key -out /site.crt"
    )
    assert system.python(HANDSHAKE) == "refused\n"
    system.run("install -D /site.crt /etc/pki/tls/cert.pem")  # as on EL
    assert system.python(HANDSHAKE) == "site\n"
    system.run("rm -r /etc/pki; cp /site.crt /usr/local/share/ca-certificates/; update-ca-certificates")
    assert system.python(HANDSHAKE) == "site\n"


@pytest.mark.parametrize("given", ["A=1", "LC_CTYPE=C", "LC_CTYPE=C.UTF-8"])
def test_run_passes_on_the_environment_as_it_was(system, given):
    assert system.run(f"env -i {given} /usr/bin/ibexporter run -- /usr/bin/env") == f"{given}\n"


def test_a_reinstallation_enables_it_and_an_upgrade_keeps_the_choice(system):
    def state_after(script):
        return system.run(f"{script}; systemctl is-enabled ibexporter || true").split()[-1]

    install = "dpkg --install /package.deb"
    assert state_after("echo '# mine' >> /etc/ibexporter/config.yml") == "enabled"
    assert state_after(install) == "enabled"
    assert state_after(f"systemctl disable ibexporter; {install}") == "disabled"
    system.run(f"systemctl enable ibexporter; dpkg --remove ibexporter; test ! -e /{PREFIX}")
    assert not list(system.root.glob("etc/systemd/system/*/ibexporter*"))
    assert state_after(install) == "enabled"
    assert system.run("tail -1 /etc/ibexporter/config.yml") == "# mine\n"


def test_systemd_accepts_the_units(system):
    # It exits with 0 after a setting that it has ignored.
    assert system.run("systemd-analyze verify /usr/lib/systemd/system/ibexporter* 2>&1") == ""
