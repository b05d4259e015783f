"""Say why a model is slower than its base.

Both are profiled on one thread, and their times are subtracted over the diff's matching. An edit seldom costs
only its own time: it breaks a fusion, needs a change of layout, or hands larger values on. So each node that the
runtime now executes differently is charged to the edit that led to it, and edits of one kind make one cause.
"""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from onnxray.compare.changes.nodes import node_changes
from onnxray.compare.changes.notes import attribute_note
from onnxray.compare.changes.weights import weight_changes
from onnxray.compare.matching.models import match_models, node_ids_in_base
from onnxray.compare.matching.pairing import Pairing
from onnxray.compare.records import ChangedNode, NodeChanges
from onnxray.report import Report
from onnxray.report.graph import Node
from onnxray.report.runs import LatencyCause
from onnxray.running.compare.isolation import require_time_to_match
from onnxray.running.findings import bounded
from onnxray.running.kernels import Kernel, find_kernels
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.text.units import format_milliseconds, format_shape, listed, plural

_FEWEST_INFERENCES, _MOST_INFERENCES = 4, 12  # The first two also allocate memory.
_PROFILE_SECONDS = 1.5
_MOST_CAUSES = 10
_NOTABLE_SHARE = 0.1  # Of the largest cause.
_SMALLEST_SHARE = 0.02  # Of the base's time. Less than this is within a profile's noise.
_CLEARLY_SLOWER = 1.5  # For a kernel that is the same in both.
_LISTED_OPERATORS = 4


def measure_latency_causes(
    head: StagedModel, feed: Feed, base: StagedModel, base_feed: Feed
) -> list[LatencyCause]:
    """Profiles both on ONNX Runtime's CPU provider, in turn. Raises RuntimeFailure."""
    require_time_to_match(head)
    models = [(base, base_feed), (head, feed)]
    with ExitStack() as stack:
        sessions = [
            stack.enter_context(model.load(LoadOptions(profile=True, optimised_path=_optimised_path(model))))
            for model, _ in models
        ]
        end = time.monotonic() + min(_PROFILE_SECONDS, head.process.seconds_left() / 6)
        for count in range(_MOST_INFERENCES):
            if count >= _FEWEST_INFERENCES and time.monotonic() > end:
                break
            for session, (_, inputs) in zip(sessions, models, strict=True):
                session.run(inputs)
        profiles = [session.end_profile() for session in sessions]
    if not all(profiles):
        raise RuntimeFailure("The runtime gave no profile.", "unsupported")
    base_kernels, head_kernels = (
        find_kernels(model.report, onnx.load(_optimised_path(model), load_external_data=False).graph, events)
        for (model, _), events in zip(models, profiles, strict=True)
    )
    return latency_causes(base.report, base_kernels, head.report, head_kernels)


def _optimised_path(model: StagedModel) -> str:
    return str(model.folder.with_name(f"{model.folder.name}-optimised.onnx"))


def latency_causes(
    base: Report, base_kernels: Sequence[Kernel], head: Report, head_kernels: Sequence[Kernel]
) -> list[LatencyCause]:
    """Returns what makes the head's kernels take longer than the base's, the largest cause first."""
    pairing = match_models(base, head)
    graph = _JointGraph(base, head, node_ids_in_base(pairing))
    for is_head, kernels in ((False, base_kernels), (True, head_kernels)):
        for kernel in kernels:
            graph.add_kernel(kernel, is_head)
    blame = _spread(graph, _find_edits(graph, pairing))

    accounts: dict[str, _Account] = defaultdict(_Account)
    for vertex in graph.vertices:
        if edit := blame.get(vertex) or _unexplained(vertex):
            accounts[edit.kind].add(vertex, edit, is_edited=vertex in blame)
    ranked = sorted(accounts.values(), key=lambda account: -account.milliseconds)
    # Beside a larger cause, a node that merely took longer is more likely noise than a second cause.
    ranked[1:] = [account for account in ranked[1:] if account.has_evidence]
    least = _SMALLEST_SHARE * sum(kernel.milliseconds for kernel in base_kernels)
    return [
        account.as_cause()
        for account in ranked[:_MOST_CAUSES]
        if account.milliseconds > max(least, _NOTABLE_SHARE * ranked[0].milliseconds)
    ]


@dataclass(eq=False)
class _Side:
    """A node in one of the two models, and how that model's run executed it."""

    node: Node
    runs_in: Kernel | None = None  # None if it was folded or removed, or never reached.
    charged: list[Kernel] = field(default_factory=list)  # Those whose main node it is, or that it needs.


@dataclass(eq=False)
class _Vertex:
    """A node that one model has, or a pair of matched nodes."""

    base: _Side | None = None
    head: _Side | None = None
    sources: list["_Vertex"] = field(default_factory=list)
    readers: list["_Vertex"] = field(default_factory=list)

    @property
    def node(self) -> Node:
        side = self.head or self.base
        assert side is not None
        return side.node

    @property
    def is_matched(self) -> bool:
        return bool(self.base and self.head)

    @property
    def kernels(self) -> tuple[Kernel | None, Kernel | None]:
        return self.base.runs_in if self.base else None, self.head.runs_in if self.head else None

    @property
    def charged(self) -> tuple[list[Kernel], list[Kernel]]:
        return self.base.charged if self.base else [], self.head.charged if self.head else []

    @property
    def milliseconds(self) -> tuple[float, float]:
        old, new = (sum(kernel.milliseconds for kernel in kernels) for kernels in self.charged)
        return old, new

    @property
    def has_other_kernels(self) -> bool:
        old, new = (
            (kernel and _identity(kernel), sorted(map(_identity, charged)))
            for kernel, charged in zip(self.kernels, self.charged, strict=True)
        )
        return old != new

    @property
    def has_other_sizes(self) -> bool:
        """Whether the same operator reads values of other sizes, or runs more or less often."""
        old, new = self.kernels
        if old is None or new is None or (old.op_type, old.domain) != (new.op_type, new.domain):
            return False
        return _first_shapes(old) != _first_shapes(new)

    @property
    def runs_alike(self) -> bool:
        return all(self.kernels) and not self.has_other_kernels and not self.has_other_sizes


def _identity(kernel: Kernel) -> tuple[str, str, str, str]:
    return kernel.op_type, kernel.domain, kernel.activation, kernel.fusion or ""


def _first_shapes(kernel: Kernel) -> list[list[int]]:
    """The other inputs are left out, since a profile omits the weights that the runtime has packed."""
    return [shapes[0] for shapes in kernel.input_shapes if shapes]


class _JointGraph:
    """Both models in one graph, in which matched nodes are one vertex. The head's come first, in execution order."""

    def __init__(self, base: Report, head: Report, base_ids: dict[int, int]) -> None:
        self.in_head = {node.id: _Vertex(head=_Side(node)) for node in _computing_nodes(head)}
        self.in_base = {old: self.in_head[new] for new, old in base_ids.items()}
        for node in _computing_nodes(base):
            self.in_base.setdefault(node.id, _Vertex()).base = _Side(node)
        self.vertices = list(dict.fromkeys([*self.in_head.values(), *self.in_base.values()]))
        for report, vertices in ((head, self.in_head), (base, self.in_base)):
            held = report.graphs_by_parent()
            for node_id, vertex in vertices.items():
                results = [value for graph in held.get(node_id, ()) for value in graph.outputs]
                for value in [*report.node(node_id).inputs, *results]:
                    source = None if value.producer is None else vertices.get(value.producer)
                    if source and source not in vertex.sources:
                        vertex.sources.append(source)
                        source.readers.append(vertex)

    def add_kernel(self, kernel: Kernel, is_head: bool) -> None:
        def side_of(node: Node) -> _Side | None:
            vertex = (self.in_head if is_head else self.in_base).get(node.id)
            return None if vertex is None else vertex.head if is_head else vertex.base

        for side in filter(None, map(side_of, kernel.nodes)):
            side.runs_in = kernel
        owners = [kernel.main_node] if kernel.nodes else kernel.neighbours
        if owner := next(filter(None, map(side_of, owners)), None):
            owner.charged.append(kernel)


def _computing_nodes(report: Report) -> list[Node]:
    return [node for node in (*report.nodes, *report.function_nodes) if not node.is_constant_node]


class _Edit(NamedTuple):
    kind: str  # In words. Edits with the same words are one cause.
    vertex: _Vertex  # Where it is.
    detail: str = ""  # What is said in place of `kind` if it is the only one.


def _find_edits(graph: _JointGraph, pairing: Pairing) -> dict[_Vertex, _Edit]:
    """Returns the edit that each vertex is part of. Where a node has several, the later ones here win."""
    edits = _overridable_weights(graph, pairing)
    for weight in weight_changes(pairing).changed:
        old, new = weight.base, weight.head
        for vertex in filter(None, map(graph.in_head.get, new.node_ids)):
            op_type = vertex.node.op_type
            if "shape" in weight.aspects and len(new.shape) >= len(_largest_weight(vertex.node)):
                detail = f"{op_type}'s weight {format_shape(old.shape)} → {format_shape(new.shape)}"
                edits[vertex] = _Edit(f"{op_type} has a weight of another shape", vertex, detail)
            elif "dtype" in weight.aspects:
                edits[vertex] = _Edit(f"{op_type}'s weight {old.dtype} → {new.dtype}", vertex)
            elif vertex.runs_alike and _is_clearly_slower(vertex) and vertex not in edits:
                kind = f"{op_type} takes longer with its new weights, as it does with subnormal numbers"
                edits[vertex] = _Edit(kind, vertex)
    edits |= _retyped(graph)
    edits |= _new_outputs(graph, pairing)
    edits |= _changed_nodes(graph, node_changes(pairing))
    for stretch in _unmatched_stretches(graph):
        if edit := _replacement(stretch):
            edits |= dict.fromkeys(stretch, edit)
    return edits


def _largest_weight(node: Node) -> Sequence[object]:
    return max((value.shape or [] for value in node.inputs if value.tensor is not None), key=len, default=[])


def _overridable_weights(graph: _JointGraph, pairing: Pairing) -> dict[_Vertex, _Edit]:
    """The diff sees the same weights, but the runtime no longer treats them as constants."""
    old, new = (
        any(finding.code == "initializer_as_input" for finding in side.report.findings)
        for side in (pairing.base, pairing.head)
    )
    if old or not new:
        return {}
    return {
        vertex: _Edit("Weights are now listed as inputs, which keeps them from being optimised,", vertex)
        for vertex in graph.in_head.values()
        if not vertex.runs_alike
        and any(value.tensor is not None and value.producer is None for value in vertex.node.inputs)
    }


def _retyped(graph: _JointGraph) -> dict[_Vertex, _Edit]:
    edits = {}
    for vertex in graph.in_head.values():
        if vertex.base and any(vertex.kernels) and vertex.node.inputs and vertex.base.node.inputs:
            old, new = vertex.base.node.inputs[0].dtype, vertex.node.inputs[0].dtype
            if old and new and old != new:
                edits[vertex] = _Edit(f"It computes in {new} instead of {old}", vertex)
    return edits


def _new_outputs(graph: _JointGraph, pairing: Pairing) -> dict[_Vertex, _Edit]:
    """A value that must be handed out cannot be fused away."""

    def makers(report: Report, vertices: dict[int, _Vertex]) -> list[_Vertex]:
        ids = [value.producer for value in report.graphs[0].outputs]
        return [vertices[each] for each in ids if each is not None and each in vertices]

    old = set(makers(pairing.base.report, graph.in_base))
    return {
        vertex: _Edit(f"The result of {vertex.node.op_type} is now an output of the model", vertex)
        for vertex in makers(pairing.head.report, graph.in_head)
        if vertex not in old and vertex.readers
    }


def _changed_nodes(graph: _JointGraph, changes: NodeChanges) -> dict[_Vertex, _Edit]:
    edits = {}
    for change in changes.changed:
        vertex = graph.in_head[change.head_id]
        if change.attributes:
            kind = f"{change.op_type}'s {_operator_list(change.attributes)} changed"
            edits[vertex] = _Edit(kind, vertex, f"{change.op_type}'s {_attribute_notes(change)}")
        elif all(source.is_matched for source in vertex.sources):  # Else it only reads a replaced node.
            slot, rewired = next(iter(change.rewired.items()))
            detail = f"{change.op_type}'s {slot}: {rewired.base or 'absent'} → {rewired.head or 'absent'}"
            edits[vertex] = _Edit(f"{change.op_type} reads other values", vertex, detail)
    return edits


def _attribute_notes(change: ChangedNode) -> str:
    notes = [
        f"{name} {attribute_note(change.op_type, name, each)}" for name, each in change.attributes.items()
    ]
    return ", ".join(notes[:_LISTED_OPERATORS])


def _unmatched_stretches(graph: _JointGraph) -> Iterator[list[_Vertex]]:
    """Yields each connected group of added nodes, together with the removed nodes whose place it takes."""

    def linked(vertex: _Vertex) -> Iterator[_Vertex]:
        for each in [*vertex.sources, *vertex.readers]:
            if not each.is_matched:
                yield each
        beside = [other for reader in vertex.readers if reader.is_matched for other in reader.sources]
        beside += [other for source in vertex.sources if source.is_matched for other in source.readers]
        yield from (each for each in beside if not each.is_matched and bool(each.head) != bool(vertex.head))

    seen = {vertex for vertex in graph.vertices if vertex.is_matched}
    for first in graph.vertices:
        if first not in seen:
            seen.add(first)
            stretch = [first]
            for vertex in stretch:
                for other in linked(vertex):
                    if other not in seen:
                        seen.add(other)
                        stretch.append(other)
            yield stretch


def _replacement(stretch: list[_Vertex]) -> _Edit | None:
    """Names the operators that ran. Those that the runtime folded cost nothing."""
    ran = sorted((vertex for vertex in stretch if any(vertex.kernels)), key=lambda vertex: vertex.node.id)
    added, removed = (
        _operators([vertex for vertex in ran if bool(vertex.head) == is_head]) for is_head in (True, False)
    )
    if added and removed:
        kind = f"{_operator_list(added)} {'replaces' if len(added) == 1 else 'replace'} {_operator_list(removed)}"
    elif changed := added or removed:
        kind = f"{_operator_list(changed)} {'was' if len(changed) == 1 else 'were'} {'added' if added else 'removed'}"
    else:
        return None
    return _Edit(kind, max(ran, key=lambda vertex: (bool(vertex.head), vertex.milliseconds[1])))


def _operators(vertices: list[_Vertex]) -> list[str]:
    """Returns their operators in the graph's order, but those with multiplications first if not all can be listed."""
    operators = list(dict.fromkeys(vertex.node.op_type for vertex in vertices))
    if len(operators) > _LISTED_OPERATORS:
        costly = {vertex.node.op_type for vertex in vertices if vertex.node.macs != 0}
        operators.sort(key=lambda op_type: op_type not in costly)
    return operators


def _spread(graph: _JointGraph, edits: dict[_Vertex, _Edit]) -> dict[_Vertex, _Edit]:
    """Returns the edit to blame for each vertex. Blame never passes a node that runs as it did."""
    blame = dict(edits)
    # Other sizes come from the first edit upstream, however many edits lie between.
    resized_by: dict[_Vertex, _Edit] = {}
    for vertex in graph.in_head.values():
        upstream = next((resized_by[source] for source in vertex.sources if source in resized_by), None)
        if upstream and vertex.has_other_sizes:
            resized_by[vertex] = blame[vertex] = upstream
        elif edit := (None if vertex.runs_alike and any(vertex.charged) else upstream) or edits.get(vertex):
            resized_by[vertex] = edit
    pending = deque(blame)
    while pending:
        vertex = pending.popleft()
        for neighbour in [*vertex.sources, *vertex.readers]:
            if neighbour not in blame and not neighbour.runs_alike:
                blame[neighbour] = blame[vertex]
                pending.append(neighbour)
    return blame


def _unexplained(vertex: _Vertex) -> _Edit | None:
    """Returns what can be said of a node that no edit leads to, or None if its time is only noise."""
    op_type = vertex.node.op_type
    if (
        vertex.base
        and vertex.head
        and vertex.base.node.opset != vertex.head.node.opset
        and not vertex.runs_alike
    ):
        return _Edit(f"The opset changed from {vertex.base.node.opset} to {vertex.head.node.opset}", vertex)
    if vertex.has_other_sizes:
        return _Edit(f"{op_type} is unchanged, but works on other sizes or runs more often", vertex)
    if vertex.has_other_kernels:
        return _Edit("Unchanged nodes are optimised differently", vertex)
    if _is_clearly_slower(vertex):
        return _Edit(f"{op_type} is unchanged, but takes longer", vertex)
    return None


def _is_clearly_slower(vertex: _Vertex) -> bool:
    old, new = vertex.milliseconds
    return new > _CLEARLY_SLOWER * old


class _Account:
    """The time, fusions and layout changes that edits of one kind add."""

    def __init__(self) -> None:
        self._by_edit: dict[_Edit, float] = defaultdict(float)
        self._lost_fusions: Counter[str] = Counter()
        self._layout_changes = 0
        self._resized = 0
        self.has_evidence = False  # Other than its time.

    @property
    def milliseconds(self) -> float:
        return sum(self._by_edit.values())

    def add(self, vertex: _Vertex, edit: _Edit, *, is_edited: bool) -> None:
        old, new = vertex.milliseconds
        self._by_edit[edit] += new - old
        self.has_evidence |= is_edited or not vertex.runs_alike
        for sign, kernels in zip((-1, 1), vertex.charged, strict=True):
            for kernel in kernels:
                self._layout_changes += sign * kernel.is_layout_change
                if kernel.fusion:
                    self._lost_fusions[kernel.fusion] -= sign
        self._resized += vertex.has_other_sizes and vertex is not edit.vertex and any(vertex.charged)

    def as_cause(self) -> LatencyCause:
        worst = max(self._by_edit, key=self._by_edit.__getitem__)
        node, label = worst.vertex.node, node_label(worst.vertex.node)
        is_alike = all(edit.detail == worst.detail for edit in self._by_edit)
        what = worst.detail if worst.detail and is_alike else worst.kind
        count = len(self._by_edit)
        where = f'at "{label}"' if count == 1 else f'in {count:,} places, such as "{label}"'
        sentences = [f"{what} {where}: +{format_milliseconds(self.milliseconds)}.", *self._effects()]
        node_id = node.id if worst.vertex.head else None
        message = bounded(" ".join(sentences))
        return LatencyCause(message, node_id, label, node.op_type, node.module, round(self.milliseconds, 4))

    def _effects(self) -> Iterator[str]:
        effects = []
        if (lost := self._lost_fusions.total()) > 0:
            names = [name for name, _ in (+self._lost_fusions).most_common(2)]
            effects.append(f"loses {plural(lost, 'fusion')} ({', '.join(names)})")
        if self._layout_changes > 0:
            effects.append(f"adds {plural(self._layout_changes, 'layout change')}")
        if effects:
            yield f"ONNX Runtime {' and '.join(effects)}."
        if self._resized:
            yield f"It changes the sizes that {plural(self._resized, 'later node')} must work on."


def _operator_list(words: Iterable[str]) -> str:
    names = list(words)
    if len(names) > _LISTED_OPERATORS:
        names[_LISTED_OPERATORS - 1 :] = [f"{len(names) - _LISTED_OPERATORS + 1} other operators"]
    return listed(names, "and")
