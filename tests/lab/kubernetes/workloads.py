"""Pods whose programs come from their node, since no registry is in reach."""

import json

from tests.support.waiting import wait_for

FROM_NODE = ("/usr", "/lab", "/etc/alternatives", "/etc/openmpi", "/etc/libibverbs.d", "/etc/ld.so.cache")


def pod_spec(command, environment=None, **spec):
    container = {
        "name": "main",
        "image": "localhost/workload:lab",
        "command": command.split(),
        "env": [{"name": name, "value": value} for name, value in (environment or {}).items()],
        # In place of a device plugin, this gives the pod /dev/infiniband.
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": f"v{at}", "mountPath": path} for at, path in enumerate(FROM_NODE)],
    }
    return {
        "containers": [container],
        "volumes": [{"name": f"v{at}", "hostPath": {"path": path}} for at, path in enumerate(FROM_NODE)],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        **spec,
    }


class MpiJob:
    """An indexed Job with one rank on each node. `settings` is like `A=1 B=2`."""

    def __init__(self, site, name, settings, **spec):
        self._site, self._name, self.id = site, name, f"default/{name}"
        (site.share / name).mkdir()
        environment = dict(each.split("=") for each in settings.split()) | {"RUN": f"/lab/{name}"}
        apart = {
            "labelSelector": {"matchLabels": {"job-name": name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
        template = {"spec": pod_spec("sh /lab/rank.sh", environment, affinity=affinity, **spec)}
        job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
        site.api.create(
            {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}}
            | {"spec": job | {"template": template}}
        )

    def pods(self):
        found = self._site.api.pods("default", f"job-name={self._name}")
        return {pod["spec"].get("nodeName"): pod["metadata"]["name"] for pod in found}

    def wait_for(self, key):
        """What both ranks printed under this key."""
        first = f"job-name={self._name},batch.kubernetes.io/job-completion-index=0"

        def printed():
            lines = self._site.api.attempt("logs", "-l", first, "--tail=-1").stdout.splitlines()
            found = [json.loads(line)[key] for line in lines if line.startswith("{") and f'"{key}"' in line]
            return found if len(found) == 2 else []

        return wait_for(printed, seconds=300, every=3)

    def verdicts(self):
        return {node.scrape().verdict(self.id) for node in self._site.nodes}

    def verdict_becomes(self, verdict):
        wait_for(lambda: self.verdicts() == {verdict}, seconds=180, every=2)

    def stop(self):
        """The bytes that each rank sent, once the exporters have seen the job end."""
        (self._site.share / self._name / "stop").touch()
        counted = self.wait_for("bytes")[0]
        self.verdict_becomes(None)
        return counted
