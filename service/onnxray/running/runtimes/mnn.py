"""MNN on the CPU. A load converts the model to MNN's format first.

The `mnnconvert` command reports usage, so the converter behind it is called directly. Neither it nor the engine
raises errors: they print them, so this process's standard output goes to a file that is read after a failure.
"""

import ctypes
import os
import re
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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

_PROGRESS = re.compile(
    r"The device supports|Start to |ONNX Model (ir|opset) version|(in|out)putTensors|Converted |CPU Group"
    r"|Don't has bizCode|Fuse[\w -]* as |FuseTransformerC4: use"
)
_BLAMED = re.compile(r"(?:Compute Shape Error for|[Ee]rror for op|op name is|\bname[=:]) ?(\S+)")
_NUMPY_TYPES = {"float": np.float32, "int": np.int32, "uint8": np.uint8, "int8": np.int8}


class Mnn(Backend):
    def __init__(self) -> None:
        self._printed = _Printed()
        import _tools
        import MNN

        self._converter = _tools.mnnconvert
        self._library = MNN
        self.version: str = MNN.version()

    def load(self, path: str, options: LoadOptions) -> "_Session":
        self._printed.forget()
        # A large model's weights stay in a second file, which MNN reads for as long as the model is loaded.
        folder = tempfile.TemporaryDirectory(prefix="onnxray-mnn-")
        try:
            converted = Path(folder.name, "model.mnn")
            self._convert(path, converted)
            module = self._load_converted(converted, options)
        except BaseException:
            folder.cleanup()
            raise
        return _Session(self._library.expr, module, options, self._printed, folder)

    def explain(self, error: Exception) -> RuntimeFailure:
        return failure_of(error, str(error), [], is_the_runtimes=False)

    def _convert(self, path: str, converted: Path) -> None:
        """In a child, so that the converter's memory is not taken for the model's."""
        parent = os.getpid()
        child = os.fork()
        if not child:
            try:
                end_with_parent(parent, signal.SIGKILL)
                self._converter(
                    ["mnnconvert", "-f", "ONNX", "--modelFile", path, "--MNNModel", str(converted)]
                )
                self._printed.flush()
            finally:
                os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGKILL:
            raise RuntimeFailure("MNN's converter was killed, as when memory runs out.", "unsupported")
        if code < 0:
            raise self._printed.failure(f"Its converter crashed ({signal.strsignal(-code)}).")
        if not converted.exists():
            raise self._printed.failure("Its converter failed.")

    def _load_converted(self, converted: Path, options: LoadOptions) -> Any:
        modes = self._library.expr.PrecisionMode
        precision = modes.High if options.full_precision else modes.Normal
        try:
            return self._library.nn.load_module_from_file(
                str(converted), [], [], thread_num=options.threads, precision_mode=precision
            )
        except (RuntimeError, TypeError, SystemError):
            raise self._printed.failure("It converts the model, but does not load the result.") from None


class _Printed:
    """What the library prints."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open for the process's life.
        self._libc = ctypes.CDLL(None)
        os.dup2(self._file.fileno(), 1)

    def flush(self) -> None:
        self._libc.fflush(None)

    def forget(self) -> None:
        self.flush()
        self._file.truncate(0)
        self._file.seek(0)

    def failure(self, summary: str) -> RuntimeFailure:
        self.flush()
        text = os.pread(self._file.fileno(), 20_000, 0).decode(errors="replace")
        lines = [re.sub(r"^\[[\d:]+\] \S*:\d+: ", "", line).strip() for line in text.splitlines()]
        said = " ".join(dict.fromkeys(line for line in lines if line and not _PROGRESS.match(line)))
        return failure_of(RuntimeError(), f"{summary} {said}", _BLAMED.findall(said), is_the_runtimes=True)


class _Session(Session):
    def __init__(
        self, expr: Any, module: Any, options: LoadOptions, printed: _Printed, folder: object
    ) -> None:
        self._expr = expr
        self._module = module
        self._options = options
        self._printed = printed
        self._folder = folder  # It is removed with this session.
        info = module.get_info()
        self._inputs = dict(zip(info["inputNames"], info["inputs"], strict=True))
        self._outputs: list[str] = info["outputNames"]

    def run(self, feed: Feed) -> Feed:
        arrays = dict(zip(self._outputs, self.prepare(feed)(), strict=True))
        declared = self._options.outputs or [(name, None) for name in arrays]
        for name, _ in declared:
            if name not in arrays:
                raise RuntimeFailure(f'The converted model has no output "{name}".')
        return {name: as_declared(arrays[name].copy(), dtype) for name, dtype in declared}

    def prepare(self, feed: Feed) -> Callable[[], list[Array]]:
        require_plain_tensors("MNN", feed, self._options)
        self._printed.forget()
        values = [self._variable(name, feed[name], port) for name, port in self._inputs.items()]

        def infer() -> list[Array]:
            # The arrays are views of these variables, which must outlive them.
            self._results = [self._expr.convert(each, self._expr.NCHW) for each in self._forward(values)]
            return [self._read(result) for result in self._results]

        return infer

    def facts(self) -> SessionFacts:
        return SessionFacts(self._options.threads)

    def _forward(self, values: list[Any]) -> list[Any]:
        results: list[Any] = self._module.onForward(values)
        if len(results) != len(self._outputs):
            raise self._printed.failure("The inference gave no outputs.")
        return results

    def _read(self, result: Any) -> Array:
        if result.shape is not None and 0 in result.shape:
            return np.empty(result.shape, _NUMPY_TYPES.get(_type_name(result), np.float32))
        try:
            return np.asarray(result.read()).reshape(result.shape)
        except (RuntimeError, TypeError, ValueError, SystemError):
            raise self._printed.failure("An output could not be computed.") from None

    def _variable(self, name: str, array: Array, port: Any) -> Any:
        """MNN holds every float in 32 bits, and 64-bit integers and booleans as int32."""
        if _type_name(port) == "int8":
            raise RuntimeFailure(
                f'MNN loads it, but its Python interface takes no int8 for "{name}".', "unsupported"
            )
        values = narrowed("MNN", name, array, _NUMPY_TYPES[_type_name(port)])
        variable = self._expr.placeholder(list(array.shape), self._expr.NCHW, port.dtype)
        if array.size:
            variable.write(values)
        return self._expr.convert(variable, port.data_format)


def _type_name(variable: Any) -> str:
    return repr(variable.dtype).rpartition(".")[2]
