"""The interface that every runtime sits behind."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Array = np.ndarray[Any, Any]
# An array (of Python strings, for text), a list of items, a dict, or None for an absent optional.
Item = Any
Feed = dict[str, Item]

# "model": the runtime holds the failure against the model or its inputs. "memory": it met the limit.
# "unsupported": what is missing is ours, such as a custom operator's library or a way to pass a type.
Cause = Literal["model", "memory", "unsupported"]

BUILT_IN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft", "com.microsoft.nchwc")
OUT_OF_MEMORY = re.compile(r"bad_alloc|Failed to allocate|Cannot allocate|out of memory|pthread_create")
_PLAIN_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")


class RuntimeFailure(Exception):
    """A load or an inference that the runtime turned down."""

    def __init__(
        self, message: str, cause: Cause = "model", names: Sequence[str] = (), op_type: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message  # Without the runtime's source paths and signatures.
        self.cause = cause
        self.names = list(names)  # Of the nodes or values that the runtime blames, the best first.
        self.op_type = op_type  # Of the first of them, where the runtime says.


class DriverError(RuntimeFailure):
    """A provider is installed, but does not start."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "unsupported")


class LoadOptions(NamedTuple):
    threads: int = 1
    # If false, the nodes run as they are written and in their order, so each value can be looked at.
    optimise: bool = True
    profile: bool = False  # On one thread, ONNX Runtime's profile is in CPU time.
    full_precision: bool = False  # If false, the runtime computes in the type that it chooses by default.
    # The inputs' names and the outputs' names and types, in order, for a runtime that does not keep them.
    inputs: Sequence[str] = ()
    outputs: Sequence[tuple[str, str | None]] = ()
    optimised_path: str = ""  # Where ONNX Runtime writes its optimised graph, with the weights beside it.
    # The shapes that inputs are expected to have, for a runtime whose converter needs some.
    input_shapes: Sequence[tuple[str, Sequence[int]]] = ()


class PlacedNode(NamedTuple):
    name: str
    op_type: str
    is_taken: bool  # By the provider that was asked for, or by CUDA behind TensorRT.
    partition: int | None = None  # Which compiled graph it is in. None for a provider that runs single nodes.


class SessionFacts(NamedTuple):
    threads: int | None = None
    precision: str | None = None  # The type in which it computes float32, where it says.
    placed: list[PlacedNode] | None = None  # Only with a provider.


class NodeEvent(NamedTuple):
    """One execution of one node, as the runtime names it."""

    name: str
    op_type: str
    microseconds: float  # Without the nodes of its subgraphs.
    input_shapes: list[list[int]]  # Of the tensors that are present.
    output_shapes: list[list[int]]


class Session(Protocol):
    """A loaded model. A runtime's session inherits from this, and needs no `end_profile` if it cannot profile."""

    def run(self, feed: Feed) -> Feed:
        """Returns every output by name."""

    def prepare(self, feed: Feed) -> Callable[[], object]:
        """Returns a call that makes one inference and as little else as possible, for timing."""

    def end_profile(self) -> list[NodeEvent]:
        """Stops profiling and returns the events of the last inference, or none if it cannot profile."""
        return []

    def facts(self) -> SessionFacts: ...


class Backend(Protocol):
    """A runtime. One that computes on the CPU, in the calling thread, inherits `provider` and `clock`."""

    version: str
    provider: str | None = None  # The full name of the execution provider, unless that is the CPU's.
    provider_version: str | None = None  # Of a plugin.
    is_emulated: bool = False

    def clock(self) -> float:
        """Returns seconds by the clock that sees all of an inference's work, and the least of other work."""
        return time.thread_time()

    def load(self, path: str, options: LoadOptions) -> Session: ...

    def explain(self, error: Exception) -> RuntimeFailure:
        """Returns what an error from a load or an inference means."""


def not_installed(name: str, extra: str, error: ModuleNotFoundError) -> RuntimeFailure:
    message = f"{name} is not installed ({error}). Install onnxray with its extra [{extra}]."
    return RuntimeFailure(message, "unsupported")


def failure_of(error: Exception, text: str, names: Sequence[str], *, is_the_runtimes: bool) -> RuntimeFailure:
    """Returns the failure for an error's tidied text. One that the runtime's binding raised blames no model."""
    message = " ".join(text.split()) or type(error).__name__
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(message):
        return RuntimeFailure(message, "memory")
    if not is_the_runtimes:
        return RuntimeFailure(f"The runtime's Python interface cannot handle it: {message}", "unsupported")
    return RuntimeFailure(message, "model", names)


def require_plain_tensors(runtime: str, feed: Feed, options: LoadOptions) -> None:
    """Raises RuntimeFailure unless all inputs and outputs are tensors of numbers in a type that numpy has."""
    inputs = [(name, item.dtype.name if isinstance(item, np.ndarray) else "") for name, item in feed.items()]
    for name, dtype in [*inputs, *options.outputs]:
        if dtype is not None and not _PLAIN_TYPE.fullmatch(dtype):
            message = f'{runtime} loads it, but "{name}" has a type that onnxray cannot pass to or from it.'
            raise RuntimeFailure(message, "unsupported")


def narrowed(runtime: str, name: str, array: Array, dtype: type) -> Array:
    """Returns an input in the type that the runtime holds it in. Raises RuntimeFailure if an integer changes."""
    result: Array = array.astype(dtype, order="C")
    if array.dtype.kind in "iu" and not np.array_equal(result, array):
        raise RuntimeFailure(f'{runtime} holds "{name}" as {result.dtype}, and its values do not fit.')
    return result


def as_declared(array: Array, dtype: str | None) -> Array:
    """Returns an output in the type that the model declares, where the runtime holds it in another."""
    return array if dtype is None else array.astype(dtype, copy=False)
