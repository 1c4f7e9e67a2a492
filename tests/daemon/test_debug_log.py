"""What the real command logs about a change, at each level."""

import pytest

from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.waiting import wait_for


@pytest.mark.parametrize(("level", "lines"), [("debug", 1), ("info", 0)])
def test_only_the_debug_log_has_a_change_of_verdict(tree, processes, level, lines):
    tree.slurm_job(1, tree.process(10, environment={"SLURM_JOB_NUM_NODES": 1}))
    running = Daemon(processes, *daemon.on(tree), "--log.level", level)
    wait_for(lambda: running.scrape().verdict(1) == "local_only")
    assert running.stop() == 0
    assert running.log.count("-> local_only\n") == lines
