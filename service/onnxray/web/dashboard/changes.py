"""What changed between two versions, and what the gate made of it."""

from contextlib import suppress
from typing import Literal, get_args

from flask import render_template

from onnxray.compare import Diff
from onnxray.compare.changes.notes import attribute_note, weight_note
from onnxray.compare.records import ChangedNode, ModuleChange
from onnxray.registry.errors import Conflict, Invalid, NotFound
from onnxray.registry.names import split_address
from onnxray.registry.records import Window
from onnxray.registry.reports.diffs import DiffDigest, StoredDiff
from onnxray.registry.reports.stored import NodeQuery, StoredReport
from onnxray.registry.search import VersionQuery
from onnxray.registry.versions import verdicts
from onnxray.render.diff import by_parent
from onnxray.report.base import Record
from onnxray.report.graph import lineage
from onnxray.web.api.parameters import Parameters, Text, choice
from onnxray.web.api.routes import VERSION
from onnxray.web.context import current_catalog
from onnxray.web.dashboard.common import ShownVerdict, find_gate, pages, read_parameters
from onnxray.web.dashboard.formats import literal

_SUGGESTED_VERSIONS = 100
_PLACES = 4

Side = Literal["base", "head"]


class _Sides(Parameters):
    base = Text(longest=300)
    head = Text(longest=300)
    side = choice(get_args(Side), "The one whose graph is drawn.", load_default="head")


@pages.get("/diff")
def comparison() -> str | tuple[str, int]:
    catalog = current_catalog()
    suggestions = catalog.versions(None, VersionQuery(analysed=True), Window(_SUGGESTED_VERSIONS)).items
    try:
        given = read_parameters(_Sides())
        if not {"base", "head"} <= given.keys():
            return render_template("diff_choice.html", suggestions=suggestions)
        versions = catalog.pair(given["base"], given["head"])
    except (Invalid, NotFound) as refusal:
        form = render_template("diff_choice.html", suggestions=suggestions, error=refusal.detail)
        return form, refusal.status
    for version in versions:
        if version.summary is None:
            return render_template("version/no_report.html", version=version)
    base, head = (catalog.report(version.model, version.version) for version in versions)
    changes = StoredDiff(base, head).whole()
    side: Side = given["side"]
    return render_template(
        "diff.html",
        base=base.version,
        head=head.version,
        diff=changes,
        gate=find_gate(head, base.version.version) if base.version.model == head.version.model else None,
        children=by_parent(changes.modules, lambda module: module.path),
        side=side,
        marks=change_marks(changes, side),
        node_notes=node_notes,
        weight_note=weight_note,
        suggestions=suggestions,
    )


@pages.get(f"{VERSION}/changes")
def digest(model: str, ref: str) -> str:
    """The top of a version's overview. It may wait for a worker, so the page does not wait for it."""
    catalog = current_catalog()
    head = catalog.report(model, ref)
    gate = find_gate(head)
    base = _baseline(head, gate)
    changes = StoredDiff(base, head).digest() if base else None
    places = _busiest_modules(changes, gate) if changes else []
    return render_template(
        "parts/digest.html",
        head=head.version,
        base=base and base.version,
        gate=gate,
        diff=changes,
        places=[(module, _side_with(module.path, head)) for module in places],
    )


@pages.get(f"{VERSION}/gate")
def badge(model: str, ref: str) -> str:
    stored = current_catalog().report(model, ref)
    return render_template(
        "parts/gate_badge.html",
        version=stored.version,
        gate=find_gate(stored),
        has_policy=current_catalog().model(model).has_policy,
    )


def _busiest_modules(changes: DiffDigest, gate: ShownVerdict | None) -> list[ModuleChange]:
    """Returns a few modules that hold most of the changes, each named as closely as one path can.

    If a rule has failed, only the modules that hold its causes count, so that the page blames nothing else.
    """
    children = by_parent(changes.modules, lambda module: module.path)
    places = []
    for module in children[""]:
        while len(inner := children[module.path]) == 1 and inner[0].change_count == module.change_count:
            module = inner[0]
        places.append(module)
    results = gate.verdict.results if gate else []
    blamed = [
        cause.module for result in results if not result.passed for cause in result.causes if cause.module
    ]
    if blamed:
        places = [place for place in places if any(place.path in lineage(module) for module in blamed)]
    places.sort(key=lambda module: (abs(module.weight_bytes.delta or 0), module.change_count), reverse=True)
    return places[:_PLACES]


def _side_with(module: str, head: StoredReport) -> Side:
    """Returns a side whose graph has this module of a diff. The head may have lost it, or only its name."""
    return "head" if head.nodes(NodeQuery(module=module), Window(1)).total else "base"


def _baseline(head: StoredReport, gate: ShownVerdict | None) -> StoredReport | None:
    """The gate's; or the version before, if that is gone or is this version itself. An unjudged fix's is its source."""
    catalog = current_catalog()
    version = head.version
    if version.derived_from and not (gate and gate.verdict.baseline):
        with suppress(NotFound, Conflict):
            return catalog.report(*split_address(version.derived_from))
        return None
    label = gate.verdict.baseline if gate else verdicts.usual_baseline_label(catalog, head)
    if label and label != version.version:
        with suppress(NotFound, Conflict):
            return catalog.report(version.model, label)
    earlier = catalog.versions(
        version.model, VersionQuery(until=version.created_at, analysed=True), Window(1)
    )
    return catalog.report(version.model, earlier.items[0].version) if earlier.items else None


class Mark(Record, array_like=True):
    """What a diff says of one node, for colouring its side's graph."""

    kind: Literal["added", "removed", "changed", "weights"]
    notes: list[str]


def change_marks(changes: Diff, side: Side) -> dict[int, Mark]:
    marks: dict[int, Mark] = {}
    head = side == "head"
    for lone in changes.nodes.added if head else changes.nodes.removed:
        marks[lone.id] = Mark("added" if head else "removed", [])
    for node in changes.nodes.changed:
        marks[node.head_id if head else node.base_id] = Mark("changed", node_notes(node))
    notes = [
        (weight.head if head else weight.base, weight_note(weight)) for weight in changes.weights.changed
    ] + [
        (weight, "added" if head else "removed")
        for weight in (changes.weights.added if head else changes.weights.removed)
    ]
    for weight, note in notes:
        for node_id in weight.node_ids:
            marks.setdefault(node_id, Mark("weights", [])).notes.append(f"{weight.name}: {note}")
    return marks


def node_notes(node: ChangedNode) -> list[str]:
    attributes = [
        f"{name}: {attribute_note(node.op_type, name, c, literal)}" for name, c in node.attributes.items()
    ]
    return attributes + [
        f"{slot}: {change.base or 'absent'} → {change.head or 'absent'}"
        for slot, change in node.rewired.items()
    ]
