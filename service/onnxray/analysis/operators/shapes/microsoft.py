"""Rules for ONNX Runtime's own operators, of which the onnx package has no schemas."""

from dataclasses import dataclass

from onnxray.analysis.operators.known import (
    Call,
    Dims,
    InvalidNodeError,
    Known,
    add,
    broadcast,
    divide,
    multiply,
    rule,
    tensor,
)
from onnxray.analysis.operators.schemas import find_schema
from onnxray.analysis.operators.shapes.standard import infer_standard
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.report.dtypes import dtype_name

MICROSOFT = "com.microsoft"
# ONNX Runtime's optimiser writes these into the default domain, at opsets that lack them.
RUNTIME_ONLY_OPERATORS = frozenset({"LayerNormalization", "SimplifiedLayerNormalization"})
NCHWC = "com.microsoft.nchwc"
_LARGEST_BLOCK = 16


def _shape_as(call: Call, op_type: str, *shapes: Dims | None) -> Dims | None:
    """The output shape of a standard operator with this call's attributes, on float inputs of these shapes."""
    schema = find_schema(DEFAULT_DOMAIN, op_type, 19)
    assert schema is not None
    inputs = [tensor("float32", shape) for shape in shapes]
    standard = Call(op_type, DEFAULT_DOMAIN, {}, schema, call.attributes, inputs, [True])
    return infer_standard(standard, schema)[0].shape


def _with_last(shape: Dims | None, size: int | None) -> Dims | None:
    return (*shape[:-1], size) if shape else None


def _spatial(call: Call, op_type: str, *others: Dims | None, channels_last: bool) -> Dims | None:
    shape = call.shape(0)
    if not (channels_last and shape):
        return _shape_as(call, op_type, shape, *others)
    result = _shape_as(call, op_type, (shape[0], shape[-1], *shape[1:-1]), *others)
    return result and (result[0], *result[2:], result[1])


@rule(DEFAULT_DOMAIN, "MeanVarianceNormalization", "GroupNormalization")
@rule(
    MICROSOFT,
    *("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "BiasAdd", "BiasSoftmax", "GroupNorm", "Inverse", "Trilu"),
    *("RotaryEmbedding", "MoE", "QMoE", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax"),
)
def same_as_first_input(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), call.shape(0))]


@rule(MICROSOFT, "SkipGroupNorm")
def skip_group_norm(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), call.shape(0))] * 2


@rule(MICROSOFT, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_norm(call: Call) -> list[Known]:
    same, moment = tensor(call.dtype(0), call.shape(0)), tensor("float32", _with_last(call.shape(0), 1))
    return [same, moment, moment, same]


@rule(DEFAULT_DOMAIN, *RUNTIME_ONLY_OPERATORS)
def early_layer_norm(call: Call) -> list[Known] | None:
    if call.schema:
        return None
    shape = call.shape(0)
    kept = (shape or ())[: call.attribute("axis", -1)]
    moment = tensor("float32", shape and kept + (1,) * (len(shape) - len(kept)))
    return [tensor(call.dtype(1), shape), moment, moment]


@rule(MICROSOFT, "EmbedLayerNormalization", "QEmbedLayerNormalization")
def embed_layer_norm(call: Call) -> list[Known]:
    batch, steps = call.dims(0, 2)
    dtype = "float32" if call.op_type.startswith("Q") else call.dtype(2)
    embedded = tensor(dtype, [batch, steps, call.dims(2, 2)[1]])
    return [embedded, tensor("int32", [batch]), embedded]


@rule(MICROSOFT, "BiasSplitGelu")
def split_gelu(call: Call) -> list[Known]:
    batch, steps, width = call.dims(0, 3)
    return [tensor(call.dtype(0), [batch, steps, divide(width, 2)])]


@rule(MICROSOFT, "QuantizeLinear")
def quantize(call: Call) -> list[Known]:
    return [tensor(call.dtype(2) if call.input(2) else "uint8", call.shape(0))]


@rule(MICROSOFT, "DequantizeLinear")
def dequantize(call: Call) -> list[Known]:
    return [tensor(call.dtype(1), call.shape(0))]


@rule(MICROSOFT, "QLinearAdd", "QLinearMul")
def quantized_elementwise(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), broadcast(call.shape(0), call.shape(3)))]


@rule(MICROSOFT, "QLinearWhere")
def quantized_where(call: Call) -> list[Known]:
    return [tensor(call.dtype(1), broadcast(call.shape(0), call.shape(1), call.shape(4)))]


@rule(MICROSOFT, "QLinearConcat")
def quantized_concat(call: Call) -> list[Known]:
    return [tensor(call.dtype(1), _shape_as(call, "Concat", *map(call.shape, range(2, len(call.inputs), 3))))]


@rule(MICROSOFT, "QLinearAveragePool", "QLinearGlobalAveragePool", "NhwcMaxPool")
def quantized_pool(call: Call) -> list[Known]:
    channels_last = call.op_type == "NhwcMaxPool" or bool(call.attribute("channels_last"))
    standard = call.op_type.removeprefix("QLinear").removeprefix("Nhwc")
    return [tensor(call.dtype(0), _spatial(call, standard, channels_last=channels_last))]


@rule(MICROSOFT, "FusedConv")
def fused_conv(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), _shape_as(call, "Conv", call.shape(0), call.shape(1)))]


@rule(MICROSOFT, "NhwcConv")
def channels_last_conv(call: Call) -> list[Known]:
    kernel = call.shape(1)
    kernel = kernel and (kernel[0], kernel[-1], *kernel[1:-1])
    return [tensor(call.dtype(0), _spatial(call, "Conv", kernel, channels_last=True))]


@rule(MICROSOFT, "QLinearConv")
def quantized_conv(call: Call) -> list[Known]:
    shape = _spatial(call, "Conv", call.shape(3), channels_last=bool(call.attribute("channels_last")))
    return [tensor(call.dtype(7), shape)]


@rule(MICROSOFT, "FusedGemm", "GemmFloat8")
def fused_gemm(call: Call) -> list[Known]:
    dtype = dtype_name(call.attribute("dtype", 1)) if call.op_type == "GemmFloat8" else call.dtype(0)
    return [tensor(dtype, _shape_as(call, "Gemm", call.shape(0), call.shape(1)))]


@rule(MICROSOFT, "QGemm")
def quantized_gemm(call: Call) -> list[Known]:
    dtype = call.dtype(8) if call.input(8) else "float32"
    return [tensor(dtype, _shape_as(call, "Gemm", call.shape(0), call.shape(3)))]


@rule(MICROSOFT, "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger16", "GemmFastGelu")
def matrix_product(call: Call) -> list[Known]:
    both_unsigned = call.dtype(0) == call.dtype(1) == "uint16"
    dtypes = {
        "MatMulIntegerToFloat": call.dtype(2),
        "MatMulInteger16": "uint32" if both_unsigned else "int32",
    }
    shape = _shape_as(call, "MatMul", call.shape(0), call.shape(1))
    return [tensor(dtypes.get(call.op_type, call.dtype(0)), shape)]


@rule(MICROSOFT, "FusedMatMul", "TransposeMatMul", "FusedMatMulActivation")
def fused_matmul(call: Call) -> list[Known]:
    def operand(index: int, letter: str) -> Dims | None:
        shape = call.shape(index)
        if shape is None or len(shape) < 2:
            return shape
        if call.attribute(f"transBatch{letter}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        return (*shape[:-2], shape[-1], shape[-2]) if call.attribute(f"trans{letter}") else shape

    return [tensor(call.dtype(0), _shape_as(call, "MatMul", operand(0, "A"), operand(1, "B")))]


@rule(MICROSOFT, "MatMulNBits", "MatMulBnb4")
def packed_matmul(call: Call) -> list[Known]:
    depth, width = map(call.attribute, "KN" if call.attribute("transB", 1) else "NK")
    if (call.shape(0) or [None])[-1] not in (None, depth):
        raise InvalidNodeError(f"its weights take rows of {depth} elements")
    return [tensor(call.dtype(0), _with_last(call.shape(0), width))]


@rule(MICROSOFT, "GatherBlockQuantized")
def packed_gather(call: Call) -> list[Known]:
    table, indices = call.shape(0), call.shape(1)
    if not table or indices is None:
        return [Known(call.dtype(2))]
    if call.dtype(0) == "uint8":
        table = (*table[:-1], multiply(table[-1], 8 // call.attribute("bits", 4)))
    axis = call.attribute("gather_axis", 0) % len(table)
    return [tensor(call.dtype(2), (*table[:axis], *indices, *table[axis + 1 :]))]


@rule(MICROSOFT, "DynamicQuantizeLSTM")
def quantized_lstm(call: Call) -> list[Known]:
    steps, batch, _ = call.dims(0, 3)
    state = (call.dims(1, 3)[0], batch, call.attribute("hidden_size"))
    return [tensor("float32", (steps, *state)), tensor("float32", state), tensor("float32", state)]


@rule(MICROSOFT, "GridSample")
def grid_sample(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), (*call.dims(0, 4)[:2], *call.dims(1, 4)[1:3]))]


@rule(MICROSOFT, "CDist")
def distances(call: Call) -> list[Known]:
    return [tensor(call.dtype(0), (call.dims(0, 2)[0], call.dims(1, 2)[0]))]


@rule(NCHWC, "ReorderInput")
def to_blocks(call: Call) -> list[Known]:
    batch, *rest = call.dims(0, 4)
    channels = rest.pop(-1 if call.attribute("channels_last") else 0)
    # Other counts are padded to the block size, which depends on the processor.
    padded = None if channels is None or channels % _LARGEST_BLOCK else channels
    return [tensor("float32", [batch, padded, *rest])]


@rule(NCHWC, "ReorderOutput")
def from_blocks(call: Call) -> list[Known]:
    batch, _, *image = call.dims(0, 4)
    channels = call.attribute("channels")
    shape = [batch, *image, channels] if call.attribute("channels_last") else [batch, channels, *image]
    return [tensor("float32", shape)]


@rule(NCHWC, "Conv")
def convolution(call: Call) -> list[Known]:
    batch, _, *image = call.dims(0, 4)
    return [tensor("float32", _shape_as(call, "Conv", (batch, None, *image), call.shape(1)))]


@rule(NCHWC, "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
def pool(call: Call) -> list[Known]:
    return [tensor("float32", _shape_as(call, call.op_type, call.shape(0)))]


@rule(NCHWC, "Upsample")
def upsample(call: Call) -> list[Known]:
    scaled = [multiply(*pair) for pair in zip(call.dims(0, 4), call.attribute("scales"), strict=True)]
    return [tensor("float32", scaled)]


Size = int | None


@dataclass(frozen=True)
class AttentionSizes:
    batch: Size
    steps: Size
    heads: Size
    key_heads: Size
    key_size: Size  # Of one head.
    value_size: Size
    attended: Size  # Past and new steps.
    cached: Size  # The length of the cache that it puts out.


def attention_sizes(call: Call) -> AttentionSizes:
    if call.op_type == "GroupQueryAttention":
        return _grouped(call)
    return _multi_head(call) if call.op_type == "MultiHeadAttention" else _projecting(call)


def _projecting(call: Call) -> AttentionSizes:
    batch, steps, _ = call.dims(0, 3)
    heads = call.attribute("num_heads")
    _, keys, values = call.attribute("qkv_hidden_sizes") or [divide(call.dims(1, 2)[1], 3)] * 3
    past_index = 8 if call.op_type == "QAttention" else 4
    past = call.dims(past_index, 5)[3] if call.input(past_index) else 0
    attended = cached = add(past, steps)
    if call.attribute("past_present_share_buffer") and call.input(past_index):
        attended, cached = None, past
    return AttentionSizes(
        batch, steps, heads, heads, divide(keys, heads), divide(values, heads), attended, cached
    )


def _multi_head(call: Call) -> AttentionSizes:
    heads, query, key = call.attribute("num_heads"), call.shape(0), call.shape(1)
    if query is None or (call.input(1) and key is None):
        return AttentionSizes(None, None, heads, heads, None, None, None, None)
    key_size = value_size = query[4] if len(query) == 5 else divide(query[2], heads)
    new = query[1] if key is None else key[2] if len(key) == 4 else key[1]
    if call.input(2):
        value = call.shape(2)
        value_size = None if value is None else value[3] if len(value) == 4 else divide(value[2], heads)
    past = call.dims(6, 4)[2] if call.input(6) else 0
    attended = cached = add(past, new)
    if call.input(8):  # The past is a buffer that is filled only up to this input's value.
        attended, cached = add(call.integer(8), new), past
    return AttentionSizes(query[0], query[1], heads, heads, key_size, value_size, attended, cached)


def _grouped(call: Call) -> AttentionSizes:
    heads, key_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    batch, steps, width = call.dims(0, 3)
    size = divide(width, heads if call.input(1) else heads + 2 * key_heads)
    past = call.dims(3, 4)[2] if call.input(3) else 0
    # The past may be a buffer with room to spare, so only the total length tells how much is attended.
    total = call.integer(6)
    if total is None and past == 0:
        total = steps
    cached = None if total is None or past is None else max(total, past)
    if call.attribute("sliding_window_cache"):
        cached = past
    return AttentionSizes(batch, steps, heads, key_heads, size, size, total, cached)


@rule(MICROSOFT, "Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention")
def attention(call: Call) -> list[Known]:
    sizes = attention_sizes(call)
    dtype = call.dtype(2 if call.op_type == "QAttention" else 0)
    output = tensor(dtype, [sizes.batch, sizes.steps, multiply(sizes.heads, sizes.value_size)])
    cache = (sizes.batch, sizes.key_heads, sizes.cached)
    if call.op_type in ("Attention", "QAttention"):
        return [output, tensor(dtype, (2, *cache, sizes.key_size))]
    key_size, value_size, cache_dtype = sizes.key_size, sizes.value_size, dtype
    if call.op_type == "GroupQueryAttention" and call.input(3):  # Its cache may be quantized and packed.
        key_size, value_size, cache_dtype = call.dims(3, 4)[3], call.dims(4, 4)[3], call.dtype(3)
    scores = tensor(dtype, [sizes.batch, sizes.heads, sizes.steps, sizes.attended])
    return [
        output,
        tensor(cache_dtype, (*cache, key_size)),
        tensor(cache_dtype, (*cache, value_size)),
        scores,
    ]
