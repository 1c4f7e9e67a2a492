"""Installs each stack once, into the user's cache."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ibexporter-stacks"


def _once(command, packages):
    prefix = CACHE / hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    CACHE.mkdir(parents=True, exist_ok=True)
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            subprocess.run([*command, "--quiet", "--prefix", prefix, *packages], check=True)
            (prefix / "installed").touch()
    return prefix


def pypi(*packages):
    return _once([sys.executable, "-m", "pip", "install", "--no-deps", "--ignore-installed"], packages)


def conda_forge(*packages):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    return _once(["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"], packages)


def debian(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return Path("/usr")
