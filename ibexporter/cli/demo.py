"""`ibexporter demo`: serves simulated nodes, and writes a configuration with which Prometheus scrapes them."""

import logging
import time
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

import yaml

from ibexporter import listeners
from ibexporter.cli.main import PORT
from ibexporter.cli.setup import load_config, start_logging
from ibexporter.config import Config, Jobs
from ibexporter.demo import place
from ibexporter.demo.stand_in import DemoSampler, node_name
from ibexporter.errors import UsageError
from ibexporter.serve import daemon
from ibexporter.serve.security import Security

log = logging.getLogger(__name__)

# Each node takes about 1 % of a core.
MOST_NODES = 64
# The rule files there are links to deploy/prometheus. A wheel holds their contents, so it needs no checkout.
RULES_DIRECTORY = Path(place.__file__).parent


def main(options: Namespace) -> int:
    if not 1 <= options.nodes <= MOST_NODES:
        raise UsageError(f"--nodes: give a number from 1 to {MOST_NODES}")
    start_logging(options.log_level)
    config = _config(options)
    security = Security(options.web_config_file) if options.web_config_file else None
    directory = Path(options.demo or place.usual())
    place.make(directory)
    daemons, addresses, began = [], {}, time.monotonic()
    for index in range(options.nodes):
        name = node_name(index)
        tcp = [listeners.listen_tcp(address, index) for address in options.addresses or [f"127.0.0.1:{PORT}"]]
        socket_path = options.socket if options.socket and not index else str(directory / f"{name}.sock")
        sampler = DemoSampler(config, began, index, options.nodes)
        daemons.append(
            daemon.Daemon(sampler.pipeline, config, security, tcp, listeners.listen_unix(socket_path))
        )
        daemons[-1].recall(sampler.warm_up())
        addresses[name] = listeners.describe(tcp[0])
    (directory / place.URL_FILE).unlink(missing_ok=True)
    (directory / "prometheus.yml").write_text(yaml.safe_dump(_prometheus_config(addresses)))
    log.info("Prometheus can scrape this demo with --config.file=%s", directory / "prometheus.yml")
    daemon.run(daemons, lambda: _config(options))
    return 0


def _config(options: Namespace) -> Config:
    """Nobody's privacy is at stake, so jobs have their names unless a file says otherwise."""
    return load_config(options) if options.config_file else Config(jobs=Jobs(("user", "account", "name")))


def _prometheus_config(addresses: Mapping[str, str]) -> dict[str, object]:
    nodes = [
        {"targets": [at], "labels": {"cluster": "demo", "instance": name}} for name, at in addresses.items()
    ]
    return {
        "global": {"scrape_interval": "5s", "evaluation_interval": "5s"},
        "rule_files": [str(RULES_DIRECTORY / name) for name in ("recording.yml", "alerts.yml")],
        "scrape_configs": [{"job_name": "ibexporter", "static_configs": nodes}],
    }
