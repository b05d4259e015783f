"""Which findings and savings `onnxray fix` can mend, and the sentence that says so."""

from onnxray.text.remedies import either

# The codes of the findings and savings that the clean-up of every fix takes care of.
CLEANED_UP = (
    "dead_node",
    "duplicate_node_name",
    "duplicate_weights",
    "initializer_as_input",
    "shape_mismatch",
    "strippable_metadata",
    "transposed_weights",
    "unreferenced_data",
    "unsorted_graph",
    "unused_initializer",
    "unused_weights",
    "wasteful_encoding",
)
# By the code of a saving, the precision to which a fix must convert the model to make it.
PRECISIONS = {"float16": "float16", "int8": "int8", "float_in_quantized_model": "int8"}


def fix_command(options: str = "") -> str:
    return f"`onnxray fix MODEL -o OUT {options}`" if options else "`onnxray fix MODEL -o OUT`"


def with_fix_command(code: str, advice: str) -> str:
    """Returns the advice, followed by the command that carries it out if there is one."""
    if code in PRECISIONS:
        return either(advice, f"Run {fix_command(f'--{PRECISIONS[code]}')}.")
    return either(advice, f"Run {fix_command()}.") if code in CLEANED_UP else advice
