import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def output(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options
    ).stdout


def build_wheel(directory):
    output(sys.executable, "-m", "build", "--wheel", "--outdir", directory, PROJECT, stderr=subprocess.STDOUT)
    return next(directory.glob("*.whl"))


def build_package(kind, wheel, *options):
    return Path(output(sys.executable, PROJECT / "deploy/packages/build.py", kind, wheel, *options).strip())
