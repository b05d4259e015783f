"""Find the nodes that another engine gets wrong, by cutting the graph down while its answer stays wrong.

Making every value an output would undo a fusion that is at fault. So the graph's end is cut off first, and then
its start, where ONNX Runtime's values are fed in. Only a cut that was seen to answer wrongly is kept.
"""

from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from onnxray.modelfile.editing import keep_only
from onnxray.report.graph import Node
from onnxray.report.runs import Comparison, OutputComparison, Suspect
from onnxray.running.checks.consistency import NOISE_FACTOR, worst_first
from onnxray.running.checks.failures import Fault, read_failure, repeats
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.reference import WrongAnswer, is_beyond_tolerance
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_TIME, bounded, run_finding
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import is_float
from onnxray.running.node_names import node_in_words, node_label, node_place
from onnxray.running.reproducer import SCRIPT_NAME, Example, write_reproducer
from onnxray.running.runtimes.base import Array, Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.client import CrashError, MachineError, OutOfTimeError
from onnxray.running.session.slicing import Bisection, GraphCutter, SearchTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count

_LONGEST_SEARCH_SECONDS = 60
_MOST_SUSPECTS = 5
_SLIGHT = 0.1  # Of the tolerance.
_NUDGE, _COARSE_NUDGE = 1e-5, 1e-2  # About what a whole model's rounding adds, in float32 and in less.
_NUDGE_COUNT = 4
_TOLERANCE_ONCE_MENDED = 0.1  # For the script of a refusal, on a release of the engine that takes the model.


def blame_engine(
    comparison: Comparison, model: StagedModel, flow: Dataflow, wrong: WrongAnswer, reproducer: Path | None
) -> str | None:
    """Names the nodes in the comparison and the finding, and writes the reproducer. If it names none, returns why."""
    search = FaultSearch(model, flow, wrong, _search_seconds(model, reproducer))
    nodes, reason = [], None
    try:
        nodes = search.find_nodes()
    except SearchTimeError:
        reason = (
            f"The search ran out of time. {'' if reproducer else 'With --reproducer it may take longer. '}"
        )
        reason += MORE_TIME
    if search.smallest is None:
        return reason or "The wrong answer did not show again in a copy of the graph."
    finding = wrong.finding
    if nodes:
        error = search.smallest.worst.relative_error
        comparison.suspects = [
            Suspect(node.id, node_label(node), node.op_type, node.module, 1.0 if error is None else error)
            for node in nodes[:_MOST_SUSPECTS]
        ]
        finding.message = bounded(f"{finding.message} {_in_words(nodes)}")
        finding.places, finding.count = [node_place(nodes[0])], 1
        finding.named = [node_label(nodes[0])]
        finding.advice += " Writing that part with other operators may avoid the difference."
    if reproducer:
        write_reproducer(reproducer, model, search.smallest.example, wrong.tolerance)
    finding.advice += f" {_reporting_advice(reproducer)}"
    return reason


def narrow_failure(
    model: StagedModel, flow: Dataflow, fault: Fault, trial: Trial, reproducer: Path | None
) -> Fault:
    """Finds the smallest cut that the engine still refuses or fails on, and writes the reproducer.

    ONNX Runtime runs the model on `trial`. The node that an engine names may be one that it has fused or renamed,
    so the result keeps it only if the cut does.
    """
    outputs = [port.name for port in model.report.summary.outputs]
    padding = Variations(flow, [trial], (), model.report.summary.macs).padding
    wrong = WrongAnswer(run_finding("fails_to_run", fault.message), trial, outputs, 0, padding)
    seconds = _search_seconds(model, reproducer)
    search = FaultSearch(model, flow, wrong, seconds, seeks_failure=True, complaint=fault.message)
    with suppress(SearchTimeError):
        nodes = search.find_nodes(fault.node)
        is_inner = fault.node is not None and fault.node.graph != 0  # Cuts go only through the main graph.
        if nodes and not fault.input and not is_inner and fault.node not in nodes:
            fault = replace(fault, node=nodes[0])
    if search.smallest is None:
        return replace(
            fault,
            advice="No reproducer could be made: no cut of the graph was seen to fail so."
            if reproducer
            else "",
        )
    if reproducer:
        write_reproducer(reproducer, model, search.smallest.example, _TOLERANCE_ONCE_MENDED)
    return replace(fault, advice=_reporting_advice(reproducer))


def _search_seconds(model: StagedModel, reproducer: Path | None) -> float:
    seconds = model.process.seconds_left() / 2
    return seconds if reproducer else min(seconds, _LONGEST_SEARCH_SECONDS)


def _reporting_advice(reproducer: Path | None) -> str:
    if reproducer:
        return f"For a bug report, the reproducer's {SCRIPT_NAME} shows the fault."
    return "For a bug report, `onnxray run --reproducer FOLDER` writes a small model that shows the fault."


def _in_words(nodes: list[Node]) -> str:
    if len(nodes) == 1:
        return f"It begins at {node_in_words(nodes[0])}, which differs even when it runs alone."
    more = f" and {len(nodes) - 2:,} more" if len(nodes) > 2 else ""
    return f"It begins at {node_in_words(nodes[0])}, and shows only together with {node_in_words(nodes[1])}{more}."


@dataclass(frozen=True)
class _Outcome:
    """What the engine answered for one cut."""

    example: Example
    differing: list[OutputComparison]  # The worst first.

    @property
    def worst(self) -> OutputComparison:
        return self.differing[0]


class FaultSearch:
    """With `seeks_failure` it looks for the smallest cut to which the engine gives no answer at all.

    If `complaint` is what the engine said of the whole model, a cut counts only if it says the same of that.
    """

    def __init__(
        self,
        model: StagedModel,
        flow: Dataflow,
        wrong: WrongAnswer,
        seconds: float,
        *,
        seeks_failure: bool = False,
        complaint: str | None = None,
    ) -> None:
        self._complaint = complaint
        self._seeks_failure = seeks_failure
        self._model = model
        self._flow = flow
        self._wrong = wrong
        self._bisection = Bisection(seconds)
        self._fixes_shapes = True
        self._values = {value.name: value for node in flow.main_producers.values() for value in node.outputs}
        self.smallest: _Outcome | None = None  # Of the cuts that answer wrongly.

    def find_nodes(self, guess: Node | None = None) -> list[Node]:
        """Returns the nodes of the smallest cut, the likeliest first. Raises SearchTimeError."""
        whole = self._model.editable()
        keep_only(whole.graph, self._wrong.outputs)
        if guess and self._is_wrong_alone(whole, guess):
            return [guess]
        # More engines take a cut with fixed shapes, but a fault may lie in the handling of dynamic ones.
        if not self._keep_if_wrong(deepcopy(whole), self._wrong.trial.feed):
            self._fixes_shapes = False
            if not self._keep_if_wrong(whole, self._wrong.trial.feed):
                return []
        # An end that the engine refused in a large graph may load in a small one, hence the repetition.
        count = None
        while count != len(self._nodes()):
            self._cut_end()
            count = len(self._nodes())
            self._cut_start()
        nodes = self._nodes()
        culprit = nodes.pop(self._first_slightly_off())
        return [culprit, *nodes]

    def is_tie(self, is_rounded: bool) -> bool:
        """Returns whether rounding the smallest cut's inputs moves ONNX Runtime's own answer about as far."""
        assert self.smallest is not None
        example, worst, generator = self._example, self.smallest.worst, np.random.default_rng(0)
        share = _COARSE_NUDGE if is_rounded else _NUDGE
        for _ in range(_NUDGE_COUNT):
            feed = dict(example.feed)
            for name, array in example.feed.items():
                if is_float(array) and array.size:
                    noise = share * np.abs(array).mean() * generator.normal(size=array.shape)
                    feed[name] = np.asarray(array + noise, array.dtype)
            answer = self._on_cpu(example.proto, feed)
            for moved in self._differing(answer, example.expected, self._wrong.tolerance) if answer else ():
                is_as_far = NOISE_FACTOR * (moved.relative_error or 0) >= (worst.relative_error or 1)
                if moved.mismatch or (is_as_far and not worst.mismatch):
                    return True
        return False

    @property
    def _example(self) -> Example:
        assert self.smallest is not None
        return self.smallest.example

    def _nodes(self) -> list[Node]:
        graph = self._example.proto.graph
        computing = GraphCutter(graph).computing or range(len(graph.node))
        names = [next(filter(None, graph.node[index].output)) for index in computing]
        return [self._flow.main_producers[name] for name in names]

    def _is_wrong_alone(self, whole: ModelProto, node: Node) -> bool:
        names, feed = {value.name for value in node.outputs if value.name}, self._wrong.trial.feed
        computing = GraphCutter(whole.graph).computing
        at = next((index for index in computing if names.intersection(whole.graph.node[index].output)), None)
        if at is None:
            return False
        entering = {} if at == computing[0] else self._on_cpu(_part(whole, range(at)), feed)
        piece = _part(whole, range(at, at + 1))
        return entering is not None and bool(self._keep_if_wrong(piece, feed | entering))

    def _cut_end(self) -> None:
        example = self._example
        stops = _stops(example.proto)

        def is_wrong(position: int) -> bool | None:
            piece = self._beginning(example, stops[position])
            return self._keep_if_wrong(piece, example.feed) if piece.graph.output else False

        self._bisection.first(len(stops), is_wrong)
        assert self.smallest is not None
        if len(self._example.expected) > 1:
            piece = deepcopy(self._example.proto)
            keep_only(piece.graph, [self.smallest.worst.name])
            self._keep_if_wrong(piece, self._example.feed)

    def _cut_start(self) -> None:
        example = self._example
        starts = GraphCutter(example.proto.graph).computing[:0:-1]  # The shortest ending first.

        def is_wrong(position: int) -> bool | None:
            start = starts[position]
            entering = self._on_cpu(_part(example.proto, range(start)), example.feed)
            if entering is None:
                return None
            piece = _part(example.proto, range(start, len(example.proto.graph.node)))
            return self._keep_if_wrong(piece, example.feed | entering)

        # Most faults take one node or two, and such small cuts are also the quickest to try.
        tried = min(2, len(starts))
        if not any(map(is_wrong, range(tried))):
            self._bisection.first(len(starts) - tried, lambda position: is_wrong(position + tried))

    def _first_slightly_off(self) -> int:
        """Returns the position of the node where the error starts. The last node may only magnify it."""
        example = self._example
        stops = _stops(example.proto)

        def is_off(position: int) -> bool | None:
            piece = self._beginning(example, stops[position])
            outcome = self._try(piece, example.feed, self._wrong.tolerance * _SLIGHT)
            return bool(outcome.differing) if outcome else None

        return self._bisection.first(len(stops), is_off)

    def _beginning(self, example: Example, stop: int) -> ModelProto:
        """Returns the first nodes, with the values that they hand on as outputs. Few engines can give out a size."""
        piece = _part(example.proto, range(stop))
        names = [port.name for port in piece.graph.output]
        keep_only(piece.graph, [name for name in names if name in example.expected or not self._folds(name)])
        return piece

    def _folds(self, name: str) -> bool:
        """Returns whether the value is a constant once the input shapes are fixed."""
        return self._fixes_shapes and name in self._values and self._values[name].constant != "never"

    def _keep_if_wrong(self, piece: ModelProto, values: Feed) -> bool | None:
        """Returns whether the engine answers wrongly, or None if it gives no answer."""
        outcome = self._try(piece, values, self._wrong.tolerance)
        if outcome and outcome.differing:
            self.smallest = outcome
        return bool(outcome.differing) if outcome else None

    def _try(self, piece: ModelProto, values: Feed, tolerance: float) -> _Outcome | None:
        self._bisection.check_time()
        feed = self._declare_inputs(piece, values)
        expected = self._on_cpu(piece, feed)
        if not expected or not all(isinstance(item, np.ndarray) for item in (feed | expected).values()):
            return None
        for port in piece.graph.output:
            self._declare(port, expected[port.name])
        options = LoadOptions(
            thread_count(),
            full_precision=True,
            inputs=list(feed),
            outputs=[(name, array.dtype.name) for name, array in expected.items()],
            input_shapes=[(name, list(array.shape)) for name, array in feed.items()],
        )
        answer = _answer(self._model, piece, options, feed)
        example = Example(piece, feed, expected)
        if not isinstance(answer, RuntimeFailure):
            return _Outcome(
                example, [] if self._seeks_failure else self._differing(answer, expected, tolerance)
            )
        if not self._seeks_failure or not self._is_the_failure(answer, feed | expected):
            return None
        comparer = OutputComparer(self._model.model)
        comparer.fail(next(reversed(expected)), "missing", "no answer")
        return _Outcome(example, comparer.result().outputs)

    def _is_the_failure(self, failure: RuntimeFailure, ports: Feed) -> bool:
        """Many engines refuse a cut merely for handing over a size or a mask."""
        if self._complaint is not None:
            return failure.cause == "model" and repeats(
                read_failure(self._model, failure).message, self._complaint
            )
        summary = self._model.report.summary
        own = {port.name for port in (*summary.inputs, *summary.outputs)}
        return all(name in own or is_float(array) for name, array in ports.items())

    def _differing(self, answer: Feed, expected: Feed, tolerance: float) -> list[OutputComparison]:
        comparer = OutputComparer(self._model.model, self._wrong.padding)
        comparer.add(self._wrong.trial, answer, expected)
        differing = [
            output
            for output in comparer.result().outputs
            if is_beyond_tolerance(output, is_float(expected[output.name]), tolerance)
        ]
        return worst_first(differing)

    def _on_cpu(self, piece: ModelProto, values: Feed) -> Feed | None:
        feed = {port.name: values[port.name] for port in piece.graph.input if port.name in values}
        answer = _answer(self._model.on_cpu, piece, LoadOptions(thread_count(), optimise=False), feed)
        return None if isinstance(answer, RuntimeFailure) else answer

    def _declare_inputs(self, piece: ModelProto, values: Feed) -> Feed:
        """Gives the piece's inputs their types, makes constants of those that fold, and returns the others' values."""
        graph, feed = piece.graph, {}
        for port in list(graph.input):
            item = values.get(port.name)
            if self._folds(port.name) and isinstance(item, np.ndarray) and piece.ir_version >= 4:
                graph.initializer.append(numpy_helper.from_array(item, port.name))
                graph.input.remove(port)
            elif port.name in values:
                feed[port.name] = item
                if isinstance(item, np.ndarray):
                    self._declare(port, item)
        inner = {name for node in graph.node for name in node.output} - {port.name for port in graph.output}
        kept = [deepcopy(each) for each in graph.value_info if each.name in inner and not self._fixes_shapes]
        del graph.value_info[:]
        graph.value_info.extend(kept)
        return feed

    def _declare(self, port: ValueInfoProto, array: Array) -> None:
        shape: list[int | None] = list(array.shape)
        if not self._fixes_shapes:
            if port.type.tensor_type.HasField("shape") or port.name not in self._values:
                return
            if self._values[port.name].static != "always":
                shape = [None] * array.ndim
        port.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape))


def _stops(proto: ModelProto) -> list[int]:
    """Returns the length of each shorter beginning of the graph."""
    return [index + 1 for index in GraphCutter(proto.graph).computing[:-1]]


def _part(proto: ModelProto, nodes: range) -> ModelProto:
    """Returns a copy with only these nodes. The values that enter it have no type yet."""
    piece = deepcopy(proto)
    GraphCutter(proto.graph).cut_down(piece.graph, nodes, defaultdict(int))
    return piece


def _answer(model: StagedModel, piece: ModelProto, options: LoadOptions, feed: Feed) -> Feed | RuntimeFailure:
    try:
        with model.load_edited(piece, options) as session:
            return session.run(feed)
    except (OutOfTimeError, MachineError):
        raise
    except CrashError as crash:
        # A crash on a piece of our making is no reason to try the whole run again.
        model.process.interruptions.crashes.remove(crash)
        return crash
    except RuntimeFailure as failure:
        return failure
