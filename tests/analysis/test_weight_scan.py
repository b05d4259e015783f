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


def test_a_weight_has_the_same_figures_to_the_last_bit_in_a_model_that_two_threads_scan(report_of):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(mean, 1, 900_000 + 7 * mean).astype(np.float32) for mean in (0, 1, 50, 2, 3, 4)]
    arrays[0][arrays[0] < 0] = 0
    arrays[0][0] = -0.0
    arrays[1][[5, 200_000]] = np.nan, np.inf
    arrays[3][:300_000] = 2
    arrays[4] *= 1e20
    stored = [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays)]
    stored[5].dims[0] += 1

    def figures(tensors):
        report = report_of(model(graph([], [], [value(tensors[0].name, None)], tensors)))
        return [repr((tensor.hash, tensor.statistics, tensor.sample)) for tensor in report.tensors]

    assert figures(stored) == [figures([alone])[0] for alone in stored]
