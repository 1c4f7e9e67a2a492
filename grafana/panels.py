"""The few kinds of panel and variable that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    statetimeline,
    table,
    timeseries,
)
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = options.DataSourceRef("prometheus", "${datasource}")
TAG = "ibexporter"
# Columns that lead to another dashboard.
LINKS = {
    "job_id": "/d/ibexporter-job?var-job=${__value.text:percentencode}",
    "instance": "/d/ibexporter-node?var-node=${__value.text:percentencode}",
}
CONTEXT = "&${datasource:queryparam}&${cluster:queryparam}&${__url_time_range}"
VERDICT_COLOURS = {
    "rdma": "green",
    "tcp_fallback": "red",
    "mixed": "orange",
    "tcp_by_design": "blue",
    "local_only": "purple",
    "idle": "text",
    "unknown": "yellow",
}


def _common(panel: Any, title: str, empty: str, width: int, height: int, unit: str, about: str) -> Any:
    panel.title(title).datasource(SOURCE).span(width).height(height).no_value(empty).unit(unit)
    return panel.description(about) if about else panel


def _query(position: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[position]).datasource(SOURCE).expr(expression)


def _with_ranges(panel: Any, queries: Mapping[str, str]) -> Any:
    for position, (legend, expression) in enumerate(queries.items()):
        panel.with_target(_query(position, expression).legend_format(legend).range())
    for verdict, colour in (
        VERDICT_COLOURS.items() if any("{{verdict}}" in legend for legend in queries) else ()
    ):
        panel.override_by_name(
            verdict, [models.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})]
        )
    return panel


def number(
    title: str, expression: str, unit: str = "none", is_bad: bool = False, width: int = 4, about: str = ""
) -> Any:
    panel = _common(stat.Panel(), title, "No exporter", width, 4, unit, about)
    steps = [models.Threshold(color="green" if is_bad else "text"), *[models.Threshold(1, "red")] * is_bad]
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(
        options.BigValueGraphMode.NONE
    )
    return panel.with_target(_query(0, expression).instant())


def graph(
    title: str,
    queries: Mapping[str, str],
    empty: str,
    unit: str = "Bps",
    width: int = 12,
    stacked: bool = False,
    about: str = "",
) -> Any:
    """`queries` are by legend. A series that is estimated or shared is drawn dashed."""
    panel = (
        _common(timeseries.Panel(), title, empty, width, 8, unit, about)
        .min(0)
        .fill_opacity(30 if stacked else 5)
    )
    panel.legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    dashed = models.DynamicConfigValue("custom.lineStyle", {"fill": "dash", "dash": [6, 6]})
    return _with_ranges(panel, queries).override_by_regexp(".*(estimated|shared).*", [dashed])


def timeline(title: str, queries: Mapping[str, str], empty: str, width: int = 12) -> Any:
    panel = _common(statetimeline.Panel(), title, empty, width, 8, "none", "")
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(common.VizLegendOptions().show_legend(False)).show_value(options.VisibilityMode.NEVER)
    return _with_ranges(panel, queries)


def listing(
    title: str,
    expression: str,
    value: str,
    empty: str,
    unit: str = "none",
    width: int = 12,
    hide: Sequence[str] = (),
    about: str = "",
) -> Any:
    """One row for each series, the largest first. Its labels are the columns, and `value` names the last, if any."""
    panel = _common(table.Panel(), title, empty, width, 8, "none", about)
    panel.with_target(_query(0, expression).instant().format(PromQueryFormat.TABLE))
    hidden = dict.fromkeys(("Time", "__name__", "cluster", "job", *hide, *["Value"] * (not value)), True)
    organise = {"excludeByName": hidden, "renameByName": {"Value": value} if value else {}}
    panel.with_transformation(models.DataTransformerConfig("organize", options=organise))
    # Otherwise the text for an empty panel would fill each cell that lacks an optional label.
    panel.override_by_field_type("string", [models.DynamicConfigValue("noValue", "-")])
    if value:
        panel.sort_by([common.TableSortByFieldState().display_name(value).desc(True)])
        panel.override_by_name(value, [models.DynamicConfigValue("unit", unit)])
    for column, url in LINKS.items():
        panel.override_by_name(
            column, [models.DynamicConfigValue("links", [{"title": "Open", "url": url + CONTEXT}])]
        )
    return panel


def variable(name: str, selector: str, label: str, several: bool = False) -> dashboard.QueryVariable:
    made = dashboard.QueryVariable(name).label(name.capitalize()).datasource(SOURCE)
    made.query(f"label_values({selector}, {label})").refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    made.sort(models.VariableSort.ALPHABETICAL_ASC)
    if several:
        made.multi(True).include_all(True).current(models.VariableOption(True, "All", "$__all"))
    return made


def board(
    name: str, title: str, since: str, variables: Sequence[Any], panels: Sequence[Any]
) -> models.Dashboard:
    made = dashboard.Dashboard(f"InfiniBand / {title}").uid(f"{TAG}-{name}").tags([TAG])
    made.time(f"now-{since}", "now").refresh("1m").tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("InfiniBand").type(models.DashboardLinkType.DASHBOARDS).tags([TAG])
    made.link(others.include_vars(True))
    made.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    # One cluster at a time, because job IDs repeat. Where targets have no such label, it is empty and matches all.
    for each in (variable("cluster", "ib_devices", "cluster"), *variables):
        made.with_variable(each)
    for position, panel in enumerate(panels, start=1):
        made.with_panel(panel.id(position))
    built: models.Dashboard = made.build()
    for link in built.links or ():
        link.placement = None  # the SDK's default hides the links in a menu
    return built
