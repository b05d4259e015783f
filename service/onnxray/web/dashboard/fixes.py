"""A version's fixes: the form that starts one, each one's result, and the links that fill in the form."""

from dataclasses import dataclass

from flask import Blueprint, request

from onnxray.registry.errors import Invalid, NotFound
from onnxray.registry.fixes import VersionFixes
from onnxray.registry.names import split_address
from onnxray.registry.records import UploadedFile, Version
from onnxray.registry.reports import team_targets
from onnxray.registry.reports.stored import StoredReport
from onnxray.render.fix import figures_table, verification_text
from onnxray.report.compatibility import Issue
from onnxray.report.findings import CLEANED_UP, PRECISIONS
from onnxray.report.fixes import Fix
from onnxray.report.input_sizes import format_settings, parse_dims, parse_shapes
from onnxray.web.api.parameters import Paged
from onnxray.web.context import current_catalog, current_registry
from onnxray.web.dashboard.addresses import read_parameters, version_url
from onnxray.web.dashboard.formats import may
from onnxray.web.dashboard.tabs import render_tab, tab

pages = Blueprint("fixes", __name__)


@dataclass(frozen=True)
class FixedModel:
    version: Version
    files: list[UploadedFile]


@tab(pages, "/fixes")
def listing(stored: StoredReport) -> str:
    window, _ = read_parameters(Paged())
    try:
        dims, shapes = parse_dims(request.args.getlist("dim")), parse_shapes(request.args.getlist("shape"))
    except ValueError as error:
        raise Invalid("invalid_parameter", str(error)) from None
    return render_tab(
        "fixes",
        stored,
        page=_fixes_of(stored).page(window),
        window=window,
        targets=team_targets.target_ids(current_registry()),
        dims=dims,
        shapes=shapes,
        runs_are_off=current_registry().settings.run == "off",
    )


@tab(pages, "/fixes/<fix>")
def page(stored: StoredReport, fix: str) -> str:
    found = _fixes_of(stored).get(fix)
    return render_tab(
        "fix",
        stored,
        fix=found,
        figures=figures_table(found.before, found.after) if found.before and found.after else None,
        verification=verification_text(found),
        result=_fixed_model(found, stored.version),
        again_url=_form_with_options_of(found, stored.version),
    )


@pages.app_template_global()
def fix_url_for_code(version: Version, code: str) -> str | None:
    """Returns the address of the form that mends a finding or makes a saving, or None if there is none to offer."""
    if code not in CLEANED_UP and code not in PRECISIONS:
        return None
    return _form_url(version, precision=PRECISIONS.get(code))


@pages.app_template_global()
def fix_url_for_issue(version: Version, target: str, issue: Issue) -> str | None:
    """Returns the address of the form that mends a target's issue, or None if there is none to offer."""
    if issue.fix in (None, "none") or version.summary is None:
        return None
    return _form_url(
        version, target=target, dim=format_settings(version.summary.dims) if issue.fix == "dims" else []
    )


def _form_url(version: Version, **chosen: object) -> str | None:
    can_fix = may("write") and version.files_kept and current_registry().settings.run == "on"
    return version_url(version, "fixes.listing", **chosen) if can_fix else None


def _form_with_options_of(fix: Fix, version: Version) -> str | None:
    options = fix.options
    return _form_url(
        version,
        target=fix.target,
        precision="int8" if options.int8 else "float16" if options.float16 else None,
        min_cosine=options.min_cosine,
        samples=fix.samples,
        dim=format_settings(options.dims),
        shape=format_settings(options.shapes),
    )


def _fixes_of(stored: StoredReport) -> VersionFixes:
    return VersionFixes(current_catalog(), stored.version.model, stored.version.version)


def _fixed_model(fix: Fix, source: Version) -> FixedModel | None:
    """Returns None also if the result was deleted, its label was used again, or the token does not see it."""
    if fix.stored_as is None:
        return None
    catalog, address = current_catalog(), split_address(fix.stored_as)
    try:
        result = FixedModel(catalog.version(*address), catalog.files(*address))
    except NotFound:
        return None
    return result if result.version.derived_from == source.subject else None
