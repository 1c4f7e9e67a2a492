"""`ibexporter replay FILE`: runs a recording through the analysis, and prints or serves the result."""

import sys
from argparse import Namespace

from ibexporter import listeners
from ibexporter.cli.setup import load_config, start_logging, start_quiet_logging
from ibexporter.errors import UsageError
from ibexporter.recording.file_format import RecordingReader
from ibexporter.recording.playback import Playback
from ibexporter.views.node import job_report


def main(options: Namespace) -> int:
    if options.addresses:
        start_logging(options.log_level)
    else:
        start_quiet_logging(options)
    try:
        with open(options.file, "rb") as file:
            playback = Playback(RecordingReader(file, options.file))
    except OSError as error:
        raise UsageError(f"cannot read {options.file}: {error.strerror}") from None
    for number, report in enumerate(playback.reports.values()):
        if number and not options.json:
            print()
        job_report.show(report, sys.stdout, options.json)
    if not playback.reports:
        print("The recording has no jobs. --web.listen-address shows its ports.", file=sys.stderr)
    if options.addresses:
        sys.stdout.flush()
        _serve(playback, options)
    return 0


def _serve(playback: Playback, options: Namespace) -> None:
    from ibexporter.serve import daemon  # This is slow to import, and seldom needed.
    from ibexporter.serve.security import Security

    config = load_config(options)
    security = Security(options.web_config_file) if options.web_config_file else None
    tcp = [listeners.listen_tcp(address) for address in options.addresses]
    unix = listeners.listen_unix(options.socket) if options.socket else None
    server = daemon.Daemon(playback, config, security, tcp, unix)
    server.recall(playback.recent)
    daemon.run([server], lambda: load_config(options))
