"""node_exporter, with only its infiniband collector on."""

import os
import shutil
import subprocess
import sys
from functools import cache

from tests.lab import image
from tests.support.building import output

PACKAGE = "prometheus-node-exporter"
FLAGS = ("--collector.disable-defaults", "--collector.infiniband", "--web.disable-exporter-metrics")


def _from_sid():
    root = image.CACHE / "node-exporter"
    if not (root / "usr/bin" / PACKAGE).exists():
        shutil.rmtree(root, ignore_errors=True)
        root.parent.mkdir(parents=True, exist_ok=True)
        sources, options = image.mirror_arguments("sid")
        output(
            "mmdebstrap",
            "--quiet",
            "--variant=extract",
            *options,
            f"--include={PACKAGE}",
            "sid",
            root,
            *sources,
        )
    libraries = next(root.glob("usr/lib/*-linux-gnu"))
    return [next(libraries.glob("ld-linux*")), "--library-path", libraries, root / "usr/bin" / PACKAGE]


@cache
def _program():
    """The one that PEER names, or else the newest that Debian has, or else the installed one."""
    try:
        program = [os.environ["PEER"]] if "PEER" in os.environ else _from_sid()
    except (OSError, IndexError, subprocess.CalledProcessError) as error:
        print(f"cannot fetch node_exporter from Debian sid: {error}", file=sys.stderr)
        program = [
            shutil.which("node_exporter") or shutil.which(PACKAGE) or sys.exit("and none is installed")
        ]
    print("beside", output(*program, "--version", stderr=subprocess.STDOUT).partition(" (")[0])
    return program


def command(tree, port):
    return [*_program(), *FLAGS, f"--path.sysfs={tree.sys}", f"--web.listen-address=127.0.0.1:{port}"]
