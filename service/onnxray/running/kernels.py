"""What ONNX Runtime really ran: the kernels of its optimised graph, and the model's nodes that each stands for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto

from onnxray.report import Report
from onnxray.report.graph import Node
from onnxray.running.node_names import NodeNames
from onnxray.running.runtimes.base import NodeEvent

_BLOCKED_DOMAIN, _BLOCKED_SUFFIX = "com.microsoft.nchwc", "_nchwc"
_BLOCKED_CONV_SUM_SLOT = 3
_LAYOUT_OPERATORS = ("ReorderInput", "ReorderOutput", "Transpose")
_PASSING_OPERATORS = ("Identity", "Dropout")


@dataclass
class Kernel:
    """One node of the optimised graph, with its time in one inference."""

    op_type: str
    domain: str = ""
    activation: str = ""  # The operator that it applies to its result, if one was fused into it.
    milliseconds: float = 0.0
    input_shapes: list[list[list[int]]] = field(default_factory=list)  # Of each time that it ran.
    nodes: list[Node] = field(default_factory=list)  # Empty if the runtime added it, as to change a layout.
    neighbours: list[Node] = field(default_factory=list)  # If it was added: the nodes that need it.

    @property
    def main_node(self) -> Node:
        """The costliest of its nodes, such as the Conv of a Conv, an Add and a Relu."""
        return max(self.nodes, key=lambda node: (node.macs != 0, node.op_type == self.op_type, node.id))

    @property
    def is_layout_change(self) -> bool:
        return not self.nodes and self.op_type in _LAYOUT_OPERATORS

    @property
    def fusion(self) -> str | None:
        """Its name, such as "Conv + Clip" or "BiasGelu", if it does the work of several nodes."""
        operators = [node.op_type for node in self.nodes if node.op_type not in _PASSING_OPERATORS]
        if len(operators) < 2:
            return None
        is_short = len(operators) <= 3 and (self.op_type in operators or self.activation)
        return " + ".join(operators) if is_short else self.op_type


def find_kernels(report: Report, optimised: GraphProto, events: Sequence[NodeEvent]) -> list[Kernel]:
    """Returns the kernels that ran in one inference, in the optimised graph's order."""
    events_by_name = defaultdict(list)
    for event in events:
        events_by_name[event.name].append(event)
    protos = [proto for proto in _all_nodes(optimised) if proto.name in events_by_name]
    kernels = []
    for proto in protos:
        own = events_by_name[proto.name]
        activation = next((each.s.decode() for each in proto.attribute if each.name == "activation"), "")
        milliseconds = sum(event.microseconds for event in own) / 1000
        shapes = [event.input_shapes for event in own]
        kernels.append(Kernel(proto.op_type, proto.domain, activation, milliseconds, shapes))
    _Origins(report).assign(protos, kernels)
    _find_neighbours(protos, kernels)
    return kernels


def _all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _all_nodes(attribute.g)
        yield node


class _Origins:
    """A fusion keeps the name of its last value, so a kernel stands for what lies between that and earlier kernels."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._names = NodeNames(report)
        self._producers: dict[str, list[Node]] = defaultdict(list)
        self._readers: dict[int, list[Node]] = defaultdict(list)
        for node in report.nodes:
            for value in node.outputs:
                self._producers[value.name].append(node)
            for value in node.inputs:
                if value.producer is not None:
                    self._readers[value.producer].append(node)
        self._producers.pop("", None)

    def assign(self, protos: list[NodeProto], kernels: list[Kernel]) -> None:
        taken: set[int] = set()
        pairs = list(zip(protos, kernels, strict=True))
        # The surest evidence is used up first, for all kernels.
        for find in (self._same_node, self._last_nodes, self._named_node):
            for proto, kernel in pairs:
                if not kernel.nodes:
                    kernel.nodes = [node for node in find(proto, kernel) if node.id not in taken]
                    taken.update(node.id for node in kernel.nodes)
        for kernel in kernels:
            for node in kernel.nodes:  # It grows as the walk goes upstream.
                for value in node.inputs:
                    if value.producer is None or value.producer in taken or value.constant == "always":
                        continue
                    taken.add(value.producer)
                    kernel.nodes.append(self._report.node(value.producer))
            kernel.nodes.sort(key=lambda node: node.id)

    def _same_node(self, proto: NodeProto, kernel: Kernel) -> list[Node]:
        node = self._names.exactly(proto.name)
        if node is None or node.op_type != proto.op_type:
            return []
        return list({each.id: each for each in [node, *self._makers(proto.output)]}.values())

    def _last_nodes(self, proto: NodeProto, kernel: Kernel) -> list[Node]:
        if proto.domain != _BLOCKED_DOMAIN:
            return self._makers(proto.output)
        # A blocked kernel's values are renamed. It is named after its result as that was before later fusions.
        named = proto.name.partition(_BLOCKED_SUFFIX)[0]
        nodes = self._makers([named]) or self._makers([named.rpartition("_")[0]])
        has_sum = len(proto.input) > _BLOCKED_CONV_SUM_SLOT
        for op_type in ("Add" if has_sum else "", kernel.activation):
            if nodes and op_type and nodes[-1].op_type != op_type:
                nodes += [node for node in self._readers[nodes[-1].id] if node.op_type == op_type][:1]
        return nodes

    def _named_node(self, proto: NodeProto, kernel: Kernel) -> list[Node]:
        node = None if proto.op_type in _LAYOUT_OPERATORS else self._names.find(proto.name, proto.op_type)
        return [node] if node else []

    def _makers(self, names: Sequence[str]) -> list[Node]:
        """Returns the nodes that make these values, leaving out a name that several subgraphs use."""
        found = [self._producers.get(name, []) for name in names]
        return list({nodes[0].id: nodes[0] for nodes in found if len(nodes) == 1}.values())


def _find_neighbours(protos: list[NodeProto], kernels: list[Kernel]) -> None:
    """A value enters the blocked layout because of what made it, and leaves it because of what reads it."""
    makers = {name: kernel for proto, kernel in zip(protos, kernels, strict=True) for name in proto.output}
    readers = defaultdict(list)
    for proto, kernel in zip(protos, kernels, strict=True):
        for name in proto.input:
            readers[name].append(kernel)
    added = [(proto, kernel) for proto, kernel in zip(protos, kernels, strict=True) if not kernel.nodes]
    for proto, kernel in [*added, *reversed(added)]:  # Both ways, for those that only touch each other.
        before = [makers[name] for name in proto.input if name and name in makers]
        after = [reader for name in proto.output if name for reader in readers[name]]
        for each in [*before, *after] if proto.op_type == "ReorderInput" else [*after, *before]:
            kernel.neighbours += [each.main_node] if each.nodes else each.neighbours[:1]
