"""Builds a .deb or .rpm that carries its own Python and libraries, for one architecture."""

import argparse
import platform
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import runtime
from runtime import HERE, PREFIX, run

PROJECT = HERE.parents[1]
RELEASE = 1
SUMMARY = "InfiniBand and RoCE metrics per port and per job, with TCP fallback detection"
DEBIAN_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
CONFIGURATION = ("/etc/ibexporter/config.yml", "/etc/default/ibexporter")


def write(path: Path, content: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    path.chmod(mode)


def script(name: str) -> str:
    return (HERE / name).read_text()


def stage(root: Path, wheel: Path, architecture: str) -> None:
    prefix = root / PREFIX.lstrip("/")
    shutil.copytree(runtime.cached(architecture), prefix, symlinks=True)
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(prefix / runtime.SITE)
    python = runtime.cached(platform.machine()) / runtime.PYTHON
    runtime.compile_bytecode(prefix, f"{runtime.SITE}/ibexporter", python)
    write(root / "usr/bin/ibexporter", script("launcher"), 0o755)
    write(root / "etc/default/ibexporter", 'OPTIONS="--config.file=/etc/ibexporter/config.yml"\n')
    units = [path for pattern in ("*.service", "*.socket") for path in (PROJECT / "systemd").glob(pattern)]
    for unit in units:
        # Otherwise systemd looks in /usr/local first, which may be a network mount that hangs.
        text = re.sub(r"^(Exec\w+=)ibexporter ", r"\1/usr/bin/ibexporter ", unit.read_text(), flags=re.M)
        write(root / "usr/lib/systemd/system" / unit.name, text)
    examples = [*(PROJECT / "systemd/optional").iterdir(), *(PROJECT / "deploy/slurm").iterdir()]
    copies = {
        "etc/ibexporter/config.yml": PROJECT / "deploy/config.yml",
        "usr/lib/sysusers.d/ibexporter.conf": PROJECT / "systemd/ibexporter.sysusers",
        "usr/share/ibexporter/LICENSE": PROJECT / "LICENSE",
        **{f"usr/share/ibexporter/{path.name}": path for path in examples},
        **{f"usr/share/doc/ibexporter/{path.name}": path for path in (PROJECT / "docs").glob("*.md")},
    }
    for target, source in copies.items():
        write(root / target, source.read_text(), 0o755 if source.suffix == ".sh" else 0o644)
    run("chmod", "-R", "u+rwX,go+rX,go-w", root)


def build_deb(root: Path, version: str, architecture: str, output: Path) -> Path:
    architecture = DEBIAN_ARCHITECTURES[architecture]
    version = f"{version}-{RELEASE}"
    control = {
        "Package": "ibexporter",
        "Version": version,
        "Architecture": architecture,
        "Maintainer": "The ibexporter maintainers",
        "Section": "net",
        "Priority": "optional",
        "Depends": "libc6 (>= 2.28), libudev1, systemd",
        "Recommends": "libibumad3",
        "Description": SUMMARY,
    }
    write(root / "DEBIAN/control", "".join(f"{key}: {value}\n" for key, value in control.items()))
    write(root / "DEBIAN/conffiles", "".join(f"{path}\n" for path in CONFIGURATION))
    write(root / "DEBIAN/preinst", script("before-install.sh"), 0o755)
    write(root / "DEBIAN/postinst", script("after-install.sh"), 0o755)
    write(root / "DEBIAN/prerm", script("before-removal.sh"), 0o755)
    (root / "DEBIAN").chmod(0o755)
    package = output / f"ibexporter_{version}_{architecture}.deb"
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, package)
    return package


def build_rpm(root: Path, version: str, architecture: str, output: Path) -> Path:
    configuration = "\n".join(f"%config(noreplace) {path}" for path in CONFIGURATION)
    spec = f"""\
Name: ibexporter
Version: {version}
Release: {RELEASE}
Summary: {SUMMARY}
License: Apache-2.0
AutoReqProv: no
Requires: glibc >= 2.28, systemd
Requires(post): findutils, systemd
Requires(preun): systemd
Recommends: libibumad
%define __os_install_post %{{nil}}
%define _build_id_links none
%define _binary_payload w6.gzdio
%description
{SUMMARY}.
%install
cp -a {root}/. %{{buildroot}}
%pre
{script("before-install.sh")}
%post
{script("after-install.sh")}
%preun
{script("before-removal.sh")}
%files
{PREFIX}
/usr/bin/ibexporter
/usr/lib/systemd/system/*
/usr/lib/sysusers.d/*
/usr/share/ibexporter
/usr/share/doc/ibexporter
%dir /etc/ibexporter
{configuration}
"""
    write(root.parent / "ibexporter.spec", spec)
    name = f"ibexporter-{version}-{RELEASE}.{architecture}.rpm"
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
    parser.add_argument("--architecture", choices=DEBIAN_ARCHITECTURES, default=platform.machine())
    options = parser.parse_args()
    if not shutil.which("micromamba"):
        parser.error("micromamba is needed, to fetch Python from conda-forge")
    wheel = options.wheel.resolve()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory) / "root"
        stage(root, wheel, options.architecture)
        build = build_deb if options.format == "deb" else build_rpm
        print(build(root, wheel.name.split("-")[1], options.architecture, wheel.parent))


if __name__ == "__main__":
    main()
