"""How long each command and page takes, on a small node and on a very large one."""

import time

from tests.benchmarks.harness import add_ports, move, percentile, repeating, row
from tests.support import daemon
from tests.support.daemon import Daemon
from tests.support.processes import Processes
from tests.support.scrape import fetch
from tests.support.tree import Tree

NODES = {"1 port, 1 job": (1, 1), "128 ports, 256 jobs": (128, 256)}
PLOTS_SECONDS = 60


def _median(action):
    seconds = []
    for _ in range(7):
        began = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - began)
    return percentile(seconds, 0.5)


def _command(*arguments):
    result = daemon.run(*arguments)
    assert result.returncode in (0, 1, 3) and "Traceback" not in result.stderr, result.stderr


def _started(*arguments):
    with Processes() as processes:
        Daemon(processes, *arguments).scrape()


def _time_all(directory, ports, jobs):
    tree = Tree(directory)
    busy = add_ports(tree, ports)
    for job in range(1, jobs + 1):
        tree.slurm_job(job, tree.process(10 + job, holds=[busy[job % ports]], mapped=["/lib/libmpi.so.40"]))
    times = {"start to first scrape": _median(lambda: _started(*daemon.on(tree)))}
    with Processes() as processes, repeating(lambda: move(busy), every=0.9):
        place = (*daemon.on(tree), "--path.socket", directory / "socket")
        running = Daemon(processes, *place)
        for command in ("job 1", "job 1 --json", "epilog 1", "doctor", "top"):
            times[command] = _median(lambda command=command: _command(*command.split(), *place))
        times["run -- true"] = _median(lambda: _command("run", *daemon.on(tree), "--", "true"))
        with repeating(lambda: fetch(f"{running.url}/overview.json").read(), every=1):
            time.sleep(PLOTS_SECONDS)
        for page in ("/", "/overview.json", "/plots.json"):
            times[page] = _median(lambda page=page: fetch(running.url + page).read())
    return times


def commands(directory):
    row("", *NODES)
    columns = [_time_all(directory / str(ports), ports, jobs) for ports, jobs in NODES.values()]
    for label in columns[0]:
        row(label, *(f"{column[label] * 1000:.0f} ms" for column in columns))
    for command in ("--help", "--config.check"):
        row(command, f"{_median(lambda command=command: _command(command)) * 1000:.0f} ms")
    demos = (
        _median(lambda n=n: _started("demo", "--nodes", n, "--path.demo", directory / "demo"))
        for n in (1, 16)
    )
    row("demo of 1 and of 16 nodes, to first scrape", *(f"{seconds * 1000:.0f} ms" for seconds in demos))
