"""Edits to a model, each with a known effect."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.scramble import all_graphs, subgraphs


def insert_after(graph, node, op_type, only_reader=None):
    """Puts a node on the first output of `node`, for all of its readers or for one."""
    original = node.output[0]
    other = f"{original}_inserted"
    if only_reader is None:
        node.output[0] = other
        inserted = helper.make_node(op_type, [other], [original], name="inserted")
    else:
        only_reader.input[list(only_reader.input).index(original)] = other
        inserted = helper.make_node(op_type, [original], [other], name="inserted")
    graph.node.insert(_place(graph, node) + 1, inserted)


def remove(graph, node):
    """Its readers take its first input instead."""
    _redirect(graph, node.output[0], node.input[0])
    del graph.node[_place(graph, node)]


def scale_weight(tensor, factor):
    values = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((values * factor).astype(values.dtype), tensor.name))


def retrain(model, seed=0):
    """Gives other values to every float initializer of several elements, and returns how many there are."""
    rng = np.random.default_rng(seed)
    tensors = [tensor for tensor in initializers(model) if is_weight(tensor)]
    for tensor in tensors:
        tensor.CopyFrom(numpy_helper.from_array(rng.random(tuple(tensor.dims), np.float32), tensor.name))
    return len(tensors)


def initializers(model):
    return [tensor for graph in all_graphs(model) for tensor in getattr(graph, "initializer", ())]


def is_weight(tensor):
    return tensor.data_type == TensorProto.FLOAT and np.prod(tensor.dims) > 1


def _place(graph, node):
    return next(place for place, other in enumerate(graph.node) if other.output == node.output)


def _redirect(graph, old, new):
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for subgraph in subgraphs(node):
            _redirect(subgraph, old, new)
