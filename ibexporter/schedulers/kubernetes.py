"""Takes pods' cgroups and the API's descriptions of them, and returns one job for each workload.

A job is named NAMESPACE/NAME. A pod that the API has not described goes by its UID.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from ibexporter.model.workload import Hints, Pods
from ibexporter.schedulers.base import Job, Place, Scheduler

# A static pod's UID is a hash with no dashes.
_UID = r"(?P<id>[0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})"
# The outermost workload comes first, because a JobSet's pods are also those of batch Jobs.
WORKLOAD_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/name",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
    "volcano.sh/job-name",
    "kueue.x-k8s.io/pod-group-name",
)
# A LeaderWorkerSet's replicas start, connect and fail apart, so each is a job.
REPLICA_LABEL = "leaderworkerset.sigs.k8s.io/group-index"
INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"
MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


class _Object(msgspec.Struct, frozen=True, rename="camel"):
    """Only these fields are ever decoded. The rest of a pod can hold secrets."""


class _Owner(_Object, frozen=True):
    kind: str
    name: str
    controller: bool = False


class Metadata(_Object, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: list[_Owner] = []


class _Port(_Object, frozen=True):
    container_port: int


class _Container(_Object, frozen=True):
    ports: list[_Port] = []


class _Spec(_Object, frozen=True):
    containers: list[_Container] | None = None  # It is null in a watch's bookmarks.


class Pod(_Object, frozen=True):
    metadata: Metadata = Metadata()
    spec: _Spec = _Spec()


class Member(NamedTuple):
    """A member is what is kept of a pod: which job it belongs to, and what it adds to that job."""

    uid: str  # This is the UID in the cgroup's name, which for a static pod is not the API's.
    job_id: str
    pods: Pods


def member(pod: Pod) -> Member:
    metadata = pod.metadata
    owner = next(
        (owner for owner in metadata.owner_references if owner.controller and owner.kind != "Node"), None
    )
    workload = next(filter(None, map(metadata.labels.get, WORKLOAD_LABELS)), "")
    if workload and (replica := metadata.labels.get(REPLICA_LABEL)):
        workload = f"{workload}-{replica}"
    have_siblings = (
        bool(workload)
        or INDEX_ANNOTATION in metadata.annotations
        or bool(owner and owner.kind == "StatefulSet")
    )
    # A Deployment's pods belong to a ReplicaSet, whose name changes with each rollout.
    controller = owner.name.removesuffix(f"-{metadata.labels.get('pod-template-hash')}") if owner else ""
    ports = frozenset(port.container_port for each in pod.spec.containers or () for port in each.ports)
    return Member(
        metadata.annotations.get(MIRROR_ANNOTATION) or metadata.uid,
        f"{metadata.namespace}/{workload or controller or metadata.name}",
        Pods((metadata.name,), have_siblings, ports),
    )


def into_workloads(pods: Iterable[Job], members: Mapping[str, Member]) -> list[Job]:
    jobs: dict[str, Job] = {}
    for pod in pods:
        if not (known := members.get(pod.name)):
            jobs[pod.name] = Job(KUBERNETES, pod.name, pod.run, pod.cgroups, pods=Pods())
            continue
        earlier = jobs.get(known.job_id) or Job(KUBERNETES, known.job_id, 0)
        before, own = earlier.pods or Pods(), known.pods
        together = Pods(
            tuple(sorted(before.names + own.names)),
            before.have_siblings or own.have_siblings,
            before.service_ports | own.service_ports,
        )
        # Each pod that comes is a new step, so the job is looked at as closely as a new one.
        jobs[known.job_id] = Job(
            KUBERNETES,
            known.job_id,
            0,
            earlier.cgroups + pod.cgroups,
            steps=earlier.steps | {pod.name},
            pods=together,
        )
    return list(jobs.values())


def _names(job_id: str, place: Place) -> Hints:
    namespace, name = job_id.split("/", 1) if "/" in job_id else place.pod_name(job_id)
    return Hints(name=name, account=namespace)


KUBERNETES = Scheduler(
    "kubernetes",
    job=re.compile(rf"kubepods(?:[-/]burstable|[-/]besteffort)?[-/]pod{_UID}(?:\.slice(?::[^/]*)?)?$"),
    home=re.compile(r"[-/]kubepods(?:\.slice)?$"),
    hosts_others=True,
    tidy_id=lambda uid: uid.replace("_", "-"),
    trusted_hints=_names,
)
