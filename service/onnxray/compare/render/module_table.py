"""The few rows that best tell where a diff's changes lie. Numbered siblings that changed alike share one."""

import re
import statistics
from dataclasses import dataclass

from onnxray.compare.records import ModuleChange
from onnxray.text.blocks import Block, Table
from onnxray.text.units import format_bytes

_NUMBER = re.compile(r"\d+$")
_MAX_DEPTH = 6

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


def module_table(modules: list[ModuleChange], limit: int) -> list[Block]:
    children: Children = {}
    for module in modules[1:]:
        children.setdefault(module.path.rpartition("/")[0], []).append(module)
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
