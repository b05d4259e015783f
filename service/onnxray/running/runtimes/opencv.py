"""OpenCV's dnn module on the CPU, in release 4 or 5."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxray.running.runtimes.base import (
    Array,
    Backend,
    Feed,
    LoadOptions,
    RuntimeFailure,
    Session,
    SessionFacts,
    as_declared,
    failure_of,
    narrowed,
    require_plain_tensors,
)
from onnxray.running.runtimes.ports import Ports, read_ports, with_unit_axes

_NOISE = [
    r"OpenCV\([\d.]+\S*\) \S+:\d+: error: \(-?\d+:[^)]*\)",
    r"in function '.*?'",
    r"DNN/ONNX: the model '.*?' cannot be loaded by the DNN engine\.",
    r"(?m)(?:^|(?<=error: ))(?:> ?)+",
]
# A layer is called onnx_node!NAME, or onnx_node_output_0!OUTPUT if its node has no name.
_LAYER = re.compile(r"onnx_node(?:_output_\d+)?!([^\s)'\"]+)")


class OpenCv(Backend):
    def __init__(self) -> None:
        import cv2

        self._library: Any = cv2
        self._library.ocl.setUseOpenCL(False)
        self.version: str = self._library.__version__

    def clock(self) -> float:
        return time.process_time()

    def load(self, path: str, options: LoadOptions) -> "_Session":
        dnn, ports = self._library.dnn, read_ports(path)
        if self._library.getVersionMajor() < 5:
            ports.require_one_file("OpenCV 4")
            # It fails if it is given an input that it has no use for.
            ports = ports._replace(inputs=[port for port in ports.inputs if port.name not in ports.unread])
        # Left to choose, release 5 may hand the model to ONNX Runtime. 5.0 calls its own engine "new".
        engine = [getattr(dnn, name) for name in ("ENGINE_OPENCV", "ENGINE_NEW") if hasattr(dnn, name)][:1]
        net = dnn.readNetFromONNX(path, *engine)
        if engine and net.empty():
            # Release 5 returns an empty net for a model that it refuses, and says why only when that is used.
            net.setInput(np.zeros(1, np.float32))
        return _Session(self._library, net, ports, options)

    def explain(self, error: Exception) -> RuntimeFailure:
        text = str(error)[:20_000]
        names = _LAYER.findall(text)
        for pattern in _NOISE:
            text = re.sub(pattern, "", text)
        is_opencvs = isinstance(error, self._library.error) and "Overload resolution failed" not in text
        return failure_of(error, _LAYER.sub(r"\1", text), names, is_the_runtimes=is_opencvs)


class _Session(Session):
    def __init__(self, library: Any, net: Any, ports: Ports, options: LoadOptions) -> None:
        self._library = library
        self._net = net
        self._options = options
        self._inputs, self._outputs = ports.inputs, ports.outputs
        self._has_only_floats = library.getVersionMajor() < 5

    def run(self, feed: Feed) -> Feed:
        outputs = {}
        for port, array in zip(self._outputs, self.prepare(feed)(), strict=True):
            if array is None:
                raise RuntimeFailure(f'OpenCV gives nothing for the output "{port.name}".')
            # Release 4 has no tensor of fewer than two axes.
            outputs[port.name] = as_declared(with_unit_axes(np.array(array), port.shape), port.dtype)
        return outputs

    def prepare(self, feed: Feed) -> Callable[[], Sequence[Array | None]]:
        require_plain_tensors("OpenCV", feed, self._options)
        self._library.setNumThreads(self._options.threads)
        arrays = {port.name: self._input(port.name, feed[port.name]) for port in self._inputs}
        names = [port.name for port in self._outputs]

        def infer() -> Sequence[Array | None]:
            for name, array in arrays.items():
                self._net.setInput(array, name)
            outputs: Sequence[Array | None] = self._net.forward(names)
            return outputs

        return infer

    def facts(self) -> SessionFacts:
        return SessionFacts(self._options.threads)

    def _input(self, name: str, array: Array) -> Array:
        if self._has_only_floats:
            return np.atleast_1d(narrowed("OpenCV", name, array, np.float32))
        return array
