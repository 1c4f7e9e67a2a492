"""`ibexporter doctor`"""

import os
import sys
import time
from argparse import Namespace

from ibexporter.cli import asking, checks
from ibexporter.cli.setup import build_setup, start_quiet_logging
from ibexporter.diagnoses import node_checks
from ibexporter.pipeline import Pipeline
from ibexporter.sampler.node import NodeSampler
from ibexporter.views.node.answers import Question
from ibexporter.views.terminal import Terminal, labelled, text

STYLES = {"ok": "green", "warn": "yellow", "fail": "bold red"}
LABEL_WIDTH = 16


def main(options: Namespace) -> int:
    start_quiet_logging(options)
    # What counts is what this process sees: in a container, that is less than the daemon does.
    setup = build_setup(options, without={"hardware", "mad", "ethtool", "jobs", "tcp"})
    snapshot = Pipeline(NodeSampler(setup), setup.config).sample(time.monotonic())
    answer = asking.ask_daemon(Question("node"), options)
    daemon = answer.node if answer else None
    found = list(node_checks.ports(snapshot, daemon.ports if daemon else ()))
    if setup.sysfs.live and snapshot.devices:
        found += [*checks.device_files(snapshot), *checks.providers(snapshot)]
    found += [
        *checks.environment(snapshot, os.environb),
        *checks.dat_conf(snapshot, os.environ),
        *checks.exporter(daemon),
    ]

    is_ready = all(check.status != "fail" for check in found)
    terminal = Terminal(sys.stdout)
    if options.json:
        terminal.show_json({"ready": is_ready, "checks": found})
    else:
        for check in found:
            label = text(f"{check.status:<5}", STYLES[check.status]).append(check.topic, "not bold default")
            terminal.show(labelled(LABEL_WIDTH, (label, text(f"{check.message} {check.fix}".strip()))))
            terminal.show_commands(check.commands, LABEL_WIDTH + 2)
        terminal.show(
            "",
            text(
                "Ready for RDMA." if is_ready else "Not ready for RDMA.", STYLES["ok" if is_ready else "fail"]
            ),
        )
    return 0 if is_ready else 1
