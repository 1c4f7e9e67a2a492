"""Takes the pods found in the cgroup tree, and groups them into jobs by what the API server says of them.

A thread watches this node's own pods on the server. What it has learnt stays while the server is away.
"""

import logging
import math
import os
import random
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import urlencode

import msgspec

from ibexporter import config
from ibexporter.model.readings import SourceStatus
from ibexporter.schedulers import kubernetes
from ibexporter.schedulers.base import Job
from ibexporter.schedulers.kubernetes import Member, Metadata, Pod

log = logging.getLogger(__name__)

# The server is asked to end each watch after this time, so that a dead connection shows as a timeout.
WATCH_SECONDS = 300
# A longer wait would suit a busy server, and a shorter one would report a dead server sooner.
CONNECT_SECONDS = 10
# The pause doubles with each failure, so that the nodes do not swamp a server that is in trouble.
FIRST_RETRY_SECONDS = 1
LONGEST_RETRY_SECONDS = 60
# The first search waits this long for the list of pods, so that they usually have their names at once.
FIRST_LIST_SECONDS = 1
# A watch that lasts this long works. Load balancers cut idle connections, but after 30 seconds or more.
STEADY_SECONDS = 10
# One watch may end early because the server restarts. This many in a row is a failure.
FAILED_WATCHES = 2
# A pod that the API has not told of in this time goes by its UID.
NAME_WAIT_SECONDS = 5
# This limit bounds the memory that a faulty server's reply can take.
LARGEST_REPLY_BYTES = 64 << 20
NO_ACCESS = "no API server is named, so each pod is a job; install the chart, or set kubernetes.url"
NO_ANSWER = "the API server has not answered yet"


class _PodList(msgspec.Struct):
    metadata: Metadata
    items: list[Pod]


class _Event(msgspec.Struct):
    type: str
    object: Pod


def _in_cluster_url() -> str:
    """Returns the API server that Kubernetes names in each pod's environment, or "" outside a pod."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST", "")
    if not host:
        return ""
    if ":" in host:
        host = f"[{host}]"
    return f"https://{host}:{os.environ.get('KUBERNETES_SERVICE_PORT') or 443}"


class PodWatch:
    def __init__(self, settings: config.Kubernetes) -> None:
        self.settings = settings
        self._url = settings.url.rstrip("/") or _in_cluster_url()
        self._node = settings.node or os.environ.get("NODE_NAME") or socket.gethostname().lower()
        self._listed: dict[str, Member] = {}
        # A deleted pod stays here until its processes have gone.
        self._running: dict[str, Member] = {}
        self._unknown_since: dict[str, float] = {}
        self._stopping, self._tried = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._error = "" if self._url else NO_ACCESS
        self._errors = 0
        self._watch_opened_at = math.inf
        self._early_ends = 0  # This counts the watches in a row that ended early.

    def group(self, pods: Sequence[Job], now: float) -> list[Job]:
        """Nothing is asked of the API until the node has a pod."""
        if pods and self._url and not self._thread:
            thread = threading.Thread(target=self._run, name="pods", daemon=True)
            thread.start()  # If this fails, the next call tries again.
            self._thread = thread
            self._tried.wait(FIRST_LIST_SECONDS)
        listed, running = self._listed, self._running
        self._running = {
            pod.name: known for pod in pods if (known := listed.get(pod.name) or running.get(pod.name))
        }
        self._unknown_since = {
            p.name: self._unknown_since.get(p.name, now) for p in pods if p.name not in self._running
        }
        waiting = {
            uid
            for uid, since in self._unknown_since.items()
            if now - since < NAME_WAIT_SECONDS and not self._failure
        }
        return kubernetes.into_workloads((pod for pod in pods if pod.name not in waiting), self._running)

    @property
    def is_waiting(self) -> bool:
        """Whether the API server has yet to name some pod."""
        return bool(self._unknown_since) and not self._failure

    def statuses(self, has_shown_pods: bool) -> list[SourceStatus]:
        error = self._failure or ("" if self._tried.is_set() else NO_ANSWER)
        status = SourceStatus("kubernetes", success=not error, errors=self._errors, error=error)
        return [status] if self._thread or has_shown_pods else []

    def succeeded_by(self, settings: config.Kubernetes) -> "PodWatch":
        """Ends this watch, and returns one with the new settings that knows the running pods."""
        self.close()
        successor = PodWatch(settings)
        successor._running = self._running
        return successor

    def close(self) -> None:
        self._stopping.set()

    @property
    def _is_steady(self) -> bool:
        return time.monotonic() - self._watch_opened_at >= STEADY_SECONDS

    @property
    def _failure(self) -> str:
        return "" if self._is_steady else self._error

    def _run(self) -> None:
        pause: float = FIRST_RETRY_SECONDS
        while not self._stopping.is_set():
            try:
                self._watch(self._list())
            except Exception as error:  # Whatever it is, jobs keep their names and this tries again.
                reason = f"cannot watch the pods of node {self._node} at {self._url}: {error}"
                if reason != self._error:
                    log.warning("%s", reason)
                self._error, self._errors = reason, self._errors + 1
            self._tried.set()
            pause = min(2 * pause, LONGEST_RETRY_SECONDS) if self._error else FIRST_RETRY_SECONDS
            # Thousands of nodes lose the server together, and must not come back together.
            self._stopping.wait(pause * random.uniform(0.5, 1))

    def _list(self) -> str:
        """Returns the version to watch from."""
        with self._get(resourceVersion="0") as reply:  # Version 0 is answered from the server's cache.
            pods = msgspec.json.decode(reply.read(LARGEST_REPLY_BYTES), type=_PodList)
        self._listed = {member.uid: member for member in map(kubernetes.member, pods.items)}
        if self._early_ends < FAILED_WATCHES:  # A list does not show that a failed watch works again.
            self._error = ""
        self._tried.set()
        return pods.metadata.resource_version

    def _watch(self, version: str) -> None:
        """Follows changes until the watch is cut off. Raises if watches keep ending early."""
        problem: Exception = ConnectionError("the server ends each watch at once")
        try:
            self._follow(version)
        except Exception as error:  # A reset after hours is only a reason to reconnect.
            problem = error
        if self._is_steady:
            self._error, self._early_ends = "", 0
        else:
            self._early_ends += 1
        self._watch_opened_at = math.inf
        if self._early_ends >= FAILED_WATCHES:
            raise problem

    def _follow(self, version: str) -> None:
        for event in self._events(version):
            member = kubernetes.member(event.object)
            if event.type in ("ADDED", "MODIFIED"):
                self._listed = self._listed | {member.uid: member}
            elif event.type == "DELETED":
                self._listed = {uid: other for uid, other in self._listed.items() if uid != member.uid}

    def _events(self, version: str) -> Iterator[_Event]:
        while not self._stopping.is_set():
            began, options = time.monotonic(), {"watch": "1", "allowWatchBookmarks": "true"}
            with self._get(resourceVersion=version, timeoutSeconds=str(WATCH_SECONDS), **options) as reply:
                self._watch_opened_at = min(self._watch_opened_at, time.monotonic())
                while (line := reply.readline(LARGEST_REPLY_BYTES)) and not self._stopping.is_set():
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":
                        return
                    version = event.object.metadata.resource_version
                    yield event
            if time.monotonic() - began < WATCH_SECONDS / 2:  # It was cut off, so the next try must wait.
                return

    def _get(self, **parameters: str) -> IO[bytes]:
        import urllib.request

        from ibexporter import tls

        query = urlencode({"fieldSelector": f"spec.nodeName={self._node}", **parameters})
        request = urllib.request.Request(f"{self._url}/api/v1/pods?{query}")
        # The kubelet replaces the token every hour or so.
        request.add_unredirected_header(
            "Authorization", f"Bearer {Path(self.settings.token_file).read_text().strip()}"
        )
        secure = urllib.request.HTTPSHandler(context=tls.client_context(self.settings.ca_file))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), secure)
        timeout = CONNECT_SECONDS + WATCH_SECONDS if "watch" in parameters else CONNECT_SECONDS
        reply: IO[bytes] = opener.open(request, timeout=timeout)
        return reply
