"""Real Prometheus and Alertmanager, with the project's own rules and example configurations."""

import json
import socket
import subprocess
import threading
import time
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import yaml

from tests.support.scrape import answers, fetch
from tests.support.waiting import wait_for

EXAMPLES = Path(__file__).parents[2] / "deploy/prometheus"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _start(processes, directory, program, config, *arguments):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    with open(directory / "log", "w") as log:
        command = [
            program,
            f"--config.file={directory}/config.yml",
            f"--web.listen-address={address}",
            *arguments,
        ]
        process = processes.start(command, stdout=log, stderr=subprocess.STDOUT)
    # With TLS or a password, only its log can say so.
    wait_for(
        lambda: answers(f"http://{address}/-/ready") or "Server is ready" in (directory / "log").read_text()
    )
    return address, process


class Prometheus:
    def __init__(
        self, processes, directory, scrape_configs, interval=None, alertmanager=None, rules=None, flags=()
    ):
        config = yaml.safe_load((EXAMPLES / "prometheus.yml").read_text())
        config["rule_files"] = [
            str(EXAMPLES / name) for name in (config["rule_files"] if rules is None else rules)
        ]
        config["scrape_configs"] = scrape_configs
        config["alerting"]["alertmanagers"] = (
            [{"static_configs": [{"targets": [alertmanager]}]}] if alertmanager else []
        )
        if interval:
            config["global"] = {"scrape_interval": interval, "evaluation_interval": interval}
        storage = f"--storage.tsdb.path={directory}/data"
        self.address, self.process = _start(processes, directory, "prometheus", config, storage, *flags)

    def api(self, path, **parameters):
        with fetch(f"http://{self.address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def query(self, expression):
        return [
            (row["metric"], float(row["value"][1])) for row in self.api("query", query=expression)["result"]
        ]

    def value(self, expression):
        return next((value for _, value in self.query(expression)), None)

    def wait_for_rules(self):
        """An evaluation that begins after this call has ended once the next has begun."""
        for _ in range(2):
            seen = time.time()
            wait_for(lambda seen=seen: self.query(f"cluster:ib_rules:time > {seen}"))


def targets(addresses, cluster):
    return {
        "job_name": f"ibexporter-{cluster}",
        "static_configs": [{"targets": addresses, "labels": {"cluster": cluster}}],
    }


class Alertmanager:
    """`notifications` collects what reaches its webhook."""

    def __init__(self, processes, directory):
        notifications = self.notifications = []

        class Webhook(BaseHTTPRequestHandler):
            def do_POST(self):
                notifications.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        config = yaml.safe_load((EXAMPLES / "alertmanager.yml").read_text())
        config["route"] |= {"group_wait": "1s", "group_interval": "2s"}
        config["receivers"][0]["webhook_configs"][0]["url"] = f"http://127.0.0.1:{serve(processes, Webhook)}/"
        arguments = f"--storage.path={directory}/data", "--cluster.listen-address="
        self.address, _ = _start(processes, directory, "prometheus-alertmanager", config, *arguments)


def serve(processes, handler, host="127.0.0.1"):
    server = processes.enter_context(ThreadingHTTPServer((host, 0), handler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    processes.callback(server.shutdown)
    return server.server_port
