"""Simulated nodes on virtual clocks, scraped by real Prometheus with the project's rules."""

import time
from http.server import BaseHTTPRequestHandler

from ibexporter.metrics.exposition import TEXT, Encoder
from tests.support.monitoring import Prometheus, serve
from tests.support.simulation import Node
from tests.support.waiting import wait_for


class Fleet:
    """Each node is scraped twice, as by two replicas."""

    def __init__(self, processes, directory, clusters):
        began = time.time()
        self.nodes = {name: Node(seed, now=began) for seed, name in enumerate(clusters)}
        bodies = self._bodies = dict.fromkeys(clusters, b"")

        class Metrics(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(200)
                self.send_header("Content-Type", TEXT.content_type)
                self.end_headers()
                self.wfile.write(bodies[self.path[1:]])

            def log_message(self, *_):
                pass

        address = f"127.0.0.1:{serve(processes, Metrics)}"
        labels = [
            {
                "cluster": cluster,
                "instance": f"{name}:10415",
                "replica": replica,
                "__metrics_path__": f"/{name}",
            }
            for name, cluster in clusters.items()
            for replica in "12"
        ]
        targets = [{"targets": [address], "labels": each} for each in labels]
        scraping = [{"job_name": "ibexporter", "scrape_timeout": "1s", "static_configs": targets}]
        self.prometheus = Prometheus(processes, directory, scraping, interval="1s")

    def run(self, seconds):
        for node in self.nodes.values():
            node.run(seconds)

    def show(self):
        """Prometheus sees the nodes only as they are at these moments."""
        for name, node in self.nodes.items():
            self._bodies[name] = Encoder(TEXT, ("user", "account", "name")).encode(node.snapshot, False)
        newest = min(node.now for node in self.nodes.values()) - 0.5
        scraped = f"count(ibexporter_sample_timestamp_seconds > {newest})"
        wait_for(lambda: self.prometheus.value(scraped) == 2 * len(self.nodes))
        self.prometheus.wait_for_rules()
