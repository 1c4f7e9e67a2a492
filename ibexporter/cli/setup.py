"""Turns the options that commands share into what the sampler needs."""

import logging
import os
from argparse import Namespace
from collections.abc import Collection

from ibexporter.cli.main import COLLECTORS
from ibexporter.config import Config
from ibexporter.errors import UsageError
from ibexporter.kernel.mounts import Root
from ibexporter.printable import printable
from ibexporter.sampler.node import Setup


class _Formatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def start_logging(level: str) -> None:
    handler = logging.StreamHandler()
    # The journal adds its own time.
    time = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    handler.setFormatter(_Formatter(f"{time}%(levelname)s %(message)s"))
    logging.basicConfig(level=level.upper(), handlers=[handler])


def start_quiet_logging(options: Namespace) -> None:
    """For commands that print a report, which the daemon's log lines would clutter."""
    start_logging("debug" if options.log_level == "debug" else "error")


def load_config(options: Namespace) -> Config:
    if not options.config_file:
        return Config()
    from ibexporter import yaml_file

    return yaml_file.load(options.config_file, Config)


def build_setup(options: Namespace, without: Collection[str] = ()) -> Setup:
    config = load_config(options)
    for name, path in (("--path.sysfs", options.sysfs), ("--path.procfs", options.procfs)):
        if not os.path.isdir(path):
            raise UsageError(f"{name}: {path} is not a directory")
    # A prolog may make it later, but not in a place that does not exist.
    if config.exempt.directory and not os.path.isdir(os.path.dirname(config.exempt.directory.rstrip("/"))):
        raise UsageError(
            f"exempt.directory: {config.exempt.directory} is not an absolute path in an existing directory"
        )
    collectors = frozenset(name for name in COLLECTORS if getattr(options, name) and name not in without)
    return Setup(
        Root(options.sysfs),
        Root(options.procfs),
        collectors,
        config,
        options.inspector,
        options.umad,
    )
