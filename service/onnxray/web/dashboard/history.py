"""One model's history: charts, its versions and its policy."""

from itertools import pairwise

from flask import Blueprint, render_template

from onnxray.compare.figures import FIGURES
from onnxray.gate import STARTER_POLICY
from onnxray.registry.history import policies
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.records import Window
from onnxray.registry.runs.current import current_runs
from onnxray.web.api.parameters import VersionSearch
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.addresses import read_parameters
from onnxray.web.dashboard.charts import axis_labels, chart, runner_charts
from onnxray.web.dashboard.formats import TRACKED_FIGURES

pages = Blueprint("history", __name__)

_CHART_VERSIONS = 100


@pages.get("/models/<model>")
def page(model: str) -> str:
    catalog = current_catalog()
    window, query = read_parameters(VersionSearch())
    listed = catalog.versions(model, query, window)
    charted = catalog.versions(model, query, Window(_CHART_VERSIONS, cursor=window.cursor)).items
    analysed = [version for version in reversed(charted) if version.summary]
    runs = current_runs(catalog, model, [version.version for version in analysed])
    stored = policies.find_policy(catalog, MODELS, model)
    return render_template(
        "model.html",
        model=catalog.model(model),
        page=listed,
        analysed=analysed,
        earlier={version.version: before for before, version in pairwise(analysed)},
        runs=runs,
        axis=axis_labels([version.version for version in analysed]),
        runner_charts=runner_charts(analysed, runs),
        charts=[chart(FIGURES[name], charted) for name in TRACKED_FIGURES],
        policy=stored,
        policy_doubts=policies.warnings_about(catalog, MODELS, model, stored.policy) if stored else [],
        starter_policy=STARTER_POLICY,
    )
