"""Container images and the nodes' runtime, made without a registry."""

import hashlib
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.lab.image import CACHE, mirror_arguments
from tests.support.building import PROJECT, output

SUITE, PYTHON = "trixie", "3.13"
# Every file is unpacked under emulation, so the base leaves out what it can.
UNUSED = ("doc", "man", "locale", "info", "zoneinfo")


def cached(name, recipe, build):
    path = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as partial:
            build(Path(partial) / name)
            (Path(partial) / name).rename(path)
    return path


def debian(name, *options):
    def build(root):
        sources, apt_options = mirror_arguments(SUITE)
        output("mmdebstrap", "--quiet", "--skip=output/dev", *apt_options, *options, SUITE, root, sources[0])

    return cached(name, (SUITE, options), build)


def runtime():
    """A tree with containerd, runc, the network plugins and a program that pauses."""
    packages = "containerd,runc,containernetworking-plugins,catatonit"
    return debian("container-runtime", "--variant=extract", f"--include={packages}")


def python_root():
    unused = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in UNUSED]
    return debian(
        "container-base", "--variant=essential", "--include=python3-venv,python-is-python3", *unused
    )


def wheels():
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())
    needed = project["build-system"]["requires"] + project["project"]["dependencies"]
    download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version", PYTHON]
    return cached("container-wheels", needed, lambda path: output(*download, "--dest", path, *needed))


class Builder:
    """buildah, in a way that needs no cgroup and no overlay of this machine's."""

    def __init__(self, storage, archives):
        self._storage, self._archives = storage, archives

    def _buildah(self, *arguments):
        where = "--root", self._storage / "root", "--runroot", self._storage / "run"
        # A clean environment keeps this machine's pip settings out of the build.
        environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        return output("buildah", "--storage-driver=vfs", *where, *arguments, env=environment).strip()

    def _from_tree(self, name, tree, *settings):
        container = self._buildah("from", "scratch")
        self._buildah("add", "--quiet", container, tree, "/")
        self._buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin", *settings, container)
        self._buildah("commit", "--quiet", "--rm", container, name)

    def _save(self, name, archive):
        self._buildah("push", "--quiet", name, f"docker-archive:{self._archives / archive}.tar:{name}")

    def exporter(self, name):
        """From the project's own Containerfile, on a stand-in for python:slim."""
        self._from_tree(
            "localhost/python", python_root(), "--env=PIP_NO_INDEX=1", "--env=PIP_FIND_LINKS=/wheels"
        )
        self._buildah(
            *("build", "--isolation=chroot", "--pull-never", f"--volume={wheels()}:/wheels:ro"),
            *("--build-arg=BASE=localhost/python", "--file", PROJECT / "deploy/Containerfile", "--tag", name),
            PROJECT,
        )
        self._save(name, "exporter")

    def pause_and_workload(self):
        """Both are all but empty: a workload mounts its node's /usr, which has Open MPI."""
        tree = self._storage / "tree"
        (tree / "etc").mkdir(parents=True)
        (tree / "tmp").mkdir()
        (tree / "etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
        for name in ("bin", "lib", "lib64"):
            (tree / name).symlink_to(f"usr/{name}")
        shutil.copy(runtime() / "usr/bin/catatonit", tree / "pause")
        # The same user as in Kubernetes' own pause image.
        self._from_tree("localhost/pause:lab", tree, "--user=65535:65535", '--entrypoint=["/pause", "-P"]')
        self._from_tree("localhost/workload:lab", tree)
        for name in ("pause", "workload"):
            self._save(f"localhost/{name}:lab", name)
