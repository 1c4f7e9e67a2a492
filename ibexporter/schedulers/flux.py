"""Recognises Flux's jobs by their systemd units, and takes the node count from their environment."""

import re

from ibexporter.model.workload import Hints, count
from ibexporter.schedulers.base import Scheduler

# The units belong to the `flux` user's own systemd, so that one user's cgroups are trusted.
SERVICE_USER = "flux"


def plain_id(job_id: str) -> str:
    """Users see `ƒ`, where units have `f`."""
    return re.sub("^ƒ", "f", job_id)


FLUX = Scheduler(
    "flux",
    job=re.compile(r"/(?:imp-)?shell-\d+-(?P<id>[fƒ][1-9A-HJ-NP-Za-km-z]+)\.service$"),
    supervisors=("flux-shell", "flux-imp"),
    service_user=SERVICE_USER,
    tidy_id=plain_id,
    hints=lambda environment: Hints(nodes=count(environment.get("FLUX_JOB_NNODES", ""))),
)
