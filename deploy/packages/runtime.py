"""Assembles the Python and the libraries that the packages carry, and caches them by their recipe."""

import fcntl
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ibexporter-packages"
PREFIX = "/usr/lib/ibexporter"
VERSION = "3.13"
PYTHON = f"bin/python{VERSION}"
STANDARD_LIBRARY = f"lib/python{VERSION}"
SITE = f"{STANDARD_LIBRARY}/site-packages"
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}

# Few, since the host's own libraries get these too, wherever they ask for the same name.
LIBRARIES = ("libcrypto.so.3", "libffi.so.8", "libgcc_s.so.1", "libmpdec.so.4", "libssl.so.3", "libz.so.1")
UNUSED = """
    __pycache__ config-3* ensurepip idlelib pydoc_data site-packages test venv *.orig
    curses _curses* dbm _dbm* sqlite3 _sqlite3* tkinter _tkinter* turtle* xml xmlrpc pyexpat* _elementtree*
    _bz2* _lzma* _uuid* readline* _pyrepl _test* _ctypes_test* _xxtest* xx*
""".split()  # noqa: SIM905
# OpenSSL looks in both. Each family has one of them: a directory on Debian, a bundle on EL.
CERTIFICATES = {"ssl/certs": "/etc/ssl/certs", "ssl/cert.pem": "/etc/pki/tls/cert.pem"}


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def _add_python(target: Path, architecture: str) -> None:
    whole = target.with_name("conda")
    run(
        *("micromamba", "create", "--quiet", "--yes", "--no-deps", "--no-pyc", "--file", HERE / "conda.txt"),
        *("--override-channels", "--channel=conda-forge", "--platform", CONDA_PLATFORMS[architecture]),
        *("--root-prefix", CACHE / "conda", "--prefix", whole, "--relocate-prefix", PREFIX),
    )
    shutil.copytree(
        whole / STANDARD_LIBRARY, target / STANDARD_LIBRARY, ignore=shutil.ignore_patterns(*UNUSED)
    )
    for name in (PYTHON, *(f"lib/{library}" for library in LIBRARIES)):
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copy(whole / name, target / name)
    for record in whole.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        licences = target / "licenses" / f"{package['name']}-{package['version']}"
        texts = Path(package["extracted_package_dir"]) / "info/licenses"
        if texts.exists() and package["name"] != "pip":  # which comes unasked, and is left out
            shutil.copytree(texts, licences)
    shutil.copytree(whole / "share/licenses", target / "licenses", dirs_exist_ok=True)  # GCC's are here
    (target / "ssl").mkdir()
    for name, hosts in CERTIFICATES.items():
        (target / name).symlink_to(hosts)


def _add_libraries(target: Path, architecture: str) -> None:
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore", "--no-compile"),
        *("--no-deps", "--only-binary=:all:", f"--python-version={VERSION}"),
        # EL8's glibc is 2.28.
        *(f"--platform={tag}_{architecture}" for tag in ("manylinux_2_28", "manylinux2014")),
        *("--target", target / SITE, "--requirement", HERE / "requirements.txt"),
    )
    shutil.rmtree(target / SITE / "bin")
    # It alone would need libstdc++, and frozenlist has the same in Python.
    next((target / SITE).glob("frozenlist/*.so")).unlink()


def compile_bytecode(prefix: Path, directory: str, python: Path) -> None:
    """Nobody who runs it can write bytecode. It is checked against no time stamp, which images do not keep."""
    options = ("-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", prefix, "-p", PREFIX)
    run(python, "-IB", "-m", "compileall", *options, prefix / directory)


def cached(architecture: str) -> Path:
    """What goes in PREFIX, but for ibexporter itself."""
    recipe = b"".join((HERE / name).read_bytes() for name in ("conda.txt", "requirements.txt", "runtime.py"))
    finished = CACHE / f"{architecture}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    # Bytecode is the same for every architecture, so this machine's Python compiles it.
    native = None if architecture == platform.machine() else cached(platform.machine())
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=CACHE) as directory:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            target = Path(directory) / "runtime"
            _add_python(target, architecture)
            _add_libraries(target, architecture)
            if not native:  # strip knows only its own architecture
                run("strip", "--strip-debug", target / PYTHON, *target.rglob("*.so"))
            compile_bytecode(target, STANDARD_LIBRARY, (native or target) / PYTHON)
            target.rename(finished)
    return finished
