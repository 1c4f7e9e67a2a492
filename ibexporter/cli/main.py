"""Parses the command line. Each command's code is imported only when it runs, to keep start-up quick."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ibexporter import __version__
from ibexporter.errors import UsageError
from ibexporter.printable import printable

PORT = 10415
DEFAULT_SOCKET = "/run/ibexporter/ibexporter.sock"
USAGE_ERROR = 2

COLLECTORS = {
    "hardware": "drivers' own counters (hw_counters)",
    "netlink": "RDMA netlink: queue pairs, and hw_counters in one request",
    "ethtool": "RoCE counters per priority",
    "mad": "InfiniBand counters per lane, where /dev/infiniband/umad* can be opened",
    "jobs": "scheduler jobs",
    "tcp": "jobs' TCP sockets",
}

EXIT_CODES = "Exit status: 0 fine, 1 fallback or mixed, 2 bad usage, 3 unknown, 4 no such job or not yours."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # So that a flag given before the command is not undone by the command's own default.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _add_sources(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config.file", dest="config_file", metavar="FILE", help="optional settings, in YAML")
    add("--path.sysfs", dest="sysfs", metavar="DIR", help="sysfs, or a captured copy (default: /sys)")
    add("--path.procfs", dest="procfs", metavar="DIR", help="procfs, or a captured copy (default: /proc)")
    add("--log.level", dest="log_level", choices=("debug", "info", "warn", "error"), help="(default: info)")


def _add_socket(parser: argparse.ArgumentParser) -> None:
    help_text = f"the daemon's socket for the other commands (default: {DEFAULT_SOCKET})"
    parser.add_argument("--path.socket", dest="socket", metavar="FILE", help=help_text)


def _add_serving(parser: argparse.ArgumentParser, default_address: str) -> None:
    add = parser.add_argument
    add(
        "--web.listen-address",
        dest="addresses",
        action="append",
        metavar="ADDR",
        help=f"(default: {default_address})",
    )
    add(
        "--web.config.file",
        dest="web_config_file",
        metavar="FILE",
        help="TLS and basic auth, as for node_exporter",
    )
    _add_socket(parser)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ibexporter",
        usage="ibexporter [COMMAND] [options]",
        description="InfiniBand and RoCE metrics per port and per job, with TCP fallback detection. "
        "With no command, runs the daemon.",
    )
    parser.set_defaults(
        command="serve", config_file="", sysfs="/sys", procfs="/proc", log_level="info", socket=None, inspector="",
        addresses=[], web_config_file="", json=False, job_id="", once=False, fail_on_fallback=False, output="",
        **dict.fromkeys(COLLECTORS, True),
    )  # fmt: skip
    parser.add_argument("--version", action="version", version=f"ibexporter {__version__}")
    _add_serving(parser, f":{PORT}")
    _add_sources(parser)
    parser.add_argument(
        "--path.inspector",
        dest="inspector",
        metavar="FILE",
        help="read processes through the inspector's socket",
    )
    for name, help_text in COLLECTORS.items():
        parser.add_argument(
            f"--collector.{name}", dest=name, action=argparse.BooleanOptionalAction, help=help_text
        )

    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", prog="ibexporter", parser_class=_Parser
    )

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        added: argparse.ArgumentParser = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog
        )
        added.set_defaults(command=name)
        _add_sources(added)
        return added

    job = command("job", "is a job on RDMA, why not, and what to change", EXIT_CODES)
    job.add_argument(
        "job_id", nargs="?", metavar="ID", help="(default: the job this shell is in, or your only one)"
    )
    run = command("run", "run a command and give the same report for it", "Exit status: the command's own.")
    run.add_argument(
        "--fail-on-fallback", action="store_true", help="exit with 1 if the command succeeded, but on TCP"
    )
    run.add_argument("--output", metavar="FILE", help="append the report to a file, not to standard error")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    top = command("top", "live ports and jobs")
    top.add_argument("--once", action="store_true", help="print one frame, as when piped")
    doctor = command(
        "doctor", "is this node, container and environment ready for RDMA", "Exit status: 0 ready, 1 not."
    )
    for reporting in (job, run, top, doctor):
        reporting.add_argument("--json", action="store_true", help="report in JSON")
    for asking in (job, top, doctor):
        _add_socket(asking)
    _add_serving(command("demo", "run the daemon on a simulated GPU node"), f"127.0.0.1:{PORT}")
    inspector = command("inspector", "the daemon's privileged helper, which systemd starts")
    inspector.add_argument(
        "--path.inspector", dest="inspector", metavar="FILE", help="the socket to listen on"
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options = build_parser().parse_args(arguments)
        status: int = importlib.import_module(f"ibexporter.cli.{options.command}").main(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
        return USAGE_ERROR
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status
