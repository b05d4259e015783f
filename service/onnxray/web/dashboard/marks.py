"""What a diff says of each node of one side, for colouring its graph."""

from typing import Literal

from onnxray.compare import Diff
from onnxray.compare.changes.notes import attribute_note, weight_note
from onnxray.compare.records import ChangedNode
from onnxray.report.base import Record
from onnxray.web.dashboard.formats import literal

Side = Literal["base", "head"]


class Mark(Record, array_like=True):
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
