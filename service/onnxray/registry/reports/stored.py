"""A stored report, read only as far as it is asked for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from onnxray.registry.core import Registry
from onnxray.registry.errors import Busy, NotFound
from onnxray.registry.jobs.results import Result
from onnxray.registry.records import Page, Version, Window
from onnxray.registry.reports import real_loads, team_targets, team_verdicts
from onnxray.registry.reports.computing import Computation
from onnxray.registry.reports.parts import (
    ALL_NODES,
    GRAPH,
    Filter,
    Parts,
    among,
    containing,
    expand,
    inside,
    outside,
)
from onnxray.registry.waiting import Waiter
from onnxray.report import Report, size
from onnxray.report.compatibility import Compatibility, Issue
from onnxray.report.findings import Finding
from onnxray.report.graph import Node, StoredTensor
from onnxray.report.size import Saving, Size
from onnxray.report.structure import Structure
from onnxray.text.units import plural


def _unused(report: Report) -> list[StoredTensor]:
    unread = size.unread(report.tensors, report.graphs)
    return unread + size.read_by_dead_nodes(report.tensors, report.node)


# Transposed weights are found by reading the files, so a report lists them all.
_RULES: dict[str, Callable[[Report], list[StoredTensor]]] = {
    "duplicate_weights": lambda report: size.copies(report.tensors),
    "unused_weights": _unused,
    "wasteful_encoding": lambda report: size.wastefully_encoded(report.tensors),
    "float16": lambda report: size.wider_than_float16(report.tensors),
    "int8": lambda report: size.float_matrices(report.tensors),
    "float_in_quantized_model": lambda report: size.large_float_matrices(report.tensors),
}


def _compute(code: str, report: Report, _base: Report | None) -> dict[str, object]:
    return {"ids": [tensor.id for tensor in _RULES[code](report)]}


SAVING_TENSORS = Computation("saving", str, _compute)


P = TypeVar("P")

NODE_SORTS = ("id", "name", "op_type", "module", "macs", "weight_bytes")
TENSOR_SORTS = ("id", "name", "dtype", "module", "bytes", "parameters")


@dataclass(frozen=True)
class NodeQuery:
    q: str | None = None  # Part of the name, in any case.
    module: str | None = None  # With everything inside it.
    op_type: Sequence[str] = ()  # Any of them.
    domain: str | None = None
    graph: int | None = None
    dead: bool | None = None
    sort: str = "id"  # One of NODE_SORTS, after "-" for descending.
    target: str | None = None  # Only the nodes that its issues name.
    issue: int | None = None  # Only those of the issue at this position.


@dataclass(frozen=True)
class Remainder:
    """What is left of a module without some of its children, and without its own largest tensors."""

    modules: Sequence[str]
    tensor_count: int


@dataclass(frozen=True)
class TensorQuery:
    q: str | None = None
    module: str | None = None
    dtype: Sequence[str] = ()
    encoding: str | None = None
    kind: str | None = None
    sort: str = "id"  # One of TENSOR_SORTS, likewise.
    id: Sequence[int] = ()
    saving: str | None = None  # A saving's code.
    remainder: Remainder | None = None  # Of `module`.


class StoredReport:
    """Each call reads from SQL. What needs the whole report goes through `compute`."""

    def __init__(self, registry: Registry, waiter: Waiter, version_id: int, version: Version) -> None:
        self._registry = registry
        self._waiter = waiter
        self.id = version_id
        self.version = version

    def structure(self) -> Structure:
        return cast(Structure, self._section("structure"))

    def size(self) -> Size:
        return cast(Size, self._section("size"))

    def input_names(self, node: Node) -> list[str]:
        """The names that the operator's schema gives its inputs; none for an unknown operator."""
        by_operator: dict[str, list[str]] = self._section("input_names")
        return by_operator.get(f"{node.domain}::{node.op_type}", [])

    def findings(self) -> list[Finding]:
        return cast(list[Finding], self._section("findings"))

    def compatibility(self) -> list[Compatibility]:
        """The built-in targets, then the team's own, as far as a real load has not corrected them."""
        with self._registry.database.read() as connection:
            built_in: list[Compatibility] = Parts(connection, self.id).section("compatibility")
            loads = real_loads.real_loads(connection, self.id)
        team = team_verdicts.verdicts(self._registry, self._waiter, self.id)
        return real_loads.corrected(built_in + team, loads)

    def compatibility_with(self, target: str) -> Compatibility:
        entries = {entry.target: entry for entry in self.compatibility()}
        if target in entries:
            return entries[target]
        team_targets.find_target(self._registry, target)
        # The target is newer than the report.
        entry = team_verdicts.judge_again(self._registry, self._waiter, self.id, target)
        with self._registry.database.read() as connection:
            return real_loads.corrected([entry], real_loads.real_loads(connection, self.id))[0]

    def compatibility_with_fixes(self, target: str) -> Compatibility:
        """Returns the verdict with the `fix` of each issue, even if a release without that field stored it."""
        entry = self.compatibility_with(target)
        if any(issue.fix is None for issue in entry.issues):
            with suppress(Busy):  # A worker is judging a large report. The next request gets its result.
                judged = team_verdicts.judge_again(self._registry, self._waiter, self.id, target)
                fixes = {(each.code, each.node_id): each.fix for each in judged.issues if each.fix != "none"}
                for issue in entry.issues:
                    issue.fix = issue.fix or fixes.get((issue.code, issue.node_id), "none")
        return entry

    def issues(self, target: str, position: int | None = None) -> list[Issue]:
        """The target's issues, or the one at this position among them."""
        issues = self.compatibility_with(target).issues
        if position is None:
            return issues
        if position >= len(issues):
            detail = f"This version has {plural(len(issues), 'issue')} on {target}, and they count from 0."
            raise NotFound("issue_not_found", detail)
        return [issues[position]]

    def saving(self, code: str) -> Saving:
        savings = {saving.code: saving for saving in self.size().savings}
        if code not in savings:
            detail = f"This version has no saving {code[:100]!r}. It has {', '.join(savings) or 'none'}."
            raise NotFound("saving_not_found", detail)
        return savings[code]

    def nodes(self, query: NodeQuery, window: Window) -> Page[Node]:
        """With those of function bodies, once for each call."""
        filters = _filters(
            query, op_type=query.op_type, domain=[query.domain], graph=[query.graph], dead=[query.dead]
        )
        issues = None if query.target is None else self.issues(query.target, query.issue)
        with self._parts() as parts:
            chosen = parts.matching(ALL_NODES, filters, query.sort)
            if issues is not None:
                chosen = chosen[np.isin(chosen, [each for issue in issues for each in issue.node_ids])]
            return Page(
                _nodes(parts, chosen[window.span].tolist()), len(chosen), window.following(len(chosen))
            )

    def op_types(self) -> list[str]:
        """The operators of all nodes, with those in the bodies of functions."""
        with self._parts() as parts:
            return parts.distinct(ALL_NODES, "op_type")

    def tensors(self, query: TensorQuery, window: Window) -> Page[StoredTensor]:
        filters = _filters(query, dtype=query.dtype, encoding=[query.encoding], kind=[query.kind])
        module = (query.module or "").strip("/")
        if query.remainder:
            filters["module"] = outside(module, query.remainder.modules)
        saved = None if query.saving is None else self._saving_tensors(query.saving)
        with self._parts() as parts:
            chosen = parts.matching("tensors", filters, query.sort)
            for ids in (query.id or None, saved):
                if ids is not None:
                    chosen = chosen[np.isin(chosen, ids)]
            if query.remainder:
                own = parts.matching("tensors", {"module": among([module])}, "-bytes")
                chosen = chosen[~np.isin(chosen, own[: query.remainder.tensor_count])]
            return parts.page_of("tensors", StoredTensor, chosen, window)

    def node(self, node_id: int) -> Node:
        """Also a node of a function's body."""
        with self._parts() as parts:
            lengths = parts.lengths()
            if 0 <= node_id < lengths["nodes"] + lengths["function_nodes"]:
                return _nodes(parts, [node_id])[0]
        raise NotFound("node_not_found", f"This version has no node with the id {node_id}.")

    def tensor(self, tensor_id: int) -> StoredTensor:
        with self._parts() as parts:
            if 0 <= tensor_id < parts.lengths()["tensors"]:
                return parts.records("tensors", [tensor_id], StoredTensor)[0]
        raise NotFound("tensor_not_found", f"This version has no tensor with the id {tensor_id}.")

    def graph_onnx(self) -> Iterator[bytes]:
        with self._parts() as parts:
            return map(expand, parts.compressed([GRAPH]).get(GRAPH, []))

    def compute(
        self, computation: Computation[P], parameters: P, base: "StoredReport | None" = None
    ) -> Result:
        """Returns the computation's result. For a large report, the first call waits for a worker."""
        return computation.obtain(
            self._registry, self._waiter, parameters, self.id, base.id if base else None
        )

    def _saving_tensors(self, code: str) -> list[int]:
        saving = self.saving(code)
        if len(saving.tensors) < size.LISTED_TENSORS or code not in _RULES:  # The report lists them all.
            return saving.tensors
        return self.compute(SAVING_TENSORS, code).decode("ids", list[int])

    def _section(self, name: str) -> Any:
        with self._parts() as parts:
            return parts.section(name)

    @contextmanager
    def _parts(self) -> Iterator[Parts]:
        with self._registry.database.read() as connection:
            yield Parts(connection, self.id)


def _nodes(parts: Parts, ids: list[int]) -> list[Node]:
    """Returns the nodes in the order given. The ids of those in function bodies continue those of the others."""
    listed = parts.lengths()["nodes"]
    nodes = parts.records("nodes", [each for each in ids if each < listed], Node)
    if in_functions := [each - listed for each in ids if each >= listed]:
        nodes += parts.records("function_nodes", in_functions, Node)
    by_id = {node.id: node for node in nodes}
    return [by_id[each] for each in ids]


def _filters(query: NodeQuery | TensorQuery, **choices: Sequence[object]) -> dict[str, Filter]:
    """For each named field, the values that it may have. None among them stands for a filter not given."""
    filters = {field: among(values) for field, values in choices.items() if values and None not in values}
    if module := (query.module or "").strip("/"):
        filters["module"] = inside(module)
    if query.q:
        filters["name"] = containing(query.q)
    return filters
