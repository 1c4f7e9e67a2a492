"""`make generate` writes the dashboards to grafana/dashboards/."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana.cluster import cluster
from grafana.history import history
from grafana.job import job
from grafana.jobs import jobs
from grafana.node import node

DIRECTORY = Path(__file__).parent / "dashboards"


def files() -> dict[Path, str]:
    boards = {build.__name__: build() for build in (cluster, jobs, job, node, history)}
    return {
        DIRECTORY / f"{name}.json": json.dumps(made, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        for name, made in boards.items()
    }


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
