"""The list of bundles, a bundle's history, and one of its versions."""

from contextlib import suppress

from flask import Blueprint, render_template

from onnxray.gate import STARTER_POLICY
from onnxray.gate.bundles.changes import BundleDiff
from onnxray.registry.bundles import reading
from onnxray.registry.bundles.reading import Bundle, Release
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.errors import Conflict, NotFound
from onnxray.registry.history import policies
from onnxray.registry.history.kinds import BUNDLES
from onnxray.web.api.bundles import ReleaseSearch
from onnxray.web.api.parameters import ModelSearch
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.addresses import read_parameters

pages = Blueprint("bundles", __name__)

_ROWS = "20"  # Each row reads all the parts of a release.
_STARTER_POLICY = f"""{STARTER_POLICY}
# The rules above apply to each part. These are for all parts together.
total:
  file_bytes: {{max_increase: 10%}}
"""


@pages.get("/bundles")
def listing() -> str:
    window, text = read_parameters(ModelSearch(), limit=_ROWS)
    page = reading.list_bundles(current_catalog(), window, text)
    latest = {bundle.name: _latest_release(bundle) for bundle in page.items}
    return render_template("bundles/list.html", page=page, window=window, latest=latest)


@pages.get("/bundles/<bundle>")
def history(bundle: str) -> str:
    catalog = current_catalog()
    window, filters = read_parameters(ReleaseSearch(), limit=_ROWS)
    stored = policies.find_policy(catalog, BUNDLES, bundle)
    return render_template(
        "bundles/history.html",
        bundle=reading.get_bundle(catalog, bundle),
        page=reading.list_releases(catalog, bundle, window, filters.get("branch", "").strip()),
        window=window,
        policy=stored,
        policy_doubts=policies.warnings_about(catalog, BUNDLES, bundle, stored.policy) if stored else [],
        starter_policy=_STARTER_POLICY,
    )


@pages.get("/bundles/<bundle>/versions/<ref>")
def release(bundle: str, ref: str) -> str:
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


def _latest_release(bundle: Bundle) -> Release | None:
    with suppress(NotFound):  # It may have been deleted since the list was read.
        return reading.get_release(current_catalog(), bundle.name, bundle.latest) if bundle.latest else None
    return None


def _changes_since(baseline: str | None, head: Release) -> BundleDiff | None:
    with suppress(NotFound, Conflict):  # The baseline may have been deleted since.
        return (
            reading.diff_releases(current_catalog(), head.bundle, baseline, head.version)
            if baseline
            else None
        )
    return None
