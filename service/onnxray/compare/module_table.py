"""The few rows that best tell where a diff's changes lie. Numbered siblings that changed alike share one."""

import re
from dataclasses import dataclass

from onnxray.compare.changes import ModuleChange
from onnxray.compare.outline import Block, Table
from onnxray.report.units import format_bytes

_NUMBER = re.compile(r"\d+$")
_MAX_DEPTH = 4


@dataclass
class _Row:
    label: str
    modules: list[ModuleChange]
    depth: int = 0

    def total(self, count: str) -> int:
        return sum(getattr(module, count) for module in self.modules)

    def weight(self) -> tuple[int, int]:
        """How much it matters: by bytes, then by the number of changes."""
        sizes = (
            max(m.weight_bytes.base or 0, m.weight_bytes.head or 0) for m in self.modules if m.weights_changed
        )
        return sum(sizes), sum(sum(_counts(module)) for module in self.modules)


def module_table(modules: list[ModuleChange], limit: int) -> list[Block]:
    children: dict[str, list[ModuleChange]] = {}
    for module in modules[1:]:
        children.setdefault(module.path.rpartition("/")[0], []).append(module)
    if not children:
        return []
    root = _Row("", modules[:1])
    rows = _split(root, children, merge_all=False)
    if len(rows) > limit:
        rows = _split(root, children, merge_all=True)
    while (opened := _open_one(rows, children, limit)) is not None:
        rows = opened
    kept = set(map(id, sorted(rows, key=_Row.weight, reverse=True)[:limit]))
    cells = [_cells(row) for row in rows if id(row) in kept]
    if len(rows) > limit:
        others = [module for row in rows if id(row) not in kept for module in row.modules]
        cells.append(_cells(_Row(f"{len(others):,} others", others), counted=False))
    return [Table(["Module", "Nodes", "Weights", "Size"], cells)]


def _open_one(rows: list[_Row], children: dict[str, list[ModuleChange]], limit: int) -> list[_Row] | None:
    """Replaces the weightiest row by its parts, if they fit and hold most of its changes."""
    for row in sorted(rows, key=_Row.weight, reverse=True):
        for merge_all in (False, True) if row.depth < _MAX_DEPTH else ():
            parts = _split(row, children, merge_all)
            whole = sum(part.weight()[1] for part in parts) == row.weight()[1]
            if parts and whole and len(rows) - 1 + len(parts) <= limit:
                return [new for old in rows for new in (parts if old is row else [old])]
    return None


def _split(row: _Row, children: dict[str, list[ModuleChange]], merge_all: bool) -> list[_Row]:
    groups: dict[object, list[ModuleChange]] = {}
    for parent in row.modules:
        for module in children.get(parent.path, ()):
            pattern = _NUMBER.sub("N", _name(module))
            groups.setdefault(pattern if merge_all else (pattern, _counts(module)), []).append(module)
    parts = []
    for members in groups.values():
        names = {_name(module) for module in members}
        name = _name(members[0]) if len(names) == 1 else _NUMBER.sub("N", _name(members[0]))
        parts.append(_Row(f"{row.label}/{name}" if row.label else name, members, row.depth + 1))
    return parts


def _name(module: ModuleChange) -> str:
    return module.path.rpartition("/")[2]


def _counts(module: ModuleChange) -> tuple[int, int, int, int]:
    return module.nodes_added, module.nodes_removed, module.nodes_changed, module.weights_changed


def _cells(row: _Row, counted: bool = True) -> list[str]:
    label = f"{row.label} ×{len(row.modules)}" if counted and len(row.modules) > 1 else row.label
    nodes = {"added": "nodes_added", "removed": "nodes_removed", "changed": "nodes_changed"}
    node_text = ", ".join(f"{row.total(count):,} {word}" for word, count in nodes.items() if row.total(count))
    retyped = [m.dtype for m in row.modules if m.dtype.base and m.dtype.head and m.dtype.base != m.dtype.head]
    weights = f"{row.total('weights_changed'):,} differ" if row.total("weights_changed") else "same"
    if retyped:
        weights = ", ".join(dict.fromkeys(f"{dtype.base} → {dtype.head}" for dtype in retyped))
    before = format_bytes(sum(module.weight_bytes.base or 0 for module in row.modules))
    after = format_bytes(sum(module.weight_bytes.head or 0 for module in row.modules))
    return [label, node_text or "same", weights, after if before == after else f"{before} → {after}"]
