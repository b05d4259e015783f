"""The lists of all models and of all analyses."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from flask import Blueprint, render_template, request
from werkzeug.datastructures import MultiDict

from onnxray.compare.figures import FIGURES
from onnxray.registry import names
from onnxray.registry.errors import Invalid, NotFound
from onnxray.registry.records import Model, Version, Window
from onnxray.registry.reports import team_targets
from onnxray.registry.search import VersionQuery
from onnxray.report.findings import FINDING_SEVERITIES
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.targets.catalog import miscased_operator
from onnxray.web.api.parameters import ModelSearch, VersionSearch
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.addresses import given_parameters, read_parameters
from onnxray.web.dashboard.charts import Chart, chart
from onnxray.web.dashboard.gate import ShownVerdict, recorded_gate

pages = Blueprint("browse", __name__)

_MODELS_ON_A_PAGE = 20
_TREND_VERSIONS = 20
_RECENT = 8


@dataclass(frozen=True)
class ModelRow:
    model: Model
    analysed: Version | None  # The newest version that has a report.
    gate: ShownVerdict | None
    size: Chart
    macs: Chart


@pages.get("/")
def home() -> tuple[str, int]:
    catalog = current_catalog()
    try:
        window, text = read_parameters(ModelSearch(), limit=str(_MODELS_ON_A_PAGE))
        models = catalog.models(window, text)
        recent = catalog.versions(None, VersionQuery(q=text), Window(_RECENT)).items
    except Invalid as refusal:
        return render_template("home.html", error=refusal.detail), refusal.status
    page = render_template(
        "home.html",
        models=models,
        window=window,
        text=text,
        pattern=catalog.access.pattern,
        rows=[_model_row(model) for model in models.items],
        recent=recent,
    )
    return page, 200


@pages.get("/versions")
def analyses() -> tuple[str, int]:
    given = _version_filters()
    form = partial(
        render_template,
        "analyses.html",
        given=given,
        further=_further_filters(given),
        targets=team_targets.target_ids(current_registry()),
        finding_codes=sorted(FINDING_SEVERITIES | RUN_FINDING_SEVERITIES),
    )
    if "verdict" in given and "target" not in given:
        return form(error="A verdict needs a target. Choose one, or clear the verdict."), 422
    try:
        window, query = read_parameters(VersionSearch(), given)
        return form(page=current_catalog().versions(None, query, window)), 200
    except Invalid as refusal:
        return form(error=refusal.detail), refusal.status


@pages.get("/upload/destination")
def upload_destination() -> str:
    """Tells the upload dialog whose history a file would join. It is empty for a new name."""
    name = request.args.get("model", "")
    with suppress(NotFound, Invalid):
        names.check_model_name(name)
        return render_template("parts/upload_destination.html", model=current_catalog().model(name))
    return ""


def _version_filters() -> MultiDict[str, str]:
    """The filters as they will apply, so that the form can show just those."""
    given = given_parameters()
    typed = " ".join(given.poplist("op_type")).replace(",", " ").split()
    for op_type in typed:
        given.add("op_type", miscased_operator(op_type) or op_type)
    if "target" in given:
        given.setdefault("verdict", "blocked")
    return given


def _further_filters(given: MultiDict[str, str]) -> list[tuple[str, str]]:
    """Those that an address may hold and the form has no field for."""
    further = [(name, text) for name in ("commit", "tag", "since", "until") for text in given.getlist(name)]
    return further + [("finding", code) for code in given.getlist("finding")[1:]]


def _model_row(model: Model) -> ModelRow:
    query = VersionQuery(analysed=True)
    versions = current_catalog().versions(model.name, query, Window(_TREND_VERSIONS)).items
    size, macs = (chart(FIGURES[name], versions) for name in ("file_bytes", "macs"))
    gate = recorded_gate(model.latest) if model.latest else None
    return ModelRow(model, versions[0] if versions else None, gate, size, macs)
