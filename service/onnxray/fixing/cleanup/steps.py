"""The clean-up, in order, and its steps that change only what a model declares, such as its input sizes."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, TopologicalSortPass

from onnxray.analysis.figures.modules import DYNAMO_SCOPES
from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.fixing.cleanup.folding import fold_constants, inline_known_branches
from onnxray.fixing.cleanup.removal import (
    lift_constants,
    merge_duplicates,
    merge_equal_nodes,
    remove_identities,
    remove_unused,
    remove_unused_opsets,
    share_transposed,
)
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import is_standard, name_of
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import OptionsError
from onnxray.report import Report
from onnxray.report.dtypes import DTYPES
from onnxray.report.fixes import FixOptions
from onnxray.report.input_sizes import InputSizes
from onnxray.report.vocabularies import ML_DOMAIN
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_bytes

FOLDED = "Replaced {} with the constants that they compute."
_MOST_ROUNDS = 5


def clean(draft: Draft) -> DraftAnalysis:
    """Applies every change that moves no output. Returns facts that hold for the values which are left."""
    log = draft.changes.add
    nodes, weights = remove_unused(draft)
    log("dead_nodes", "Removed {} that no output depends on.", "node", nodes)
    log("unused_weights", "Removed {} that no output depends on.", "weight", weights)
    log("unused_opsets", "Removed the import of {} that no node uses.", "domain", remove_unused_opsets(draft))
    log("lifted", "Stored {} as initializers.", "Constant node", lift_constants(draft))
    for _ in range(_MOST_ROUNDS):
        log("identities", "Removed {}.", "Identity node", remove_identities(draft))
        log("duplicate_weights", "Merged {} that equalled another.", "tensor", merge_duplicates(draft))
        log("duplicate_nodes", "Merged {} that repeated another.", "node", merge_equal_nodes(draft))
        facts = draft.analyse()
        if any(saving.code == "transposed_weights" for saving in facts.report.size.savings):
            text = "Replaced {} with a Transpose of the tensor that holds the same values."
            log("transposed_weights", text, "weight", share_transposed(draft, facts))
        log("folded", FOLDED, "node", fold_constants(draft, facts))
        branches = inline_known_branches(draft)
        log("branches", "Replaced {} with the branch that is always taken.", "If node", branches)
        remove_unused(draft)
        if not branches:  # Only a branch that is gone can show the analysis more.
            break
    tidy(draft)
    return facts


def tidy(draft: Draft) -> None:
    """Clears away what the fix's own edits left behind. That is not listed as a change."""
    lift_constants(draft)
    remove_identities(draft)
    remove_unused(draft)
    merge_duplicates(draft)
    merge_equal_nodes(draft)
    remove_unused(draft)
    remove_unused_opsets(draft)


def inline_functions(draft: Draft) -> bool:
    """Replaces each call of a local function with its body, and returns whether there was any.

    A body serves calls with different types and shapes, so it can only be rewritten call by call.
    """
    names = [function.name for function in draft.model.functions.values()]
    if not names:
        return False
    for function in draft.model.functions.values():
        # A function may import another release of a domain only if its operators are the same in both.
        for domain in function.opset_imports.keys() & draft.model.opset_imports.keys():
            function.opset_imports[domain] = draft.model.opset_imports[domain]
    InlinePass()(draft.model)
    draft.make_names_unique()
    draft.changes.add("inlined", "Inlined {}.", "local function", names)
    tidy(draft)
    return True


# Mend and drop what a model says about itself. Nothing here changes what a node computes.


_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4
_INFERRED_DOMAINS = (ML_DOMAIN,)


def mend_declarations(draft: Draft) -> None:
    """Sorts the graph, and drops value_info, doc strings and all metadata but the model's own and its modules."""
    report = draft.original.report
    codes = {finding.code for finding in report.findings}
    TopologicalSortPass()(draft.model)
    if "unsorted_graph" in codes:
        draft.changes.add_one("sorted", "Sorted the nodes into the order in which they run.")
    is_stale = "shape_mismatch" in codes
    _strip(draft, keep_needed_types=not is_stale)
    if is_stale:
        draft.changes.add_one("stale_shapes", "Removed declared shapes and types that were out of date.")
        _correct_outputs(draft)
    sizes = report.size.by_category
    own_bytes = len(draft.model.doc_string or "") + sum(
        len(key) + len(text) + 12 for key, text in draft.model.metadata_props.items()
    )
    own_bytes += sum(
        len(key) + len(text) + 6 for node in draft.nodes() for key, text in node.metadata_props.items()
    )
    stripped = sizes["doc_strings"] + sizes["metadata"] + sizes["value_info"] - own_bytes
    if stripped > 8:
        message = f"Stripped about {format_bytes(stripped)} of value_info, doc strings and metadata."
        draft.changes.add_one(
            "stripped", f"{message} The model's own description, properties and module names stay."
        )
    if sizes["unreferenced"]:
        message = f"Left out {format_bytes(sizes['unreferenced'])} of data that no tensor refers to."
        draft.changes.add_one("unreferenced_data", message)


def freeze_initializers(draft: Draft, needs_constants: bool) -> None:
    """Takes initializers off the list of inputs, if the fix needs their values or no caller can override them."""
    if not needs_constants and draft.model.ir_version >= _FIRST_IR_WITH_PLAIN_INITIALIZERS:
        return
    graph = draft.model.graph
    listed = [value for value in graph.inputs if value.is_initializer()]
    for value in listed:
        graph.inputs.remove(value)
    text = "Took {} off the list of inputs. A caller can no longer override them."
    draft.changes.add("frozen", text, "initializer", map(name_of, listed))
    draft.model.ir_version = max(draft.model.ir_version, _FIRST_IR_WITH_PLAIN_INITIALIZERS)


def _strip(draft: Draft, keep_needed_types: bool) -> None:
    graphs = list(draft.model.graphs())
    for function in draft.model.functions.values():
        graphs += [function.graph, *function.subgraphs()]
    for graph in graphs:
        graph.doc_string = None
        graph.metadata_props.clear()
        for node in graph:
            node.doc_string = None
            for key in node.metadata_props.keys() - {DYNAMO_SCOPES}:
                del node.metadata_props[key]
            for value in node.outputs:
                if not value.is_graph_output() and not (keep_needed_types and _needs_type(node, value)):
                    value.type = value.shape = None
                _strip_value(value)
        for value in graph.initializers.values():
            _strip_value(value)


def _needs_type(producer: ir.Node, value: ir.Value) -> bool:
    """Returns whether the value's declaration tells a runtime something that it cannot infer."""
    if not is_standard(producer) and producer.domain not in _INFERRED_DOMAINS:
        return True
    # ONNX Runtime fuses a residual Add with its normalisation only if both addends have the same named
    # dimensions, and inference loses those names at a Reshape.
    is_dynamic = value.shape is not None and not value.shape.is_static()
    return is_dynamic and any(
        is_standard(reader, "LayerNormalization", "ReduceMean")
        for add in value.consumers()
        if is_standard(add, "Add")
        for reader in add.successors()
    )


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


def given_sizes(report: Report, options: FixOptions) -> Binding:
    """Returns the input shapes with None for each size that stays free. Raises OptionsError."""
    try:
        binding = bind_inputs(report.summary.inputs, options.dims, options.shapes)
    except ValueError as error:
        raise OptionsError(str(error)) from None
    for name, problem in binding.unused.items():
        declared = bind_inputs(report.summary.inputs, {}, {}).dims
        if name in declared:
            raise OptionsError(f"{name} is given twice: by its name, and in an input's shape. Give it once.")
        free = ", ".join(declared) or "none"
        raise OptionsError(f"The size cannot be fixed: {problem}. The dynamic dimensions are: {free}.")
    return binding.without_assumptions()


def fix_inputs(draft: Draft, sizes: Binding) -> None:
    graph = draft.model.graph
    for value in graph.inputs:
        given = sizes.shapes.get(clean_text(name_of(value)))
        if given is not None and isinstance(value.type, ir.TensorType):
            declared = list(value.shape) if value.shape is not None else [None] * len(given)
            value.shape = ir.Shape(
                [old if new is None else new for old, new in zip(declared, given, strict=True)]
            )
    listed = InputSizes(sizes.dims).describe()
    draft.changes.add("dims", f"Fixed {{}}: {listed}.", "dimension", sizes.dims)


def declare_outputs(draft: Draft, facts: DraftAnalysis) -> None:
    """Declares each size of an output that has become fixed."""
    for value in draft.model.graph.outputs:
        if not isinstance(value.type, ir.TensorType):
            continue
        if (shape := facts.fixed_shape(value)) is not None:
            value.shape = ir.Shape(shape)
        elif value.shape is not None:
            value.shape = ir.Shape(
                [facts.fixed_size(value, axis) or old for axis, old in enumerate(value.shape)]
            )
