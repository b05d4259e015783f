"""ncnn on the CPU, after pnnx has converted the model.

pnnx converts for given input shapes, so a session converts again for each new set of them. Its program is called
directly, since its Python package imports PyTorch. ncnn raises no errors: it prints them and returns a code.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxray.lifetime import end_with_parent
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
from onnxray.running.runtimes.ports import Port, read_ports, with_unit_axes

_PNNX_TYPES = {
    "float16": "f16",
    "float32": "f32",
    "float64": "f64",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "bool": "bool",
}
_FILES = ("pnnxparam", "pnnxbin", "pnnxpy", "pnnxonnx", "ncnnparam", "ncnnbin", "ncnnpy")
_NO_BATCH_AXIS = 233  # In ncnn's interface.
_KEPT_CONVERSIONS = 4
_COMPLAINT = re.compile(
    r"fail|error|unsupported|not supported|unknown (?!CPU)|what\(\)|mismatch", re.IGNORECASE
)
_BLAMED = re.compile(r"in node \((.*?)\)|Node \((.*?)\)")

Shapes = tuple[tuple[int, ...], ...]


class _Converted(NamedTuple):
    net: Any
    batch_axes: dict[str, int]  # By the names that pnnx gives: in0, in1, out0 and so on.
    output_shapes: dict[str, list[int | None]]


class Ncnn(Backend):
    def __init__(self) -> None:
        # By default its threads spin for so long that, on a busy machine, every layer takes milliseconds.
        os.environ["GOMP_SPINCOUNT"] = "10000"
        import ncnn

        package = find_spec("pnnx")
        if package is None or package.origin is None:
            raise ModuleNotFoundError("No module named 'pnnx'")
        self._converter = Path(package.origin).with_name("pnnx")
        self._library = ncnn
        self.version: str = ncnn.__version__

    def clock(self) -> float:
        return time.process_time()

    def load(self, path: str, options: LoadOptions) -> "_Session":
        return _Session(self._library, self._converter, path, options)

    def explain(self, error: Exception) -> RuntimeFailure:
        return failure_of(error, str(error), [], is_the_runtimes=False)


class _Session(Session):
    def __init__(self, library: Any, converter: Path, path: str, options: LoadOptions) -> None:
        self._library = library
        self._converter = converter
        self._options = options
        ports = read_ports(path)
        ports.require_one_file("Its converter pnnx")
        self._inputs, self._outputs = ports.inputs, ports.outputs
        # pnnx writes beside the model.
        self._folder = tempfile.TemporaryDirectory(prefix="onnxray-ncnn-")
        self._model = Path(self._folder.name, "model.onnx")
        shutil.copyfile(path, self._model)
        self._conversions: dict[Shapes, _Converted] = {}
        expected = dict(options.input_shapes)
        self._converted(
            tuple(
                tuple(expected.get(port.name) or [size or 1 for size in port.shape or ()])
                for port in self._inputs
            )
        )

    def run(self, feed: Feed) -> Feed:
        arrays = self.prepare(feed)()
        return {
            port.name: as_declared(array, port.dtype)
            for port, array in zip(self._outputs, arrays, strict=True)
        }

    def prepare(self, feed: Feed) -> Callable[[], list[Array]]:
        require_plain_tensors("ncnn", feed, self._options)
        converted = self._converted(tuple(feed[port.name].shape for port in self._inputs))
        inputs = {}
        for index, port in enumerate(self._inputs):
            array = feed[port.name]
            array = narrowed("ncnn", port.name, array, np.int32 if array.dtype.kind == "i" else np.float32)
            axis = converted.batch_axes.get(f"in{index}", _NO_BATCH_AXIS)
            inputs[f"in{index}"] = self._library.Mat(np.atleast_1d(array), batch_index=axis).clone()
        return partial(self._infer, converted, inputs)

    def facts(self) -> SessionFacts:
        return SessionFacts(self._options.threads)

    def _infer(self, converted: _Converted, inputs: dict[str, Any]) -> list[Array]:
        outputs = []
        with converted.net.create_extractor() as extractor:
            for name, matrix in inputs.items():
                extractor.input(name, matrix)
            for index, port in enumerate(self._outputs):
                name = f"out{index}"
                code, matrix = extractor.extract(name)
                if code or matrix.empty():
                    raise RuntimeFailure(f'ncnn could not compute the output "{port.name}" (code {code}).')
                array = np.array(matrix.numpy(batch_index=converted.batch_axes.get(name, _NO_BATCH_AXIS)))
                outputs.append(with_unit_axes(array, converted.output_shapes.get(name, port.shape)))
        return outputs

    def _converted(self, shapes: Shapes) -> _Converted:
        if shapes not in self._conversions:
            if len(self._conversions) == _KEPT_CONVERSIONS:
                self._conversions.popitem()
            with tempfile.TemporaryDirectory(dir=self._folder.name) as folder:
                files = {kind: Path(folder, kind) for kind in _FILES}
                self._convert(shapes, files)
                self._conversions[shapes] = _Converted(
                    self._load_net(files),
                    _batch_axes(files["ncnnpy"].read_text(errors="replace")),
                    _output_shapes(files["pnnxparam"].read_text(errors="replace")),
                )
        return self._conversions[shapes]

    def _convert(self, shapes: Shapes, files: dict[str, Path]) -> None:
        arguments = [f"{kind}={path}" for kind, path in files.items()]
        if any(port.shape is None or None in port.shape for port in self._inputs):
            arguments.append(f"inputshape={','.join(map(_shape_argument, self._inputs, shapes))}")
        done = subprocess.run(
            [self._converter, self._model, "fp16=0", *arguments],
            cwd=self._folder.name,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            preexec_fn=partial(end_with_parent, os.getpid(), signal.SIGKILL),
        )
        if done.returncode == -signal.SIGKILL:
            raise RuntimeFailure("pnnx was killed, as when memory runs out.", "unsupported")
        if done.returncode or not files["ncnnpy"].exists():
            lines = done.stderr.decode(errors="replace").splitlines()
            said = " ".join(dict.fromkeys(line for line in lines if _COMPLAINT.search(line)))[-2000:]
            ending = f"crashed ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else "failed"
            names = [name for pair in _BLAMED.findall(said) for name in pair if name]
            message = f"Its converter pnnx {ending}. {said.replace(self._folder.name, '')}"
            raise failure_of(RuntimeError(), message, names, is_the_runtimes=True)

    def _load_net(self, files: dict[str, Path]) -> Any:
        net = self._library.Net()
        net.opt.num_threads = self._options.threads
        if self._options.full_precision:
            net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
        with _printed_errors() as read:
            if net.load_param(str(files["ncnnparam"])) or net.load_model(str(files["ncnnbin"])):
                message = f"pnnx converts the model, but ncnn does not load the result: {read()}"
                raise failure_of(RuntimeError(), message, [], is_the_runtimes=True)
        return net


def _shape_argument(port: Port, shape: Sequence[int]) -> str:
    if port.dtype not in _PNNX_TYPES:
        raise RuntimeFailure(
            f'pnnx cannot be given a shape for "{port.name}", which is of type {port.dtype}.'
        )
    return f"[{','.join(map(str, shape))}]{_PNNX_TYPES[port.dtype]}"


def _batch_axes(script: str) -> dict[str, int]:
    """ncnn holds the batch axis apart. Only the example script that pnnx writes says which axis that is."""
    found = re.findall(r"\b((?:in|out)\d+)\.numpy\((?:\), )?batch_index=(\d+)", script)
    return {name: int(axis) for name, axis in found}


def _output_shapes(graph: str) -> dict[str, list[int | None]]:
    """Returns the shapes that pnnx traced, from its own graph."""
    found = re.findall(r"(?m)^pnnx\.Output +(out\d+) .*=\(([\d,]+)\)", graph)
    return {name: [int(size) for size in shape.split(",")] for name, shape in found}


@contextmanager
def _printed_errors() -> Iterator[Callable[[], str]]:
    """Yields a function that returns what has been written to standard error since."""
    with tempfile.TemporaryFile() as file, os.fdopen(os.dup(2), "wb") as usual:
        os.dup2(file.fileno(), 2)
        try:
            yield lambda: os.pread(file.fileno(), 2000, 0).decode(errors="replace")
        finally:
            os.dup2(usual.fileno(), 2)
