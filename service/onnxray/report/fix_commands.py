"""Which findings and savings `onnxray fix` can mend, and the sentence that says so."""

from onnxray.text.remedies import either

# By the code of a finding or a saving, the options that mend it.
FIX_OPTIONS = dict.fromkeys(
    [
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
    ],
    "",
) | {"float16": "--float16", "int8": "--int8", "float_in_quantized_model": "--int8"}


def fix_command(options: str = "") -> str:
    return f"`onnxray fix MODEL -o OUT {options}".rstrip() + "`"


def with_fix_command(code: str, advice: str) -> str:
    """Returns the advice, followed by the command that carries it out if there is one."""
    return either(advice, f"Run {fix_command(FIX_OPTIONS[code])}.") if code in FIX_OPTIONS else advice
