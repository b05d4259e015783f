"""Check a model against itself, which needs no baseline: alone and in a batch, and with and without optimisations."""

import math
import re
from contextlib import suppress

import numpy as np
from onnx import helper, numpy_helper

from onnxray.modelfile.editing import keep_only, set_nodes
from onnxray.report import Report
from onnxray.report.findings import Finding, Place
from onnxray.report.graph import Node
from onnxray.report.runs import NOTICEABLE_ERROR, OutputComparison
from onnxray.running.checks.failures import inputs_in_words
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.varied import has_data_dependent_shapes, is_coarse
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import run_finding
from onnxray.running.float16 import computes_in_float16
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import WHOLE_ITEM, Variations
from onnxray.running.items import arrays_in, is_float
from onnxray.running.node_names import node_in_words, node_place
from onnxray.running.runtimes.base import Feed, Item, LoadOptions, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError, RemoteSession
from onnxray.running.session.slicing import Bisection, SearchTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count
from onnxray.text.units import format_share

# The relative error that rounding may cause in float32, in float16, and in a quantized model.
FLOAT32_ROUNDING, FLOAT16_ROUNDING, QUANTIZED_ROUNDING = 0.01, 0.05, 0.25
NEGLIGIBLE = 1e-5  # An output that is nearly zero has a large relative error from rounding alone.
LEAST_AGREEMENT = 0.9  # Of integers, which a tie can flip.
_ROUNDING_OF_ONE_QUANTIZATION = 0.05
_MOST_FROM_DYNAMIC_SCALES = 0.5
NOISE_FACTOR = 5
_NUDGES = {"float32": 1e-5, "float16": 1e-3}  # About what another order of rounding does to a long sum.
_LONGEST_BISECTION_SECONDS = 20
_MIXES_ROWS = re.compile(r"RNN|GRU|LSTM|Scan|Loop|CumSum|Conv|Scatter|Attention|Einsum|Transpose")
_MOST_COORDINATES = 4
_SURELY_A_BATCH = re.compile(r"batch|^(b|bs)$", re.IGNORECASE)


def batch_finding(
    model: StagedModel, flow: Dataflow, session: RemoteSession, variations: Variations, random: set[str]
) -> Finding | None:
    """Compares one item's answer alone with its answer between unlike items."""
    if not _has_batch(flow, variations.batch_dims) or len(random) == len(model.report.summary.outputs):
        return None
    for variation in variations.unlike_items():
        batch, alone = variation.trial, variations.one_item(variation.trial, WHOLE_ITEM)
        together = _answer(session, batch.feed)
        apart = None if together is None else _answer(session, alone.feed)
        if together is not None and apart is not None:
            break
    else:
        return None
    count = batch.sizes.dims[variations.batch_dims[0]]
    rows = _rows_of_item(model.report, together, apart, count, variations.batch_dims)
    apart = {name: apart[name] for name in rows}
    scaler = next((node for node in flow.nodes if node.op_type.startswith("DynamicQuantize")), None)
    tolerance = NOTICEABLE_ERROR if scaler else _tolerance(flow)
    differing = _differing(model, flow, alone, rows, apart, random, tolerance, variations.padding)
    is_small = all(
        not each.mismatch and (each.relative_error or 0) < _MOST_FROM_DYNAMIC_SCALES for each in differing
    )
    unexplained = [] if scaler and is_small else _beyond_noise(model.on_cpu, flow, alone, differing)
    differing = unexplained or (differing if scaler else [])
    if not differing:
        return None
    message = f"An item's answer changes with the rest of its batch of {count}: {describe_worst(differing)}."
    places = [Place(output.name) for output in differing]
    if scaler and not unexplained:
        message += f" Dynamic quantization explains that: {node_in_words(scaler)} takes one scale for the whole batch."
        advice = "If answers must repeat exactly, run one item at a time, or quantize statically."
        return run_finding("batch_dependent", message, advice, places, "info")
    advice = "Look for a reduction, Softmax or Reshape that takes in the batch axis, or an export in training mode."
    return run_finding("batch_dependent", message, advice, places)


def _has_batch(flow: Dataflow, dims: list[str]) -> bool:
    """A first axis called N may count points or steps, which are meant to mix. That of images or tokens does not."""
    if any(_SURELY_A_BATCH.search(name) for name in dims):
        return True
    ports = flow.report.summary.inputs
    takes_images = all(len(port.shape or ()) == 4 and (port.shape or [])[1] in (1, 3) for port in ports)
    takes_tokens = any(port.name == "input_ids" for port in ports)
    return bool(dims) and (takes_images or takes_tokens or _takes_a_table(flow))


def _takes_a_table(flow: Dataflow) -> bool:
    """Whether the inputs are rows of features, with nothing that reads them as a sequence, a graph or points."""
    shapes = [port.shape or [] for port in flow.report.summary.inputs]
    widths = [shape[1] for shape in shapes if len(shape) == 2 and isinstance(shape[1], int)]
    mixes_rows = any(
        _MIXES_ROWS.search(node.op_type) and any(value.constant == "never" for value in node.outputs)
        for node in flow.nodes
    )
    return len(widths) == len(shapes) and sum(widths) > _MOST_COORDINATES and not mixes_rows


def _rows_of_item(report: Report, together: Feed, apart: Feed, count: int, batch_dims: list[str]) -> Feed:
    """Returns the item's part of each output that has a row for each item."""
    rows = {}
    for port in report.summary.outputs:
        whole, single = together.get(port.name), apart.get(port.name)
        if (
            not isinstance(whole, np.ndarray)
            or not isinstance(single, np.ndarray)
            or whole.ndim != single.ndim
        ):
            continue
        axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != single.shape[axis]]
        if len(axes) != 1 or (whole.shape[axes[0]], single.shape[axes[0]]) != (count, 1):
            continue
        is_declared = any(size in batch_dims for size in port.shape or ())
        if is_declared or not has_data_dependent_shapes(report):
            rows[port.name] = whole.take([WHOLE_ITEM], axes[0])
    return rows


def optimizer_finding(
    model: StagedModel, flow: Dataflow, trial: Trial, optimised: Feed, random: set[str]
) -> Finding | None:
    """Compares the outputs that ONNX Runtime gave by default with those of the graph as it is written."""
    if len(random) == len(model.report.summary.outputs) or (session := _load_as_written(model)) is None:
        return None
    with session:
        written = _answer(session, trial.feed)
    differing = _differing(model, flow, trial, optimised, written or {}, random, _tolerance(flow))
    differing = _beyond_noise(model, flow, trial, differing)
    if not differing:
        return None
    message = (
        f"ONNX Runtime's default optimisations change the answer. On {inputs_in_words(trial, trial.is_sample)}, "
        f"{describe_worst(differing)} against the graph as it is written."
    )
    places = [Place(output.name) for output in differing]
    with suppress(RuntimeFailure, SearchTimeError):
        if node := _first_changed(model, flow, trial, differing[0].name):
            message += f" It begins at {node_in_words(node)}."
            places = [node_place(node)]
    advice = "Lower the session's graph_optimization_level, or write that part with other operators."
    return run_finding("optimizer_mismatch", message, advice, places)


def optimizer_refusal_finding(model: StagedModel) -> Finding | None:
    """For a model that ONNX Runtime refused by default."""
    if (session := _load_as_written(model)) is None:
        return None
    session.close()
    return run_finding(
        "optimizer_mismatch",
        "ONNX Runtime's default optimisations stop the model from loading. It loads with them off.",
        "Lower the session's graph_optimization_level, or clean the graph up with `onnxray fix`.",
    )


def _first_changed(model: StagedModel, flow: Dataflow, trial: Trial, output: str) -> Node | None:
    """Bisects by cutting the graph's end off, since making every value an output would undo the fusion at fault."""
    proto = model.editable()
    keep_only(proto.graph, [output])
    values = [node.output[0] for node in proto.graph.node if node.output and node.op_type != "Constant"]
    if not values or flow.random_nodes:
        return None

    def is_changed(count: int) -> bool:
        """Whether a value is changed that the first nodes hand on to the others."""
        proto = model.editable()
        keep_only(proto.graph, [output])
        nodes = [node for node in proto.graph.node if node.output and node.op_type != "Constant"]
        read_later = {name for node in nodes[count:] for name in node.input}
        keep_only(
            proto.graph, [name for name in values[:count] if name in read_later] or values[count - 1 : count]
        )
        answers = []
        for optimise in (True, False):
            with model.load_edited(proto, LoadOptions(thread_count(), optimise=optimise)) as session:
                answers.append(session.run(trial.feed))
        return bool(_differing(model, flow, trial, answers[0], answers[1], set(), _tolerance(flow)))

    bisection = Bisection(min(_LONGEST_BISECTION_SECONDS, model.process.seconds_left() / 10))
    first = bisection.first(len(values) - 1, lambda position: is_changed(position + 1))
    return flow.main_producers.get(values[first])


def _beyond_noise(
    model: StagedModel, flow: Dataflow, trial: Trial, differing: list[OutputComparison]
) -> list[OutputComparison]:
    """Leaves out the outputs that a nudge in the last digits moves about as far, as it does a vocoder's phase."""
    if not differing or (session := _load_as_written(model)) is None:
        return differing
    with session:
        plain = _answer(session, trial.feed)
    with _load_nudged(model, flow) as session:
        nudged = _answer(session, {name: _nudged(item) for name, item in trial.feed.items()})
    if plain is None or nudged is None:
        return differing
    comparer = OutputComparer(model.model)
    comparer.add(trial, nudged, plain)
    # If the nudge changes even a shape, as it does a rounded duration, it explains any difference.
    noise = {
        each.name: _error(each) for each in comparer.result().outputs if each.agreement != 1 or each.max_error
    }
    return [each for each in differing if _error(each) > NOISE_FACTOR * noise.get(each.name, 0)]


def _error(output: OutputComparison) -> float:
    return math.inf if output.relative_error is None else output.relative_error


def _nudged(item: Item) -> Item:
    if not isinstance(item, np.ndarray) or item.dtype.name not in _NUDGES:
        return item
    # Both ways, since dynamic quantization cancels a common factor. Whole numbers may be sizes or masks.
    factors = 1 + _NUDGES[item.dtype.name] * np.resize([1, -1, -1, 1, -1], item.shape)
    return np.where(item == np.rint(item), item, item * factors).astype(item.dtype)


def _load_nudged(model: StagedModel, flow: Dataflow) -> RemoteSession:
    """Loads a copy that nudges each product of matrices too, since a model of tokens has no input to nudge."""
    proto = model.editable()
    nodes = []
    for node in proto.graph.node:
        nodes.append(node)
        known = (
            flow.main_producers.get(node.output[0]) if node.op_type in ("MatMul", "Gemm", "Conv") else None
        )
        if known and (known.opset or 0) >= 7 and (dtype := known.outputs[0].dtype or "") in _NUDGES:
            name, factor = node.output[0], numpy_helper.from_array(np.array(1 + _NUDGES[dtype], dtype))
            node.output[0] = f"{name}/onnxray_own"
            nodes.append(helper.make_node("Constant", [], [f"{name}/onnxray_nudge"], value=factor))
            nodes.append(helper.make_node("Mul", [node.output[0], f"{name}/onnxray_nudge"], [name]))
    set_nodes(proto.graph, nodes)
    return model.load_edited(proto, LoadOptions(thread_count(), optimise=False))


def _load_as_written(model: StagedModel) -> RemoteSession | None:
    try:
        return model.load(LoadOptions(thread_count(), optimise=False))
    except RuntimeFailure as failure:
        if failure.cause != "model":
            raise
        return None


def _answer(session: RemoteSession, feed: Feed) -> Feed | None:
    """Returns None if the model does not take these inputs."""
    try:
        return session.run(feed)
    except OutOfTimeError:
        raise
    except RuntimeFailure:
        return None


def _tolerance(flow: Dataflow) -> float:
    """Each quantization may round a value the other way in another kernel, and those errors add up."""
    rounding = FLOAT16_ROUNDING if computes_in_float16(flow.report) else FLOAT32_ROUNDING
    if flow.report.structure.quantization.scheme is None:
        return rounding
    count = sum(
        "Quantize" in node.op_type or node.op_type.startswith("QLinear") or node.op_type == "MatMulNBits"
        for node in flow.nodes
    )
    return min(_ROUNDING_OF_ONE_QUANTIZATION * max(count, 1) ** 0.5, QUANTIZED_ROUNDING)


def _differing(
    model: StagedModel,
    flow: Dataflow,
    trial: Trial,
    new: Feed,
    old: Feed,
    random: set[str],
    tolerance: float,
    padding: Padding | None = None,
) -> list[OutputComparison]:
    """Returns the outputs that differ by more than rounding explains, the worst first."""
    has_ties = is_coarse(model.report)
    if any(node.op_type in ("TopK", "NonMaxSuppression") for node in flow.nodes):
        # Rounding alone reorders candidates with nearly equal scores.
        has_ties, new, old, padding = True, _sorted(new), _sorted(old), None
    comparer = OutputComparer(model.model, padding)
    comparer.add(trial, new, {name: item for name, item in old.items() if name not in random})

    def differs(output: OutputComparison) -> bool:
        if output.mismatch:
            return not (output.mismatch == "shape" and has_ties and has_data_dependent_shapes(model.report))
        if not all(map(is_float, arrays_in(old[output.name]))):
            return not has_ties and (output.agreement or 0) < LEAST_AGREEMENT
        return (output.max_error or 0) > NEGLIGIBLE and (output.relative_error or 0) > tolerance

    return worst_first([output for output in comparer.result().outputs if differs(output)])


def _sorted(outputs: Feed) -> Feed:
    return {
        name: np.sort(item, axis=None).reshape(item.shape)
        if isinstance(item, np.ndarray) and is_float(item)
        else item
        for name, item in outputs.items()
    }


def worst_first(outputs: list[OutputComparison]) -> list[OutputComparison]:
    return sorted(outputs, key=lambda output: (not output.mismatch, -(output.relative_error or 0)))


def describe_worst(differing: list[OutputComparison]) -> str:
    output = differing[0]
    if output.mismatch:
        how = f"has {output.detail}"
    elif output.relative_error is None:
        how = f"agrees in {format_share(output.agreement)} of its values"
    else:
        how = f"has a relative error of {format_share(output.relative_error)}"
    others = f", and {len(differing) - 1} more differ" if len(differing) > 1 else ""
    return f'the output "{output.name}" {how}{others}'
