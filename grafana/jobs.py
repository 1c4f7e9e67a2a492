"""Every job of a period, running or ended. It reads only `life:` series, so a job's width costs nothing."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import JOB_PAGE, TIME, Column, board, listing
from grafana.queries import CLUSTER, OR_NO_RULES, identity, labelled, of_life
from grafana.words import RANKED_VERDICTS
from ibexporter.cluster.archive import MAYBE_SENT, SENT, TCP_SENT

# The rules have a job's last counts this long after its end.
SETTLING_SECONDS = 90
OWN_PERIOD = "&from=${__data.fields.Started.numeric}&to=${__data.fields.until}"
# Grafana joins on the labels that every query has. An empty one has none, and the join then takes quadratic time.
FILLER = "or on () " + labelled(labelled("vector(0)", "job_id", "none"), "life", "none")


def ended(selector: str, later: int = 0) -> str:
    """In milliseconds, or 0 while it runs."""
    return f"1000 * ({of_life(selector, 'end')} + {later}) * (1 - {of_life(selector, 'running')})"


def jobs() -> Dashboard:
    def optional(measure: str) -> str:
        return f"{of_life(CLUSTER, measure)} {FILLER}"

    columns = [
        Column("Job", "job_id", width=110, link=JOB_PAGE + OWN_PERIOD),
        Column("User", "user"),
        Column("Name", "name"),
        Column("Partition", "partition"),
        Column("Nodes", of_life(CLUSTER, "nodes"), "none", 85),
        Column("Started", f"1000 * {of_life(CLUSTER, 'start')}", TIME, 115),
        Column("Ended", ended(CLUSTER), TIME, 115, {"0": "Running"}),
        Column("Verdict", of_life(CLUSTER, "verdict"), "none", 140, RANKED_VERDICTS),
        Column("RDMA sent", optional(SENT), "decbytes", 120),
        Column("Maybe more", optional(MAYBE_SENT), "decbytes", 130),
        Column("TCP sent", optional(TCP_SENT), "decbytes", 105),
        Column("Mean use", optional("mean_use"), "percentunit", 110),
        Column("At most", optional("possible_mean_use"), "percentunit", 100),
        Column("Peak use", optional("peak_use"), "percentunit", 105),
        Column("until", ended(CLUSTER, SETTLING_SECONDS), "none", words={"0": "now"}, is_hidden=True),
    ]
    table = listing(
        "Jobs, latest first",
        columns,
        f"No job ran in this period {OR_NO_RULES}",
        rows=identity(CLUSTER),
        order="Started",
        width=24,
        height=22,
        about="Figures are from each job's start. Use is of its links' rate. `Maybe more` is bytes on shared ports"
        " that could be the job's, and `At most` is its mean use if they all are. User and name are opt-in: see"
        " jobs.labels.",
        without=("life", "none"),
    )
    return board("jobs", "Jobs", "6h", [], [table.filterable(True)], refresh="5m")
