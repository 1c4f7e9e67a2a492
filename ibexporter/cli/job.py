"""`ibexporter job [ID]`"""

import os
import sys
from argparse import Namespace
from itertools import islice

from ibexporter.cli import asking
from ibexporter.errors import NotFound
from ibexporter.kernel.files import as_text
from ibexporter.model.verdicts import Verdict
from ibexporter.report import job_report
from ibexporter.report.answers import Answer, Question

MOST_SAMPLES = 11
JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")


def main(options: Namespace) -> int:
    job_id = options.job_id or next(filter(None, map(os.environ.get, JOB_VARIABLES)), "")
    question = Question("job", as_text(job_id)[:256])
    answer = asking.ask_daemon(question, options) or _watch(question, options)
    if not answer.job:
        from ibexporter.cli import history, report  # slow to import, and seldom needed

        if not job_id or not history.read_settings(options).url:
            raise NotFound(answer.refusal)
        return report.main(Namespace(**vars(options) | {"job_id": job_id}))
    job_report.show(answer.job, sys.stdout, options.json)
    return job_report.EXIT_STATUS.get(answer.job.job.life.verdict, 0)


def _watch(question: Question, options: Namespace) -> Answer:
    answer = Answer()
    for count, answer in enumerate(islice(asking.own_answers(question, options), MOST_SAMPLES)):
        # Rates need a few samples, even where the verdict is plain at once.
        if not answer.job or (count >= 3 and answer.job.job.state.verdict is not Verdict.IDLE):
            break
        if count == 0 and sys.stderr.isatty():
            print("No daemon is running, so this watches the job for a few seconds.", file=sys.stderr)
    return answer
