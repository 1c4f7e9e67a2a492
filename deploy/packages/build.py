"""Builds a .deb or .rpm that carries its Python dependencies, for one Python version and architecture."""

import argparse
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROJECT = HERE.parents[1]
LIBRARY = "/usr/lib/ibexporter"
SUMMARY = "InfiniBand and RoCE metrics per port and per job, with TCP fallback detection"
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CONFIGURATION = ("/etc/ibexporter/config.yml", "/etc/default/ibexporter")

LAUNCHER = """\
#!/usr/bin/python{python} -IS
import sys

sys.path.insert(0, "{library}")
from ibexporter.cli.main import main

sys.exit(main())
"""


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def write(path: Path, content: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)


def script(name: str, python: str) -> str:
    return (HERE / name).read_text().replace("@PYTHON@", f"/usr/bin/python{python}")


def stage(root: Path, wheel: Path, python: str, architecture: str) -> None:
    library = root / LIBRARY.lstrip("/")
    # EL8's glibc is 2.28.
    platforms = [f"--platform={tag}_{architecture}" for tag in ("manylinux_2_28", "manylinux2014")]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    run(
        *pip,
        "--root-user-action=ignore",
        f"--python-version={python}",
        *platforms,
        "--target",
        library,
        wheel,
    )
    shutil.rmtree(library / "bin")
    for record in library.glob("*.dist-info/direct_url.json"):
        record.unlink()  # it names the build machine's path
    write(root / "usr/bin/ibexporter", LAUNCHER.format(python=python, library=LIBRARY), 0o755)
    write(root / "etc/default/ibexporter", 'OPTIONS="--config.file=/etc/ibexporter/config.yml"\n')
    units = [path for pattern in ("*.service", "*.socket") for path in (PROJECT / "systemd").glob(pattern)]
    examples = [*(PROJECT / "systemd/optional").iterdir(), *(PROJECT / "deploy/slurm").iterdir()]
    copies = {
        "etc/ibexporter/config.yml": PROJECT / "deploy/config.yml",
        "usr/lib/sysusers.d/ibexporter.conf": PROJECT / "systemd/ibexporter.sysusers",
        "usr/share/ibexporter/LICENSE": PROJECT / "LICENSE",
        **{f"usr/lib/systemd/system/{path.name}": path for path in units},
        **{f"usr/share/ibexporter/{path.name}": path for path in examples},
        **{f"usr/share/doc/ibexporter/{path.name}": path for path in (PROJECT / "docs").glob("*.md")},
    }
    for target, source in copies.items():
        write(root / target, source.read_text(), 0o755 if source.suffix == ".sh" else 0o644)
    run("chmod", "-R", "u+rwX,go+rX,go-w", root)


def build_deb(root: Path, version: str, python: str, architecture: str, output: Path) -> Path:
    architecture = DEBIAN_ARCHITECTURES[architecture]
    version = f"{version}-py{python}"
    control = {
        "Package": "ibexporter",
        "Version": version,
        "Architecture": architecture,
        "Maintainer": "The ibexporter maintainers",
        "Section": "net",
        "Priority": "optional",
        "Depends": f"python{python}, systemd",
        "Recommends": "libibumad3",
        "Description": SUMMARY,
    }
    write(root / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in control.items()))
    write(root / "DEBIAN/conffiles", "".join(f"{path}\n" for path in CONFIGURATION))
    write(root / "DEBIAN/postinst", script("after-install.sh", python), 0o755)
    write(root / "DEBIAN/prerm", script("before-removal.sh", python), 0o755)
    (root / "DEBIAN").chmod(0o755)
    package = output / f"ibexporter_{version}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "--build", root, package)
    return package


def build_rpm(root: Path, version: str, python: str, architecture: str, output: Path) -> Path:
    release = f"py{python}"
    configuration = "\n".join(f"%config(noreplace) {path}" for path in CONFIGURATION)
    spec = f"""\
Name: ibexporter
Version: {version}
Release: {release}
Summary: {SUMMARY}
License: Apache-2.0
AutoReqProv: no
Requires: python{python}, systemd
Recommends: libibumad
%define __os_install_post %{{nil}}
%define _build_id_links none
%define _binary_payload w6.gzdio
%description
{SUMMARY}.
%install
cp -a {root}/. %{{buildroot}}
%post
{script("after-install.sh", python)}
%preun
{script("before-removal.sh", python)}
%files
{LIBRARY}
/usr/bin/ibexporter
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/share/ibexporter
/usr/share/doc/ibexporter
%dir /etc/ibexporter
{configuration}
"""
    write(root.parent / "ibexporter.spec", spec)
    name = f"ibexporter-{version}-{release}.{architecture}.rpm"
    defines = (
        f"_topdir {root.parent}/rpm",
        f"_rpmdir {output}",
        f"_rpmfilename {name}",
        "_buildhost localhost",
    )
    options = [part for define in defines for part in ("--define", define)]
    run("rpmbuild", "--quiet", "-bb", "--target", architecture, *options, root.parent / "ibexporter.spec")
    return output / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", choices=("deb", "rpm"))
    parser.add_argument("wheel", type=Path)
    parser.add_argument("--python", default="3.11", help="the nodes' Python version (default: 3.11)")
    parser.add_argument("--architecture", choices=DEBIAN_ARCHITECTURES, default=platform.machine())
    options = parser.parse_args()
    wheel = options.wheel.resolve()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory) / "root"
        stage(root, wheel, options.python, options.architecture)
        build = build_deb if options.format == "deb" else build_rpm
        print(build(root, wheel.name.split("-")[1], options.python, options.architecture, wheel.parent))


if __name__ == "__main__":
    main()
