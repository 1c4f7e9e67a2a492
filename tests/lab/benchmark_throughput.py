"""MPI throughput with the daemon on and off. Run it by name: pytest tests/lab/benchmark_throughput.py"""

import statistics

from tests.lab.jobs import UNLIMITED, VERBS

SECONDS, ROUNDS = 10, 5


def test_throughput(lab, jobs, figure):
    rates = {"start": [], "stop": []}
    for action in ("stop", "start") * ROUNDS:
        lab.run_everywhere(f"systemctl {action} ibexporter; sleep 3")
        job = jobs.submit(f"python3 /lab/exchange.py --seconds {SECONDS}", f"{UNLIMITED}; {VERBS}")
        rates[action].append(job.wait_for("bytes", 2)[0]["bytes"] / SECONDS / 1e6)
        jobs.cancel_all()
    for action, word in (("start", "on"), ("stop", "off")):
        figure(
            f"{word}: {statistics.mean(rates[action]):.1f} MB/s, deviation {statistics.stdev(rates[action]):.1f}"
        )
    assert min(rates["start"]) > 0
