"""The lists of models, analyses and bundles, and the history of each model and bundle."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

from flask import render_template, url_for
from werkzeug.datastructures import MultiDict

from onnxray.compare.figures import FIGURES
from onnxray.gate import STARTER_POLICY
from onnxray.gate.bundles.changes import BundleDiff
from onnxray.registry.bundles import reading
from onnxray.registry.bundles.reading import Bundle, Release, ReleaseOutline
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.errors import Conflict, Invalid, NotFound
from onnxray.registry.history import policies
from onnxray.registry.history.kinds import BUNDLES, MODELS, History
from onnxray.registry.records import Model, Version, Window
from onnxray.registry.reports import team_targets
from onnxray.registry.runs.current import current_runs
from onnxray.registry.search import VersionQuery
from onnxray.report.findings import FINDING_SEVERITIES
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.targets.catalog import miscased_operator
from onnxray.web.api.bundles import ReleaseSearch
from onnxray.web.api.parameters import ModelSearch, VersionSearch
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.charts import Chart, axis_labels, chart, runner_charts
from onnxray.web.dashboard.common import ShownVerdict, given_parameters, pages, read_parameters, recorded_gate
from onnxray.web.dashboard.formats import TRACKED_FIGURES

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
        return form(error="A verdict needs a target. Choose one, or press Filter to drop the verdict."), 422
    try:
        window, query = read_parameters(VersionSearch(), given)
        return form(page=current_catalog().versions(None, query, window)), 200
    except Invalid as refusal:
        return form(error=refusal.detail), refusal.status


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


# One model's history: charts, its versions and its policy.


_CHART_VERSIONS = 100


@pages.get("/models/<model>")
def model_page(model: str) -> str:
    catalog = current_catalog()
    window, query = read_parameters(VersionSearch())
    listed = catalog.versions(model, query, window)
    charted = catalog.versions(model, query, Window(_CHART_VERSIONS, cursor=window.cursor)).items
    analysed = [version for version in reversed(charted) if version.summary]
    runs = current_runs(catalog, model, [version.version for version in analysed])
    filter_names = VersionSearch().fields.keys() - {"limit", "offset", "cursor"}
    filters: dict[str, Any] = {
        name: texts for name, texts in given_parameters().lists() if name in filter_names
    }
    return render_template(
        "model.html",
        csv_url=url_for("models.get_history", model=model, format="csv", **filters),
        is_filtered=bool(filters),
        model=catalog.model(model),
        page=listed,
        analysed=analysed,
        earlier={version.version: before for before, version in pairwise(analysed)},
        runs=runs,
        axis=axis_labels([version.version for version in analysed]),
        runner_charts=runner_charts(analysed, runs),
        charts=[chart(FIGURES[name], charted) for name in TRACKED_FIGURES],
        **_policy_editor(MODELS, model, STARTER_POLICY),
    )


def _policy_editor(history: History, name: str, starter: str) -> dict[str, object]:
    """Returns what parts/policy.html shows."""
    stored = policies.find_policy(current_catalog(), history, name)
    warnings = policies.warnings_about(current_catalog(), history, name, stored.policy) if stored else []
    return {"policy": stored, "policy_doubts": warnings, "starter_policy": starter}


# The list of bundles, a bundle's history, and one of its versions.


_RELEASE_ROWS = "20"
_BUNDLE_STARTER_POLICY = f"""{STARTER_POLICY}
# The rules above apply to each part. These are for all parts together.
total:
  file_bytes: {{max_increase: 10%}}
"""


@pages.get("/bundles")
def bundle_list() -> str:
    window, text = read_parameters(ModelSearch(), limit=_RELEASE_ROWS)
    page = reading.list_bundles(current_catalog(), window, text)
    latest = {bundle.name: _latest_release(bundle) for bundle in page.items}
    return render_template("bundles/list.html", page=page, window=window, latest=latest)


@pages.get("/bundles/<bundle>")
def bundle_page(bundle: str) -> str:
    catalog = current_catalog()
    window, filters = read_parameters(ReleaseSearch(), limit=_RELEASE_ROWS)
    return render_template(
        "bundles/history.html",
        bundle=reading.get_bundle(catalog, bundle),
        page=reading.list_outlines(catalog, bundle, window, filters.get("branch", "").strip()),
        window=window,
        **_policy_editor(BUNDLES, bundle, _BUNDLE_STARTER_POLICY),
    )


@pages.get("/bundles/<bundle>/versions/<ref>")
def release_page(bundle: str, ref: str) -> str:
    catalog = current_catalog()
    found = reading.get_release(catalog, bundle, ref)
    verdict = ReleaseGate(catalog, bundle, found.version).recorded()
    return render_template(
        "bundles/release.html",
        bundle=reading.get_bundle(catalog, bundle),
        release=found,
        verdict=verdict,
        diff=_changes_since(verdict.baseline if verdict else None, found),
    )


def _latest_release(bundle: Bundle) -> ReleaseOutline | None:
    with suppress(NotFound):  # It may have been deleted since the list was read.
        return reading.get_outline(current_catalog(), bundle.name, bundle.latest) if bundle.latest else None
    return None


def _changes_since(baseline: str | None, head: Release) -> BundleDiff | None:
    if baseline:
        with suppress(NotFound, Conflict):  # It may have been deleted since.
            return reading.diff_releases(current_catalog(), head.bundle, baseline, head.version)
    return None
