"""Runs nodes' scrapes through the shipped alert rules, with promtool."""

import json
import re
import subprocess
from collections import defaultdict
from functools import cache
from itertools import groupby

import yaml

from tests.support.monitoring import EXAMPLES

ALERTS = EXAMPLES / "alerts.yml"
METRIC_NAME = re.compile(r"[a-zA-Z_:][\w:]*")


def _rules(path):
    return [rule for group in yaml.safe_load(path.read_text())["groups"] for rule in group["rules"]]


@cache
def _needed_recording_rules():
    """Those that an alert reads, directly or not. The others would only take time."""
    recording, needed, readers = _rules(EXAMPLES / "recording.yml"), [], _rules(ALERTS)
    while readers:
        names = {name for rule in readers for name in METRIC_NAME.findall(rule["expr"])}
        readers = [rule for rule in recording if rule["record"] in names and rule not in needed]
        needed += readers
    return [rule for rule in recording if rule in needed]


@cache
def _expressions():
    return " ".join(rule["expr"] for rule in (*_rules(ALERTS), *_needed_recording_rules()))


@cache
def _is_read_by_a_rule(name):
    patterns = re.findall(r'__name__=~"([^"]+)"', _expressions())
    return name in METRIC_NAME.findall(_expressions()) or any(re.fullmatch(each, name) for each in patterns)


class Scrapes:
    """One node's series, with a value for each minute."""

    def __init__(self):
        self.minutes = 0
        self._series = defaultdict(dict)
        self._last = {}

    def add(self, exposition, minutes):
        """In the minutes since the last one, counters are taken to have risen evenly, and the rest to have stood."""
        values = {"up": 1.0}
        for family in f"\n{exposition}".split("\n# HELP ")[1:]:
            if _is_read_by_a_rule(family[: family.index(" ")]):
                for line in family.splitlines()[2:]:
                    series, _, value = line.rpartition(" ")
                    values[series] = float(value)
        for series, before in self._last.items() if minutes > 1 else ():
            rises = series.partition("{")[0].endswith(("_total", "_sample_timestamp_seconds"))
            step = (values.get(series, before) - before) / minutes if rises else 0
            self._series[series].update((self.minutes + n - 1, before + n * step) for n in range(1, minutes))
        self.minutes += minutes
        for series, value in values.items():
            self._series[series][self.minutes - 1] = value
        self._last = values

    def as_input(self, node):
        """Each node is a cluster of its own, so that no other can excuse it."""
        target = f'cluster="{node}",instance="{node}",job="ibexporter"'
        for series, values in self._series.items():
            name, _, labels = series.partition("{")
            yield {"series": f"{name}{{{target},{labels or '}'}", "values": _notation(values)}


def _notation(values):
    """As Prometheus does, it marks a series stale when a scrape no longer has it."""
    words = []
    for value, run in groupby(map(values.get, range(max(values) + 2))):
        length = len(list(run))
        if value is not None:
            words.append(f"{value:f}+0x{length - 1}" if length > 1 else f"{value:f}")
        else:
            words += ["stale" if words else "_", *["_"] * (length - 1)]
    return " ".join(words)


def fired(nodes, directory):
    """For each node, every alert that fired at any time, followed by its device if it names one."""
    scrapes = {name: node.scrapes for name, node in nodes.items()}
    (minutes,) = {each.minutes for each in scrapes.values()}
    recording = {"groups": [{"name": "recording", "rules": _needed_recording_rules()}]}
    (directory / "recording.yml").write_text(json.dumps(recording))
    # promtool shows a query's result only where it is not the expected one, so the query is never empty.
    ever = f'last_over_time(ALERTS{{alertstate="firing"}}[{minutes}m])'
    query = f"group by (cluster, alertname, device) ({ever}) or vector(1)"
    test = {
        "interval": "1m",
        "input_series": [series for node, each in scrapes.items() for series in each.as_input(node)],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minutes - 1}m", "exp_samples": []}],
    }
    plan = {"rule_files": ["recording.yml", str(ALERTS)], "evaluation_interval": "1m", "tests": [test]}
    (directory / "test.yml").write_text(json.dumps(plan))
    result = subprocess.run(
        ["promtool", "test", "rules", "test.yml"], cwd=directory, capture_output=True, text=True
    )
    _, has_result, samples = (result.stdout + result.stderr).partition("got: ")
    assert has_result, result
    found = {node: set() for node in scrapes}
    for sample in re.findall(r"\{(.+?)\}", samples.replace("{}", "")):
        labels = dict(re.findall(r'(\w+)="(.*?)"', sample))
        for node in [labels["cluster"]] if "cluster" in labels else scrapes:
            found[node].add(f"{labels['alertname']} {labels.get('device', '')}".strip())
    return found
