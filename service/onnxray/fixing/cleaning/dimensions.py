"""Give a model's free input dimensions fixed sizes."""

import onnx_ir as ir

from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.fixing.editing.draft import Draft
from onnxray.fixing.editing.facts import Facts
from onnxray.fixing.editing.graphs import name_of
from onnxray.fixing.errors import OptionsError
from onnxray.report import Report
from onnxray.report.fixes import FixOptions
from onnxray.report.input_sizes import InputSizes
from onnxray.text.cleaning import clean_text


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
        raise OptionsError(f"The size cannot be fixed: {problem}. The free dimensions are: {free}.")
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


def declare_outputs(draft: Draft, facts: Facts) -> None:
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
