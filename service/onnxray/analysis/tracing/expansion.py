"""Count a model's nodes before tracing it, so that one which expands without bound is refused quickly."""

from onnxray.analysis.reading.source import FunctionKey, SourceGraph, SourceModel, SourceNode
from onnxray.modelfile.skeleton import too_deep

# Of subgraphs and function calls together. Each level takes a few Python stack frames.
DEEPEST_NESTING = 100


def function_key(node: SourceNode) -> FunctionKey:
    return node.domain, node.op_type, node.proto.overload


def listed_nodes(graph: SourceGraph) -> int:
    """The graph's nodes and those of its subgraphs."""
    nested = (each for node in graph.nodes for attribute in node.attributes for each in attribute.graphs)
    return len(graph.nodes) + sum(map(listed_nodes, nested))


def expanded_nodes(model: SourceModel) -> int:
    sizes: dict[FunctionKey, int] = {}

    def count(graph: SourceGraph, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise too_deep(DEEPEST_NESTING)
        total = len(graph.nodes)
        for node in graph.nodes:
            total += sum(count(each, depth + 1) for attribute in node.attributes for each in attribute.graphs)
            if (key := function_key(node)) in model.functions:
                if key not in sizes:
                    sizes[key] = 0  # A function that calls itself is not expanded again.
                    sizes[key] = count(model.functions[key].body, depth + 1)
                total += sizes[key]
        return total

    return count(model.graph, 0)
