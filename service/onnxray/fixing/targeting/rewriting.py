"""Choose a way to write one node that a target refuses, and apply it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.facts import Facts
from onnxray.fixing.editing.graphs import name_of
from onnxray.fixing.editing.retyping import Retyper
from onnxray.fixing.targeting.bodies import expand_body
from onnxray.fixing.targeting.building import NodeSite
from onnxray.report.operator_uses import OperatorUse
from onnxray.targets import Target
from onnxray.targets.explaining.casts import CASTS_OF_A_FIX
from onnxray.targets.explaining.rewrites import REWRITES, Rewrite, offered_rewrites
from onnxray.targets.explaining.rewrites.site import DoesNotApplyError, require
from onnxray.targets.judging.kernels import on_runtime
from onnxray.targets.judging.rules import Miss
from onnxray.targets.spec import Entry, operator_key, short_name

_LONGEST_CHAIN = 2
_RETYPED = "retyped"


@dataclass
class History:
    """What outlasts a round of rewriting, by the names of nodes."""

    # The operators that a node was made from. It is never rewritten if it is one of them, so rounds end.
    sources: dict[str, frozenset[str]] = field(default_factory=dict)
    to_fold: set[str] = field(default_factory=set)


class Rewriter:
    """One round of rewriting, on the facts of one analysis."""

    def __init__(self, draft: Draft, facts: Facts, target: Target, history: History) -> None:
        self._draft = draft
        self._facts = facts
        self._target = target
        self._history = history
        self._retyper = Retyper(draft, facts)

    def rewrite(self, node: ir.Node, *, is_blocked: bool = True, may_approximate: bool = True) -> bool:
        """Returns whether the node was replaced. Exact ways come before those that approximate."""
        use = self._facts.use(node)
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

    def retype(self, node: ir.Node) -> bool:
        """Makes the node compute in a type that the target has it for, and returns whether there is one."""
        use = self._facts.use(node)
        if use is None or node.op_type == "Cast" or _RETYPED in self._history.sources.get(name_of(node), ()):
            return False
        for old in dict.fromkeys(filter(None, use.types.values())):
            for new in CASTS_OF_A_FIX.get(old, ()):
                slots = self._retyper.slots(node, old, new)
                if slots and self._takes_in(use, old, new):
                    self._retyper.retype(node, slots, old, new)
                    self._descend(node, _RETYPED, [node])
                    text = f"Made {{}} compute in {new} instead of {old}."
                    if (old, new) == ("int64", "int32"):
                        text += " Their values must stay below 2^31."
                    self._draft.changes.add("retyped", text, "node", [name_of(node)], old == "float64")
                    return True
        return False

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
