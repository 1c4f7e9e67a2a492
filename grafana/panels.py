"""The few kinds of panel and variable that the dashboards are made of."""

from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from grafana.words import VERDICTS, Words, mappings

SOURCE = options.DataSourceRef("prometheus", "${datasource}")
TAG = "ibexporter"
CONTEXT = "${datasource:queryparam}&${cluster:queryparam}"
JOB_PAGE = "/d/ibexporter-job?var-job=${__value.raw:percentencode}&" + CONTEXT
NODE_PAGE = "/d/ibexporter-node?var-node=${__value.raw:percentencode}&" + CONTEXT
SAME_PERIOD = "&${__url_time_range}"
TIME = "time:MMM D HH:mm"


class Column(NamedTuple):
    """`source` is a label. In a column with a unit, it is a query."""

    title: str
    source: str
    unit: str = ""
    width: int = 0  # in pixels; columns without one share the rest
    words: Words | None = None
    link: str = ""
    wraps: bool = False
    is_hidden: bool = False


JOB_COLUMN = Column("Job", "job_id", width=110, link=JOB_PAGE + SAME_PERIOD)
NODE_COLUMN = Column("Node", "instance", width=150, link=NODE_PAGE + SAME_PERIOD)


def _common(panel: Any, title: str, empty: str, width: int, height: int, unit: str, about: str) -> Any:
    panel.title(title).datasource(SOURCE).span(width).height(height).no_value(empty).unit(unit)
    return panel.description(about) if about else panel


def _query(position: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[position]).datasource(SOURCE).expr(expression)


def _settings(settings: Mapping[str, Any]) -> list[models.DynamicConfigValue]:
    return [models.DynamicConfigValue(name, value) for name, value in settings.items()]


def number(
    title: str,
    expression: str,
    empty: str,
    unit: str = "none",
    alarm: str = "",
    words: Words | None = None,
    width: int = 3,
    about: str = "",
) -> Any:
    """With an `alarm` colour, zero is green. No answer is never green."""
    panel = _common(stat.Panel(), title, empty, width, 3, unit, about)
    steps = [models.Threshold(color="text")]
    if alarm:
        steps += [models.Threshold(0, "green"), models.Threshold(1, alarm)]
    panel.thresholds(dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    panel.graph_mode(options.BigValueGraphMode.NONE).color_mode(options.BigValueColorMode.VALUE)
    if words:
        panel.mappings(mappings(words))
    if unit == "percentunit":
        panel.decimals(0)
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
    panel = _common(timeseries.Panel(), title, empty, width, 8, unit, about)
    panel.min(0).fill_opacity(30 if stacked else 5).show_points(options.VisibilityMode.NEVER)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.PALETTE_CLASSIC))
    panel.legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
    if stacked:
        panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
    if unit == "none":
        panel.decimals(0)
    for position, (legend, expression) in enumerate(queries.items()):
        panel.with_target(_query(position, expression).legend_format(legend).range())
    for verdict, (text, colour) in VERDICTS.items() if "{{verdict}}" in queries else ():
        look = {"color": {"mode": "fixed", "fixedColor": colour}, "displayName": text}
        panel.override_by_name(verdict.value, _settings(look))
    dashed = {"custom.lineStyle": {"fill": "dash", "dash": [6, 6]}}
    return panel.override_by_regexp(".*(estimated|shared|at most).*", _settings(dashed))


def _look(column: Column) -> dict[str, Any]:
    # Without the unit "string", a label such as 0x8002 is shown as a number.
    look: dict[str, Any] = {"unit": column.unit or "string", "noValue": "-"}
    if column.unit == "percentunit" or column.is_hidden:
        look["decimals"] = 0
    if column.width:
        look["custom.width"] = column.width
    if column.link:
        look["links"] = [{"title": "Open", "url": column.link}]
    if column.words and column.wraps:
        look["mappings"] = mappings({str(place): word for place, word in enumerate(column.words.values())})
        look["noValue"] = "This code is newer than the dashboard."
    elif column.words:
        look["mappings"] = mappings(column.words)
    is_coloured = any(isinstance(word, tuple) for word in (column.words or {}).values())
    cell: dict[str, Any] = {"type": "color-text" if is_coloured else "auto"}
    # Wrapping and hiding each have an older and a newer name.
    if column.wraps:
        look["custom.wrapText"] = cell["wrapText"] = True
    if column.is_hidden:
        look["custom.hidden"] = look["custom.hideFrom.viz"] = True
    if column.words:
        look["custom.align"] = "left"
    return look | {"custom.cellOptions": cell}


def listing(
    title: str,
    columns: Sequence[Column],
    empty: str,
    rows: str = "",
    order: str = "",
    width: int = 12,
    height: int = 8,
    about: str = "",
    without: tuple[str, str] | None = None,
) -> Any:
    """The queries are joined on the labels that they all have. `rows` is one that only brings labels.

    `order` is a column's title: numbers go from the largest, and text from A. `without` is a label and a value
    whose rows are dropped.
    """
    panel = _common(table.Panel(), title, empty, width, height, "none", about).min_width(70)
    panel.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("text"))
    queries = [column.source for column in columns if column.unit]
    if rows:
        queries.insert(0, rows)
    fields = {}
    for position, query in enumerate(queries):
        panel.with_target(_query(position, query).instant().format(PromQueryFormat.TABLE))
        fields[query] = f"Value #{ascii_uppercase[position]}" if len(queries) > 1 else "Value"
    shown = {fields.get(column.source, column.source): column for column in columns}

    steps: dict[str, Any] = {"merge": {}}
    if without:
        match = {"fieldName": without[0], "config": {"id": "equal", "options": {"value": without[1]}}}
        steps["filterByValue"] = {"type": "exclude", "match": "any", "filters": [match]}
    steps["filterFieldsByName"] = {"include": {"names": list(shown)}}
    for name, column in shown.items():
        if column.title == order:
            steps["sortBy"] = {"sort": [{"field": name, "desc": bool(column.unit)}]}
    # A row's height follows a text's length before it is mapped, but an enum's after. So long words go by number.
    if enums := [
        {"targetField": name, "destinationType": "enum", "enumConfig": {"text": list(column.words)}}
        for name, column in shown.items()
        if column.words and column.wraps
    ]:
        steps["convertFieldType"] = {"conversions": enums}
    steps["organize"] = {
        "indexByName": {name: position for position, name in enumerate(shown)},
        "renameByName": {name: column.title for name, column in shown.items()},
    }
    for step, settings in steps.items():
        panel.with_transformation(models.DataTransformerConfig(step, options=settings))
    for column in columns:
        panel.override_by_name(column.title, _settings(_look(column)))
    return panel


def variable(name: str, selector: str, label: str, several: bool = False) -> dashboard.QueryVariable:
    made = dashboard.QueryVariable(name).label(name.capitalize()).datasource(SOURCE)
    made.query(f"label_values({selector}, {label})").sort(models.VariableSort.NATURAL_ASC)
    if several:
        made.multi(True).include_all(True).current(models.VariableOption(True, "All", "$__all"))
        return made.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    # If it followed the period, Grafana would swap a choice that has no data there for the first that has.
    return made.refresh(models.VariableRefresh.ON_DASHBOARD_LOAD)


def typed(name: str, label: str) -> dashboard.TextBoxVariable:
    return dashboard.TextBoxVariable(name).label(label).default_value("")


def board(
    name: str, title: str, since: str, variables: Sequence[Any], panels: Sequence[Any], refresh: str = "1m"
) -> models.Dashboard:
    made = dashboard.Dashboard(f"InfiniBand / {title}").uid(f"{TAG}-{name}").tags([TAG])
    made.time(f"now-{since}", "now").refresh(refresh).tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("InfiniBand").type(models.DashboardLinkType.DASHBOARDS).tags([TAG])
    made.link(others.include_vars(True).keep_time(True))
    made.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    # One cluster at a time, because job IDs repeat. Where targets have no such label, it is empty and matches all.
    for each in (variable("cluster", "ib_devices", "cluster"), *variables):
        made.with_variable(each)
    for position, panel in enumerate(panels, start=1):
        made.with_panel(panel.id(position))
    built: models.Dashboard = made.build()
    for link in built.links or ():
        link.placement = None  # type: ignore[assignment]  # the default hides the links in a menu
    return built
