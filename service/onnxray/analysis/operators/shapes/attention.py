"""The sizes of ONNX Runtime's attention operators, shared by their shape rules and their cost rule."""

from dataclasses import dataclass

from onnxray.analysis.operators.known import Call, Known, add, divide, multiply, rule, tensor
from onnxray.analysis.operators.shapes.microsoft import MICROSOFT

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
