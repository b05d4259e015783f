"""The engines: each runtime, and each plugin provider of ONNX Runtime."""

from importlib import metadata

import numpy as np
import pytest

from onnxray.running import RUNTIMES, RuntimeProcess
from onnxray.running.runtimes.providers import PLUGINS
from tests.running.models import model
from tests.support.builders import noise

ENGINES = [*RUNTIMES, *PLUGINS]
_PACKAGES = {
    "ncnn": ["ncnn", "pnnx"],
    "opencv": ["opencv-python-headless"],
    "qnn": ["onnxruntime-qnn"],
    "webgpu": ["onnxruntime-ep-webgpu"],
}


def require_runtime(engine):
    """Returns its package's version, or skips. It is not imported, since only the runtime's process may do that."""
    try:
        return [metadata.version(package) for package in _PACKAGES.get(engine, [engine])][0]  # noqa: RUF015
    except metadata.PackageNotFoundError:
        pytest.skip(f"The extra [{engine}] is not installed.")


def engine_process(engine):
    require_runtime(engine)
    return RuntimeProcess(provider=engine) if engine in PLUGINS else RuntimeProcess(engine)


def engine_arguments(engine):
    return ["--provider" if engine in PLUGINS else "--runtime", engine]


def tiny_cnn():
    """Returns the model, and a case with the answer as numpy computes it."""
    x, w, v = noise("x", 1, 3, 8, 8), noise("w", 4, 3, 3, 3), noise("v", 5, 4)
    proto = model(
        """(float[1,3,8,8] x) => (float[1,5] y) {
        a = Conv<kernel_shape=[3,3]>(x, w)  b = Relu(a)  c = GlobalAveragePool(b)  d = Flatten(c)
        y = Gemm<transB=1>(d, v) }""",
        w=w,
        v=v,
    )
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), axis=(2, 3))
    pooled = np.maximum(np.einsum("nchwij,ocij->nohw", windows, w), 0).mean(axis=(2, 3))
    return proto, {"x": x, "y": pooled @ v.T}
