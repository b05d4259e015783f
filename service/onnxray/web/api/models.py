"""Models, and their figures over time."""

import csv
import io
from datetime import datetime
from typing import Any

import msgspec
from flask import Response, request

from onnxray.registry.records import Page, Window
from onnxray.registry.runs.history import HistoryEntry, whole_history, with_runs
from onnxray.registry.scenarios.version_scenarios import scenario_history
from onnxray.registry.search import VersionQuery
from onnxray.registry.versions import edits
from onnxray.report.input_sizes import format_settings
from onnxray.text.cleaning import printable
from onnxray.web.api.answers import Model, linked_model, list_of, listing, next_url
from onnxray.web.api.parameters import HistorySearch, ModelSearch
from onnxray.web.api.routes import NOTHING, TEXT, ResponseSpec, Routes
from onnxray.web.context import current_access, current_catalog, current_registry

routes = Routes("models", __name__, description="A model is a name, created by its first upload.")


@routes.operation("GET /models", list_of(Model), query=ModelSearch)
def list_models(search: tuple[Window, str | None]) -> object:
    """List models

    The one with the newest upload first.
    """
    return listing(current_catalog().models(*search), linked_model)


@routes.operation("GET /models/<model>", Model)
def get_model(model: str) -> Model:
    """Get a model"""
    return linked_model(current_catalog().model(model))


@routes.operation("DELETE /models/<model>", NOTHING, scope="admin")
def delete_model(model: str) -> None:
    """Delete a model

    With all its versions, aliases and its policy, and the files that no other model uses.
    """
    edits.delete_model(current_registry(), current_access(), model)


@routes.operation(
    "GET /models/<model>/history",
    ResponseSpec(list_of(HistoryEntry), other_types={"text/csv": TEXT}),
    query=HistorySearch,
)
def get_history(search: tuple[Window, tuple[dict[str, Any], VersionQuery]], model: str) -> object:
    """Get a model's figures over time

    One entry for each version that has a report, newest first, with its verdict and what its headline run measured.
    """
    window, (options, query) = search
    if options["format"] == "csv" and options["scenario"] is None and not request.args.get("limit"):
        return _as_csv(whole_history(current_catalog(), model, query, window), model)
    if options["scenario"] is None:
        page = current_catalog().history(model, query, window)
    else:
        page = scenario_history(current_catalog(), model, options["scenario"], query, window, options["wait"])
    entries = with_runs(current_catalog(), model, page, options["scenario"])
    return _as_csv(entries, model) if options["format"] == "csv" else listing(entries)


def _as_csv(page: Page[HistoryEntry], model: str) -> Response:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(HistoryEntry.__struct_fields__)
    writer.writerows(map(_cell, msgspec.structs.astuple(point)) for point in page.items)
    response = Response(text.getvalue(), mimetype="text/csv")
    response.headers.set("Content-Disposition", "attachment", filename=f"{model}-history.csv")
    if following := next_url(page):
        response.headers["Link"] = f'<{following}>; rel="next"'
    return response


def _cell(value: object) -> object:
    match value:
        case bool():
            return str(value).lower()
        case datetime():
            return msgspec.to_builtins(value)
        case dict():
            return _cell(" ".join(format_settings(value)))
        case str():
            # A spreadsheet would run these as formulas, also after a semicolon where that parts the cells.
            pieces = printable(value).split(";")
            return ";".join("'" * piece.lstrip(' "').startswith(tuple("=+-@")) + piece for piece in pieces)
    return value
