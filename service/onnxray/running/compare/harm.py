"""Measure how far one wrong value alone moves a model's outputs."""

import numpy as np
from onnx import GraphProto, TensorProto, helper

from onnxray.modelfile.editing import import_default_domain, set_nodes
from onnxray.report import Report
from onnxray.running.compare.isolation import as_dtype, item_error, on_every_core
from onnxray.running.compare.outputs import Distance, with_padding_zeroed
from onnxray.running.compare.parts import PartSums
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.given import numpy_dtype
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.roles import input_roles
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Array, Feed, Item, RuntimeFailure
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel

_LARGEST_ORDINARY = np.float64(1e30)  # Leaves out masks, infinity and NaN.
_COMPUTED, _GIVEN, _USE_GIVEN = "/onnxray_computed", "/onnxray_given", "/onnxray_use_given"


def measure_harm(model: StagedModel, feed: Feed, replacements: list[tuple[str, Array]]) -> list[float | None]:
    """Returns the error of the worst part of any output, with each named value replaced in turn.

    The model is loaded once. A harm is None if the model then fails, or if half of the time left is spent.
    """
    flow = Dataflow(model.report)
    outputs = [port.name for port in model.report.summary.outputs if port.name not in flow.random_outputs]
    harms: list[float | None] = [None] * len(replacements)
    if not replacements or not outputs:
        return harms
    declared = {value.name: value.dtype for node in flow.main_producers.values() for value in node.outputs}
    dtypes = {name: numpy_dtype(name, declared[name]) for name, _ in replacements if name not in feed}
    proto = model.editable()
    import_default_domain(proto)
    _add_switches(proto.graph, dtypes)
    unswitched = dict(feed)
    for name, dtype in dtypes.items():
        unswitched |= {name + _USE_GIVEN: np.array(False), name + _GIVEN: np.zeros((), dtype)}
    reserve = model.process.seconds_left() / 2
    try:
        with model.load_edited(proto, on_every_core()) as session:
            sound = session.run(unswitched)
            padded = Padding(model.report.summary, input_roles(flow), feed).padded_positions(feed, sound)
            for index, (name, array) in enumerate(replacements):
                if model.process.seconds_left() < reserve:
                    break
                if name in dtypes:
                    switch = {name + _USE_GIVEN: np.array(True), name + _GIVEN: as_dtype(array, dtypes[name])}
                else:
                    switch = {name: as_dtype(array, feed[name].dtype)}
                moved = session.run(unswitched | switch)
                harms[index] = max(
                    _output_error(model.report, each, moved[each], sound[each], padded.get(each))
                    for each in outputs
                )
    except OutOfTimeError:
        raise
    except RuntimeFailure:
        pass  # The isolated errors still rank the suspects.
    return harms


def worst_part_error(report: Report, name: str, own: Array, base: Array) -> float:
    """Returns the largest relative error among the parts of a float value, or 0 if it is one part."""
    if own.shape != base.shape or not base.size:
        return 0.0
    sums = PartSums(report, name, is_float=True)
    is_ordinary = (np.abs(own) < _LARGEST_ORDINARY) & (np.abs(base) < _LARGEST_ORDINARY)
    sums.add(np.where(is_ordinary, own, 0), np.where(is_ordinary, base, 0), is_sample=True)
    parts = [Distance(*part.sums.tolist()) for part in sums.parts() if part.sums is not None]
    return max((part.relative_error for part in parts), default=0.0)


def _output_error(report: Report, name: str, moved: Item, sound: Item, padded: Array | None) -> float:
    if padded is not None:
        moved, sound = with_padding_zeroed(moved, sound, padded) or (moved, sound)
    has_parts = isinstance(sound, np.ndarray) and is_float(sound)
    return max(item_error(moved, sound), worst_part_error(report, name, moved, sound) if has_parts else 0)


def _add_switches(graph: GraphProto, dtypes: dict[str, np.dtype[np.generic]]) -> None:
    """Gives each of these values two inputs: one to take its place, and a flag that says whether it does."""
    nodes = []
    for node in graph.node:
        nodes.append(node)
        for slot, name in enumerate(node.output):
            if name in dtypes:
                node.output[slot] = name + _COMPUTED
                nodes.append(
                    helper.make_node("Where", [name + _USE_GIVEN, name + _GIVEN, name + _COMPUTED], [name])
                )
    set_nodes(graph, nodes)
    for name, dtype in dtypes.items():
        graph.input.append(helper.make_tensor_value_info(name + _USE_GIVEN, TensorProto.BOOL, []))
        graph.input.append(
            helper.make_tensor_value_info(name + _GIVEN, helper.np_dtype_to_tensor_dtype(dtype), None)
        )
