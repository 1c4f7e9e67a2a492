"""One job: the answers first, then the evidence. No graph has a line for each node, so it reads at any width."""

from typing import Any

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.jobs import ended
from grafana.panels import NODE_COLUMN, TIME, Column, board, graph, listing, number, typed, variable
from grafana.queries import (
    CLUSTER,
    DIRECTIONS,
    ESTIMATES,
    OR_NO_RULES,
    identity,
    labelled,
    last,
    of_life,
    rate,
)
from grafana.words import LINK_PROBLEMS, RANKED_VERDICTS, TROUBLES
from ibexporter.cluster.archive import FALLBACK, MAYBE_SENT, RUNS, SENT, TCP_SENT
from ibexporter.model.verdicts import BY_SEVERITY, Verdict

WHOLE = f'{CLUSTER}, job_id="$job"'
NODES = f'{CLUSTER}, instance=~"$nodes"'
JOB = f'{WHOLE}, instance=~"$nodes"'
# An ID can be used again. Totals are those of the last job that had it in the period.
LATEST = f"and on (life) topk(1, {of_life(WHOLE, 'start')})"
# Stacks open every port, so these are the ones that it has used, for as long as it runs.
USED = (
    f"and on (instance, device, port) ib_job_link_rate_bytes_per_second{{{JOB}}}"
    f" and on (instance) ib_job_info{{{JOB}}}"
)
NO_RDMA = "No RDMA bytes are known to be the job's in this period."
OF_WHOLE = "From the job's start, on all its nodes."


def _whole(measure: str) -> str:
    return f"{of_life(WHOLE, measure)} {LATEST}"


def _kept(matchers: str) -> str:
    """What the rules keep of each node, so that it is still there when the job has ended."""
    return f"(max without (replica, prometheus_replica) ({last(RUNS, f'{JOB}, {matchers}')}) {LATEST})"


def _measure(name: str) -> str:
    return _kept(f'measure="{name}"')


def _moving(label: str, metric: str) -> str:
    return f"sum by ({label}) ({rate(metric, JOB)}) > 0"


def _neighbours(measure: str) -> str:
    others = rate(f"ib_job_{measure}", f'{NODES}, job_id!="$job"')
    return f"topk(10, sum by (job_id) ({others} {USED}) > 0)"


def _numbers() -> list[Any]:
    def figure(title: str, measure: str, unit: str, about: str = "", empty: str = "-") -> Any:
        return number(title, _whole(measure), empty, unit, about=f"{OF_WHOLE} {about}".strip())

    return [
        number(
            "Verdict",
            _whole("verdict"),
            "No such job in this period",
            words=RANKED_VERDICTS,
            width=6,
            about=f"{OF_WHOLE} If a job that ran is not found, check that recording.yml is loaded.",
        ),
        figure("RDMA sent", SENT, "decbytes"),
        figure("RDMA received", "received", "decbytes"),
        figure("Maybe more sent", MAYBE_SENT, "decbytes", "Bytes on shared ports that could be this job's."),
        figure("TCP sent", TCP_SENT, "decbytes", "To its other nodes."),
        figure("Mean use", "mean_use", "percentunit", "Of its links' rate, in the busier direction."),
        figure("Peak use", "peak_use", "percentunit", "Of the rate of its busiest link."),
    ]


def _troubles() -> Any:
    unknown = BY_SEVERITY.index(Verdict.UNKNOWN) + 1
    sources = [
        ("cause", _measure(FALLBACK)),
        ("finding", _measure("finding_seconds_total")),
        ("finding", f"ib_job_finding{{{JOB}}}"),
        ("fault", last("ib_job_request_fault", JOB)),
        ("reason", f"{last('ib_job_unknown_reason', JOB)} and on () ({_whole('verdict')}) == {unknown}"),
    ]
    each = " or ".join(labelled(f"({query})", "what", f"{label}:$1", label) for label, query in sources)
    nodes = f"count by (what) (group by (what, instance) ({each}))"
    # One node's dead link puts all the others on TCP, so precedence orders the causes, and not the number of nodes.
    precedence = labelled(f"min by (cause) ({last('ib_job_main_cause', JOB)})", "what", "cause:$1", "cause")
    order = f"-min by (what) ({precedence}) and {nodes} or 0 * {nodes} - 1000"
    what, fix, who = ({code: texts[part] for code, texts in TROUBLES.items()} for part in range(3))
    columns = [
        Column("Cause or finding", "what", width=560, words=what, wraps=True),
        Column("Fix", "fix", words=fix, wraps=True),
        Column("Who", "who", width=90, words=who),
        Column("Nodes", labelled(labelled(nodes, "fix", "$1", "what"), "who", "$1", "what"), "none", 80),
        Column("order", order, "none", is_hidden=True),
    ]
    return listing(
        "What to fix",
        columns,
        "No cause or finding is recorded for this job in this period.",
        order="order",
        width=24,
        height=6,
        about="`ibexporter job ID` on one of its nodes gives the evidence and the exact commands.",
    )


def _facts() -> list[Any]:
    requested = last("ib_job_requested_info", JOB)
    settings = {"pkey": "Partition key", "service_level": "Service level", "traffic_class": "Traffic class"}
    return [
        listing(
            "Job",
            [
                Column("Job", "job_id"),
                Column("User", "user"),
                Column("Name", "name"),
                Column("Partition", "partition"),
                Column("Nodes", _whole("nodes"), "none", 80),
                Column("Started", f"1000 * {_whole('start')}", TIME, 120),
                Column("Ended", f"{ended(WHOLE)} {LATEST}", TIME, 120, {"0": "Running"}),
            ],
            f"Type an ID above, or pick one in the Jobs dashboard. This one did not run in this period {OR_NO_RULES}",
            rows=f"{identity(WHOLE)} {LATEST}",
            width=16,
            height=4,
        ),
        listing(
            "Requested",
            [
                Column("Setting", "setting", words=settings),
                Column("Value", "requested"),
                Column("Lane", "vl", width=80),
                Column("Nodes", f"count by (setting, requested, vl) ({requested})", "none", 80),
            ],
            "No partition key, service level or traffic class.",
            width=8,
            height=4,
        ),
    ]


def _traffic() -> list[Any]:
    rates, packets, sizes = {}, {}, {}
    for word, direction in DIRECTIONS.items():
        own, maybe, counted = (
            rate(f"ib_job_rdma_{direction}_{what}_total", JOB)
            for what in ("bytes", "possible_bytes", "packets")
        )
        rates[word] = f"sum({own})"
        rates[f"{word}, at most"] = (
            f"sum({own} or {maybe}) unless sum({maybe}) <= 0.001 * sum({own}) and sum({maybe})"
        )
        packets[word] = f"sum({counted})"
        # Only of ports where both are known. Packets are counted in larger steps than bytes, hence the window.
        sizes[word] = (
            f"sum({own} and on (instance, device, port) {counted} > 0)"
            f" / sum({counted} > 0 and on (instance, device, port) {own} > 0)"
        ).replace("$__rate_interval", "2m")
    sent = rate(f"ib_job_{SENT}", JOB)
    to_peers, to_others = (rate(f"ib_job_{TCP_SENT}", f'{JOB}, peer{sign}"job"') for sign in ("=", "!="))
    no_packets = "The job's packets are not known."
    return [
        graph(
            "RDMA, sent and received",
            rates,
            NO_RDMA,
            about="On shared ports, the truth lies between the solid and the dashed line.",
        ),
        graph(
            "Sent over RDMA and TCP",
            {
                "RDMA, {{attribution}}": f"sum by (attribution) ({sent}) > 0",
                "TCP to its nodes, {{interface}}": f"sum by (interface) ({to_peers}) > 0",
                "TCP to other hosts": f"sum({to_others}) > 0",
            },
            "Nothing that was sent to other hosts is known to be the job's.",
            about=ESTIMATES,
        ),
        *_spread(sent),
        graph("Packets", packets, no_packets, "pps", width=8),
        graph("Mean packet size", sizes, no_packets, "decbytes", width=8),
        graph(
            "Lanes",
            {
                f"{name} {{{{{label}}}}} {word}": _moving(label, f"ib_job_{label}_{direction}_bytes_total")
                for label, name in (("vl", "VL"), ("sl", "SL"), ("priority", "priority"))
                for word, direction in DIRECTIONS.items()
            },
            "The job's lanes are not known.",
            width=8,
        ),
    ]


def _spread(sent: str) -> list[Any]:
    # A port has a series for each attribution. They are added up before anything is averaged.
    of_port = f"sum by (instance, device, port) ({sent})"
    data_rate = (
        f"ib_job_link_data_rate_bytes_per_second{{{JOB}}} or ib_job_link_rate_bytes_per_second{{{JOB}}}"
    )
    capacity = f"max by (instance, device, port) ({data_rate})"
    use = f"{of_port} / {capacity}"
    maybe = f"sum by (instance, device, port) ({rate(f'ib_job_{MAYBE_SENT}', JOB)}) / {capacity}"
    most_use = f"avg by (device, port) ({use} + {maybe} or {use} or {maybe})"
    of_node = f"avg by (instance) ({use})"

    own_or_maybe = _kept(f'measure=~"{SENT}|{MAYBE_SENT}"')
    most = f"sum by (instance) ({own_or_maybe})"
    ratio = f"({most} or 0 * group by (instance) ({_measure('record_info')})) / scalar(quantile(0.5, {most})) >= 0"
    over_tcp = _kept(f'measure="{TCP_SENT}", peer="job"')
    columns = [
        NODE_COLUMN._replace(width=0),
        Column("Of median", ratio, "percentunit", 105),
        Column("RDMA sent", f"sum by (instance) ({_measure(SENT)})", "decbytes", 110),
        Column("TCP sent", f"sum by (instance) ({over_tcp})", "decbytes", 100),
        Column("oddness", f"abs(ln(0.001 + ({ratio})))", "none", is_hidden=True),
    ]
    return [
        listing(
            "Nodes, the odd one first",
            columns,
            "The job has sent nothing in this period.",
            order="oddness",
            width=8,
            about="From the job's start. `Of median` compares RDMA bytes, with those that could be the job's.",
        ),
        graph(
            "Utilisation by node",
            {
                "busiest": f"max({of_node})",
                "median": f"quantile(0.5, {of_node})",
                "quietest": f"min({of_node})",
            },
            NO_RDMA,
            "percentunit",
            width=8,
            about="Bytes sent, as a share of the rate of the links that the job used on a node.",
        ).axis_soft_max(1),
        graph(
            "Utilisation by rail",
            {
                "{{device}}/{{port}}": f"avg by (device, port) ({use})",
                "{{device}}/{{port}}, at most": f"{most_use} and max by (device, port) ({maybe}) > 0.005",
            },
            NO_RDMA,
            "percentunit",
            width=8,
            about="Bytes sent, as a share of the link's rate: the mean over the nodes.",
        ).axis_soft_max(1),
    ]


def _surroundings() -> list[Any]:
    kernel = rate("ib_unattributed_transmitted_bytes_total", f'{NODES}, reason!="shared"')
    problems = _measure("port_problem_seconds_total")
    place = [NODE_COLUMN._replace(width=120), Column("Device", "device", width=110)]
    return [
        graph(
            "Congestion: waiting for credit",
            {"{{device}}/{{port}}": f"max by (device, port) ({rate('ib_job_transmit_wait_total', JOB)}) > 0"},
            "No waiting was counted.",
            "cps",
            width=8,
            about="On each rail's worst node. In ticks, whose length depends on the adapter.",
        ),
        graph(
            "Congestion: time paused",
            {"{{device}}/{{port}}": f"max by (device, port) ({rate('ib_job_pause_seconds_total', JOB)}) > 0"},
            "No pause was counted.",
            "percentunit",
            width=8,
            about="On each rail's worst node.",
        ),
        graph(
            "Who else sent on its ports",
            {
                "job {{job_id}}": _neighbours(SENT),
                "job {{job_id}}, shared": _neighbours(MAYBE_SENT),
                "no job: {{reason}}": f"sum by (reason) ({kernel} {USED}) > 0",
            },
            "Nobody else was seen.",
            width=8,
            about="A dashed line is bytes that could be that job's.",
        ),
        listing(
            "Problems on its links",
            [
                *place,
                Column("Problem", "problem", words=LINK_PROBLEMS, wraps=True),
                Column("For", f"sum by (instance, device, problem) ({problems})", "s", 100),
            ],
            "None is recorded.",
            order="For",
            width=15,
            height=6,
        ),
        listing(
            "Errors on its links",
            [
                *place,
                Column("Counter", "counter"),
                Column(
                    "Errors",
                    f"sum by (instance, device, counter) ({_measure('link_errors_total')})",
                    "short",
                    100,
                ),
            ],
            "None is recorded.",
            order="Errors",
            width=9,
            height=6,
        ),
        graph(
            "Nodes by verdict",
            {"{{verdict}}": f"count by (verdict) (group by (instance, verdict) (ib_job_transport{{{JOB}}}))"},
            "The job did not run in this period.",
            "none",
            width=24,
            stacked=True,
        ).height(6),
    ]


def job() -> Dashboard:
    # The ID is typed: from a list, Grafana would swap one that is not in the period for another job's.
    variables = [
        typed("job", "Job ID"),
        variable("nodes", f"ib_job_record_info{{{WHOLE}}}", "instance", several=True),
    ]
    return board(
        "job", "Job", "1h", variables, [*_numbers(), _troubles(), *_facts(), *_traffic(), *_surroundings()]
    )
