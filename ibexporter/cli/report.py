"""`ibexporter report ID`: reads one job on all its nodes from Prometheus, and prints it."""

import sys
from argparse import Namespace
from pathlib import Path

from ibexporter.cli import history
from ibexporter.errors import UsageError
from ibexporter.kernel.files import as_text
from ibexporter.views.job import html_report
from ibexporter.views.job.text_report import show_whole_job
from ibexporter.views.node.job_report import EXIT_STATUS


def main(options: Namespace) -> int:
    settings = history.read_settings(options)
    job_id = as_text(options.job_id).strip()
    if not 0 < len(job_id) <= 256:
        raise UsageError("report needs a job's ID, of at most 256 characters")
    since = options.since or history.DEFAULT_SINCE
    whole_job = history.look_up(history.connect(settings), job_id, settings.cluster, since, options.at)
    if options.html:
        try:
            Path(options.html).write_text(html_report.render(whole_job), "utf-8")
        except OSError as error:
            raise UsageError(f"--html: {options.html}: {error.strerror}") from None
    show_whole_job(whole_job, sys.stdout, options.json)
    return EXIT_STATUS.get(whole_job.verdict, 0)
