"""What needs attention on the cluster now."""

from typing import Any

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import JOB_COLUMN, NODE_COLUMN, Column, board, graph, listing, number
from grafana.queries import CLUSTER, ESTIMATES, NO_RULES, NOTICE, OR_NO_RULES, SICK
from grafana.words import CAUSES, FINDINGS, LINK_PROBLEMS

NO_EXPORTER = "No exporter"
# Zero only where whatever would have counted is there.
RULES_ZERO = f"or 0 * count(cluster:ib_rules:time{{{CLUSTER}}})"
NODES_ZERO = f"or 0 * count(ib_devices{{{CLUSTER}}})"


def _jobs(selector: str) -> str:
    return f"count(count by (job_id) (job_id:ib_nodes:count{{{selector}}})) {RULES_ZERO}"


def _links(problems: str) -> str:
    return f"count(count by (instance, device, port) (ib_port_problem{{{CLUSTER}, {problems}}})) {NODES_ZERO}"


def _ranking(title: str, series: str, value: str, empty: str) -> Any:
    named = f"* on (job_id) group_left (user, name) max by (job_id, user, name) (job_id:ib_job_info:one{{{CLUSTER}}})"
    rates = f"topk(50, (sum by (job_id) ({series}{{{CLUSTER}}}) > 0) {named})"
    columns = [JOB_COLUMN, Column("User", "user"), Column("Name", "name"), Column(value, rates, "Bps")]
    return listing(title, columns, f"{empty} {OR_NO_RULES}", order=value)


def cluster() -> Dashboard:
    findings = f"ib_job_finding{{{CLUSTER}}}"
    fallen = f"sum by (job_id, cause) (job_id:ib_fallback_nodes:count{{{CLUSTER}}})"
    port = [NODE_COLUMN, Column("Device", "device", width=110), Column("Port", "port", width=70)]
    problem = Column("Problem", "problem", words=LINK_PROBLEMS, wraps=True)
    panels = [
        number("Nodes", f"count(ib_devices{{{CLUSTER}}})", NO_EXPORTER),
        number("Jobs", _jobs(CLUSTER), NO_RULES),
        number(
            "Jobs fallen back to TCP",
            _jobs(f'{CLUSTER}, verdict="tcp_fallback"'),
            NO_RULES,
            alarm="red",
            width=4,
        ),
        number(
            "Jobs slow or stuck",
            f"count(count by (job_id) ({findings})) {NODES_ZERO}",
            NO_EXPORTER,
            alarm="orange",
        ),
        number(
            "Jobs not judged",
            _jobs(f'{CLUSTER}, verdict="unknown"'),
            NO_RULES,
            about="Their dashboards say why.",
        ),
        number("Sick links", _links(SICK), NO_EXPORTER, alarm="red", width=2),
        number("Congested links", _links('problem="congestion"'), NO_EXPORTER, about="Busy, not broken."),
        number(
            "Simulated nodes",
            f"sum(ibexporter_simulated{{{CLUSTER}}})",
            NO_EXPORTER,
            about="Nodes of `ibexporter demo`.",
        ),
        listing(
            "Jobs on TCP now",
            [
                JOB_COLUMN,
                Column("Cause", "cause", words=CAUSES, wraps=True),
                Column("Nodes", fallen, "none", 80),
            ],
            f"No job is on TCP {OR_NO_RULES}",
            order="Nodes",
        ),
        listing(
            "Findings now",
            [
                JOB_COLUMN,
                Column("Finding", "finding", words=FINDINGS, wraps=True),
                Column("Nodes", f"count by (job_id, finding) ({findings})", "none", 80),
            ],
            "No exporter reports a job that is slow or stuck.",
            order="Job",
        ),
        listing(
            "Links to repair",
            [*port, problem],
            "No exporter reports a sick link.",
            rows=f"ib_port_problem{{{CLUSTER}, {SICK}}}",
            order="Node",
            height=7,
        ),
        listing(
            "Links to know about",
            [*port, problem],
            "No exporter reports a link that is congested or could run faster.",
            rows=f"ib_port_problem{{{CLUSTER}, {NOTICE}}}",
            order="Node",
            height=7,
        ),
        _ranking("Jobs by fabric use", "job_id:ib_rdma_bytes:rate2m", "RDMA sent", "No job is using RDMA"),
        _ranking(
            "Jobs by TCP to their other nodes",
            "job_id:ib_peer_tcp_bytes:rate2m",
            "TCP sent",
            "No job uses TCP between its nodes",
        ),
        graph(
            "Whose bytes",
            {
                "jobs, {{attribution}}": f"cluster:ib_attributed_bytes:rate2m{{{CLUSTER}}} > 0",
                "unattributed, {{reason}}": f"cluster:ib_unattributed_bytes:rate2m{{{CLUSTER}}} > 0",
            },
            f"No port has sent anything {OR_NO_RULES}",
            stacked=True,
            about=ESTIMATES,
        ),
        graph(
            "Jobs' nodes by verdict",
            {"{{verdict}}": f"cluster:ib_job_nodes:count{{{CLUSTER}}}"},
            f"No jobs {OR_NO_RULES}",
            "none",
            stacked=True,
        ),
    ]
    return board("cluster", "Cluster", "1h", [], panels)
