"""One node's ports."""

from typing import Any

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.panels import Column, board, graph, listing, variable
from grafana.queries import CLUSTER, DIRECTIONS, ERRORS, ESTIMATES, labelled, last, rate
from grafana.words import LINK_PROBLEMS

NODE = f'{CLUSTER}, instance="$node"'
PORTS = f'{NODE}, device=~"$device"'
PORT = "{{device}}/{{port}}"
NO_BYTES = "No traffic. The table of ports says whether bytes are counted."
NO_LANES = "No traffic on lanes. The table of ports says whether they are counted."
STATES = {
    "1": ("Down", "red"),
    "2": ("Initialising", "orange"),
    "3": ("Armed", "orange"),
    "4": ("Active", "green"),
    "5": ("Active, deferred", "orange"),
}


def _both_ways(legend: str, metric: str) -> dict[str, str]:
    """Only what moves: most lanes and priorities never do."""
    return {f"{legend} {word}": f"{rate(metric.format(way), PORTS)} > 0" for word, way in DIRECTIONS.items()}


def _lanes(name: str, label: str) -> dict[str, str]:
    """Summed over the chosen devices."""
    return {
        f"{name} {{{{{label}}}}} {word}": f"sum by ({label}) ({rate(f'ib_{label}_{way}_bytes_total', PORTS)}) > 0"
        for word, way in DIRECTIONS.items()
    }


def _ports() -> Any:
    def of_port(expression: str) -> str:
        return f"max by (device, port) ({expression})"

    rows = f"ib_port_info{{{PORTS}}}"
    for feature in ("bytes", "lanes"):
        status = labelled(f'ib_port_feature{{{PORTS}, feature="{feature}"}}', feature, "$1", "status")
        rows += f" * on (device, port) group_left ({feature}) {status}"
    stated = f"ib_rate_bytes_per_second{{{PORTS}}}"
    capacity = of_port(f"ib_data_rate_bytes_per_second{{{PORTS}}} or {stated}")
    columns = [
        Column("Device", "device"),
        Column("Port", "port", width=70),
        Column("State", of_port(f"ib_state_id{{{PORTS}}}"), "none", words=STATES),
        Column("Rate", f"8 * {of_port(stated)}", "bps"),
        *(
            Column(
                word.capitalize(),
                f"{of_port(rate(f'ib_port_data_{way}_bytes_total', PORTS))} / ({capacity} > 0)",
                "percentunit",
                100,
            )
            for word, way in DIRECTIONS.items()
        ),
        Column("Link layer", "link_layer"),
        Column("Interface", "netdev"),
        Column("LID", "lid", width=80),
        Column("PCI address", "pci_address"),
        Column("Byte counters", "bytes", width=160),
        Column("Lane counters", "lanes", width=160),
    ]
    empty = "The node has no RDMA adapter, or is not being scraped at the end of this period."
    return listing("Ports", columns, empty, rows=rows, order="Device", width=24, height=11)


def node() -> Dashboard:
    variables = [
        variable("node", f"ib_devices{{{CLUSTER}}}", "instance"),
        variable("device", f"ib_port_info{{{NODE}}}", "device", several=True),
    ]
    of_jobs = rate("ib_job_rdma_transmitted_bytes_total", PORTS)
    of_nobody = rate("ib_unattributed_transmitted_bytes_total", PORTS)
    place = [Column("Device", "device", width=110), Column("Port", "port", width=70)]
    problems = f"ib_port_problem{{{PORTS}}} or 0 * {last('ib_port_problem', PORTS)}"
    panels = [
        _ports(),
        listing(
            "Problems in this period",
            [
                *place,
                Column("Problem", "problem", words=LINK_PROBLEMS, wraps=True),
                Column(
                    "Now",
                    f"max by (device, port, problem) ({problems})",
                    "none",
                    100,
                    {"1": "Still so", "0": "Over"},
                ),
            ],
            "None was reported.",
            order="Now",
            width=16,
            height=6,
        ),
        listing(
            "Counters stuck at their ceiling",
            [*place, Column("Counter", "counter")],
            "None was reported.",
            rows=last("ib_port_saturated", PORTS),
            width=8,
            height=6,
        ),
        graph("Traffic", _both_ways(PORT, "ib_port_data_{}_bytes_total"), NO_BYTES),
        graph(
            "Who sent it",
            {
                "job {{job_id}}, {{attribution}}": f"sum by (job_id, attribution) ({of_jobs}) > 0",
                "unattributed, {{reason}}": f"sum by (reason) ({of_nobody}) > 0",
            },
            NO_BYTES,
            stacked=True,
            about=ESTIMATES,
        ),
        graph(
            "Bursts: the peak of the last 75 seconds",
            {
                f"{PORT} {word}": f"ib_port_{way}_peak_bytes_per_second{{{PORTS}}} > 0"
                for word, way in DIRECTIONS.items()
            },
            NO_BYTES,
        ),
        graph(
            "Time at each utilisation",
            {"{{band}} %": f"avg by (band) ({rate('ib_port_transmitted_utilisation_seconds_total', PORTS)})"},
            NO_BYTES,
            "percentunit",
            stacked=True,
        ),
        graph("InfiniBand lanes", _lanes("VL", "vl"), NO_LANES),
        graph(
            "RoCE priorities",
            _lanes("priority", "priority"),
            NO_LANES,
        ),
        graph(
            "Congestion: waiting for credit",
            {
                PORT: f"{rate('ib_port_transmit_wait_total', PORTS)} > 0",
                f"{PORT} VL {{{{vl}}}}": f"{rate('ib_vl_transmit_wait_total', PORTS)} > 0",
            },
            "No waiting was counted.",
            "cps",
            about="In ticks, whose length depends on the adapter.",
        ),
        graph(
            "Congestion: time paused",
            _both_ways(f"{PORT} priority {{{{priority}}}}, pauses", "ib_priority_{}_pause_seconds_total")
            | _both_ways(f"{PORT} whole link, pauses", "ib_ethernet_{}_pause_seconds_total"),
            "No pause was counted.",
            "percentunit",
        ),
        graph(
            "Congestion: RoCE notifications",
            {
                f"{PORT} sent": f"{rate('ib_np_cnp_packets_sent_total', PORTS)} > 0",
                f"{PORT} obeyed": f"{rate('ib_rp_cnp_packets_handled_total', PORTS)} > 0",
            },
            "No notification was counted.",
            "cps",
        ),
        graph(
            "Errors",
            {f"{PORT} {name}": f"{rate(metric, PORTS)} > 0" for name, metric in ERRORS.items()},
            "No error was counted.",
            "cps",
        ),
    ]
    return board("node", "Node and port", "1h", variables, panels)
