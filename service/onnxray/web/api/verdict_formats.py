"""A verdict in each of the forms that the API gives."""

import shlex
from contextlib import suppress
from typing import cast

from flask import Response, request, url_for
from msgspec.structs import replace

from onnxray.compare import Diff
from onnxray.gate import Verdict
from onnxray.gate.bundles.changes import brief_outline
from onnxray.gate.bundles.checking import BundleVerdict, troubled_parts
from onnxray.registry.bundles.reading import diff_releases
from onnxray.registry.errors import Conflict, NotFound
from onnxray.registry.history.gate import Gate
from onnxray.registry.reports.diffs import StoredDiff
from onnxray.render.comment import is_worth_a_comment, verdict_comment
from onnxray.render.verdict import verdict_junit, verdict_markdown, verdict_outline
from onnxray.text.blocks import Block
from onnxray.text.plain import STYLES_HEADER, to_text
from onnxray.web.api.routes import TEXT

MARKDOWN, JUNIT, PLAIN = "text/markdown", "application/xml", "text/plain"
FORMATS = ("json", "markdown", "junit", "comment", "text")
MEDIA_TYPES = {MARKDOWN: TEXT, JUNIT: TEXT, PLAIN: TEXT}

# On a comment: "false" if it would tell a reviewer nothing, as for an unchanged model that passes.
NOTABLE_HEADER = "Onnxray-Notable"
_MOST_PRINTED_RULES = 12  # Of a release.


def answer(verdict: Verdict, gate: Gate, form: str) -> Verdict | Response:
    if form == "comment":
        return _comment(verdict, gate)
    if form == "markdown":
        return Response(verdict_markdown(verdict, gate.subject), mimetype=MARKDOWN)
    if form == "junit":
        return Response(verdict_junit(verdict, gate.subject), mimetype=JUNIT)
    if form == "text":
        if isinstance(verdict, BundleVerdict) and len(verdict.results) > _MOST_PRINTED_RULES:
            # Plain text cannot fold a table, and the headline counts the others.
            notable = [result for result in verdict.results if result.status not in ("passed", "skipped")]
            verdict = replace(verdict, results=notable)
        text = to_text(verdict_outline(verdict, gate.subject), styled=STYLES_HEADER in request.headers)
        return Response(text, mimetype=PLAIN)
    return verdict


def _comment(verdict: Verdict, gate: Gate) -> Response:
    service = request.url_root.rstrip("/")
    diff: Diff | None = None
    details: list[Block] = []
    diff_url = None
    with suppress(NotFound, Conflict):  # The baseline may have been deleted since.
        if isinstance(verdict, BundleVerdict):
            details, diff_url = _changed_parts(verdict, gate)
        elif verdict.baseline is not None:
            base, head = (gate.catalog.report(gate.name, label) for label in (verdict.baseline, gate.label))
            diff = cast(Diff, StoredDiff(base, head).digest())  # A comment lists no nodes or weights.
            diff_url = _diff_url(gate.name, verdict.baseline, gate.label)
    flag = ""
    if isinstance(verdict, BundleVerdict):
        verdict, flag = (
            replace(verdict, measurements=verdict.measurements_of(troubled_parts(verdict))),
            " --bundle",
        )
    text = verdict_comment(
        verdict,
        gate.subject,
        diff=diff,
        report_url=f"{service}/{gate.history.noun}s/{gate.name}/versions/{gate.label}",
        diff_url=diff_url,
        accept_command=f'onnxray accept {shlex.quote(gate.subject)} "reason"{flag} --url {shlex.quote(service)}',
        details=details,
    )
    notable = is_worth_a_comment(verdict, diff)
    return Response(text, mimetype=MARKDOWN, headers={NOTABLE_HEADER: str(notable).lower()})


def _changed_parts(verdict: BundleVerdict, gate: Gate) -> tuple[list[Block], str | None]:
    """Returns an outline of the release's changes, and a link to those of the first part that breaks a rule."""
    if verdict.baseline is None or verdict.unchanged:
        return [], None
    troubled = troubled_parts(verdict)
    changes = diff_releases(gate.catalog, gate.name, verdict.baseline, gate.label)
    blamed = [each.part for each in changes.parts if each.part in troubled and each.change == "changed"]
    url = _diff_url(f"{gate.name}.{blamed[0]}", changes.base, changes.head) if blamed else None
    return brief_outline(changes, verdict), url


def _diff_url(model: str, base: str, head: str) -> str:
    return url_for("dashboard.comparison", _external=True, base=f"{model}@{base}", head=f"{model}@{head}")
