"""Turns the options of `report`, `jobs` and `epilog` into a Prometheus client, times and a whole job."""

import os
import re
import time
from argparse import Namespace
from datetime import datetime
from datetime import time as time_of_day

from msgspec.structs import replace

from ibexporter import config
from ibexporter.cluster import archive
from ibexporter.cluster.job_history import WholeJob
from ibexporter.cluster.prometheus import TIMEOUT_SECONDS, Client
from ibexporter.cluster.whole_job import read_whole_job
from ibexporter.demo import place
from ibexporter.errors import UsageError
from ibexporter.schedulers import flux

SYSTEM_CONFIG = "/etc/ibexporter/config.yml"
SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
# This covers Prometheus's default retention of 15 days. A longer search is slower where more is kept.
DEFAULT_SINCE = "30d"


def read_settings(options: Namespace) -> config.Prometheus:
    """The flag comes before the environment, that before the file, and that before a running demo."""
    settings = config.Prometheus()
    if path := options.config_file or (SYSTEM_CONFIG if os.access(SYSTEM_CONFIG, os.R_OK) else ""):
        from ibexporter import yaml_file

        settings = yaml_file.load(path, config.Config).prometheus
    url = options.prometheus_url or os.environ.get("IBEXPORTER_PROMETHEUS_URL") or settings.url
    url = url or place.prometheus_url()
    return replace(settings, url=url.strip(), cluster=options.cluster or settings.cluster)


def connect(settings: config.Prometheus, timeout_seconds: float = TIMEOUT_SECONDS) -> Client:
    if not settings.url:
        raise UsageError(
            "no Prometheus is named; give --prometheus.url, IBEXPORTER_PROMETHEUS_URL or prometheus.url"
        )
    return Client(settings, os.environ.get("IBEXPORTER_PROMETHEUS_TOKEN", "").strip(), timeout_seconds)


def parse_time(flag: str, text: str, now: float) -> float:
    """Returns the timestamp for an age such as 90m, a date and time, or a time of today."""
    if ago := re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]+)?) ?([smhdw])", text):
        return max(0, now - float(ago[1]) * SECONDS_PER_UNIT[ago[2]])
    try:
        if re.match(r"[0-9]{1,2}:", text):
            clock = time_of_day.fromisoformat(text if text[2] == ":" else f"0{text}")
            return datetime.combine(datetime.fromtimestamp(now), clock).timestamp()
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, IndexError, OverflowError):
        raise UsageError(f"{flag}: {text!r} is no time; write 90m, 2d, 09:30 or '2027-01-31 09:30'") from None


def look_up(client: Client, job_id: str, cluster: str, since: str = DEFAULT_SINCE, at: str = "") -> WholeJob:
    now = time.time()
    moment = parse_time("--at", at, now) if at else None
    start = min(parse_time("--since", since, now), moment or now, now - 1)
    return read_whole_job(client, *archive.find(client, flux.plain_id(job_id), cluster, start, now, moment))
