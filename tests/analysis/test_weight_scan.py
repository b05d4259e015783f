"""Weights that take several passes through the buffer."""

import numpy as np
import xxhash
from onnx import numpy_helper

from tests.support.builders import graph, model, value


def test_large_weights_each_get_their_own_figures(report_of):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(index, 1, 300_000 + 1000 * index).astype(np.float32) for index in range(10)]
    arrays[3][250_000] = np.nan
    stored = [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays)]
    stored[5].dims[0] += 1
    report = report_of(model(graph([], [], [value("w0", [300_000])], stored)))
    assert report.tensors[5].hash is None
    for tensor, array in zip(report.tensors, arrays, strict=True):
        if tensor.id != 5:
            assert tensor.hash == xxhash.xxh3_128_hexdigest(array.tobytes())
            assert (tensor.statistics.min, tensor.statistics.max) == (np.nanmin(array), np.nanmax(array))
            assert tensor.statistics.nan_count == (tensor.id == 3)
