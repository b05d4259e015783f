"""Mend and drop what a model says about itself. Nothing here changes what a node computes."""

import onnx_ir as ir
from onnx_ir.passes.common import TopologicalSortPass

from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.graphs import is_standard, name_of
from onnxray.report.dtypes import DTYPES
from onnxray.text.units import format_bytes

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_INFERRED_DOMAINS = ("ai.onnx.ml",)


def mend_declarations(draft: Draft) -> None:
    """Sorts the graph, and drops value_info, doc strings and all metadata but the model's own."""
    report = draft.original.report
    codes = {finding.code for finding in report.findings}
    TopologicalSortPass()(draft.model)
    if "unsorted_graph" in codes:
        draft.changes.add_one("sorted", "Sorted the nodes into the order in which they run.")
    is_stale = "shape_mismatch" in codes
    _strip(draft, keep_custom_types=not is_stale)
    if is_stale:
        draft.changes.add_one("stale_shapes", "Removed declared shapes and types that were out of date.")
        _correct_outputs(draft)
    sizes = report.size.by_category
    own_bytes = len(draft.model.doc_string or "") + sum(
        len(key) + len(text) + 12 for key, text in draft.model.metadata_props.items()
    )
    stripped = sizes["doc_strings"] + sizes["metadata"] + sizes["value_info"] - own_bytes
    if stripped > 8:
        message = f"Stripped about {format_bytes(stripped)} of value_info, doc strings and metadata."
        draft.changes.add_one("stripped", f"{message} The model's own description and properties stay.")
    if sizes["unreferenced"]:
        message = f"Left out {format_bytes(sizes['unreferenced'])} of data that no tensor refers to."
        draft.changes.add_one("unreferenced_data", message)


def freeze_initializers(draft: Draft) -> None:
    """Takes initializers off the list of inputs, where they keep a runtime from treating them as constants."""
    graph = draft.model.graph
    listed = [value for value in graph.inputs if value.is_initializer()]
    for value in listed:
        graph.inputs.remove(value)
    text = "Took {} off the list of inputs. A caller can no longer override them."
    draft.changes.add("frozen", text, "initializer", map(name_of, listed))
    draft.model.ir_version = max(draft.model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)


def _strip(draft: Draft, keep_custom_types: bool) -> None:
    graphs = list(draft.model.graphs())
    for function in draft.model.functions.values():
        graphs += [function.graph, *function.subgraphs()]
    for graph in graphs:
        graph.doc_string = None
        graph.metadata_props.clear()
        for node in graph:
            node.doc_string = None
            node.metadata_props.clear()
            # Only a declaration can tell a runtime what a custom operator gives.
            is_custom = not is_standard(node) and node.domain not in _INFERRED_DOMAINS
            for value in node.outputs:
                if not value.is_graph_output() and not (is_custom and keep_custom_types):
                    value.type = value.shape = None
                _strip_value(value)
        for value in graph.initializers.values():
            _strip_value(value)


def _strip_value(value: ir.Value) -> None:
    if not value.is_graph_output():
        value.doc_string = None
        value.metadata_props.clear()


def _correct_outputs(draft: Draft) -> None:
    """Corrects each output whose declared type or shape differs from the one that comes out."""
    inferred = draft.original.report.graphs[0].outputs
    for value, known in zip(draft.model.graph.outputs, inferred, strict=False):
        if isinstance(value.type, ir.TensorType) and known.dtype in DTYPES:
            value.dtype = ir.DataType(DTYPES[known.dtype].code)
        if value.shape is None or known.shape is None:
            continue
        pairs = zip(value.shape, known.shape, strict=False)
        differs = any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs)
        if differs or len(value.shape) != len(known.shape):
            value.shape = ir.Shape(known.shape if known.static == "always" else [None] * len(known.shape))
