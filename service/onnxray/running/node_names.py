"""Find the node that a runtime means by a name, which it may have derived from several nodes."""

import re
from collections import Counter
from functools import cached_property

from onnxray.report import Report
from onnxray.report.findings import Place
from onnxray.report.graph import Node

_GIVEN_PREFIX = "onnxray_node_"
_INLINED = re.compile(r"_inlfunc_.*")


class NodeNames:
    def __init__(self, report: Report) -> None:
        self._report = report

    @cached_property
    def given(self) -> dict[int, str]:
        """A name for each node that has none, or shares it with a node of another graph.

        A name that repeats within one graph stays, since a runtime may refuse the model for it.
        """
        nodes = [node for node in self._report.nodes if node.op_type != "Constant"]
        in_model = Counter(node.name for node in nodes)
        in_graph = Counter((node.graph, node.name) for node in self._report.nodes)
        return {
            node.id: f"{_GIVEN_PREFIX}{node.id}"
            for node in nodes
            if not node.name or (in_model[node.name] > 1 and in_graph[node.graph, node.name] == 1)
        }

    def exactly(self, name: str) -> Node | None:
        """Returns the node that the runtime knows by this very name."""
        return self._by_name.get(name)

    def find(self, name: str, op_type: str = "") -> Node | None:
        """A fused node is named after one of its nodes or outputs, with words added at either end."""
        if name and name in self._by_name:
            return self._by_name[name]
        if _INLINED.match(name):
            return self._find_inlined(name)
        name = name.removeprefix("fused ")
        ends = [match.start() for match in re.finditer("[/_ ]", name)]
        for prefix in [name, *(name[:end] for end in reversed(ends))]:
            if prefix and (node := self._by_name.get(prefix)):
                return node
            if node := self._by_output.get(prefix):
                return self._nearest_upstream(node, op_type)
        return None

    def without_given(self, message: str) -> str:
        """Returns a runtime's message with the model's own names in it."""

        def own_name(match: re.Match[str]) -> str:
            node = self._by_name.get(match[0])
            return node_label(node) if node else match[0]

        return re.sub(rf"{_GIVEN_PREFIX}\d+", own_name, message)

    @cached_property
    def _by_name(self) -> dict[str, Node]:
        return {self.given.get(node.id, node.name): node for node in self._report.nodes}

    @cached_property
    def _by_output(self) -> dict[str, Node]:
        return {value.name: node for node in self._report.nodes for value in node.outputs if value.name}

    def _find_inlined(self, name: str) -> Node | None:
        """The name does not tell the calls of a function apart, so only one that is called once is found."""
        found = [node for node in self._inlined.get(name.rpartition("_")[2], []) if name.endswith(node.name)]
        return found[0] if len(found) == 1 else None

    @cached_property
    def _inlined(self) -> dict[str, list[Node]]:
        by_ending: dict[str, list[Node]] = {}
        for node in self._report.function_nodes:
            by_ending.setdefault(node.name.rpartition("_")[2], []).append(node)
        return by_ending

    def _nearest_upstream(self, producer: Node, op_type: str) -> Node:
        """A Conv that was fused with the Add and Relu after it takes its name from the Relu's output."""
        nodes = [producer]
        for _ in range(4):
            for node in nodes:
                if node.op_type == op_type:
                    return node
            sources = [value.producer for node in nodes[:8] for value in node.inputs[:2]]
            nodes = [self._report.node(source) for source in sources if source is not None]
        return producer


def node_label(node: Node) -> str:
    """Returns its name or, if it has none, that of its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), f"#{node.id}")


def node_in_words(node: Node) -> str:
    if node.name:
        return f'{node.op_type} node "{node.name}"'
    return f'the {node.op_type} node that makes "{node_label(node)}"'


def node_place(node: Node) -> Place:
    return Place(node_label(node), node.id)
