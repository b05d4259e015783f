"""Sparse initializers, which onnx-ir cannot hold. A draft has them dense, and each that no step changed is put back."""

from collections.abc import Callable

import numpy as np
from onnx import ModelProto, SparseTensorProto, TensorProto, numpy_helper

from onnxray.fixing.editing.weights import LARGEST_HELD_BYTES, Weights
from onnxray.fixing.errors import CannotFixError
from onnxray.modelfile.editing import all_graphs, refer_to
from onnxray.report.fixes import Obstacle

_MOST_DENSE_ELEMENTS = 1 << 30  # In all. A tiny file can declare any size.


def make_dense(proto: ModelProto, weights: Weights, read_whole: Callable[[TensorProto], None]) -> None:
    room = _MOST_DENSE_ELEMENTS
    for graph in all_graphs(proto):
        for sparse in graph.sparse_initializer:
            room -= int(np.prod(sparse.dims, dtype=object))
            if room < 0:
                raise CannotFixError(Obstacle("The model's sparse tensors are too large to be edited."))
            read_whole(sparse.values)
            read_whole(sparse.indices)
            dense = _dense(sparse)
            if len(dense.raw_data) > LARGEST_HELD_BYTES:
                path, offset = weights.append(dense.raw_data)
                location = weights.location(path)
                refer_to(dense, location=location, offset=offset, length=len(dense.raw_data))
                dense.ClearField("raw_data")
                weights.sparse_forms[location, str(offset)] = sparse.SerializeToString()
            graph.initializer.append(dense)
        del graph.sparse_initializer[:]


def make_sparse_again(proto: ModelProto, weights: Weights) -> None:
    for graph in all_graphs(proto):
        for index in reversed(range(len(graph.initializer))):
            tensor = graph.initializer[index]
            entries = {entry.key: entry.value for entry in tensor.external_data}
            if form := weights.sparse_forms.get((entries.get("location", ""), entries.get("offset", ""))):
                graph.sparse_initializer.append(SparseTensorProto.FromString(form))
                graph.sparse_initializer[-1].values.name = tensor.name
                del graph.initializer[index]


def _dense(sparse: SparseTensorProto) -> TensorProto:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    array = np.full(tuple(sparse.dims), "" if values.dtype.hasobject else 0, values.dtype)
    if indices.ndim == 2:
        array[tuple(indices.T)] = values
    else:
        array.reshape(-1)[indices] = values
    return numpy_helper.from_array(array, sparse.values.name)
