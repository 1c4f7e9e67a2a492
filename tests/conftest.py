import gc
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.node import Node
from tests.support.processes import Processes
from tests.support.tree import Tree

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These wait on real daemons, so they start first and the others fill their pauses. The longest is first.
SLOW_FILES = [
    "tests/daemon/test_page.py",
    "tests/deploy/test_dashboards.py",
    "tests/cli/test_demo.py",
    "tests/deploy/test_installation.py",
    "tests/daemon/test_hostile.py",
    "tests/deploy/test_packages.py",
    "tests/analysis/test_situations.py",
    "tests/analysis/test_tcp.py",
    "tests/daemon/test_security.py",
    "tests/cli/test_run.py",
    "tests/cluster/test_history.py",
    "tests/cli/test_job.py",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(SLOW_FILES)}
    items.sort(key=lambda item: places.get(item.location[0], len(places)))


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks through every module and test again.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """CI installs everything, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


def needs(item):
    return [need for marker in item.iter_markers("needs") for need in marker.args]


def pytest_itemcollected(item):
    if "root" in needs(item):
        item.add_marker("root")


def pytest_runtest_setup(item):
    for need in needs(item):
        if not (os.geteuid() == 0 if need == "root" else shutil.which(need)):
            pytest.skip(f"needs {need}")


@pytest.fixture
def processes():
    with Processes() as started:
        yield started


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "node")


@pytest.fixture
def node(tree):
    made = Node(tree)
    yield made
    made.close()


@pytest.fixture
def sockets():
    """A directory whose path is short enough for Unix sockets, and open to other users."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def capture(tmp_path):
    """Unpacks one of the public sysfs and cgroup trees."""
    if not os.environ.get("IBEXPORTER_CAPTURES"):
        pytest.skip("IBEXPORTER_CAPTURES does not name a folder of captured trees")

    def unpack(name):
        with tarfile.open(Path(os.environ["IBEXPORTER_CAPTURES"]) / f"{name}.tar.gz") as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(tmp_path)
        return Tree(tmp_path / name)

    return unpack


@pytest.fixture(scope="session", autouse=True)
def own_demo_directory():
    """So that no command finds a demo that the developer, or another test, is running."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as name:
        patch.setenv("XDG_RUNTIME_DIR", name)
        yield


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)
