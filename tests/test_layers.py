"""The packages stay apart, as docs/development.md draws them."""

import ast
from collections import Counter
from functools import cache

import pytest

from tests.support.building import PROJECT

SOURCE = PROJECT / "ibexporter"
MAY_IMPORT = {
    "model": "",
    "kernel": "model",
    "schedulers": "model kernel",
    "inspector": "model kernel",
    "diagnoses": "model",
    "analysis": "model diagnoses",
    "sampler": "model kernel schedulers inspector",
    "metrics": "model diagnoses analysis",
    "cluster": "model diagnoses analysis",
    "views": "model diagnoses analysis cluster",
    "recording": "model kernel analysis diagnoses views",
    "serve": "model metrics views sampler",
    "demo": "model kernel analysis sampler",
}
CLOCKS_AND_THREADS = {"time", "datetime", "threading", "asyncio"}
INPUT_AND_OUTPUT = {"os", "socket", "subprocess", "pathlib", "logging", "ctypes"}


@cache
def parse(path):
    return ast.parse(path.read_text())


def imports(package):
    for path in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(parse(path)):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_before_it(package):
    used = {
        parts[1] for parts in imports(package) if parts[0] == "ibexporter" and (SOURCE / parts[1]).is_dir()
    }
    assert used - {package} <= set(MAY_IMPORT[package].split())


def test_only_the_pipeline_runs_the_analysis_and_the_sampler_does_not_know_it():
    assert [path.name for path in SOURCE.rglob("*.py") if "import Analyzer" in path.read_text()] == [
        "pipeline.py"
    ]
    assert not any(parts[:2] == ["ibexporter", "pipeline"] for parts in imports("sampler"))


def test_every_package_has_its_place():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == {*MAY_IMPORT, "cli"}


@pytest.mark.parametrize(
    ("package", "barred"),
    [
        *((package, CLOCKS_AND_THREADS | INPUT_AND_OUTPUT) for package in ("model", "analysis", "diagnoses")),
        *((package, CLOCKS_AND_THREADS) for package in ("kernel", "schedulers")),
    ],
)
def test_only_the_sampler_keeps_time_and_the_analysis_does_no_io(package, barred):
    assert not barred & {parts[0] for parts in imports(package)}


def test_the_cluster_package_draws_nothing():
    assert not {"rich", "html", "csv"} & {parts[0] for parts in imports("cluster")}


def test_views_take_only_records_and_constants_from_the_cluster_package():
    """A view that could make or import a client could ask Prometheus."""
    assert not {"urllib", "http", "aiohttp"} & {parts[0] for parts in imports("views")}
    taken = {".".join(parts[2:]) for parts in imports("views") if parts[:2] == ["ibexporter", "cluster"]}
    assert {name for name in taken if not name.rpartition(".")[2][0].isupper()} <= {"archive.when"}
    assert not [name for name in taken if name.startswith("prometheus")]


def test_no_two_modules_share_a_name():
    """A command's module has the command's name, whatever else has it."""
    names = Counter(path.name for path in SOURCE.rglob("[!_]*.py") if path.parent.name != "cli")
    assert [name for name, count in names.items() if count > 1] == []


def test_no_two_classes_share_a_public_name():
    names = Counter(
        node.name
        for path in SOURCE.rglob("*.py")
        for node in ast.walk(parse(path))
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []
