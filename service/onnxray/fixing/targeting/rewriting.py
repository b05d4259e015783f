"""Choose a way to write one node that a target refuses, and apply it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir
from onnx import defs, helper

from onnxray.analysis.reading.dtypes import Array
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import (
    graph_of,
    is_used,
    name_of,
    remove_node,
    standard_schema,
    stored_tensor,
    take_over,
)
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.draft.retyping import Retyper
from onnxray.fixing.targeting.bodies import expand_body
from onnxray.fixing.targeting.revisions import NoOlderFormError, OlderForm, Restate
from onnxray.report.compatibility import OperatorUse
from onnxray.report.dtypes import DTYPES
from onnxray.targets import Target
from onnxray.targets.explaining.advice import CASTS_OF_A_FIX
from onnxray.targets.judging.kernels import on_runtime
from onnxray.targets.judging.rules import Miss
from onnxray.targets.rewrites import REWRITES, Rewrite, offered_rewrites
from onnxray.targets.rewrites.table import DoesNotApplyError, Operand, Tensor, require
from onnxray.targets.spec import Entry, operator_key, short_name

_T = TypeVar("_T")
_MOST_NUMBERS = 1 << 20
_FIXED_OUTPUT_TYPES = {"Equal": "bool", "Shape": "int64"}
_LONGEST_CHAIN = 2
_RETYPED = "retyped"


def _known(fact: _T | None) -> _T:
    if fact is None:
        raise DoesNotApplyError
    return fact


@dataclass(eq=False)
class _Tensor:
    draft: Draft
    facts: DraftAnalysis
    value: ir.Value
    known_dtype: str | None
    is_constant: bool
    known_rank: int | None = None
    known_shape: list[int] | None = None
    is_finite: bool = False

    @property
    def dtype(self) -> str:
        require(self.known_dtype in DTYPES)
        return _known(self.known_dtype)

    @property
    def rank(self) -> int:
        return _known(self.known_rank)

    @property
    def has_fixed_shape(self) -> bool:
        return self.known_shape is not None

    @property
    def shape(self) -> list[int]:
        return _known(self.known_shape)

    def size(self, axis: int) -> int:
        return _known(self.facts.fixed_size(self.value, axis))

    def numbers(self) -> list[Any]:
        tensor = _known(stored_tensor(self.value))
        require(tensor.size <= _MOST_NUMBERS)
        return list(self.draft.weights.array(tensor).ravel().tolist())


class NodeSite:
    """The `Site` of `targets.rewrites.table`. It collects a replacement's nodes, and edits the draft on `commit`."""

    def __init__(self, draft: Draft, facts: DraftAnalysis, node: ir.Node) -> None:
        self.opset = draft.opset
        self.nodes: list[ir.Node] = []
        self.constant_nodes: list[ir.Node] = []  # Those of `nodes` that are to be folded.
        self._draft = draft
        self._facts = facts
        self._node = node
        self._schema = standard_schema(node, draft.opset)
        self._constants: list[ir.Value] = []
        self._slots = [self._existing(value) if value else None for value in node.inputs]
        self.inputs: list[Tensor] = [tensor for tensor in self._slots if tensor]
        self.outputs: list[Tensor] = [self._existing(value) for value in node.outputs]

    def optional(self, index: int) -> Tensor | None:
        return self._slots[index] if index < len(self._slots) else None

    def setting(self, name: str, default: Any = None) -> Any:
        value = default
        if name in self._node.attributes:
            value = self._node.attributes[name].value
        elif self._schema and name in self._schema.attributes:
            declared = self._schema.attributes[name].default_value
            value = helper.get_attribute_value(declared) if declared.type else default
        elif self._schema and name in (names := [each.name for each in self._schema.inputs]):
            given = self.optional(names.index(name))
            value = given.numbers() if given else default
        if isinstance(value, bytes):
            return value.decode()
        return list(value) if isinstance(value, tuple) else value

    def constant(self, numbers: Sequence[float], dtype: str, shape: Sequence[int]) -> Tensor:
        return self._stored(np.array(numbers).astype(DTYPES[dtype].numpy).reshape(shape))

    def op(self, op_type: str, *inputs: Operand, **settings: Any) -> Tensor:
        require(defs.has(op_type, self.opset))
        schema = defs.get_schema(op_type, self.opset)
        operands, attributes = list(inputs), {}
        input_names = [each.name for each in schema.inputs]
        for name, setting in settings.items():
            if name in schema.attributes:
                require(not isinstance(setting, _Tensor))
                attributes[name] = DTYPES[setting].code if name == "to" else setting
            elif setting is not None:
                require(name in input_names)
                operands += [None] * (input_names.index(name) + 1 - len(operands))
                operands[input_names.index(name)] = setting
        given = [each for each in operands if isinstance(each, _Tensor)]
        dtype = given[0].dtype if given else "int64"
        tensors = [self._operand(each, dtype) for each in operands]
        values = [tensor.value if tensor else None for tensor in tensors]
        node = self._draft.new_node(self._node, op_type, values, attributes)
        self.nodes.append(node)
        is_constant = all(tensor.is_constant for tensor in tensors if tensor)
        if is_constant:
            self.constant_nodes.append(node)
        dtype = settings.get("to") or _FIXED_OUTPUT_TYPES.get(op_type, dtype)
        return _Tensor(self._draft, self._facts, node.outputs[0], dtype, is_constant)

    def commit(self, results: Tensor | Sequence[Tensor]) -> None:
        """Puts the new nodes in the old one's place. Raises DoesNotApplyError, before any change."""
        tensors = list(results) if isinstance(results, Sequence) else [results]
        require(not any(map(is_used, self._node.outputs[len(tensors) :])))
        pairs = []
        for old, tensor in zip(self._node.outputs, tensors, strict=False):
            if is_used(old):
                is_new = isinstance(tensor, _Tensor) and tensor.value.producer() in self.nodes
                tensor = tensor if is_new else self.op("Identity", tensor)
                assert isinstance(tensor, _Tensor)
                pairs.append((old, tensor.value))
        graph = graph_of(self._node)
        for constant in self._constants:
            graph.register_initializer(constant)
        graph.insert_before(self._node, self.nodes)
        for old, new in pairs:
            take_over(old, new)
        remove_node(self._node)

    def discard(self) -> None:
        for node in self.nodes:
            for slot in range(len(node.inputs)):
                node.replace_input_with(slot, None)

    def _existing(self, value: ir.Value) -> _Tensor:
        known = self._facts.value(value)
        statistics = self._facts.statistics(value)
        return _Tensor(
            self._draft,
            self._facts,
            value,
            known.dtype,
            is_constant=value.is_initializer(),
            known_rank=None if known.shape is None else len(known.shape),
            known_shape=self._facts.fixed_shape(value),
            is_finite=statistics is not None and not statistics.nan_count and not statistics.inf_count,
        )

    def _operand(self, operand: Operand, dtype: str) -> _Tensor | None:
        if isinstance(operand, list):
            return self._stored(np.array(operand, np.int64))
        if isinstance(operand, int | float):
            return self._stored(np.array(operand).astype(DTYPES[dtype].numpy))
        assert operand is None or isinstance(operand, _Tensor)
        return operand

    def _stored(self, array: Array) -> _Tensor:
        name = self._draft.unique_name(f"{self._node.name}_constant")
        value = ir.Value(name=name, const_value=self._draft.weights.tensor(array))
        self._constants.append(value)
        return _Tensor(self._draft, self._facts, value, array.dtype.name, True, array.ndim, list(array.shape))


@dataclass
class RewriteLog:
    """What outlasts a round of rewriting, by the names of nodes."""

    # The operators that a node was made from. It is never rewritten if it is one of them, so rounds end.
    sources: dict[str, frozenset[str]] = field(default_factory=dict)
    to_fold: set[str] = field(default_factory=set)


class Rewriter:
    """One round of rewriting, on the facts of one analysis."""

    def __init__(self, draft: Draft, facts: DraftAnalysis, target: Target, history: RewriteLog) -> None:
        self._draft = draft
        self._facts = facts
        self._target = target
        self._history = history
        self._retyper = Retyper(draft, facts)

    def rewrite(self, node: ir.Node, *, is_blocked: bool = True, may_approximate: bool = True) -> bool:
        """Returns whether the node was replaced. Exact ways come before those that approximate."""
        use = self._use(node)
        if use is None or use.operator in self._history.sources.get(name_of(node), ()):
            return False
        rewrites = list(self._candidates(use))
        if any(self._apply(node, use, each) for each in rewrites if not each.approximates):
            return True
        if self._expand(node, use, lambda op_type: self._can_express(op_type, _LONGEST_CHAIN)):
            return True
        if may_approximate and any(self._apply(node, use, each) for each in rewrites if each.approximates):
            return True
        # What the body lacks may have a body of its own. A node that merely falls back is not worth that.
        return is_blocked and self._expand(node, use, lambda _: True)

    def apply(self, node: ir.Node, rewrite: Rewrite) -> bool:
        """Returns whether the node was replaced in this one way."""
        use = self._use(node)
        return use is not None and self._apply(node, use, rewrite)

    def expand(self, node: ir.Node) -> bool:
        """Returns whether the node was replaced with its function body."""
        use = self._use(node)
        return use is not None and self._expand(node, use, lambda _: True)

    def restate(self, node: ir.Node, restate: Restate, text: str) -> bool:
        """Returns whether the node got other attributes or inputs. `text` describes that change."""
        form = OlderForm(self._draft, self._facts, node, self._draft.opset)
        try:
            restate(form)
        except NoOlderFormError:
            return False
        if not form.has_changed or self._use(node) is None:
            return False
        form.apply()
        self._draft.changes.add("rewritten", text, f"{node.op_type} node", [name_of(node)])
        return True

    def retype(self, node: ir.Node) -> bool:
        """Makes the node compute in a type that the target has it for, and returns whether there is one."""
        use = self._use(node)
        if use is None or node.op_type == "Cast" or _RETYPED in self._history.sources.get(name_of(node), ()):
            return False
        for old in dict.fromkeys(filter(None, use.types.values())):
            for new in CASTS_OF_A_FIX.get(old, ()):
                if self._takes_in(use, old, new) and self.compute_in(node, old, new):
                    return True
        return False

    def compute_in(self, node: ir.Node, old: str, new: str) -> bool:
        """Returns whether the node now computes in the new type, between casts."""
        if self._use(node) is None or not (slots := self._retyper.slots(node, old, new)):
            return False
        self._retyper.retype(node, slots, old, new)
        self._descend(node, _RETYPED, [node])
        text = f"Made {{}} compute in {new} instead of {old}."
        if (old, new) == ("int64", "int32"):
            text += " Their values must stay below 2^31."
        self._draft.changes.add("retyped", text, "node", [name_of(node)], old == "float64")
        return True

    def _use(self, node: ir.Node) -> OperatorUse | None:
        """Returns None for a node that may not be changed."""
        return None if node.name in self._draft.frozen else self._facts.use(node)

    def _expand(self, node: ir.Node, use: OperatorUse, allows: Callable[[str], bool]) -> bool:
        nodes = expand_body(self._draft, self._facts, node, allows)
        if nodes is None:
            return False
        self._descend(node, use.operator, nodes)
        text = "Replaced {} with the function body that ONNX defines."
        self._draft.changes.add("function_body", text, f"{use.op_type} node", [name_of(node)])
        return True

    def _takes_in(self, use: OperatorUse, old: str, new: str) -> bool:
        outcome = on_runtime(use.retyped(old, new), self._target, self._facts.report.operator_uses.uses)
        is_taken = isinstance(outcome, Entry) or outcome.miss is Miss.UNLESS_FIXED
        return is_taken and new not in self._target.refused_types

    def _candidates(self, use: OperatorUse) -> Iterator[Rewrite]:
        """Yields what the advice offers, and then the rewrites whose parts can be rewritten in turn."""
        offered = offered_rewrites(use, self._target)
        yield from offered
        for rewrite in REWRITES.get(short_name(use.operator), ()):
            is_reachable = all(self._can_express(name, _LONGEST_CHAIN) for name in rewrite.needs)
            if rewrite not in offered and rewrite.suits(use, self._target) and is_reachable:
                yield rewrite

    def _can_express(self, op_type: str, depth: int) -> bool:
        if op_type == "Identity" or operator_key(op_type) in self._target.ops:
            return True
        return depth > 0 and any(
            rewrite.replacement and all(self._can_express(name, depth - 1) for name in rewrite.needs)
            for rewrite in REWRITES.get(op_type, ())
            if not rewrite.approximates
        )

    def _apply(self, node: ir.Node, use: OperatorUse, rewrite: Rewrite) -> bool:
        if rewrite.replacement is None:
            return False
        site = NodeSite(self._draft, self._facts, node)
        try:
            results = rewrite.replacement(site)
            computing = {each.op_type for each in site.nodes if each not in site.constant_nodes}
            require(all(self._can_express(op_type, _LONGEST_CHAIN) for op_type in computing))
            site.commit(results)
        except DoesNotApplyError:
            site.discard()
            return False
        self._descend(node, use.operator, site.nodes)
        self._history.to_fold.update(map(name_of, site.constant_nodes))
        text = f"Rewrote {{}} with {', '.join(rewrite.needs)}."
        if rewrite.approximates:
            text += " That only approximates it."
        if rewrite.caveat:
            text += f" {rewrite.caveat}"
        self._draft.changes.add(
            "rewritten", text, f"{use.op_type} node", [name_of(node)], rewrite.approximates
        )
        return True

    def _descend(self, node: ir.Node, source: str, nodes: list[ir.Node]) -> None:
        sources = self._history.sources.get(name_of(node), frozenset()) | {source}
        self._history.sources.update(dict.fromkeys(map(name_of, nodes), sources))
