"""The base type of every part of a report."""

from typing import Any

import msgspec

DEFAULT_DOMAIN = "ai.onnx"

# Integers, dimension names and None (unknown). The whole shape is None when the rank is unknown.
Shape = list[int | str | None] | None
Json = Any


class Record(msgspec.Struct, gc=False):
    """Records hold no cycles, so the garbage collector need not walk a million of them."""
