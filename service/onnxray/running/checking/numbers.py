"""Findings on NaN, infinity and float16's range."""

import contextlib
import math

from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.report.findings import Finding, Place, Severity
from onnxray.report.graph import Node
from onnxray.running.checking.ranges import Ranges, measure_ranges
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import run_finding
from onnxray.running.items import count_non_finite, has_nan
from onnxray.running.node_names import node_in_words, node_place
from onnxray.running.runtimes.base import Feed, RuntimeFailure
from onnxray.running.staging import StagedModel
from onnxray.text.units import plural

KEEP_IN_FLOAT32 = "Keep that node and the ones that read it in float32."


def computes_in_float16(flow: Dataflow) -> bool:
    return any(
        value.dtype == "float16" and value.constant == "never"
        for node in flow.nodes
        for value in node.outputs
    )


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
        nan_source, infinity_source = measure_ranges(model, [feed])[0].sources(name)
    if nan_source and infinity_source:
        message += f" It begins at {node_in_words(nan_source)}, which reads an infinity"
        message += f" from {node_in_words(infinity_source)}."
    elif source := nan_source or infinity_source:
        message += f" It begins at {node_in_words(source)}."
    places = [node_place(node) for node in (nan_source, infinity_source) if node]
    places = places or [Place(each) for each in outputs]
    return run_finding("non_finite_output", f"{message} {remark}".strip(), advice, places, severity)


def overflow_finding(ranges: Ranges, inputs: str) -> Finding | None:
    overflows = ranges.overflows()
    if not overflows:
        return None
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
