"""Kubernetes: each pod is a job, named by its UID."""

import re

from ibexporter.kernel.files import as_text, list_directory
from ibexporter.model.workload import Hints
from ibexporter.schedulers.base import Place, Scheduler

# A static pod's UID is a hash with no dashes.
_UID = r"(?P<id>[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})"


def _names(uid: str, place: Place) -> Hints:
    """The kubelet names each pod's log directory `<namespace>_<pod>_<uid>`."""
    for entry in list_directory(place.pod_logs):
        if entry.endswith(f"_{uid}"):
            namespace, _, name = as_text(entry).removesuffix(f"_{uid}").partition("_")
            return Hints(name=name, account=namespace)
    return Hints()


KUBERNETES = Scheduler(
    "kubernetes",
    job=re.compile(rf"kubepods(?:[-/]burstable|[-/]besteffort)?[-/]pod{_UID}(?:\.slice(?::[^/]*)?)?$"),
    home=re.compile(r"[-/]kubepods(?:\.slice)?$"),
    hosts_others=True,
    tidy_id=lambda uid: uid.replace("_", "-"),
    trusted_hints=_names,
)
