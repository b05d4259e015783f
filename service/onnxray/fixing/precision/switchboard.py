"""A model that holds every form of its nodes, and takes an input that picks among them.

It is loaded once, and then runs any plan.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxray.fixing.draft.graphs import graph_of, name_of, remove_node, take_over
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.precision.int8 import Form, Int8, Plan
from onnxray.fixing.precision.trying import stage
from onnxray.fixing.verify.reference import Original
from onnxray.running.inputs.trials import Runnable
from onnxray.running.runtimes.base import Feed


@dataclass
class _Switched:
    session: Runnable
    switches: Feed

    @property
    def is_open(self) -> bool:
        return self.session.is_open

    def run(self, feed: Feed) -> Feed:
        return self.session.run(feed | self.switches)


class Switchboard(ExitStack):
    def __init__(
        self, draft: Draft, int8: Int8, forms: Mapping[str, list[Form]], reference: Original, folder: Path
    ) -> None:
        """Edits the draft, which the caller must restore."""
        super().__init__()
        self._draft, self._int8, self._reference = draft, int8, reference
        self._session: Runnable | None = None
        self._switches: list[tuple[str, Form]] = []
        self._input = ir.val(draft.unique_name("switches"), ir.DataType.BOOL, ["switch_count"])
        draft.model.graph.inputs.append(self._input)
        static = {name for name, own in forms.items() if "static" in own}
        followers: dict[str, list[Form]] = {name: ["static"] for name in self._followers(static)}
        for node in draft.nodes():
            name = name_of(node)
            for form in forms.get(name) or followers.get(name, []):
                node = self._add_switch(node, name, form)
        self._input.shape = ir.Shape([len(self._switches)])
        self._staged = stage(draft, folder)

    def set_to(self, plan: Plan) -> Runnable:
        """Returns a session that follows the plan, and serves until the next call."""
        if self._session is None or not self._session.is_open or self._reference.is_random:
            self.close()  # A random model must start from its seeds again.
            self._session = self.enter_context(self._reference.open(self._staged))
        static = {name for name, form in plan.items() if form == "static"}
        chosen = {*plan.items(), *((name, "static") for name in self._followers(static))}
        return _Switched(
            self._session, {name_of(self._input): np.array([each in chosen for each in self._switches])}
        )

    def _followers(self, static: set[str]) -> list[str]:
        return self._int8.qdq.followers(static, rounding_only=True)

    def _add_switch(self, node: ir.Node, name: str, form: Form) -> ir.Node:
        """Replaces the node with an If that runs it either in this form or as it is. Returns the latter copy."""
        draft = self._draft
        converted, plain = self._copy_in_a_branch(node), self._copy_in_a_branch(node)
        index = draft.constant_for(node, np.array(len(self._switches), np.int64))
        self._switches.append((name, form))
        is_on = draft.add_before(node, "Gather", self._input, index)
        result = draft.add_before(
            node, "If", is_on, then_branch=graph_of(converted), else_branch=graph_of(plain)
        )
        take_over(node.outputs[0], result)
        remove_node(node)
        self._int8.convert_node(converted, name, form)
        return plain

    def _copy_in_a_branch(self, node: ir.Node) -> ir.Node:
        copy = self._draft.new_node(node, node.op_type, node.inputs, dict(node.attributes))
        copy.outputs[0].dtype = ir.DataType.FLOAT
        ir.Graph([], copy.outputs, nodes=[copy], name=copy.name)
        return copy
