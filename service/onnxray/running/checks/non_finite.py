"""Find where NaN, infinity or an overflow of float16 begins, and whether the model or its inputs are at fault."""

import bisect
import contextlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnx import NodeProto, TensorProto, helper

from onnxray.modelfile.editing import import_default_domain, set_nodes
from onnxray.report import Report
from onnxray.report.dtypes import FLOAT_TYPES, LARGEST_FLOAT
from onnxray.report.findings import Finding, Place, Severity
from onnxray.report.graph import Node, Value
from onnxray.running.checks.failures import inputs_in_words
from onnxray.running.compare.versions import ComparedModel
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import run_finding
from onnxray.running.float16 import computes_in_float16, round_float16
from onnxray.running.inputs.trials import Attempt, Trial, TrialSearch, attempt
from onnxray.running.items import count_non_finite, has_nan, is_finite
from onnxray.running.node_names import node_in_words, node_place
from onnxray.running.runtimes.base import Feed, RuntimeFailure
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.text.units import plural

# Measure the range of every float value in one inference, and find where NaN, infinity or overflow begins.
#
# The model reduces each value to three numbers as it runs, so no activation is kept.


_ROUNDS_TO_INFINITY = 65520
_MASK_LEVEL = -30_000  # A value this low is there to be hidden by a Softmax.
_MAKE_INFINITY_BY_DESIGN = {"Log", "Div", "Reciprocal", "Where", "Pad", "ConstantOfShape"}
_CAN_GROW = set(
    "Add Sub Mul Pow Exp Sum MatMul Gemm Einsum Conv ConvTranspose ReduceSum ReduceSumSquare".split()
)


@dataclass(frozen=True)
class Range:
    low: float = 0
    high: float = 0
    has_nan: bool = False

    @property
    def has_infinity(self) -> bool:
        return self.low == -math.inf or self.high == math.inf

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


class Ranges:
    """Covers the main graph. What happens in a subgraph or a function shows at the node that holds it."""

    def __init__(self, report: Report, ranges: dict[str, Range]) -> None:
        self._report = report
        self._ranges = ranges

    def of(self, value: Value) -> Range:
        if value.name in self._ranges or value.tensor is None:
            return self._ranges.get(value.name, Range())
        stored = self._report.tensors[value.tensor].statistics
        if stored is None:
            return Range()
        low = -math.inf if stored.inf_count else stored.min or 0
        return Range(low, stored.max or 0, stored.nan_count > 0)

    @property
    def with_nan(self) -> set[str]:
        return {name for name, each in self._ranges.items() if each.has_nan}

    def sources(self, output: str) -> tuple[Node | None, Node | None]:
        """Returns the node that first makes the output's NaN, and the one that first makes its infinity.

        For an output with NaN, the second is the source of an infinity that the first reads.
        """
        value = next(value for value in self._report.graphs[0].outputs if value.name == output)
        nan_source = self._walk_back([value], lambda each: self.of(each).has_nan)
        return nan_source, self._walk_back(nan_source.inputs if nan_source else [value], self._is_infinite)

    def overflows(self) -> list[tuple[Node, float]]:
        """Returns each node whose float16 output is out of range while its inputs are not, with that size."""
        found = []
        for node in _main_nodes(self._report):
            for value in node.outputs:
                if value.dtype == "float16" and value.constant == "never" and self._overflows(node, value):
                    found.append((node, self.of(value).largest))
                    break
        return found

    def _overflows(self, node: Node, value: Value) -> bool:
        own = self.of(value)
        if not own.largest >= _ROUNDS_TO_INFINITY:
            return False
        if own.has_infinity and node.op_type in _MAKE_INFINITY_BY_DESIGN:
            return False
        inputs = [(each.dtype, self.of(each)) for each in node.inputs]
        if own.high < _ROUNDS_TO_INFINITY and any(given.low <= _MASK_LEVEL for _, given in inputs):
            return False
        return not any(
            given.has_nan
            or given.has_infinity
            or (dtype == "float16" and given.largest >= _ROUNDS_TO_INFINITY)
            for dtype, given in inputs
        )

    def _is_infinite(self, value: Value) -> bool:
        return self.of(value).largest >= (_ROUNDS_TO_INFINITY if value.dtype == "float16" else math.inf)

    def _walk_back(self, values: list[Value], is_faulty: Callable[[Value], bool]) -> Node | None:
        source = None
        while faulty := [each.producer for each in values if is_faulty(each)]:
            earlier = [each for each in faulty if each is not None and (source is None or each < source.id)]
            if not earlier:
                break
            source = self._report.node(min(earlier))
            values = source.inputs
        return source


def _main_nodes(report: Report) -> list[Node]:
    nodes = (report.node(node_id) for node_id in report.graphs[0].nodes)
    return [node for node in nodes if not node.dead]


def measure_ranges(
    model: StagedModel, feeds: list[Feed], *, rounded: bool, trapped: Collection[str] = ()
) -> list[Ranges]:
    """Returns the ranges for each feed. Raises RuntimeFailure.

    If `rounded`, float16 overflows as on real hardware. Otherwise the ranges show how far a value goes.
    """
    values = [value for node in _main_nodes(model.report) for value in node.outputs]
    types = {value.name: value.dtype for value in values if value.name and value.dtype in FLOAT_TYPES}
    proto = model.editable()
    import_default_domain(proto)
    if rounded:
        round_float16(proto, model.report, trapped)
    nodes, watched = [], []
    for node in proto.graph.node:
        nodes.append(node)
        for name in node.output:
            if name in types:
                nodes += _reducers(name, types[name])
                watched.append(name)
    if not watched:
        return [Ranges(model.report, {}) for _ in feeds]
    set_nodes(proto.graph, nodes)
    del proto.graph.output[:]
    for name in watched:
        for figure in ("low", "high", "sum"):
            proto.graph.output.add(name=f"{name}/onnxray_{figure}")
    with model.load_edited(proto) as session:
        return [Ranges(model.report, _read_ranges(session.run(feed), watched)) for feed in feeds]


def inner_overflow(model: StagedModel, feeds: list[Feed], widened: list[Ranges]) -> tuple[int, Node] | None:
    """Returns the index of a feed, and the first node in a subgraph or function that overflows float16 on it.

    Such a node's range cannot be read from outside. So its overflow is made a NaN, which comes out of the holder.
    """
    nodes = [
        node
        for node in (*model.report.nodes, *model.report.function_nodes)
        if node.graph and node.op_type in _CAN_GROW and node.outputs and node.outputs[0].dtype == "float16"
    ]

    def with_traps(count: int, feeds: list[Feed]) -> list[set[str]]:
        trapped = {node.outputs[0].name for node in nodes[:count]}
        return [each.with_nan for each in measure_ranges(model, feeds, rounded=True, trapped=trapped)]

    found = with_traps(len(nodes), feeds) if nodes else []
    index = next((index for index, names in enumerate(found) if names - widened[index].with_nan), None)
    if index is None:
        return None
    feed = feeds[index : index + 1]
    [untrapped] = with_traps(0, feed)
    if not found[index] - untrapped:
        return None  # The NaN is there anyway, and is reported as such.
    counts = range(1, len(nodes) + 1)
    return index, nodes[bisect.bisect(counts, False, key=lambda n: bool(with_traps(n, feed)[0] - untrapped))]


def _read_ranges(figures: Feed, watched: list[str]) -> dict[str, Range]:
    ranges = {}
    for name in watched:
        low, high, total = (float(figures[f"{name}/onnxray_{each}"]) for each in ("low", "high", "sum"))
        is_empty = low > high
        ranges[name] = Range(0 if is_empty else low, 0 if is_empty else high, math.isnan(total))
    return ranges


def _reducers(name: str, dtype: str | None) -> list[NodeProto]:
    """Where the CPU computes a float16 node in float32, the Cast reads the value before it is rounded."""
    wide, sizes = f"{name}/onnxray_wide", f"{name}/onnxray_abs"
    return [
        helper.make_node(
            "Cast", [name], [wide], to=TensorProto.DOUBLE if dtype == "float64" else TensorProto.FLOAT
        ),
        helper.make_node("ReduceMin", [wide], [f"{name}/onnxray_low"], keepdims=0),
        helper.make_node("ReduceMax", [wide], [f"{name}/onnxray_high"], keepdims=0),
        # A sum of absolute values is NaN only if one of them is.
        helper.make_node("Abs", [wide], [sizes]),
        helper.make_node("ReduceSum", [sizes], [f"{name}/onnxray_sum"], keepdims=0),
    ]


# Findings on NaN, infinity and float16's range.


KEEP_IN_FLOAT32 = "Keep that node and the ones that read it in float32."


def lost_epsilon(flow: Dataflow) -> Node | None:
    """Returns a node that guards a division with a float16 zero, as is left of an epsilon below 3e-8."""
    for node in flow.nodes:
        if node.op_type in ("Add", "Max", "Clip"):
            if any(value.dtype == "float16" and value.value == [0] for value in node.inputs) and _guards(
                flow, node
            ):
                return node
        elif node.attributes.get("epsilon") == 0 and node.inputs and node.inputs[0].dtype == "float16":
            return node
    return None


def _guards(flow: Dataflow, node: Node) -> bool:
    readers = [reader.op_type for value in node.outputs for reader, _ in flow.readers(value)]
    return bool({"Sqrt", "Div", "Log", "Pow", "Reciprocal", "Expand"}.intersection(readers))


def non_finite_finding(
    model: StagedModel, feed: Feed, outputs: Feed, inputs: str, remark: str, advice: str, severity: Severity
) -> Finding:
    """`outputs` are the ones at fault, and `inputs` says what they were computed from."""
    name = next(iter(outputs))
    kind = "NaN" if has_nan(outputs[name]) else "infinity"
    others = (
        f" (as {'does' if len(outputs) == 2 else 'do'} {len(outputs) - 1} more)" if len(outputs) > 1 else ""
    )
    count = plural(count_non_finite(outputs[name]), "element")
    message = f'On {inputs}, the output "{name}" holds {kind} in {count}{others}.'
    nan_source = infinity_source = None
    with contextlib.suppress(RuntimeFailure):
        nan_source, infinity_source = measure_ranges(model, [feed], rounded=True)[0].sources(name)
    if nan_source and infinity_source:
        message += f" It begins at {node_in_words(nan_source)}, which reads an infinity"
        message += f" from {node_in_words(infinity_source)}."
    elif source := nan_source or infinity_source:
        message += f" It begins at {node_in_words(source)}."
    sources = [node_place(node) for node in (nan_source, infinity_source) if node]
    places, named = sources or [Place(each) for each in outputs], sources or [Place(name)]
    return run_finding(
        "non_finite_output", f"{message} {remark}".strip(), advice, places, severity, named=named
    )


def overflow_finding(overflows: list[tuple[Node, float]], inputs: str) -> Finding:
    node, largest = overflows[0]
    reaches = f"reaches {largest:,.0f}, beyond" if math.isfinite(largest) else "goes beyond"
    others = f" So it is at {plural(len(overflows) - 1, 'more node')}." if len(overflows) > 1 else ""
    return run_finding(
        "activation_overflow",
        f"On {inputs}, the output of {node_in_words(node)} {reaches} float16's largest value, "
        f"{LARGEST_FLOAT['float16']:,.0f}.{others} "
        "A CPU may hide that by computing in float32; a GPU or a phone does not.",
        KEEP_IN_FLOAT32,
        [node_place(node) for node, _ in overflows],
    )


# Decide whether NaN and infinity are the model's fault, or that of the inputs that we made up.


_MOST_MEASURED_TRIALS = 8
_LOOK_AT_NODE = "Look at what that node reads: a zero divisor, a negative root or logarithm, or an overflow."


class NumberJudge:
    """`search` is None when the inputs are the user's samples. `bases` are what else can run on them."""

    def __init__(
        self, model: StagedModel, flow: Dataflow, search: TrialSearch | None, bases: list[ComparedModel]
    ) -> None:
        self._model = model.on_cpu
        self._flow = flow
        self._search = search
        self._bases = bases
        self._in_float16 = computes_in_float16(flow.report)
        self._set_aside: Attempt | None = None  # Generated inputs that gave NaN where positive ones do not.
        self._on_constant: Attempt | None = None

    def best_inputs(self, session: RemoteSession, tried: Attempt) -> Attempt:
        """A model that takes the logarithm of its input is sound, so it gets positive numbers instead."""
        if self._search is None or tried.outputs is None or is_finite(tried.outputs):
            return tried
        positive = attempt(session, self._search.in_style(tried.trial, "positive"))
        if positive.outputs is None or not is_finite(positive.outputs) or self._overflows(tried.trial):
            return tried
        self._set_aside = _only_non_finite(tried)
        return positive

    def try_constant_inputs(self, session: RemoteSession, trial: Trial) -> None:
        """A flat input, such as silence or a blank image, has no variance, and exposes a lost epsilon."""
        if self._search is None or not self._in_float16 or not lost_epsilon(self._flow):
            return
        for style in ("ones", "zeros"):
            tried = attempt(session, self._search.in_style(trial, style))
            if tried.outputs is not None and not is_finite(tried.outputs):
                self._on_constant = _only_non_finite(tried)
                return

    def non_finite_finding(self, seen: Attempt | None) -> Finding | None:
        if seen and seen.outputs:
            return self._finding_on_trial(seen.trial, seen.outputs)
        aside = self._set_aside
        if aside and aside.outputs and self._base_with_finite(aside.trial, aside.outputs):
            return self._finding_on_trial(aside.trial, aside.outputs)
        epsilon = lost_epsilon(self._flow) if self._on_constant else None
        if self._on_constant and self._on_constant.outputs and epsilon:
            return non_finite_finding(
                self._model,
                self._on_constant.trial.feed,
                self._on_constant.outputs,
                "a constant input",
                f"The epsilon of {node_in_words(epsilon)} is 0 in float16.",
                "Raise the epsilon to 1e-4 or so, or keep the normalisation in float32.",
                "warning",
            )
        return None

    def overflow_finding(self, trials: list[Trial]) -> Finding | None:
        if not self._in_float16:
            return None
        feeds = [trial.feed for trial in trials[:_MOST_MEASURED_TRIALS]]
        has_samples = self._search is None
        widened = measure_ranges(self._model, feeds, rounded=False)
        for trial, ranges in zip(trials, widened, strict=False):
            if overflows := ranges.overflows():
                return overflow_finding(overflows, inputs_in_words(trial, has_samples))
        if inner := inner_overflow(self._model, feeds, widened):
            return overflow_finding([(inner[1], math.inf)], inputs_in_words(trials[inner[0]], has_samples))
        return None

    def _finding_on_trial(self, trial: Trial, outputs: Feed) -> Finding:
        """Infinity may be meant, as in masked scores, and NaN may come from the inputs."""
        has_samples = self._search is None
        holds_nan = any(has_nan(item) for item in outputs.values())
        has_bad_weights = any(
            each.code == "non_finite_weights" and each.severity == "error"
            for each in self._model.report.findings
        )
        is_unexpected = (
            has_samples and is_finite(trial.feed) and (holds_nan or bool(trial.expected.keys() & outputs))
        )
        severity: Severity = "error" if has_bad_weights or is_unexpected else "warning"
        remark, advice = "", KEEP_IN_FLOAT32 if self._in_float16 else _LOOK_AT_NODE
        if base := self._base_with_finite(trial, outputs):
            severity, remark = "error", f"{base.name} gives finite numbers on the same inputs."
        if severity == "warning" and not has_samples:
            advice += " The generated inputs may not suit the model: give samples to settle that."
        inputs = inputs_in_words(trial, has_samples)
        return non_finite_finding(self._model, trial.feed, outputs, inputs, remark, advice, severity)

    def _base_with_finite(self, trial: Trial, outputs: Feed) -> ComparedModel | None:
        for base in self._bases:
            base_outputs = base.try_run(trial.feed) or {}
            if any(name in base_outputs and not count_non_finite(base_outputs[name]) for name in outputs):
                return base
        return None

    def _overflows(self, trial: Trial) -> bool:
        try:
            return self.overflow_finding([trial]) is not None
        except RuntimeFailure:
            return False


def _only_non_finite(tried: Attempt) -> Attempt:
    return Attempt(
        tried.trial, {name: item for name, item in (tried.outputs or {}).items() if count_non_finite(item)}
    )
