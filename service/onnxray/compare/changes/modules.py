"""Changes summed up the module tree.

Module paths come from names, which an export may have lost or changed. So both sides are laid over one tree,
the head's unless the base's says much more, and a matched node stands where its partner does.
"""

from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from onnxray.compare.changes.weights import as_used
from onnxray.compare.matching.pairing import Pairing, unmatched
from onnxray.compare.matching.side import Side
from onnxray.compare.records import Change, FigureChange, ModuleChange, NodeChanges, WeightChanges
from onnxray.report import Report
from onnxray.report.base import Record
from onnxray.report.graph import lineage


class _Figures(Record):
    weight_bytes: int = 0
    macs: int = 0
    macs_complete: bool = True
    parameters: dict[str | None, int] = {}  # By type. Each record gets a dict of its own.

    def add(self, other: "_Figures") -> None:
        self.weight_bytes += other.weight_bytes
        self.macs += other.macs
        self.macs_complete &= other.macs_complete
        for dtype, count in other.parameters.items():
            self.parameters[dtype] = self.parameters.get(dtype, 0) + count

    def dtype(self) -> str | None:
        return max(self.parameters, key=self.parameters.__getitem__, default=None)


class _Module(Record):
    path: str
    base: _Figures
    head: _Figures
    children: list["_Module"] = []
    nodes_added: int = 0
    nodes_removed: int = 0
    nodes_changed: int = 0
    weights_changed: int = 0

    def add(self, child: "_Module") -> None:
        self.base.add(child.base)
        self.head.add(child.head)
        self.nodes_added += child.nodes_added
        self.nodes_removed += child.nodes_removed
        self.nodes_changed += child.nodes_changed
        self.weights_changed += child.weights_changed

    def has_changed(self) -> bool:
        return bool(self.nodes_added or self.nodes_removed or self.nodes_changed or self.weights_changed)


# The module of each node of one side, by the node's id. Any other id, and None, counts towards the root.
_Places = dict[int | None, _Module]


def module_changes(pairing: Pairing, nodes: NodeChanges, weights: WeightChanges) -> list[ModuleChange]:
    """Returns the modules in which something changed, parents before their children."""
    if not any((nodes.added, nodes.removed, nodes.changed, weights.added, weights.removed, weights.changed)):
        return []
    base_paths, head_paths = _common_paths(pairing)
    tree = _tree(head_paths + base_paths)
    root = tree[""]
    base: _Places = {node_id: tree[base_paths[index]] for node_id, index in pairing.base.vertex_of.items()}
    head: _Places = {node_id: tree[head_paths[index]] for node_id, index in pairing.head.vertex_of.items()}

    for added in nodes.added:
        head[added.id].nodes_added += 1
    for removed in nodes.removed:
        base[removed.id].nodes_removed += 1
    for changed in nodes.changed:
        head[changed.head_id].nodes_changed += 1
    for index in {change.head.id for change in weights.changed} | {weight.id for weight in weights.added}:
        head.get(pairing.head.report.tensors[index].owner, root).weights_changed += 1
    for weight in weights.removed:
        base.get(pairing.base.report.tensors[weight.id].owner, root).weights_changed += 1
    _count_figures(pairing.base.report, lambda node_id: base.get(node_id, root).base)
    _count_figures(pairing.head.report, lambda node_id: head.get(node_id, root).head)

    modules = _parents_first(root)
    for module in reversed(modules):
        for child in module.children:
            module.add(child)
    return [_module_change(module) for module in modules if module.has_changed()]


def _tree(paths: list[str]) -> dict[str, _Module]:
    """Returns the modules at and above these paths. Children are in the order in which they first appear."""
    tree = {"": _Module("", _Figures(), _Figures())}
    for path in dict.fromkeys(paths):
        for parent, child in pairwise(lineage(path)):
            if child not in tree:
                tree[child] = _Module(child, _Figures(), _Figures())
                tree[parent].children.append(tree[child])
    return tree


def _parents_first(root: _Module) -> list[_Module]:
    modules, pending = [], [root]
    while pending:
        modules.append(pending.pop())
        pending += reversed(modules[-1].children)
    return modules


def _count_figures(report: Report, figures_of: Callable[[int | None], _Figures]) -> None:
    """Adds each node's MACs and each tensor's size to the figures of the node's or the owner's module."""
    for node in report.nodes:
        if node.macs or not node.macs_complete:
            figures = figures_of(node.id)
            figures.macs += node.macs or 0
            figures.macs_complete &= node.macs_complete
    for tensor in report.tensors:
        figures, dtype = figures_of(tensor.owner), as_used(report, tensor).dtype
        figures.weight_bytes += tensor.bytes
        figures.parameters[dtype] = figures.parameters.get(dtype, 0) + tensor.parameters


def _module_change(module: _Module) -> ModuleChange:
    base, head = module.base, module.head
    return ModuleChange(
        module.path,
        module.nodes_added,
        module.nodes_removed,
        module.nodes_changed,
        module.weights_changed,
        FigureChange.of(base.weight_bytes, head.weight_bytes),
        FigureChange.of(base.macs, head.macs, base.macs_complete and head.macs_complete),
        Change(base.dtype(), head.dtype()),
    )


def _common_paths(pairing: Pairing) -> tuple[list[str], list[str]]:
    """Returns the path of each vertex of the base, and of the head, in the common tree."""
    base, head = (
        [vertex.node.module if vertex.node else "" for vertex in side.vertices]
        for side in (pairing.base, pairing.head)
    )
    if _shared_modules(head) * 2 < _shared_modules(base):
        _lay_over(pairing.head, head, base, pairing.in_base)
    else:
        _lay_over(pairing.base, base, head, pairing.in_head)
    return base, head


def _shared_modules(paths: list[str]) -> int:
    """Counts the modules that hold more than one vertex, as a measure of how much the names say."""
    return sum(count > 1 for count in Counter(paths).values())


def _lay_over(side: Side, paths: list[str], other_paths: list[str], partners: dict[int, int]) -> None:
    """Changes the paths of one side's vertices into those of the other side's tree.

    An unmatched vertex keeps its own path if the two sides mostly agree, and else joins its first reader.
    """
    agreeing = with_module = 0
    for index, partner in partners.items():
        if path := other_paths[partner]:
            with_module += 1
            agreeing += path == paths[index]
        paths[index] = path
    names_agree = agreeing * 2 > with_module
    for index in reversed(unmatched(side, partners).tolist()):
        if not (names_agree and paths[index]):
            uses = side.vertices[index].uses
            paths[index] = paths[uses[0].user] if uses and uses[0].user > index else ""
