"""Check an ONNX export against the PyTorch module that it came from.

This is the only file that imports PyTorch, which is no dependency of onnxray: whoever has a module has PyTorch.
"""

import dataclasses
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from onnxray.report.base import Json
from onnxray.samples.recording import INPUT, MAX_STEPS, OUTSIDE, Recording, Samples, Step, sketch
from onnxray.samples.records import Array

if TYPE_CHECKING:
    from onnxray.library.run import Run

__all__ = ["Samples", "check_export", "record"]

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_LARGEST_SKETCHED_CONSTANT = 2**22
_ESCAPES = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
_STEPS_AFTER_AN_ESCAPE = 4
# These take only a type or a shape from their other tensors.
_READ_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def record(module: torch.nn.Module, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Samples:
    """Calls the module once, and returns its inputs, its outputs and a sketch of every result between them.

    `args` and `kwargs` are those of `torch.onnx.export`. The module is called in the mode that it is in, and
    its buffers are left as they were.
    """
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"record takes a torch.nn.Module, not {type(module).__name__}.")
    args = args if isinstance(args, tuple) else (args,)
    kwargs = dict(kwargs or {})
    given = _named_leaves(_by_parameter(module, args, kwargs), (torch.Tensor, bool, int, float))
    # Copied before the call, since an in-place layer may overwrite an input.
    inputs = {name: _as_array(leaf).copy() for name, leaf in given.items()}
    recorder = _Recorder(module, [leaf for leaf in given.values() if isinstance(leaf, torch.Tensor)])
    with torch.no_grad(), _buffers_kept(module), recorder.following_modules(), recorder:
        result = module(*args, **kwargs)
    returned = _named_leaves(result, (torch.Tensor,))
    if not returned:
        raise ValueError(f"The module returned {type(result).__name__}, in which there is no tensor.")
    output_steps = [max(recorder.steps_behind(tensor), default=0) for tensor in returned.values()]
    outputs = {name: _as_array(tensor).copy() for name, tensor in returned.items()}
    is_whole = 0 < len(recorder.steps) < MAX_STEPS
    return Samples(
        inputs, outputs, Recording(recorder.steps, output_steps) if is_whole else Recording([], [])
    )


def check_export(
    module: torch.nn.Module, model: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
) -> "Run":
    """Runs the exported model on the module's inputs. `expected.suspects` then says where they part."""
    from onnxray.library.run import run  # `record` alone needs no onnx.

    return run(model, record(module, args, kwargs))


class _Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Sees every call of a PyTorch function, and keeps a step for each tensor that it returns."""

    def __init__(self, root: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self._root = root
        self._is_paused = False  # While its own code calls PyTorch.
        self._running = [""]  # The names of the modules that have been entered.
        self._step_of = WeakIdKeyDictionary()  # By tensor. None for one that the module holds.
        self._last_write: dict[int, int] = {}  # By a storage's address, which a tensor's views share.
        self._from_input: set[int] = set()
        self._from_floats: set[int] = set()  # Steps that depend on a weight or on an input of floats.
        self._escape: tuple[int, str | None, list[int]] | None = None  # When, where and of which steps.
        for module in root.modules():
            held = [*module.parameters(False), *module.buffers(False), *vars(module).values()]
            self._step_of.update((each, None) for each in held if isinstance(each, torch.Tensor))
        for tensor in inputs:
            self._add(Step(INPUT, "", [], 0, b""), tensor, tensor.is_floating_point())

    @contextmanager
    def following_modules(self) -> Iterator[None]:
        names = {module: name for name, module in self._root.named_modules()}
        thread = threading.get_ident()

        def enter(module: torch.nn.Module, _: object) -> None:
            if threading.get_ident() == thread:
                self._running.append(names.get(module, self._running[-1]))

        def leave(module: torch.nn.Module, args: Any, result: Any) -> None:
            if threading.get_ident() != thread:
                return
            if isinstance(module, torch.jit.ScriptModule):  # Its calls cannot be seen, so it is one step.
                self._is_paused = True
                self._call("forward", lambda *_: result, args, {})
                self._is_paused = False
            self._running.pop()

        # A scripted module takes no hooks of its own, so these are the whole process's.
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield

    def __torch_function__(
        self, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if name == "__get__":  # A property, such as `T` or `shape`.
            name = getattr(function.__self__, "__name__", "")  # type: ignore[attr-defined]
        if self._is_paused or len(self.steps) >= MAX_STEPS:
            return function(*args, **kwargs)
        return self._call(name, function, args, kwargs)

    def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        read = _tensors([args, kwargs])
        if name.startswith("new_") or name.endswith("_like"):
            read = []
        elif name in _READ_FIRST_ONLY:
            read = read[:1]
        sources = sorted({index for tensor in read for index in self.steps_behind(tensor)})
        result = function(*args, **kwargs)
        if name in _ESCAPES and self._from_input.intersection(sources):
            self._escape = (len(self.steps), _calling_line(), sources)
        reads_weights = name == "forward" or any(
            self._step_of[each] is None and each.is_floating_point() for each in read
        )
        for tensor in _tensors(args[0] if name == "__setitem__" else result):
            step = Step(name, self._running[-1], sources, 0, b"", line=_calling_line())
            step.args = [_plain(each) for each in args]
            step.kwargs = {key: _plain(each) for key, each in kwargs.items()}
            if name == "batch_norm" and args[1] is None:
                step.kwargs.pop("training", None)  # With no running statistics it is true in every mode.
            if any(tensor is each for each in read):
                self._last_write[_address(tensor)] = len(self.steps)
            self._add(step, tensor, reads_weights)
        return result

    def steps_behind(self, tensor: torch.Tensor) -> list[int]:
        """Returns the step that made the tensor, and any later one that wrote to it through a view."""
        if tensor not in self._step_of:
            # It comes from numpy or an extension, whose reads cannot be seen.
            sources = self._escape[2] if self._escape else sorted(self._from_input)[-1:]
            self._add(Step(OUTSIDE, self._running[-1], sources, 0, b"", line=_calling_line()), tensor, True)
        made = self._step_of[tensor]
        if made is None:
            return []
        written = self._last_write.get(_address(tensor), made)
        return [made, written] if written > made else [made]

    def _add(self, step: Step, tensor: torch.Tensor, reads_floats: bool) -> None:
        index = len(self.steps)
        if step.function == INPUT or self._from_input.intersection(step.sources):
            self._from_input.add(index)
        if reads_floats or self._from_floats.intersection(step.sources):
            self._from_floats.add(index)
        if not (tensor.is_floating_point() and index in self._from_input and index in self._from_floats):
            step.kind = "auxiliary"
        if self._escape and index - self._escape[0] < _STEPS_AFTER_AN_ESCAPE:
            step.escape_line = self._escape[1]
        if _is_dense(tensor):
            step.size, step.rank = tensor.numel(), tensor.dim()
            if index in self._from_input or step.size <= _LARGEST_SKETCHED_CONSTANT:
                step.sketch = sketch(_as_array(tensor)).tobytes()
        self._step_of[tensor] = index
        self.steps.append(step)


@contextmanager
def _buffers_kept(module: torch.nn.Module) -> Iterator[None]:
    """In training mode a call would move the statistics of each BatchNorm."""
    kept = [
        (each, each.clone()) for part in module.modules() if part.training for each in part.buffers(False)
    ]
    try:
        yield
    finally:
        for buffer, before in kept:
            buffer.copy_(before)


def _by_parameter(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments by name, in the order in which `forward` declares them."""
    try:
        bound = inspect.signature(module.forward).bind(*args, **kwargs)
    except ValueError:  # A traced module has no signature.
        return {f"args_{position}": each for position, each in enumerate(args)} | kwargs
    named: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_catch_all = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_catch_all else {name: value}
    return named


def _leaves(value: Any, types: tuple[type, ...], name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields what nested containers hold, in the exporters' order, under names such as "features_0"."""
    if isinstance(value, types):
        yield name, value
        return
    if isinstance(value, Mapping):
        items = list(value.items())
    elif isinstance(value, tuple | list):
        items = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    else:
        return
    for key, item in items:
        yield from _leaves(item, types, f"{name}_{key}" if name else str(key))


def _named_leaves(value: Any, types: tuple[type, ...]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, leaf in _leaves(value, types):
        # A bare number could be taken for a name that the TorchScript exporter made up.
        name = f"result_{name or 0}" if not name or name.isdigit() else name
        named[f"{name}_{len(named)}" if name in named else name] = leaf
    return named


def _tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in _leaves(value, (torch.Tensor,))]


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it has plain elements to read. Inside `vmap` a tensor has no storage."""
    return (
        tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta) and _address(tensor) != 0
    )


def _address(tensor: torch.Tensor) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return 0


def _as_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.array(value)
    tensor = value.dequantize() if value.is_quantized else value.detach()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()  # numpy has no bfloat16 or float8.
    array: Array = tensor.numpy(force=True)
    return array


def _plain(value: Any) -> Json:
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value] if len(value) <= 8 else None
    if isinstance(value, str):
        return value[:40]
    is_plain = type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63)
    return value if is_plain else None


def _calling_line() -> str | None:
    """Returns the innermost line of the model's own code that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not record.__code__:
        file = frame.f_code.co_filename
        if file != __file__ and not file.startswith(_TORCH_FOLDER):
            return f"{_short_path(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return None


@cache
def _short_path(file: str) -> str:
    """Returns the path as it is imported, since a recording is shared and a home folder is private."""
    path = Path(file)
    within = [
        path.relative_to(folder) for folder in map(os.path.abspath, sys.path) if path.is_relative_to(folder)
    ]
    return min(within, key=lambda each: len(each.parts), default=Path(path.name)).as_posix()
