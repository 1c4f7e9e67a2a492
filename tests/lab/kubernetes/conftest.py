import contextlib
import ctypes
import tempfile
from pathlib import Path

import pytest

from tests.lab.cluster import CLONE_NEWNET
from tests.lab.kubernetes.site import Site
from tests.support.processes import Processes


@contextlib.contextmanager
def returning_to_this_network():
    """The Slurm lab comes next, and has downloads of its own."""
    with open("/proc/thread-self/ns/net") as namespace:
        try:
            yield
        finally:
            assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


@pytest.fixture(scope="package")
def site():
    # Socket paths must be short, which pytest's own directories are not.
    directory = tempfile.TemporaryDirectory(prefix="lab-")
    with returning_to_this_network(), directory as name, Processes() as processes:
        made = Site(Path(name))
        made.prepare(processes)
        made.start(processes)
        made.install()
        made.monitor(processes)
        yield made
