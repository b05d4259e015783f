"""The same model with every internal name replaced and its nodes in another valid order."""

import heapq
import random
from collections import defaultdict

import onnx


def scrambled(model, seed=0):
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    rng = random.Random(seed)

    def fresh():
        return f"v{rng.getrandbits(64):x}"

    names = defaultdict(fresh, {"": ""})
    weights = {tensor.name for tensor in copy.graph.initializer}
    names.update({p.name: p.name for p in [*copy.graph.input, *copy.graph.output] if p.name not in weights})
    functions = {(function.domain, function.name): fresh() for function in copy.functions}
    for graph in all_graphs(copy):
        _reorder(graph, rng)
        for node in graph.node:
            node.name = fresh()
            node.op_type = functions.get((node.domain, node.op_type), node.op_type)
            node.input[:] = [names[name] for name in node.input]
            node.output[:] = [names[name] for name in node.output]
            node.ClearField("metadata_props")
            node.ClearField("doc_string")
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    attribute.t.name = ""
        if isinstance(graph, onnx.FunctionProto):
            graph.name = functions[graph.domain, graph.name]
            graph.input[:] = [names[name] for name in graph.input]
            graph.output[:] = [names[name] for name in graph.output]
            continue
        graph.name = fresh()
        for named in [*graph.input, *graph.output, *graph.value_info, *graph.initializer]:
            named.name = names[named.name]
            named.ClearField("metadata_props")
        graph.initializer.sort(key=lambda tensor: tensor.name)
    return copy


def all_graphs(model):
    """The main graph, function bodies, and the subgraphs of each."""
    pending = [model.graph, *model.functions]
    while pending:
        graph = pending.pop()
        yield graph
        pending.extend(subgraph for node in graph.node for subgraph in subgraphs(node))


def subgraphs(node):
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _reads(node):
    yield from node.input
    for graph in subgraphs(node):
        for inner in graph.node:
            yield from _reads(inner)


def _reorder(graph, rng):
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    waiting, readers = [], defaultdict(list)
    for index, node in enumerate(nodes):
        sources = {producers[name] for name in _reads(node) if name in producers}
        waiting.append(len(sources))
        for source in sources:
            readers[source].append(index)
    ready = sorted((rng.random(), index) for index, count in enumerate(waiting) if not count)
    ordered = []
    while ready:
        _, index = heapq.heappop(ready)
        ordered.append(onnx.NodeProto.FromString(nodes[index].SerializeToString()))
        for reader in readers[index]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, (rng.random(), reader))
    assert len(ordered) == len(nodes)
    del graph.node[:]
    graph.node.extend(ordered)
