"""Parses the command line. Each command's code is imported only when it runs, to keep start-up quick."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ibexporter import __version__
from ibexporter.errors import NotFound, UsageError
from ibexporter.printable import printable

PORT = 10415
DEFAULT_SOCKET = "/run/ibexporter/ibexporter.sock"
USAGE_ERROR = 2
NO_SUCH_JOB = 4
# A minute holds a verdict and a few readings of the slow counters, and makes a file that is small enough to attach.
RECORD_SECONDS = 60

COLLECTORS = {
    "hardware": "drivers' own counters (hw_counters)",
    "netlink": "RDMA netlink: queue pairs, and hw_counters in one request",
    "ethtool": "RoCE counters per priority, and Ethernet errors",
    "mad": "InfiniBand counters per lane, and what the port says of itself",
    "jobs": "scheduler jobs",
    "tcp": "jobs' TCP sockets",
}

EXIT_CODES = "Exit status: 0 fine, 1 fallback or mixed, 2 bad usage, 3 unknown, 4 no such job or not yours."

# A flag may stand before or after its command, so only the outermost parser has defaults.
DEFAULTS: dict[str, object] = {
    "command": "serve",
    "sysfs": "/sys",
    "procfs": "/proc",
    "log_level": "info",
    "socket": None,
    "addresses": [],
    "nodes": 1,
    "seconds": RECORD_SECONDS,
    "sort": "fabric",
    "limit": None,
    **dict.fromkeys(COLLECTORS, True),
    **dict.fromkeys(("check", "json", "csv", "once", "fail_on_fallback", "keep_names"), False),
    **dict.fromkeys(("config_file", "web_config_file", "inspector", "umad", "demo", "output", "html"), ""),
    **dict.fromkeys(
        ("prometheus_url", "cluster", "job_id", "since", "until", "at", "group", "node", "array"), ""
    ),
}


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


def _add_prometheus(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prometheus.url",
        dest="prometheus_url",
        metavar="URL",
        help="(default: IBEXPORTER_PROMETHEUS_URL, or the file's)",
    )
    add("--cluster", metavar="NAME", help="where Prometheus has several")


def _add_report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job_id", metavar="ID", help="such as 123, or 120_7 for an array's task")
    add("--html", metavar="FILE", help="also write one page with plots, to attach to a ticket")
    add("--at", metavar="TIME", help="for an ID that was reused: a time at which the job ran")
    add("--since", metavar="TIME", help="how far back to look for it (default: 30d)")


def _add_jobs_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--since", metavar="TIME", help="such as 90m, 2d, 09:30 or '2027-01-31 09:30' (default: 1d)")
    add("--until", metavar="TIME", help="(default: now)")
    add("--sort", choices=("fabric", "tcp"), help="by RDMA bytes, or by time on TCP (default: fabric)")
    add("--group-by", dest="group", choices=("user", "account", "partition", "cause"), help="add the jobs up")
    add("--node", metavar="NAME", help="only what they did on this node")
    add("--array", metavar="ID", help="only the tasks of this array")
    add("--limit", type=int, metavar="N", help="rows; 0 for all (default: 20 in a table, else all)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="report in JSON")
    form.add_argument("--csv", action="store_true", help="report in CSV")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ibexporter",
        usage="ibexporter [COMMAND] [options]",
        description="InfiniBand and RoCE metrics per port and per job, with TCP fallback detection. "
        "With no command, runs the daemon.",
    )
    parser.set_defaults(**DEFAULTS)
    parser.add_argument("--version", action="version", version=f"ibexporter {__version__}")
    _add_serving(parser, f":{PORT}")
    _add_sources(parser)
    parser.add_argument(
        "--path.inspector",
        dest="inspector",
        metavar="FILE",
        help="read processes through the inspector's socket",
    )
    parser.add_argument(
        "--path.umad",
        dest="umad",
        metavar="FILE",
        help="read InfiniBand lanes through the umad helper's socket",
    )
    parser.add_argument(
        "--config.check", dest="check", action="store_true", help="check the files named, and exit"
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
    report = command("report", "a job's whole life on all its nodes, from Prometheus", EXIT_CODES)
    _add_report_options(report)
    jobs = command("jobs", "the cluster's jobs in a period, ranked, from Prometheus")
    _add_jobs_options(jobs)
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
    epilog = command("epilog", "for Slurm's Epilog: add the report of a job that fell back to its output")
    epilog.add_argument("job_id", nargs="?", metavar="ID", help="(default: SLURM_JOB_ID)")
    record = command("record", "save what is read on this node, to attach to a bug report")
    record.add_argument("file", metavar="FILE", help="a new file, which only you can read")
    record.add_argument("--seconds", type=int, metavar="N", help=f"(default: {RECORD_SECONDS})")
    record.add_argument("--keep-names", action="store_true", help="do not replace names, paths and addresses")
    replay = command("replay", "run a recording through the analysis, and report on each of its jobs")
    replay.add_argument("file", metavar="FILE", help="made by `ibexporter record`")
    _add_serving(replay, "none, so that nothing is served")
    for looking_back in (job, report, jobs, epilog):
        _add_prometheus(looking_back)
    for reporting in (job, report, run, top, doctor, replay):
        reporting.add_argument("--json", action="store_true", help="report in JSON")
    for asking in (job, top, doctor, epilog):
        _add_socket(asking)
    demo = command("demo", "run the daemon on simulated GPU nodes")
    _add_serving(demo, f"127.0.0.1:{PORT}, and the next ports for further nodes")
    demo.add_argument(
        "--nodes", type=int, metavar="N", help="4 or more show every kind of finding (default: 1)"
    )
    demo.add_argument(
        "--path.demo", dest="demo", metavar="DIR", help="for its sockets and its prometheus.yml"
    )
    for name, reads in (("inspector", "jobs' processes"), ("umad", "InfiniBand lanes")):
        helper = command(name, f"the daemon's privileged helper for {reads}, which systemd starts")
        helper.add_argument(f"--path.{name}", dest=name, metavar="FILE", help="the socket to listen on")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in ("stdin", "stdout", "stderr"):
        if getattr(sys, stream) is None:  # The stream was closed when Python started.
            setattr(sys, stream, open(os.devnull, "r+"))  # noqa: SIM115
    try:
        options = build_parser().parse_args(arguments)
        status: int = importlib.import_module(f"ibexporter.cli.{options.command}").main(options)
        sys.stdout.flush()
    except UsageError as error:
        print(f"ibexporter: {printable(str(error))}", file=sys.stderr)
        return NO_SUCH_JOB if isinstance(error, NotFound) else USAGE_ERROR
    except KeyboardInterrupt:
        return 130  # A shell reports SIGINT so.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # A shell reports SIGPIPE so.
    return status
