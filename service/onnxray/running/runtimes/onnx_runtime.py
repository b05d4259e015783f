"""ONNX Runtime on the CPU, or with an execution provider."""

import ctypes
import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxray.modelfile.packed_bits import pack_bits, unpack_bits
from onnxray.report.dtypes import DTYPES, DTYPES_BY_CODE
from onnxray.running.runtimes import DEFAULT_RUNTIME, is_reference
from onnxray.running.runtimes.base import (
    BUILT_IN_DOMAINS,
    OUT_OF_MEMORY,
    Backend,
    Cause,
    Feed,
    LoadOptions,
    NodeEvent,
    PlacedNode,
    RuntimeFailure,
    Session,
    SessionFacts,
)
from onnxray.running.runtimes.providers import CPU, Provider
from onnxray.running.runtimes.waits import Reading, Span, clock_readings, waits_within

# A model of one Relu on float32[1, 4].
_TRIVIAL_MODEL = bytes.fromhex(
    "08083a3b0a0c0a0178120179220452656c751201675a130a0178120e0a0c080112080a02"
    "08010a02080462130a0179120e0a0c080112080a0208010a0208044202100d"
)
_NO_LOCALE = "Failed to construct locale with name:"
_USUAL_LOCALE, _PLAIN_LOCALE = "en_US.UTF-8", "/usr/lib/locale/C.utf8"
_PROFILED_INFERENCES = 12
_LARGEST_PROFILE_BYTES = 200_000_000
# The types that the runtime's numpy binding lacks, by their name in a session's outputs.
_UNUSUAL_TYPE = re.compile(r"tensor\((bfloat16|float[468].*|u?int[24])\)")

_NOISE = [
    r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"Load model from .*? failed:",
    r"Exception during initialization: ",
    r"Non-zero status code returned while running \S+ node\. Name:'.*?' Status Message: ",
    r"This is an invalid model\. (In Node, \(.*?\) , Error )?",
    r"Node \(.*?\) Op \(\S+\) \[\w+\] ",
    r"Node:\S+ ",
    r"Fatal error: ",
    r"\S+\.(h|cc|cpp):\d+ [^\n]*? was false\. (?=\S)",  # A failed check, with an explanation.
    r"\S*/\S+\.(h|cc|cpp):\d+ [^\n]*?\)>?( const)?( \[with .*?\])? ",  # A place in the source, with a signature.
    r"\S+\.(h|cc|cpp):\d+ \S+ ",
]
_BLAMED = [
    r"Name:'(.*?)' Status Message",
    r"[Nn]ode \((.*?)\)(?= Op | does not| has|\.|$)",
    r'In Node, \("(.*?)", ',
    r"node with name '(.*?)'",
    r"Node:(\S+) ",
]
_DEVICE_FAULT = re.compile(r"Failed to load (shared )?library|CUDA failure|CUDNN failure|CUBLAS failure")
_CUSTOM_OPERATOR = re.compile(r"(\S+):(\S+?)\(-?\d+\) is not a registered function/op")


class OnnxRuntime(Backend):
    def __init__(
        self, provider: str | None = None, provider_options: Mapping[str, str] | None = None
    ) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        onnxruntime.set_default_logger_severity(4)
        self._library = onnxruntime
        self._load_numbers = itertools.count()
        self.version: str = onnxruntime.__version__
        self._provider: Provider | None = None
        if provider and not is_reference(DEFAULT_RUNTIME, provider):
            self._start(Provider(onnxruntime, provider, provider_options or {}))

    def clock(self) -> float:
        """An accelerator works while this thread sleeps, so only the wall clock sees its work."""
        return time.perf_counter() if self.provider else time.thread_time()

    def load(self, path: str, options: LoadOptions) -> "_Session":
        library = self._library
        settings = library.SessionOptions()
        settings.intra_op_num_threads = options.threads
        settings.log_severity_level = 4
        # With a provider, a node's time may be only that of handing it to the device.
        settings.enable_profiling = options.profile and not self.provider
        settings.profile_file_prefix = os.path.join(
            tempfile.gettempdir(), f"profile-{next(self._load_numbers)}"
        )
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        settings.add_session_config_entry("session.load_model_format", "ONNX")
        if options.optimised_path:
            settings.optimized_model_filepath = options.optimised_path
            settings.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name",
                f"{os.path.basename(options.optimised_path)}.data",
            )
        if not options.optimise:
            settings.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.execution_order = library.ExecutionOrder.PRIORITY_BASED
            settings.enable_cpu_mem_arena = settings.enable_mem_reuse = settings.enable_mem_pattern = False
            settings.add_session_config_entry("session.disable_prepacking", "1")
        try:
            session = self._open(path, settings)
        except Exception as error:
            if f"{_NO_LOCALE}{_USUAL_LOCALE}" not in str(error) or not os.path.isdir(_PLAIN_LOCALE):
                raise
            if "LOCPATH" in os.environ:
                raise
            _stand_in_for_usual_locale()
            return self.load(path, options)
        return _Session(library, session, self._provider)

    def explain(self, error: Exception) -> RuntimeFailure:
        # The binding fails in its turn on a message that quotes a name which is not UTF-8.
        text = (
            error.object.decode(errors="backslashreplace")
            if isinstance(error, UnicodeDecodeError)
            else str(error)
        )
        text = text[:20_000]
        names = [name for pattern in _BLAMED for name in reversed(re.findall(pattern, text, re.MULTILINE))]
        message = _tidied(text)

        cause: Cause = "model" if "[ONNXRuntimeError]" in text else "unsupported"
        custom = _CUSTOM_OPERATOR.search(text)
        if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(text):
            cause = "memory"
        elif self.provider and _DEVICE_FAULT.search(text):
            return self._provider_failure(message)
        elif custom and custom[1] not in BUILT_IN_DOMAINS:
            cause = "unsupported"
            message = f"It needs a library with the custom operator {custom[1]}::{custom[2]}."
        elif _NO_LOCALE in text:
            cause = "unsupported"
            locale = text.partition(_NO_LOCALE)[2].partition(":")[0]
            message = f"It needs the locale {locale}, which this machine lacks."
        elif cause == "unsupported":
            message = f"ONNX Runtime's Python interface cannot pass its inputs or outputs: {message}"
        op_types = re.findall(r"while running (\S+) node", text)
        return RuntimeFailure(message, cause, names, op_types[-1] if op_types else "")

    def _start(self, provider: Provider) -> None:
        """Loads a trivial model, so that no user's model is blamed for a bad option or a missing driver."""
        self._provider, self.provider = provider, provider.name
        self.provider_version, self.is_emulated = provider.plugin_version, provider.is_emulated
        try:
            session = self._open(_TRIVIAL_MODEL, self._library.SessionOptions())
            session.run(None, {"x": np.zeros((1, 4), np.float32)})
        except RuntimeFailure:
            raise
        except Exception as error:
            raise self._provider_failure(_tidied(str(error))) from None

    def _open(self, model: str | bytes, settings: Any) -> Any:
        if self._provider is None:
            return self._library.InferenceSession(model, settings, [CPU], enable_fallback=0)
        session = self._provider.open_session(model, settings)
        if self.provider not in session.get_providers():
            raise self._provider_failure("ONNX Runtime would have run on the CPU instead.")
        return session

    def _provider_failure(self, detail: str) -> RuntimeFailure:
        message = f"{self.provider} could not be started, as when a driver is missing or an option is wrong. {detail}"
        return RuntimeFailure(message, "unsupported")


def _tidied(text: str) -> str:
    for pattern in _NOISE:
        text = re.sub(pattern, "", text)
    return " ".join(text.split())


def _stand_in_for_usual_locale() -> None:
    """StringNormalizer wants a locale that containers seldom have. C.UTF-8 changes case in the same way."""
    folder = tempfile.mkdtemp()
    for source in filter(Path.is_file, Path(_PLAIN_LOCALE).rglob("*")):  # This process may make no link.
        copy = Path(folder, _USUAL_LOCALE, source.relative_to(_PLAIN_LOCALE))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    os.environ["LOCPATH"] = folder


class _Session(Session):
    def __init__(self, library: Any, session: Any, provider: Provider | None) -> None:
        self._library = library
        self._provider = provider
        self._session = session
        settings = session.get_session_options()
        self._times_cpu = settings.enable_profiling and settings.intra_op_num_threads == 1
        self._readings: list[list[Reading]] = []  # Of each inference so far, if it times the CPU.
        self._names = [port.name for port in session.get_outputs()]
        self._has_unusual_outputs = any(_UNUSUAL_TYPE.match(port.type) for port in session.get_outputs())

    def run(self, feed: Feed) -> Feed:
        infer = self.prepare(feed)
        if self._times_cpu:
            with clock_readings() as readings:
                outputs = infer()
            self._readings.append(readings)
        else:
            outputs = infer()
        if self._has_unusual_outputs:
            outputs = [_read_value(value) for value in outputs]
        return dict(zip(self._names, outputs, strict=True))

    def prepare(self, feed: Feed) -> Callable[[], Any]:
        values = {name: self._wrapped(item) for name, item in feed.items()}
        if self._has_unusual_outputs:
            return lambda: self._session.run_with_ort_values(None, values)
        return lambda: self._session.run(None, values)

    def end_profile(self) -> list[NodeEvent]:
        path, self._times_cpu = self._session.end_profiling(), False
        if not path:
            return []
        if os.path.getsize(path) > _LARGEST_PROFILE_BYTES:
            os.remove(path)
            return []
        with open(path, encoding="utf-8", errors="replace") as file:
            lines = file.readlines()  # An event a line.
        os.remove(path)
        ends = [index for index, line in enumerate(lines) if '"name" :"model_run"' in line]
        bounds = list(itertools.pairwise([0, *ends]))[-_PROFILED_INFERENCES:]
        inferences: list[list[NodeEvent]] = []
        # An inference that failed has no readings, so they are paired from the last one backwards.
        for (start, end), readings in zip(
            bounds[::-1], [*self._readings[::-1], *[[]] * len(bounds)], strict=False
        ):
            began = json.loads(lines[end].rstrip(",\n"))["ts"]
            events = [line for line in lines[start:end] if '_kernel_time"' in line]
            inferences.insert(0, _node_events(events, began, readings))
        return _quickest(inferences)

    def facts(self) -> SessionFacts:
        threads = self._session.get_session_options().intra_op_num_threads
        if self._provider is None:
            return SessionFacts(threads)
        placed = [
            PlacedNode(node.name, node.op_type, part.ep_name != CPU)
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]
        precision = self._provider.precision if any(node.is_taken for node in placed) else None
        return SessionFacts(threads, precision, placed)

    def _wrapped(self, item: Any) -> Any:
        if not isinstance(item, np.ndarray) or item.dtype.hasobject:
            return item
        if item.dtype.type.__module__ == "numpy":
            return self._library.OrtValue.ortvalue_from_numpy(item) if self._has_unusual_outputs else item
        dtype = DTYPES[item.dtype.name]
        if dtype.is_packed:  # The runtime wants the same shape, with the packed bytes at the start.
            packed = pack_bits(item, dtype)
            item = np.pad(packed, (0, item.size - packed.size)).view(item.dtype).reshape(item.shape)
        return self._library.OrtValue.ortvalue_from_numpy_with_onnx_type(item, dtype.code)


def _read_value(value: Any) -> Any:
    if not _UNUSUAL_TYPE.match(value.data_type().lower()):
        return value.numpy().copy()
    dtype, shape = DTYPES_BY_CODE[value.element_type()], value.shape()
    content = np.frombuffer(ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()), np.uint8)
    if dtype.is_packed:
        return unpack_bits(content, dtype)[: int(np.prod(shape))].reshape(shape)
    return content.view(dtype.numpy).reshape(shape)


def _quickest(inferences: list[list[NodeEvent]]) -> list[NodeEvent]:
    """Returns the last inference's events, each at its best time among the inferences that did the same work.

    Other work on the machine only ever adds time, and all of it to whichever node was running. Of many inferences
    the very best is passed over, in case a wait was taken from the wrong node.
    """

    def work(events: list[NodeEvent]) -> list[object]:
        return [(event.name, event.input_shapes) for event in events]

    alike = [events for events in inferences if work(events) == work(inferences[-1])]
    return [
        sorted(same, key=lambda event: event.microseconds)[len(same) // 6]
        for same in zip(*alike, strict=True)
    ]


def _node_events(lines: list[str], began: int, readings: list[Reading]) -> list[NodeEvent]:
    """An event is written when its node ends, so those of a subgraph come just before their holder's."""
    events: list[NodeEvent] = []
    spans: dict[int, Span] = {}  # Of the events that hold no others, by index.
    unclaimed: list[tuple[int, int]] = []  # The start and duration of events that no holder has claimed.
    for line in lines:
        try:
            event = json.loads(line.rstrip(",\n"))
        except ValueError:
            continue  # The runtime does not escape a node's name.
        details, own = event["args"], event["dur"]
        while unclaimed and unclaimed[-1][0] > event["ts"]:
            own -= unclaimed.pop()[1]
        unclaimed.append((event["ts"], event["dur"]))
        if own == event["dur"]:
            spans[len(events)] = Span(event["ts"] - began, event["ts"] - began + own)
        inputs, outputs = (
            [shape for tensor in details.get(key, []) for shape in tensor.values()]
            for key in ("input_type_shape", "output_type_shape")
        )
        name = event["name"].removesuffix("_kernel_time")
        events.append(NodeEvent(name, details["op_name"], max(own, 0), inputs, outputs))
    for index, waited in zip(spans, waits_within(list(spans.values()), readings), strict=True):
        events[index] = events[index]._replace(microseconds=max(events[index].microseconds - waited, 0))
    return events
