"""Known ways to write an operator with others.

An entry holds its condition, its advice and its replacement. The replacement is written against `Site`, which
`onnxray.fixing` implements, so this package needs no onnx and the advice cannot drift from the fix.
"""

from onnxray.targets.rewrites import (  # noqa: F401 - each registers its entries.
    activations,
    arithmetic,
    indexing,
    layout,
    matrices,
    normalization,
)
from onnxray.targets.rewrites.table import REWRITES, Rewrite, offered_rewrites

__all__ = ["REWRITES", "Rewrite", "offered_rewrites"]
