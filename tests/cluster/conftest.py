import os

import pytest

from tests.support import daemon


@pytest.fixture
def ask(url):
    """Runs a command with the module's Prometheus named in its environment."""

    def run(*arguments, **variables):
        return daemon.run(*arguments, env=os.environ | {"IBEXPORTER_PROMETHEUS_URL": url} | variables)

    return run
