"""Fills in the dashboards' queries as Grafana would, and runs them."""

import json
import re
import time

import yaml

from tests.support.building import PROJECT
from tests.support.daemon import Daemon


def dashboards():
    return {
        path.stem: json.loads(path.read_text())
        for path in sorted((PROJECT / "grafana/dashboards").glob("*.json"))
    }


def demo_cluster(processes, directory, nodes, cluster="demo", labels=()):
    """Starts it, and returns how to scrape it."""
    directory.mkdir()
    (directory / "config.yml").write_text(yaml.safe_dump({"jobs": {"labels": list(labels)}}))
    Daemon(
        processes,
        "demo",
        "--nodes",
        str(nodes),
        "--path.demo",
        directory,
        "--config.file",
        directory / "config.yml",
    )
    (scraping,) = yaml.safe_load((directory / "prometheus.yml").read_text())["scrape_configs"]
    for node in scraping["static_configs"]:
        node["labels"]["cluster"] = cluster
    return scraping | {"job_name": f"ibexporter-{cluster}"}


def fill(query, values):
    filled = re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], query)
    assert "${" not in filled
    return filled


def choices(prometheus, variable, values):
    if variable["type"] == "textbox":
        return prometheus.api(
            "label/job_id/values", **{"match[]": fill('ib_job_info{cluster="$cluster"}', values)}
        )
    selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", fill(variable["query"], values)).groups()
    return prometheus.api(f"label/{label}/values", **{"match[]": selector})


def selections(prometheus, variables, values):
    """Each way to set a dashboard's variables. Those that allow several values are set to All."""
    if not variables:
        yield values
        return
    variable, *rest = variables
    found = (
        [values[variable["name"]]] if variable["name"] in values else choices(prometheus, variable, values)
    )
    if variable.get("multi") and found:
        found = ["(" + "|".join(re.escape(value).replace("\\", "\\\\") for value in found) + ")"]
    for value in found:
        yield from selections(prometheus, rest, values | {variable["name"]: value})


def query_variables(dashboard):
    return [variable for variable in dashboard["templating"]["list"] if variable["type"] != "datasource"]


def run(prometheus, target, values, seconds, step, end=None):
    expression = fill(
        target["expr"], values | {"__range": f"{seconds}s", "__rate_interval": f"{max(60, step + 15)}s"}
    )
    end = end or time.time()
    if target.get("instant"):
        return prometheus.api("query", query=expression, time=end)["result"]
    return prometheus.api("query_range", query=expression, start=end - seconds, end=end, step=step)["result"]
