"""ONNX's own one-operator test models, with their inputs and real outputs."""

import warnings
from copy import deepcopy
from functools import cache

import numpy as np
from onnx import TensorProto, numpy_helper


@cache
def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if case.model is not None]


def as_array(item):
    """A case's input or output as an array, or None for a sequence."""
    if isinstance(item, TensorProto):
        return numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.ndarray | np.generic) else None


def with_stored_inputs(case):
    """The case's model with its inputs as initializers, as axes and shapes are in real models."""
    proto = deepcopy(case.model)
    for port, item in zip(proto.graph.input, case.data_sets[0][0], strict=False):
        if port.type.HasField("tensor_type") and (array := as_array(item)) is not None:
            proto.graph.initializer.append(numpy_helper.from_array(array, port.name))
    return proto
