"""A diff for people: one screen, with what matters first. The JSON holds the rest."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnxray.compare.changes.nodes import describe_node
from onnxray.compare.changes.notes import attribute_note, change_note, weight_note
from onnxray.compare.figures import FIGURES, Figure
from onnxray.compare.records import (
    ChangedNode,
    ChangedWeight,
    Diff,
    FigureChange,
    LoneNode,
    ModuleChange,
    Weight,
)
from onnxray.text.blocks import Block, Bullets, Paragraph, Table, Title, capped, to_markdown
from onnxray.text.units import format_bytes, format_percent, format_shape

# The few rows that best tell where a diff's changes lie. Numbered siblings that changed alike share one.


_NUMBER = re.compile(r"\d+$")
_MAX_DEPTH = 6

T = TypeVar("T")
Children = dict[str, list[ModuleChange]]


@dataclass(eq=False)
class _Row:
    """Some modules, less those of their children that have rows of their own."""

    label: str
    modules: list[ModuleChange]
    less: tuple[ModuleChange, ...] = ()
    depth: int = 0

    def total(self, count: str) -> int:
        return sum(getattr(m, count) for m in self.modules) - sum(getattr(m, count) for m in self.less)

    def changes(self) -> int:
        return self.total("change_count")


def by_parent(modules: Sequence[T], path_of: Callable[[T], str]) -> dict[str, list[T]]:
    """Groups modules by the path of their parent. The root, whose path is empty, is left out."""
    children: dict[str, list[T]] = defaultdict(list)
    for module in filter(path_of, modules):
        children[path_of(module).rpartition("/")[0]].append(module)
    return children


def module_table(modules: list[ModuleChange], limit: int) -> list[Block]:
    children = by_parent(modules, lambda module: module.path)
    if not children:
        return []
    rows = [_Row("", modules[:1])]
    while opened := _open_one(rows, children, limit):
        rows = opened
    by_changes = sorted(rows, key=_Row.changes, reverse=True)
    if len(rows) > limit:
        rest = by_changes[limit - 1 :]
        modules, less = [m for row in rest for m in row.modules], tuple(m for row in rest for m in row.less)
        rows = [
            *sorted(by_changes[: limit - 1], key=rows.index),
            _Row(f"{len(rest):,} others", modules, less),
        ]
    return [Table(["Module", "Nodes", "Weights", "Size"], list(map(_cells, rows)))]


def _open_one(rows: list[_Row], children: Children, limit: int) -> list[_Row] | None:
    """Replaces the shallowest row by its parts, if they fit. A lone row says nothing, so it always opens."""
    for row in sorted(rows, key=lambda row: (row.depth, -row.changes())):
        parts = _split(row, children) if row.depth < _MAX_DEPTH and not row.less else []
        if parts and (len(rows) == 1 or len(rows) - 1 + len(parts) <= limit):
            return [new for old in rows for new in (parts if old is row else [old])]
    return None


def _split(row: _Row, children: Children) -> list[_Row]:
    inside = [module for parent in row.modules for module in children.get(parent.path, ())]
    siblings: Children = {}
    for module in inside:
        siblings.setdefault(_NUMBER.sub("N", module.path.rpartition("/")[2]), []).append(module)
    parts = []
    for members in siblings.values():
        usual = statistics.median_low(m.change_count for m in members)
        groups = (
            [m for m in members if m.change_count <= 2 * usual],
            [m for m in members if m.change_count > 2 * usual],
        )
        parts += [_Row(_label(group), group, depth=row.depth + 1) for group in groups if group]
    own = _Row(f"{row.label or 'The root'}, outside its parts", row.modules, tuple(inside))
    return [*parts, own] if parts and own.changes() else parts


def _label(modules: list[ModuleChange]) -> str:
    levels = zip(*(module.path.split("/") for module in modules), strict=True)
    path = "/".join(names[0] if len(set(names)) == 1 else _NUMBER.sub("N", names[0]) for names in levels)
    return f"{path} ×{len(modules)}" if len(modules) > 1 else path


def _cells(row: _Row) -> list[str]:
    counts = {word: row.total(f"nodes_{word}") for word in ("added", "removed", "changed")}
    nodes = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "same"
    differing = row.total("weights_changed")
    weights = f"{differing:,} differ" if differing else "same"
    if row.less:
        return [row.label, nodes, weights, ""]  # Its size would need the children that did not change.
    retyped = [m.dtype for m in row.modules if m.dtype.base and m.dtype.head and m.dtype.base != m.dtype.head]
    weights = ", ".join(dict.fromkeys(f"{dtype.base} → {dtype.head}" for dtype in retyped)) or weights
    before = format_bytes(sum(module.weight_bytes.base or 0 for module in row.modules))
    after = format_bytes(sum(module.weight_bytes.head or 0 for module in row.modules))
    return [row.label, nodes, weights, after if before == after else f"{before} → {after}"]


BRIEF = 6  # Entries in a list, for a diff that fits one screen.
_NOT_IN_EVERY_REPORT = ("working_memory_bytes", "kv_cache_bytes_per_token", "tree_count", "tree_node_count")


def diff_markdown(diff: Diff, base_label: str = "base", head_label: str = "head") -> str:
    return to_markdown(diff_outline(diff, base_label, head_label))


def diff_outline(diff: Diff, base_label: str, head_label: str, limit: int = BRIEF) -> list[Block]:
    blocks: list[Block] = [Title(f"Changes from {base_label} to {head_label}"), Paragraph(diff.headline)]
    blocks += [Paragraph(warning, "Warning") for warning in diff.warnings]
    blocks += _bullets("Breaking changes", (change.message for change in diff.breaking), limit)
    blocks += _bullets("Interface", (change.message for change in diff.interface), limit)
    if rows := [row for f in FIGURES.values() if (row := _figure_row(f, getattr(diff.summary, f.name)))]:
        blocks.append(Table(["Figure", "Base", "Head", "Change"], rows))
    blocks += _targets(diff, limit)
    blocks += _findings(diff, limit)
    nodes, weights = diff.nodes, diff.weights
    node_entries = len(nodes.added) + len(nodes.removed) + len(nodes.changed)
    weight_entries = len(weights.added) + len(weights.removed) + len(weights.changed)
    # A few changes are best named one by one; many are best summed up.
    if max(node_entries, weight_entries) > BRIEF:
        blocks += module_table(diff.modules, limit + 2)
        operators = [f"{change.op_type} {change.count.delta:+,}" for change in diff.operators]
        blocks += _line("Operators", operators, 2 * limit)
    blocks += _bullets("Nodes", _node_lines(diff, node_entries <= limit, limit), limit)
    if weight_entries <= limit:
        blocks += _bullets("Weights", _weight_lines(diff), limit)
    else:
        blocks.append(Paragraph(_weight_digest(diff), "Weights"))
    blocks += _line(
        "Metadata", [f"{key} {change_note(change)}" for key, change in diff.metadata.items()], limit
    )
    return blocks


def _bullets(label: str, lines: Iterable[str], limit: int) -> list[Block]:
    listed = capped(list(lines), limit)
    return [Bullets(label, listed)] if listed else []


def _line(label: str, items: list[str], limit: int) -> list[Block]:
    return [Paragraph(", ".join(capped(items, limit)), label)] if items else []


def _figure_row(figure: Figure, change: FigureChange) -> list[str] | None:
    # Where one side has no such figure, or was analysed before there was one, nothing changed that it can show.
    is_one_sided = figure.name in _NOT_IN_EVERY_REPORT and change.delta is None
    if change.base == change.head or is_one_sided:
        return None
    delta = "unknown"
    if moved := figure.movement(change):
        delta = moved.sign + moved.amount + (f" ({moved.share})" if moved.share else "")
    title = figure.title if change.complete or change.delta is None else f"{figure.title} (known part)"
    return [title, figure.show(change.base), figure.show(change.head), delta]


def _targets(diff: Diff, limit: int) -> list[Block]:
    groups: dict[str, list[str]] = {}
    for change in sorted(diff.compatibility, key=lambda change: change.head != "blocked"):
        name = change.target
        if change.base == change.head:
            shares = (
                format_percent(share or 0) for share in (change.base_macs_share, change.head_macs_share)
            )
            groups.setdefault("Share of MACs", []).append(f"{name} {' → '.join(shares)}")
        else:
            groups.setdefault(f"Now {change.head}", []).append(f"{name} (was {change.base})")
    lines = [f"{what}: {', '.join(capped(names, limit))}" for what, names in groups.items()]
    return _bullets("Targets", lines, len(lines))


def _findings(diff: Diff, limit: int) -> list[Block]:
    findings = diff.findings
    lines = [f"New {finding.severity} {finding.code}: {finding.message}" for finding in findings.added]
    if findings.changed:
        counts = (
            f"{finding.code} {finding.base_count:,} → {finding.head_count:,}" for finding in findings.changed
        )
        lines.append(f"Places: {', '.join(counts)}")
    if findings.removed:
        lines.append(f"Gone: {', '.join(finding.code for finding in findings.removed)}")
    return _bullets("Findings", lines, limit)


def _node_lines(diff: Diff, with_lone: bool, limit: int) -> Iterator[str]:
    if with_lone or limit > BRIEF:
        yield from (f"Added {_node(node, node.id)}" for node in diff.nodes.added)
        yield from (f"Removed {_node(node, node.id)}" for node in diff.nodes.removed)
    for node in diff.nodes.changed:
        details = [
            f"{name} {attribute_note(node.op_type, name, change)}" for name, change in node.attributes.items()
        ]
        details += [
            f"{slot} was {c.base or 'absent'}, is {c.head or 'absent'}" for slot, c in node.rewired.items()
        ]
        yield f"Changed {_node(node, node.head_id)}: {'; '.join(details)}"


def _node(node: LoneNode | ChangedNode, node_id: int) -> str:
    return describe_node(node.op_type, node.name, node_id, node.module)


def _weight_lines(diff: Diff) -> Iterator[str]:
    yield from (f"Added {_weight(weight)}" for weight in diff.weights.added)
    yield from (f"Removed {_weight(weight)}" for weight in diff.weights.removed)
    yield from map(_changed_weight, diff.weights.changed)


def _weight(weight: Weight) -> str:
    return f'"{weight.name}": {weight.dtype} {format_shape(weight.shape)}, {format_bytes(weight.bytes)}'


def _changed_weight(change: ChangedWeight) -> str:
    where = f" in {change.module}" if change.module else ""
    return f'Changed "{change.name}"{where}: {weight_note(change)}'


def _weight_digest(diff: Diff) -> str:
    weights = diff.weights
    words = {"values": "with other values", "dtype": "retyped", "shape": "reshaped"}
    counts = {
        word: len({change.head.id for change in weights.changed if aspect in change.aspects})
        for aspect, word in words.items()
    }
    parts = [f"{count:,} {word}" for word, count in counts.items() if count]
    for word, group in (("added", weights.added), ("removed", weights.removed)):
        if group:
            parts.append(f"{len(group):,} {word} ({format_bytes(sum(weight.bytes for weight in group))})")
    digest = f"{', '.join(parts)}, {weights.unchanged:,} unchanged."
    # A lone number can move by any share without that saying much.
    moved = sorted(
        (c.distance, c.name) for c in weights.changed if c.distance and math.prod(c.head.shape) > 1
    )
    if moved:
        median = format_percent(statistics.median(distance for distance, _ in moved))
        furthest = f'"{moved[-1][1]}" furthest, by about {format_percent(moved[-1][0])}'
        digest += f" The median one moved by about {median}; {furthest}."
    return digest
