"""Real Prometheus on 1,000 simulated nodes: how long the rules and the dashboards' queries take."""

import re
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler

from ibexporter.config import Config
from ibexporter.demo.stand_in import DemoSampler
from ibexporter.demo.templates import TEMPLATES
from ibexporter.metrics.exposition import TEXT, Encoder
from tests.benchmarks.harness import megabytes, repeating, row
from tests.support.dashboards import dashboards, query_variables, run, selections
from tests.support.monitoring import Prometheus, serve
from tests.support.processes import Processes

NODES, NODES_PER_JOB = 1000, 4
MINUTES = 5


def scale(directory):
    """Each node is the demo's first. Its first job spans the cluster, and each of its others spans four nodes."""
    sampler, encoder, lock, parts = (
        DemoSampler(Config(), time.monotonic()),
        Encoder(TEXT, ()),
        threading.Lock(),
        [],
    )

    list(sampler.warm_up())

    def refresh():
        body = encoder.encode(sampler.sample(time.monotonic()), compress=False)
        with lock:
            parts[:] = re.split(rb'(?<=job_id=")(?!100")', body)

    class Nodes(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            with lock:
                body = (b"%d" % (1 + int(self.path[1:]) // NODES_PER_JOB)).join(parts)
            self.send_response(200)
            self.send_header("Content-Type", TEXT.content_type)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with Processes() as processes, repeating(refresh, every=1):
        address = f"127.0.0.1:{serve(processes, Nodes)}"
        nodes = [
            {
                "targets": [address],
                "labels": {"cluster": "a", "instance": f"n{n}", "__metrics_path__": f"/{n}"},
            }
            for n in range(NODES)
        ]
        prometheus = Prometheus(processes, directory, [{"job_name": "ibexporter", "static_configs": nodes}])
        time.sleep(60 * (MINUTES - 2))
        slowest = Counter()
        for _ in range(8):
            time.sleep(15)
            slowest |= Counter(
                {
                    group["name"]: group["evaluationTime"] / group["interval"]
                    for group in prometheus.api("rules")["groups"]
                }
            )
        assert prometheus.value("sum(up)") == NODES
        total = prometheus.api("status/tsdb")["headStats"]["numSeries"]
        series = b"".join(parts).splitlines()
        of_jobs = sum(b"job_id=" in line for line in series)
        row(
            "series for each node",
            f"{prometheus.value('avg(scrape_samples_scraped)'):.0f}",
            f"{of_jobs} of them for up to {sum(bool(t.nodes(1)) for t in TEMPLATES)} jobs",
        )
        row(
            "Prometheus",
            f"{total} series, {megabytes(prometheus.process.pid):.0f} MB",
        )
        for name, share in slowest.items():
            row(name, f"at most {share:.1%} of its interval")
        widest = prometheus.query("topk(1, job_id:ib_nodes:count)")[0][0]["job_id"]
        time_queries(prometheus, widest, 3600, time.time())


def time_queries(prometheus, widest, seconds, end):
    for name, dashboard in dashboards().items():
        values = next(selections(prometheus, query_variables(dashboard), {"cluster": "a", "job": widest}))
        timings = []
        for panel in dashboard["panels"]:
            for target in panel["targets"]:
                began = time.perf_counter()
                run(prometheus, target, values, seconds, max(15, seconds // 720), end)
                timings.append((time.perf_counter() - began, panel["title"]))
        row(
            f"{name} dashboard",
            *(f"{seconds:.2f} s ({title})" for seconds, title in sorted(timings, reverse=True)[:3]),
        )
