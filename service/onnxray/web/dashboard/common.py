"""What the pages share: their blueprint, their addresses, a version's tabs, and the verdict that they show."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any
from urllib.parse import urlencode

import marshmallow as ma
import msgspec
from flask import Blueprint, render_template, request, url_for
from werkzeug.datastructures import MultiDict

from onnxray.gate import Verdict
from onnxray.gate.bundles.checking import BundleVerdict
from onnxray.registry.bundles.reading import bundle_of
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.evidence import RunsPending
from onnxray.registry.hiding import visible_verdict
from onnxray.registry.history import policies
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.records import Version
from onnxray.registry.reports.stored import StoredReport
from onnxray.registry.versions.verdicts import VersionGate, usual_baseline_label
from onnxray.web.api.parameters import load_query
from onnxray.web.api.routes import PREFIX, VERSION
from onnxray.web.context import current_catalog

pages = Blueprint(
    "dashboard", __name__, template_folder="templates", static_folder="static", static_url_path="/assets"
)

PAGE_ROWS = 50

# What people type or paste, often with a stray space.
_TYPED = ("q", "branch", "commit", "op_type", "tag", "base", "head")


def version_url(version: Version, page: str = "overview", **values: Any) -> str:
    return url_for(f"dashboard.{page}", model=version.model, ref=version.version, **values)


def node_url(version: Version, node_id: int, **values: Any) -> str:
    return version_url(version, "graph_page", node=node_id, **values)


def diff_url(base: Version, head: Version, **values: Any) -> str:
    return url_for("dashboard.comparison", base=base.subject, head=head.subject, **values)


def api_url(*parts: str) -> str:
    """The parts are names of models and versions, which need no escaping."""
    return "/".join([request.script_root + PREFIX, *parts])


def version_api_url(version: Version, *parts: str) -> str:
    return api_url("models", version.model, "versions", version.version, *parts)


def this_page(**changes: object) -> str:
    """The current address with some parameters replaced, or dropped if None."""
    kept = [(name, value) for name, value in request.args.items(multi=True) if value and name not in changes]
    return "?" + urlencode(kept + [pair for pair in changes.items() if pair[1] is not None])


def given_parameters() -> MultiDict[str, str]:
    """The address's parameters that are not blank, with typed text trimmed."""
    pairs = [
        (name, text.strip() if name in _TYPED else text) for name, text in request.args.items(multi=True)
    ]
    return MultiDict([(name, text) for name, text in pairs if text])


def read_parameters(schema: ma.Schema, given: MultiDict[str, str] | None = None, /, **fixed: str) -> Any:
    """As the API reads them, except that strangers are ignored: mail and chat programs add their own."""
    values = (given_parameters() if given is None else given).to_dict(flat=False)
    values |= {"limit": [str(PAGE_ROWS)]} | {name: [value] for name, value in fixed.items()}
    return load_query(schema, MultiDict({name: values[name] for name in schema.fields if name in values}))


View = Callable[..., str]


def tab(path: str) -> Callable[[View], View]:
    """The view gets the stored report. A version that has none shows why, at any of its addresses."""

    def register(view: View) -> View:
        @wraps(view)
        def with_report(model: str, ref: str, **values: Any) -> str:
            version = current_catalog().version(model, ref)
            if version.summary is None:
                return render_template("version/no_report.html", version=version)
            return view(current_catalog().report(model, version.version), **values)

        pages.get(VERSION + path)(with_report)
        return view

    return register


def render_tab(name: str, stored: StoredReport, **values: object) -> str:
    version = stored.version
    return render_template(f"version/{name}.html", version=version, summary=version.summary, **values)


# Which verdict a page shows: the one that the version's build was given, or else the stored policy's.


@dataclass(frozen=True)
class ShownVerdict:
    verdict: Verdict
    recorded: bool
    against_other: bool = False  # It is against a version that is not the baseline, so it decides nothing.
    bundle: str | None = None  # Set if it is what this bundle's verdict says of one part.


def recorded_gate(version: Version) -> ShownVerdict | None:
    """Decodes no report. A build that had no rules to check counts as none.

    A bundle's part may have a verdict of its own too. That one is shown, unless it hides a failure.
    """
    own = VersionGate(current_catalog(), version.model, version.version).recorded()
    shown = [ShownVerdict(own, recorded=True)] if own else []
    if bundle := bundle_of(current_catalog(), version):
        whole = ReleaseGate(current_catalog(), bundle, version.version).recorded()
        if isinstance(whole, BundleVerdict):
            part = version.model.removeprefix(f"{bundle}.")
            shown.append(ShownVerdict(whole.about(part), recorded=True, bundle=bundle))
    return min(
        (each for each in shown if each.verdict.results), key=lambda each: each.verdict.passed, default=None
    )


def find_gate(stored: StoredReport, baseline: str | None = None) -> ShownVerdict | None:
    """Returns the recorded verdict, or else the stored policy's: against `baseline`, if that is given.

    Looking at a page starts no run, so it returns None if the stored policy needs one that has not ended.
    """
    if gate := recorded_gate(stored.version):
        return gate
    own = policies.find_policy(current_catalog(), MODELS, stored.version.model)
    if own is None:
        return None
    policy = msgspec.structs.replace(own.policy, baseline=baseline or own.policy.baseline)
    try:
        verdict = VersionGate(current_catalog(), stored.version.model, stored.version.version).judge(
            policy, wait=None
        )
        against_other = bool(baseline) and baseline != usual_baseline_label(current_catalog(), stored)
        verdict = visible_verdict(current_catalog().access, verdict)
        return ShownVerdict(verdict, recorded=False, against_other=against_other)
    except RunsPending:
        return None
