"""Hands the input sizes that were given for a bundle to the parts that have them."""

from collections.abc import Collection

from onnxray.modelfile.input_names import InputNames
from onnxray.report.input_sizes import InputSizes


def unused_names(sizes: InputSizes, parts: Collection[InputNames]) -> list[str]:
    """Returns the names of the sizes that no part has."""
    dims = [name for name in sizes.dims if not any(part.has_dim(name) for part in parts)]
    inputs = [name for name in sizes.shapes | sizes.values if not any(name in part.inputs for part in parts)]
    return dims + inputs


def sizes_for_part(sizes: InputSizes, part: InputNames, unused: Collection[str]) -> InputSizes:
    """Returns the part's own sizes, and the unused ones.

    One that no part has is misspelt. Each part's report then says so, and no limit passes at an assumed size.
    """
    inputs = part.inputs.union(unused)
    return InputSizes(
        dims={name: size for name, size in sizes.dims.items() if part.has_dim(name) or name in unused},
        shapes={name: shape for name, shape in sizes.shapes.items() if name in inputs},
        values={name: value for name, value in sizes.values.items() if name in inputs},
    )
