"""The computation graph: its page, its data, one node's details, and what it can be coloured by."""

from typing import get_args

import msgspec
from flask import Response, render_template

from onnxray.registry.errors import NotFound
from onnxray.registry.reports.graph_outline import graph_json
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.runs.version_runs import Figure, NodeFigures, node_errors
from onnxray.report.base import Record
from onnxray.report.graph import Node
from onnxray.report.runs import Run
from onnxray.text.units import format_portion
from onnxray.web.api.parameters import LARGEST_ID, Parameters, Text, choice, whole
from onnxray.web.api.routes import VERSION
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.common import pages, read_parameters, render_tab, tab
from onnxray.web.dashboard.formats import dims

_NEVER_MEASURED: dict[Figure, str] = {
    "time": "No run of this version has measured the time of its nodes.",
    "error": "No run of this version has measured the error of its nodes. That takes a run against "
    "another version whose outputs differ.",
}


class Measurements(Record):
    run: int | None
    title: str
    remarks: list[str]
    amounts: dict[int, float]  # By node: milliseconds, or a relative error.
    runs: list[tuple[int | None, str]]  # Those that have this figure, each with a label.


def measurements(figures: NodeFigures, figure: Figure, ref: str | None) -> Measurements:
    """Of that run, or else of the first that has the figure. Raises NotFound if there are none."""
    choices = figures.runs_by_figure()[figure]
    if ref is None and not choices:
        raise NotFound("run_not_found", _NEVER_MEASURED[figure])
    run = figures.run(ref) if ref else choices[0]
    amounts, remarks = _times(figures, run) if figure == "time" else _errors(run)
    if run.id not in {each.id for each in choices}:
        choices.append(run)
    name = "Measured time" if figure == "time" else "Isolated error"
    return Measurements(
        run=run.id,
        title=f"{name} in run {_label(run, figure)}",
        remarks=[_setting(run), *remarks],
        amounts=amounts,
        runs=[(each.id, f"Run {_label(each, figure)}") for each in choices],
    )


def _times(figures: NodeFigures, run: Run) -> tuple[dict[int, float], list[str]]:
    times = figures.times(run)
    if times is None:
        raise NotFound("profile_not_found", f"Run {run.id} did not measure the time of its nodes.")
    remarks = ["A node that the runtime folded, or fused into another, has no time of its own."]
    unplaced = 1 - sum(times.milliseconds.values()) / times.total_ms if times.total_ms else 0
    if unplaced >= 0.001:
        remarks.append(f"{format_portion(unplaced)} of the time could not be traced to a node.")
    return times.milliseconds, remarks


def _errors(run: Run) -> tuple[dict[int, float], list[str]]:
    errors = node_errors(run)
    if run.against is None or not errors:
        raise NotFound("errors_not_found", f"Run {run.id} did not measure the error of its nodes.")
    remarks = ["The error that a node adds when its inputs are the base's. A group shows its worst node."]
    if not run.against.node_errors:
        remarks.append("This run kept only its suspects.")
    return errors, remarks


def _label(run: Run, figure: Figure) -> str:
    if figure == "error" and run.against:
        return f"{run.id} against {run.against.version}"
    return f"{run.id} on {run.runner}"


def _setting(run: Run) -> str:
    inputs = f"the samples {run.samples}" if run.samples else "generated inputs"
    sizes = f", {dims(run.dims)}" if run.dims else ""
    return f"{run.runtime.in_words if run.runtime else 'Run'} on {inputs}{sizes}."


_MOST_LISTED_VALUES = 64


class _Choice(Parameters):
    id = whole(0, LARGEST_ID, "The node.", required=True)
    target = Text("Whose issues with the node to show.", load_default=None)
    run = Text("Whose figures of the node to show.", load_default=None)


class _Colouring(Parameters):
    colour = choice(get_args(Figure), "The figure.", required=True)
    run = Text(
        "By default, the version's own run that has the figure, or else the newest.", load_default=None
    )


@tab("/graph")
def graph_page(stored: StoredReport) -> str:
    runs = NodeFigures(current_catalog(), stored).runs_by_figure()
    return render_tab("graph", stored, targets=stored.compatibility(), runs_by_figure=runs)


@pages.get(f"{VERSION}/graph/<any(outline, names):part>")
def graph_data(model: str, ref: str, part: str) -> Response:
    return Response(graph_json(current_catalog().report(model, ref), part), mimetype="application/json")


@pages.get(f"{VERSION}/graph/measurements")
def graph_measurements(model: str, ref: str) -> Response:
    figures = NodeFigures(current_catalog(), current_catalog().report(model, ref))
    given = read_parameters(_Colouring())
    found = measurements(figures, given["colour"], given["run"])
    return Response(msgspec.json.encode(found), mimetype="application/json")


@pages.get(f"{VERSION}/graph/node")
def graph_node(model: str, ref: str) -> str:
    stored = current_catalog().report(model, ref)
    given = read_parameters(_Choice())
    found, chosen = stored.node(given["id"]), given["target"]
    values = found.inputs[:_MOST_LISTED_VALUES] + found.outputs[:_MOST_LISTED_VALUES]
    figures = NodeFigures(current_catalog(), stored)
    run = figures.run(given["run"]) if given["run"] else None
    return render_template(
        "parts/node.html",
        version=stored.version,
        node=found,
        most_values=_MOST_LISTED_VALUES,
        slots=_slot_names(found, stored.input_names(found)),
        run=run,
        times=figures.times(run) if run else None,
        error=node_errors(run).get(found.id) if run else None,
        tensors={value.tensor: stored.tensor(value.tensor) for value in values if value.tensor is not None},
        findings=[
            finding
            for finding in stored.findings()
            if any(place.node_id == found.id for place in finding.places)
        ],
        issues=[
            (entry, issue)
            for entry in ([stored.compatibility_with(chosen)] if chosen else [])
            for issue in entry.issues
            if found.id in issue.node_ids
        ],
    )


def _slot_names(node: Node, formal: list[str]) -> list[str]:
    """Returns a name for each input. Where there are more inputs than names, the last name takes the rest."""
    count = len(node.inputs)
    if not formal:
        return [f"input {slot}" for slot in range(count)]
    if count <= len(formal):
        return formal[:count]
    *single, variadic = formal
    return single + [f"{variadic}[{index}]" for index in range(count - len(single))]
