"""Writes admission.json for Grafana. Run `python -m dashboards.generate`."""

import string
from pathlib import Path

from grafana_foundation_sdk.builders import (
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as models

from dashboards.panels import ROWS, Graph, Number

OUTPUT = Path(__file__).with_name("admission.json")

DATA_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")
GRID_COLUMNS = 24


def _number(number: Number) -> stat.Panel:
    steps = [models.Threshold(color="blue")]
    if number.limit is not None:
        below, above = number.colors
        steps = [
            models.Threshold(color=below),
            models.Threshold(value=number.limit, color=above),
        ]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE)
    return (
        stat.Panel()
        .height(4)
        .thresholds(thresholds.steps(steps))
        .graph_mode(common_models.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .with_target(prometheus.Dataquery().ref_id("A").expr(number.query).instant())
    )


def _graph(graph: Graph) -> timeseries.Panel:
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(common_models.LegendDisplayMode.LIST)
        .placement(common_models.LegendPlacement.BOTTOM)
    )
    panel = timeseries.Panel().height(8).min(0).fill_opacity(10).legend(legend)
    for index, (name, query) in enumerate(graph.queries.items()):
        target = prometheus.Dataquery().ref_id(string.ascii_uppercase[index])
        panel.with_target(target.expr(query).legend_format(name).range())
    return panel


def _variable(name: str, label: str, *matchers: str) -> dashboard.QueryVariable:
    query = f"label_values(admission_headroom_bytes{{{', '.join(matchers)}}}, {label})"
    return (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(DATA_SOURCE)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(selected=True, text="All", value="$__all"))
    )


def build() -> models.Dashboard:
    board = (
        dashboard.Dashboard("vLLM admission")
        .uid("vllm-admission")
        .tags(["vllm"])
        .refresh("30s")
        .time("now-1h", "now")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(
            dashboard.DatasourceVariable("datasource")
            .label("Data source")
            .type("prometheus")
        )
        .with_variable(_variable("job", "job"))
        .with_variable(_variable("model", "model_name", 'job=~"$job"'))
        .with_variable(
            _variable("engine", "engine", 'job=~"$job"', 'model_name=~"$model"')
        )
    )
    panel_id = 0
    for question, specs in ROWS.items():
        board.with_row(dashboard.Row(question).id(panel_id := panel_id + 1))
        for spec in specs:
            panel = _number(spec) if isinstance(spec, Number) else _graph(spec)
            # A row is one line of numbers above one line of graphs.
            on_this_line = sum(type(other) is type(spec) for other in specs)
            board.with_panel(
                panel.id(panel_id := panel_id + 1)
                .title(spec.title)
                .description(spec.description)
                .unit(spec.unit)
                .datasource(DATA_SOURCE)
                .span(GRID_COLUMNS // on_this_line)
            )
    return board.build()


def render() -> str:
    return JSONEncoder(sort_keys=True, indent=2).encode(build()) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(render())
