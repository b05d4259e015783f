"""Stored tensors: initializers, sparse initializers and the values of Constant nodes."""

from typing import Literal

from onnxray.report.base import Record

Encoding = Literal["raw", "typed", "external", "sparse"]


class Statistics(Record):
    """Minimum, maximum, mean and standard deviation are over the finite elements; None if there are none."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zero_share: float
    nan_count: int
    inf_count: int


class StoredTensor(Record):
    id: int
    name: str
    kind: Literal["initializer", "constant"]
    dtype: str | None
    shape: list[int]
    parameters: int
    bytes: int  # In memory.
    disk_bytes: int
    encoding: Encoding
    location: str | None  # The data file that holds it.
    users: list[int]  # Ids of the nodes that read it.
    # The node that it counts towards: its first user, looking through casts and dequantization.
    owner: int | None = None
    module: str = ""
    # Of the elements alone, so equal values hash equal in any encoding. None if they could not be read.
    hash: str | None = None
    statistics: Statistics | None = None
    # Elements at positions that depend only on the element count (None where not finite).
    sample: list[float | None] = []
