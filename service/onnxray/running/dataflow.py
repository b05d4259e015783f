"""Which nodes read a value, across subgraphs and functions."""

from collections import defaultdict
from functools import cached_property

from onnxray.analysis.operators.inference import RANDOM_GENERATORS
from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.graph import Node, Value

# Names repeat between graphs, so a value is known by where it comes from.
Origin = tuple[int | None, int | None, int | None]

_RANDOM_OPERATORS = RANDOM_GENERATORS | {"Sampling"}


def origin(value: Value) -> Origin:
    return value.producer, value.graph, value.slot


class Dataflow:
    def __init__(self, report: Report) -> None:
        self.report = report
        self.nodes = [*report.nodes, *report.function_nodes]

    def readers(self, value: Value) -> list[tuple[Node, int]]:
        """Returns each node that reads the value, and as which of its inputs."""
        return self._readers.get(origin(value), [])

    @cached_property
    def _readers(self) -> dict[Origin, list[tuple[Node, int]]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for slot, value in enumerate(node.inputs):
                if value.slot is not None:
                    readers[origin(value)].append((node, slot))
        return readers

    @cached_property
    def main_producers(self) -> dict[str, Node]:
        """The node that makes each value of the main graph, by the value's name."""
        return {value.name: node for node in self.report.nodes if node.graph == 0 for value in node.outputs}

    @cached_property
    def random_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not node.dead and _is_random(node)]

    @cached_property
    def random_outputs(self) -> set[str]:
        """The names of the model's outputs that depend on a random operator."""
        return self.outputs_after(self.random_nodes)

    def outputs_after(self, nodes: list[Node]) -> set[str]:
        """Returns the names of the model's outputs that depend on any of these nodes."""
        reached: set[int] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node.id in reached:
                continue
            reached.add(node.id)
            pending += [reader for value in node.outputs for reader, _ in self.readers(value)]
            if (holder := self.report.graphs[node.graph].parent) is not None:
                pending.append(self.report.node(holder))
        return {value.name for value in self.report.graphs[0].outputs if value.producer in reached}


def _is_random(node: Node) -> bool:
    if node.op_type == "Dropout" and node.domain == DEFAULT_DOMAIN:
        ratio, training = [*node.inputs[1:], Value(""), Value("")][:2]
        is_off = not training.name or (training.value is not None and not any(training.value))
        return not is_off and ratio.value != [0]
    return node.op_type in _RANDOM_OPERATORS
