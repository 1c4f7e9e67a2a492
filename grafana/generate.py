"""The four dashboards. `make generate` writes them to grafana/dashboards/."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import board, graph, listing, number, timeline, variable

DIRECTORY = Path(__file__).parent / "dashboards"

CLUSTER = 'cluster="$cluster"'
JOB = f'{CLUSTER}, job_id="$job"'
JOB_NODES = f'{CLUSTER}, instance=~"$nodes"'
NODE = f'{CLUSTER}, instance="$node"'
PORTS = f'{NODE}, device=~"$device"'

NAMED = f"* on (job_id) group_left (user, account, name) job_id:ib_job_info:one{{{CLUSTER}}}"
ZERO = f"or 0 * count(ib_devices{{{CLUSTER}}})"
NO_RULES = "Is deploy/prometheus/recording.yml loaded?"
NO_LANES = "No lanes. On the node dashboard, the table of ports says why."
ESTIMATES = "Dashed lines are estimated shares of a port, or shared bytes that no evidence assigns to a job."
ERRORS = {
    "symbol": "ib_symbol_error_total",
    "receive": "ib_port_errors_received_total",
    "recovery": "ib_link_error_recovery_total",
    "down": "ib_link_downed_total",
    "discard": "ib_port_discards_transmitted_total",
    "sequence": "ib_packet_sequence_errors_total",
}


def rate(metric: str, selector: str) -> str:
    return f"rate({metric}{{{selector}}}[$__rate_interval])"


def cluster() -> Dashboard:
    def jobs(selector: str) -> str:
        return f"count(count by (job_id) (job_id:ib_nodes:count{{{selector}}})) {ZERO}"

    panels = [
        number("Nodes", f"count(ib_devices{{{CLUSTER}}})"),
        number("Jobs", jobs(CLUSTER)),
        number("Jobs fallen back to TCP", jobs(f'{CLUSTER}, verdict="tcp_fallback"'), is_bad=True),
        number("Jobs not judged", jobs(f'{CLUSTER}, verdict="unknown"'), about="Their dashboards say why."),
        number(
            "Sick links",
            f"count(count by (instance, device, port) (ib_port_problem{{{CLUSTER}}})) {ZERO}",
            is_bad=True,
        ),
        number(
            "Simulated nodes",
            f"sum(ibexporter_simulated{{{CLUSTER}}})",
            about="Nodes that run `ibexporter demo`.",
        ),
        listing(
            "Jobs on TCP now",
            f"job_id:ib_fallback_nodes:count{{{CLUSTER}}}",
            "Nodes",
            "No job has fallen back to TCP.",
        ),
        listing("Sick links", f"ib_port_problem{{{CLUSTER}}}", "", "Every link is healthy."),
        listing(
            "Jobs by fabric use",
            f"topk(50, job_id:ib_rdma_bytes:rate2m{{{CLUSTER}}} {NAMED})",
            "RDMA sent",
            f"No job is using RDMA. {NO_RULES}",
            "Bps",
            about="`exclusive` bytes are the port's own count. `estimated` ones are a measured share of it.",
        ),
        listing(
            "Jobs by TCP to their other nodes",
            f"topk(50, job_id:ib_peer_tcp_bytes:rate2m{{{CLUSTER}}} {NAMED})",
            "TCP sent",
            "No job uses TCP between its nodes.",
            "Bps",
        ),
        graph(
            "Whose bytes",
            {
                "jobs, {{attribution}}": f"cluster:ib_attributed_bytes:rate2m{{{CLUSTER}}}",
                "unattributed, {{reason}}": f"cluster:ib_unattributed_bytes:rate2m{{{CLUSTER}}}",
            },
            f"No port counts bytes. {NO_RULES}",
            stacked=True,
            about=ESTIMATES,
        ),
        graph(
            "Jobs' nodes by verdict",
            {"{{verdict}}": f"cluster:ib_job_nodes:count{{{CLUSTER}}}"},
            f"No jobs. {NO_RULES}",
            "none",
            stacked=True,
        ),
    ]
    return board("cluster", "Cluster", "1h", [], panels)


def job() -> Dashboard:
    sent = rate("ib_job_rdma_transmitted_bytes_total", f'{JOB}, instance=~"$nodes"')
    held = f"and on (instance, device, port) ib_job_port_info{{{JOB}}}"
    by_node = f"sum by (instance) (rate(ib_job_rdma_transmitted_bytes_total{{{JOB}}}[5m]))"
    every_node = f"({by_node} or 0 * count by (instance) (ib_job_info{{{JOB}}}))"
    use = f"{sent} / on (instance, device, port) group_left () ib_rate_bytes_per_second{{{JOB_NODES}}}"
    tcp = rate("ib_job_tcp_transmitted_bytes_total", JOB)
    faults = f"ib_job_request_fault{{{JOB}}}"
    no_rdma = "The job has no RDMA bytes in this period."
    variables = [
        variable("job", f"job_id:ib_nodes:count{{{CLUSTER}}}", "job_id"),
        variable("nodes", f"ib_job_info{{{JOB}}}", "instance", several=True),
    ]
    panels = [
        listing(
            "Job",
            f"last_over_time(job_id:ib_job_info:one{{{JOB}}}[$__range])",
            "",
            f"No such job in this period. {NO_RULES}",
            width=6,
        ),
        listing(
            "Sent in all",
            f"sum by (path) (max_over_time(run:ib_job_bytes:sum{{{JOB}}}[$__range]))",
            "Bytes",
            f"The job has sent nothing. {NO_RULES}",
            "decbytes",
            width=6,
            about="From the job's start, on all its nodes. `tcp_job` went to its other nodes.",
        ),
        listing(
            "Cause",
            f"count by (cause) (last_over_time(ib_job_fallback_cause{{{JOB}}}[$__range]))",
            "Nodes",
            "The job has not fallen back.",
            width=6,
            about="`ibexporter job ID` on a node gives the fix.",
        ),
        listing(
            "Requested",
            f"count by (setting, requested, vl) (last_over_time(ib_job_requested_info{{{JOB}}}[$__range]))",
            "Nodes",
            "The job asks for no PKey, service level or traffic class.",
            width=6,
        ),
        timeline(
            "Verdict",
            {
                "{{verdict}}": f"job_id:ib_nodes:count{{{JOB}}}",
                "{{reason}}{{fault}}": f"count by (reason, fault) (ib_job_unknown_reason{{{JOB}}} or {faults})",
            },
            "The job did not run in this period.",
        ),
        graph(
            "RDMA beside TCP",
            {
                "RDMA, {{attribution}}": f"sum by (attribution) ({sent})",
                "TCP, {{peer}}, {{interface}}": f"sum by (peer, interface) ({tcp})",
            },
            "The job has sent nothing to other hosts.",
            about=ESTIMATES,
        ),
        graph(
            "Rate by node",
            {"{{instance}} {{attribution}}": f"sum by (instance, attribution) ({sent})"},
            no_rdma,
            about=ESTIMATES,
        ),
        graph(
            "Rate by rail",
            {"{{device}} {{attribution}}": f"sum by (device, attribution) ({sent})"},
            no_rdma,
            about=ESTIMATES,
        ),
        graph(
            "Utilisation by node, on its busiest rail",
            {
                "{{instance}}": f"max by (instance) ({use})",
            },
            no_rdma,
            "percentunit",
        ),
        graph(
            "Utilisation by rail, on average",
            {
                "{{device}}": f"avg by (device) ({use})",
            },
            no_rdma,
            "percentunit",
        ),
        listing(
            "The odd node out",
            f"bottomk(10, {every_node} / scalar(quantile(0.5, {by_node}) > 0) >= 0)",
            "Of the median node",
            "The job sends no RDMA now.",
            "percentunit",
            width=8,
            about="The ten nodes that sent least in the last five minutes.",
        ),
        graph(
            "Lanes",
            {"VL {{vl}}": f"sum by (vl) ({rate('ib_job_vl_transmitted_bytes_total', JOB)})"},
            "A job has lanes only on a port that is its own, and that counts them.",
            width=8,
        ),
        graph(
            "Errors on its ports",
            {
                f"{{{{instance}}}} {{{{device}}}} {name}": f"{rate(ERRORS[name], JOB_NODES)} > 0 {held}"
                for name in ("symbol", "sequence")
            }
            | {
                "{{instance}} {{device}} {{problem}}": f"ib_port_problem{{{JOB_NODES}}} {held}",
            },
            "No errors on the job's ports.",
            "cps",
            width=8,
            about="A link's problems are drawn as 1.",
        ),
    ]
    return board("job", "Job", "1h", variables, panels)


def node() -> Dashboard:
    def both_ways(legend: str, metric: str) -> dict[str, str]:
        return {f"{legend} {word}": rate(metric.format(word), PORTS) for word in ("transmitted", "received")}

    port = "{{device}}/{{port}}"
    no_bytes = "These ports count no bytes. The table of ports says why."
    variables = [
        variable("node", f"ib_devices{{{CLUSTER}}}", "instance"),
        variable("device", f"ib_port_info{{{NODE}}}", "device", several=True),
    ]
    of_jobs = rate("ib_job_rdma_transmitted_bytes_total", PORTS)
    of_nobody = rate("ib_unattributed_transmitted_bytes_total", PORTS)
    bits = f"(8 * ib_rate_bytes_per_second{{{PORTS}}} or 0 * ib_state_id{{{PORTS}}})"
    lanes = f'label_replace(ib_port_feature{{{PORTS}, feature="lanes"}}, "lanes", "$1", "status", "(.*)")'
    counted = f'label_replace(ib_port_feature{{{PORTS}, feature="bytes"}}, "bytes", "$1", "status", "(.*)")'
    panels = [
        listing(
            "Ports",
            f"ib_port_info{{{PORTS}}} * on (device, port) group_left (lanes) {lanes}"
            f" * on (device, port) group_left (bytes) {counted}"
            f" * on (device, port) group_left () {bits}",
            "Rate",
            "The node has no RDMA adapter.",
            "bps",
            width=24,
            hide=["instance"],
        ),
        graph("Traffic", both_ways(port, "ib_port_data_{}_bytes_total"), no_bytes),
        graph(
            "Who used it",
            {
                "job {{job_id}}, {{attribution}}": f"sum by (job_id, attribution) ({of_jobs})",
                "unattributed, {{reason}}": f"sum by (reason) ({of_nobody})",
            },
            no_bytes,
            stacked=True,
            about=ESTIMATES,
        ),
        graph(
            "Bursts: the peak of the last 75 seconds",
            {
                f"{port} {word}": f"ib_port_{word}_peak_bytes_per_second{{{PORTS}}}"
                for word in ("transmitted", "received")
            },
            no_bytes,
        ),
        graph(
            "Time at each utilisation",
            {
                "{{band}} %": f"avg by (band) ({rate('ib_port_transmitted_utilisation_seconds_total', PORTS)})",
            },
            no_bytes,
            "percentunit",
            stacked=True,
        ),
        graph("InfiniBand lanes", both_ways(f"{port} VL {{{{vl}}}}", "ib_vl_{}_bytes_total"), NO_LANES),
        graph(
            "RoCE priorities",
            both_ways(f"{port} priority {{{{priority}}}}", "ib_priority_{}_bytes_total"),
            NO_LANES,
        ),
        graph(
            "Congestion: waiting for credit",
            {
                port: rate("ib_port_transmit_wait_total", PORTS),
                f"{port} VL {{{{vl}}}}": rate("ib_vl_transmit_wait_total", PORTS) + " > 0",
            },
            "These ports do not count waiting.",
            "cps",
            width=8,
            about="In ticks, whose length depends on the adapter.",
        ),
        graph(
            "Congestion: time paused by PFC",
            both_ways(f"{port} priority {{{{priority}}}}", "ib_priority_{}_pause_seconds_total"),
            "No priority has PFC turned on.",
            "percentunit",
            width=8,
        ),
        graph(
            "Congestion: RoCE notifications",
            {
                f"{port} sent": rate("ib_np_cnp_packets_sent_total", PORTS),
                f"{port} obeyed": rate("ib_rp_cnp_packets_handled_total", PORTS),
            },
            "These ports do not count congestion notifications.",
            "cps",
            width=8,
        ),
        graph(
            "Errors",
            {name: f"sum({rate(metric, PORTS)})" for name, metric in ERRORS.items()},
            "These ports have no error counters.",
            "cps",
        ),
        timeline(
            "Problems",
            {
                f"{port} {{{{problem}}}}": f"ib_port_problem{{{PORTS}}}",
                f"{port} {{{{counter}}}} saturated": f"ib_port_saturated{{{PORTS}}}",
            },
            "No problems in this period.",
        ),
    ]
    return board("node", "Node and port", "1h", variables, panels)


def history() -> Dashboard:
    def node_hours(series: str, period: str = "$__range") -> str:
        return f"sum_over_time({series}:ib_fallback_nodes:count{{{CLUSTER}}}[{period}]) * 15 / 3600"

    none = f"No job fell back in this period. {NO_RULES}"
    panels = [
        number(
            "Node-hours on TCP",
            f"sum({node_hours('cause')}) {ZERO}",
            width=12,
            about="Time that jobs' nodes spent fallen back.",
        ),
        number("Jobs that fell back", f"count(count by (job_id) ({node_hours('job_id')})) {ZERO}", width=12),
        graph(
            "Nodes on TCP, by cause",
            {"{{cause}}": f"max_over_time(cause:ib_fallback_nodes:count{{{CLUSTER}}}[$__rate_interval])"},
            none,
            "none",
            width=24,
            stacked=True,
        ),
        listing("By cause", f"sum by (cause) ({node_hours('cause')})", "Node-hours", none, width=6),
        listing(
            "By user and account",
            f"topk(50, sum by (user, account) ({node_hours('job_id')}))",
            "Node-hours",
            none,
            width=6,
            about="These labels are opt-in: see jobs.labels. Without them there is one row, the total.",
        ),
        listing("By job", f"topk(50, {node_hours('job_id')})", "Node-hours", none),
    ]
    return board("history", "Fallback history", "7d", [], panels)


def files() -> dict[Path, str]:
    boards = {build.__name__: build() for build in (cluster, job, node, history)}
    return {
        DIRECTORY / f"{name}.json": json.dumps(made, cls=JSONEncoder, indent=1, sort_keys=True) + "\n"
        for name, made in boards.items()
    }


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
