"""Describe a model's outputs and where they were computed, and compare them with their declaration."""

from collections import Counter

import numpy as np

from onnxray.report.findings import Finding, Place
from onnxray.report.graph import Port
from onnxray.report.runs import ProviderNodes, RunOutput, Runtime
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import bounded, run_finding
from onnxray.running.items import arrays_in, is_float, type_name
from onnxray.running.node_names import NodeNames, node_in_words, node_place
from onnxray.running.runtimes import provider_key
from onnxray.running.runtimes.base import Feed, Item, PlacedNode
from onnxray.running.session.staging import StagedModel
from onnxray.text.units import format_shape, plural

_TOO_MANY_FOR_LUCK = 64  # Float elements that are equal twice over only if nothing random reaches them.


def describe_output(port: Port, item: Item, non_finite: int, is_random: bool) -> RunOutput:
    if isinstance(item, np.ndarray):
        return RunOutput(port.name, type_name(item), list(item.shape), non_finite, is_random)
    return RunOutput(port.name, port.dtype, None, non_finite, is_random)


def mismatch_finding(ports: list[Port], outputs: Feed) -> Finding | None:
    """Only the rank and the fixed sizes count, since exporters reuse a name for sizes that differ."""
    wrong = [port for port in ports if _contradicts(port, outputs.get(port.name))]
    if not wrong:
        return None
    first = wrong[0]
    return run_finding(
        "output_mismatch",
        f'The output "{first.name}" is declared as {format_shape(first.shape)}, '
        f"and comes out as {format_shape(outputs[first.name].shape)}.",
        "Correct the declaration. A caller that allocates its buffers by it will fail.",
        [Place(port.name) for port in wrong],
    )


def _contradicts(port: Port, item: Item) -> bool:
    if port.shape is None or not isinstance(item, np.ndarray):
        return False
    if len(port.shape) != item.ndim:
        return True
    sizes = zip(port.shape, item.shape, strict=True)
    return any(isinstance(declared, int) and declared != real for declared, real in sizes)


def random_outputs(flow: Dataflow, first: Feed, second: Feed) -> set[str]:
    """Returns the outputs that are random by design, from two inferences on the same inputs.

    A random operator may have no effect, as when a noise scale is 0, but few or whole numbers can be equal
    by luck.
    """
    candidates = flow.random_outputs & first.keys()
    if all(_is_surely_equal(first[name], second[name]) for name in candidates):
        return set()
    return candidates


def _is_surely_equal(first: Item, second: Item) -> bool:
    if not isinstance(first, np.ndarray) or not is_float(first):
        return False
    is_varied = np.unique(first.ravel()[:4096]).size >= _TOO_MANY_FOR_LUCK
    return is_varied and first.tobytes() == arrays_in(second)[0].tobytes()


def random_finding(flow: Dataflow, names: set[str]) -> Finding:
    listed = ", ".join(f'"{name}"' for name in sorted(names)[:5])
    return run_finding(
        "random_output",
        f"The model is random by design: {node_in_words(flow.random_nodes[0])} makes {listed} differ "
        "from one inference to the next.",
        "To compare it, give samples or values that turn the noise off, if it has such an input.",
        [node_place(node) for node in flow.random_nodes],
    )


_MOST_NODE_IDS = 1000
_LISTED_OPERATORS = 6


def provider_nodes(placed: list[PlacedNode], names: NodeNames) -> ProviderNodes:
    on_cpu = [node for node in placed if not node.is_taken]
    found = (names.find(node.name, node.op_type) for node in on_cpu)
    taken = len(placed) - len(on_cpu)
    return ProviderNodes(
        taken=taken,
        total=len(placed),
        node_share=taken / len(placed) if placed else 1.0,
        cpu_operators=dict(Counter(bounded(node.op_type) for node in on_cpu).most_common()),
        cpu_node_ids=sorted({node.id for node in found if node})[:_MOST_NODE_IDS],
        partitions=len({node.partition for node in placed} - {None}) or None,
    )


def fallback_finding(provider: str, nodes: ProviderNodes, model: StagedModel) -> Finding | None:
    """Providers leave the arithmetic on shapes to the CPU on purpose, so only taking nothing is a warning."""
    if nodes.taken == nodes.total:
        return None
    places = [node_place(model.report.node(node_id)) for node_id in nodes.cpu_node_ids]
    if not nodes.taken:
        message = f"{provider} took none of the {plural(nodes.total, 'node')}, so every figure is the CPU's."
        advice = "See this provider's target for the reasons."
        sizes = [size for port in model.report.summary.inputs for size in port.shape or ()]
        if provider_key(provider) == "qnn" and not all(isinstance(size, int) for size in sizes):
            advice = (
                "It takes only fixed shapes. Fix the inputs' sizes with `onnxray fix --dim` or `--shape`."
            )
        return run_finding("provider_fallback", message, advice, places, named=())
    commonest = list(nodes.cpu_operators.items())[:_LISTED_OPERATORS]
    listed = ", ".join(f"{count:,} {op_type}" for op_type, count in commonest)
    message = (
        f"{provider} took {nodes.taken:,} of {plural(nodes.total, 'node')}. The CPU ran the rest: {listed}."
    )
    return run_finding("provider_fallback", message, places=places, severity="info", named=())


def limits_finding(runtime: Runtime, has_profile: bool) -> Finding:
    no_profile = "" if has_profile else " It gives no time by node."
    return run_finding(
        "measured_on_cpu",
        f"Outputs, latency and memory are those of {runtime.in_words}.{no_profile} Whatever looks inside the "
        "model (suspects, the source of a NaN, float16 ranges, MACs) used ONNX Runtime on the CPU.",
    )
