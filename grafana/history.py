"""Fallbacks over days: how much, why and whose."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import JOB_COLUMN, Column, board, graph, listing, number
from grafana.queries import CLUSTER, NO_RULES, OR_NO_RULES, last
from grafana.words import CAUSES, FIXES


def _node_hours(series: str) -> str:
    return f"sum_over_time({series}:ib_fallback_nodes:count{{{CLUSTER}}}[$__range]) * 15 / 3600"


def _hours(expression: str) -> Column:
    return Column("Node-hours", expression, "none", 120)


def history() -> Dashboard:
    none = f"No job fell back in this period {OR_NO_RULES}"
    zero = f"or 0 * count({last('cluster:ib_rules:time', CLUSTER)})"
    by_cause, by_job = _node_hours("cause"), _node_hours("job_id")
    cause = Column("Cause", "cause", words=CAUSES, wraps=True)
    panels = [
        number(
            "Node-hours on TCP",
            f"sum({by_cause}) {zero}",
            NO_RULES,
            width=12,
            about="Time that jobs' nodes spent fallen back.",
        ),
        number("Jobs that fell back", f"count(count by (job_id) ({by_job})) {zero}", NO_RULES, width=12),
        graph(
            "Nodes on TCP, by cause",
            {"{{cause}}": f"max_over_time(cause:ib_fallback_nodes:count{{{CLUSTER}}}[$__rate_interval])"},
            none,
            "none",
            width=24,
            stacked=True,
        ),
        listing(
            "By cause",
            [
                Column("Code", "code", width=240),
                cause,
                Column("Fix", "fix", words=FIXES, wraps=True),
                _hours(
                    f'label_join(label_join(sum by (cause) ({by_cause}), "code", "", "cause"), "fix", "", "cause")'
                ),
            ],
            none,
            order="Node-hours",
            width=24,
            height=5,
        ),
        listing(
            "By user and account",
            [
                Column("User", "user"),
                Column("Account", "account"),
                _hours(f"topk(50, sum by (user, account) ({by_job}))"),
            ],
            none,
            order="Node-hours",
            width=8,
            height=5,
            about="These labels are opt-in: see jobs.labels. Without them there is one row, the total.",
        ),
        listing(
            "By job",
            [
                JOB_COLUMN,
                Column("User", "user", width=130),
                cause,
                _hours(f"topk(50, sum by (job_id, user, cause) ({by_job}))"),
            ],
            none,
            order="Node-hours",
            width=16,
            height=5,
        ),
    ]
    return board("history", "Fallback history", "7d", [], panels)
