"""Where every byte of an upload goes, and which of them could be saved."""

from collections.abc import Callable, Iterable, Sequence

from onnxray.report.base import Record
from onnxray.report.dtypes import DTYPES, FLOAT_TYPES
from onnxray.report.graph import Graph, Node, StoredTensor


class ModuleSize(Record):
    """`bytes` includes the children's."""

    name: str
    bytes: int
    children: list["ModuleSize"]


class LargeTensor(Record):
    id: int
    name: str
    dtype: str | None
    shape: list[int]
    bytes: int  # On disk.
    module: str
    op_type: str | None
    memory_bytes: int | None = None  # Known also if its data is missing. None in reports of 0.2.0.


class Saving(Record):
    """Savings overlap, so they do not add up."""

    code: str
    bytes: int
    estimate: bool
    message: str
    tensors: list[int]  # Ids of the largest tensors concerned. The tensors' list has a filter for them all.


class FileSize(Record):
    path: str
    bytes: int


class Size(Record):
    """Bytes on disk. `by_category` sums to `file_bytes`; the other `by_` fields to its `weights`."""

    file_bytes: int
    by_category: dict[str, int]
    by_dtype: dict[str, int]
    by_op_type: dict[str, int]
    by_module: ModuleSize
    largest: list[LargeTensor]
    savings: list[Saving]
    data_files: list[FileSize]


# Which tensors each saving is about. A report lists only the largest, so its readers apply these rules again.


LISTED_TENSORS = 20
LEAST_QUANTIZED_ELEMENTS = 1024
# The operators whose weight `--int8` quantizes, and which input that is.
WEIGHT_SLOTS = {"MatMul": 1, "Gemm": 1, "Conv": 1, "ConvTranspose": 1, "Gather": 0}

_LEAST_COPY_BYTES = 1024
_LARGE_TENSOR_BYTES = 64 * 1024

Tensors = Sequence[StoredTensor]


def with_originals(tensors: Tensors) -> list[tuple[StoredTensor, StoredTensor]]:
    """Pairs each tensor that is worth sharing with the first that has its values, which may be itself."""
    originals: dict[tuple[str | None, str], StoredTensor] = {}
    # Tensors that share one span of a data file take no room twice.
    return [
        (each, originals.setdefault((each.dtype, each.hash), each))
        for each in tensors
        if each.hash and each.bytes >= _LEAST_COPY_BYTES and each.disk_bytes
    ]


def copies(tensors: Tensors) -> list[StoredTensor]:
    return [each for each, original in with_originals(tensors) if each is not original]


def unread(tensors: Tensors, graphs: Iterable[Graph]) -> list[StoredTensor]:
    """Those that no node reads and no graph puts out."""
    put_out = {value.tensor for graph in graphs for value in graph.outputs}
    return [each for each in tensors if not each.users and each.id not in put_out]


def read_by_dead_nodes(tensors: Tensors, node: Callable[[int], Node]) -> list[StoredTensor]:
    return [each for each in tensors if each.users and all(node(user).dead for user in each.users)]


def wastefully_encoded(tensors: Tensors) -> list[StoredTensor]:
    typed = [each for each in tensors if each.encoding == "typed" and each.dtype != "string"]
    return [each for each in typed if each.disk_bytes > each.bytes]


def wider_than_float16(tensors: Tensors) -> list[StoredTensor]:
    return [each for each in _floats(tensors) if DTYPES[each.dtype or ""].bits > 16]


def float_matrices(tensors: Tensors) -> list[StoredTensor]:
    matrices = [each for each in _floats(tensors) if len(each.shape) > 1]
    return [each for each in matrices if each.parameters >= LEAST_QUANTIZED_ELEMENTS]


def large_float_matrices(tensors: Tensors) -> list[StoredTensor]:
    return [each for each in float_matrices(tensors) if each.bytes >= _LARGE_TENSOR_BYTES]


def is_quantizable(op_type: str, rank: int, axis: object) -> bool:
    """Whether `--int8` quantizes this operator's float32 weight. `axis` is the node's attribute, or else 0."""
    if op_type == "Gather":
        return rank == 2 and axis == 0
    return rank == 2 if op_type == "MatMul" else rank >= 2


def _floats(tensors: Tensors) -> list[StoredTensor]:
    return [each for each in tensors if each.dtype in FLOAT_TYPES and each.encoding != "sparse"]
