"""`ibexporter job [ID]`: prints one job's report, from the daemon, from its own samples or from Prometheus."""

import os
import sys
from argparse import Namespace
from itertools import islice

from msgspec.structs import replace

from ibexporter.cli import asking
from ibexporter.diagnoses import causes
from ibexporter.diagnoses.facts import JobFacts
from ibexporter.errors import NotFound
from ibexporter.kernel import stack_files
from ibexporter.kernel.files import as_text
from ibexporter.model.verdicts import Verdict
from ibexporter.schedulers import flux
from ibexporter.views.node import job_report
from ibexporter.views.node.answers import Answer, JobReport, Question

# With no daemon, a job is watched for ten seconds at most, which trades the user's wait against a slow start.
MOST_SAMPLES = 11
# Rates need a few samples, even where the verdict is plain at once.
LEAST_SAMPLES = 4
JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID")


def main(options: Namespace) -> int:
    job_id = flux.plain_id(options.job_id or _own_job())
    question = Question("job", as_text(job_id)[:256])
    answer = asking.ask_daemon(question, options) or _watch(question, options)
    if not answer.job:
        from ibexporter.cli import history, report  # These are slow to import, and seldom needed.

        if not job_id or not history.read_settings(options).url:
            raise NotFound(answer.refusal)
        return report.main(Namespace(**vars(options) | {"job_id": job_id}))
    job_report.show(with_own_files(answer.job), sys.stdout, options.json)
    return job_report.EXIT_STATUS.get(answer.job.job.life.verdict, 0)


def _own_job() -> str:
    job_id = next(filter(None, map(os.environ.get, JOB_VARIABLES)), "")
    index = os.environ.get("LSB_JOBINDEX", "0")
    return f"{job_id}[{index}]" if index != "0" and job_id == os.environ.get("LSB_JOBID") else job_id


def with_own_files(report: JobReport) -> JobReport:
    """Explains a fallback again, with the files that the daemon could not read and the job's user can."""
    job, setup = report.job, report.job.incomplete_setup
    if not setup or setup.runtime.in_container or job.life.verdict is not Verdict.TCP_FALLBACK:
        return report
    if job.state.uid != os.getuid():
        return report
    own = stack_files.as_caller()
    files = (stack_files.read(file, own) if file.settings is None else file for file in setup.runtime.files)
    runtime = replace(setup.runtime, files=tuple(filter(None, files)))
    found = causes.explain(
        JobFacts(setup.stacks, runtime, setup.ports, setup.holds_device, setup.has_own_network)
    )
    return replace(report, job=replace(job, life=replace(job.life, causes=found)))


def _watch(question: Question, options: Namespace) -> Answer:
    answer = Answer()
    for count, answer in enumerate(islice(asking.own_answers(question, options), MOST_SAMPLES), start=1):
        if not answer.job or (count >= LEAST_SAMPLES and answer.job.job.state.verdict is not Verdict.IDLE):
            break
        if count == 1 and sys.stderr.isatty():
            print("No daemon is running, so this watches the job for a few seconds.", file=sys.stderr)
    return answer
