"""What is particular to models that generate a token at a time and keep a KV cache."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnxray.analysis.reading.attributes import bounded, element_count
from onnxray.analysis.reading.dtypes import NO_DIM_NAMES
from onnxray.report import Report
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Graph, Port, Value
from onnxray.report.scenarios import Scenario

Axis = int | str  # A fixed size, or the name of a free dimension.

_PAST = re.compile(r"(?<![a-z])(past|kv_?cache|(k|v|key|value)_cache)", re.IGNORECASE)
_PRESENT = re.compile(r"(?<![a-z])present", re.IGNORECASE)
_ENCODER = re.compile(r"encoder|cross", re.IGNORECASE)
_LENGTH = re.compile(r"past|seq|len", re.IGNORECASE)
_TOKENS = re.compile(r"(^|_)(ids|tokens?|embeds|embeddings?)$", re.IGNORECASE)
_CONTEXT = 2048
_PROMPT = 512
# A decoder that reads an encoder's output starts from a few control tokens.
_PROMPT_AFTER_ENCODER = 4
_ENCODER_LENGTH = 512
# Whisper's encoder always yields 1,500 frames. Its decoder shows only its 448 positions.
_ENCODER_LENGTH_BY_POSITIONS = {448: 1500}
_POSITION_TABLE = re.compile(r"position|pos_emb|(?<![a-z])wpe(?![a-z])|cos_cache", re.IGNORECASE)
_COSINE_INPUT = {"GroupQueryAttention": 7, "RotaryEmbedding": 2}


def axis_names(port: Port) -> list[Axis]:
    """Return each axis as its size or its name. An unnamed one is called INPUT[AXIS]."""
    return [
        f"{port.name}[{axis}]" if size is None or size in NO_DIM_NAMES else size
        for axis, size in enumerate(port.shape or ())
    ]


@dataclass(frozen=True)
class CachePort:
    """The keys, the values or both of a layer's attention to earlier tokens."""

    name: str
    axes: list[Axis]
    batch_axis: int
    length_axis: int

    @property
    def length(self) -> Axis:
        return self.axes[self.length_axis]


@dataclass(frozen=True)
class Decoder:
    past: list[CachePort]  # Empty for a model that serves only the first step.
    present: list[CachePort]
    new_tokens: Axis | None  # The length of its input of tokens.
    batch: Axis | None
    mask_length: Axis | None
    encoder_lengths: list[str]  # The free lengths of what an encoder hands it.
    takes_encoder_output: bool
    takes_encoder_cache: bool
    cache_flag: str | None  # The input that chooses the branch of a merged decoder.


def find_decoder(inputs: Sequence[Port], outputs: Sequence[Port]) -> Decoder | None:
    """Return the roles of the ports of a model with a KV cache, or None for any other model."""
    present = [port for port in outputs if _is_cache(port, _PRESENT) or _is_cache(port, _PAST)]
    past = [port for port in inputs if _is_cache(port, _PAST)]
    if not present or not (past or all(_PRESENT.search(port.name) for port in present)):
        return None
    from_encoder = [port for port in inputs if _ENCODER.search(port.name)]
    others = [port for port in inputs if port not in past and port not in from_encoder]
    sequences = [port for port in others if len(port.shape or ()) >= 2]
    tokens = next((port for port in sequences if _TOKENS.search(port.name) and "pos" not in port.name), None)
    mask = next((port for port in sequences if "mask" in port.name and len(port.shape or ()) == 2), None)
    own_past = [_cache_port(port) for port in past if port not in from_encoder]
    own_present = [_cache_port(port) for port in present if not _ENCODER.search(port.name)]
    if not own_present or not (own_past or tokens):
        return None
    encoder_lengths = [
        _cache_port(port).length if port in past else axis_names(port)[1]
        for port in from_encoder
        if len(port.shape or ()) >= 2
    ]
    return Decoder(
        past=own_past,
        present=own_present,
        new_tokens=axis_names(tokens)[1] if tokens else None,
        batch=axis_names(tokens)[0] if tokens else None,
        mask_length=axis_names(mask)[1] if mask else None,
        encoder_lengths=[name for name in dict.fromkeys(encoder_lengths) if isinstance(name, str)],
        takes_encoder_output=any(len(port.shape or ()) == 3 for port in from_encoder),
        takes_encoder_cache=any(port in past for port in from_encoder),
        cache_flag=next(
            (port.name for port in others if port.dtype == "bool" and "cache" in port.name), None
        ),
    )


def _is_cache(port: Port, pattern: re.Pattern[str]) -> bool:
    """A cache of rank 3 must say what it holds: forecasting models call their input `past_values`."""
    rank = len(port.shape or ())
    return bool(pattern.search(port.name)) and (rank in (4, 5) or (rank == 3 and "key" in port.name))


def _cache_port(port: Port) -> CachePort:
    axes = axis_names(port)
    # Keys and values, or all the layers, may be stacked in front.
    batch_axis = 1 if len(axes) == 5 and isinstance(axes[0], int) else 0
    free = [axis for axis in range(batch_axis + 1, len(axes)) if isinstance(axes[axis], str)]
    named = [axis for axis in free if _LENGTH.search(str(port.shape and port.shape[axis]))]
    usual = len(axes) - 2
    length_axis = named[0] if named else free[0] if free and usual not in free else usual
    return CachePort(port.name, axes, batch_axis, length_axis)


def bytes_per_token(decoder: Decoder | None, main: Graph, assumed: Collection[str]) -> int | None:
    """Return the bytes for one sequence, over all layers. The cache of an encoder's output does not grow."""
    if decoder is None:
        return None
    values = {value.name: value for value in (main.inputs if decoder.past else main.outputs)}
    sizes = [_of_port(port, values[port.name], assumed) for port in decoder.past or decoder.present]
    return None if None in sizes else bounded(sum(size or 0 for size in sizes))


def _of_port(port: CachePort, value: Value, assumed: Collection[str]) -> int | None:
    dtype = DTYPES.get(value.dtype or "")
    if dtype is None or value.shape is None or len(value.shape) != len(port.axes):
        return None
    if len(port.axes) == 3 and "head" in str(port.axes[port.batch_axis]):
        return None  # The heads are folded into the batch, and the file does not say how many there are.
    kept = [axis for axis in range(len(port.axes)) if axis not in (port.batch_axis, port.length_axis)]
    if any(port.axes[axis] in assumed for axis in kept):
        return None
    elements = element_count(value.shape[axis] for axis in kept)
    return None if elements is None else dtype.bytes_for(elements)


def suggested_scenarios(report: Report) -> dict[str, Scenario]:
    """Return `prefill` and `decode` for a model with a KV cache, and nothing for any other.

    A file that serves only one of the two steps gets only that one.
    """
    decoder = find_decoder(report.summary.inputs, report.summary.outputs)
    if decoder is None or decoder.new_tokens is None:
        return {}
    positions = _positions(report)
    context = min(_CONTEXT, positions or _CONTEXT)
    encoder_length = _ENCODER_LENGTH_BY_POSITIONS.get(positions or 0, min(_ENCODER_LENGTH, context))
    common = _dynamic_dims({decoder.batch: 1}) | dict.fromkeys(decoder.encoder_lengths, encoder_length)
    past_lengths = [port.length for port in decoder.past]
    if any(isinstance(length, int) for length in past_lengths):
        return {}  # A cache of fixed size costs the same however full it is.

    scenarios = {}
    takes_one_token = decoder.new_tokens == 1 or report.summary.pinned_dims.get(str(decoder.new_tokens)) == 1
    if not takes_one_token and (decoder.takes_encoder_output or not decoder.takes_encoder_cache):
        prompt = min(_PROMPT_AFTER_ENCODER if decoder.takes_encoder_output else _PROMPT, context)
        dims = common | _dynamic_dims({decoder.new_tokens: prompt, **dict.fromkeys(past_lengths, 0)})
        if not decoder.past:
            dims |= _dynamic_dims({decoder.mask_length: prompt})
        scenarios["prefill"] = Scenario(dims, values=_flag(decoder, uses_cache=False))
    if decoder.past:
        new_tokens = decoder.new_tokens if isinstance(decoder.new_tokens, int) else 1
        past = max(0, context - new_tokens)
        dims = common | _dynamic_dims({decoder.new_tokens: 1, **dict.fromkeys(past_lengths, past)})
        scenarios["decode"] = Scenario(dims, values=_flag(decoder, uses_cache=True))
    return scenarios


def _dynamic_dims(sizes: dict[Axis | None, int]) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if isinstance(name, str)}


def _flag(decoder: Decoder, *, uses_cache: bool) -> dict[str, bool]:
    return {decoder.cache_flag: uses_cache} if decoder.cache_flag else {}


def _positions(report: Report) -> int | None:
    """Return how many positions the smallest of the model's position tables has, if it stores one."""
    shapes = [tensor.shape for tensor in report.tensors if _POSITION_TABLE.search(tensor.name)]
    for node in report.nodes:
        slot = _COSINE_INPUT.get(node.op_type)
        if slot is not None and slot < len(node.inputs) and (table := node.inputs[slot].tensor) is not None:
            shapes.append(report.tensors[table].shape)
    rows = min((shape[-2] for shape in shapes if len(shape) >= 2 and min(shape[-2:]) > 1), default=None)
    if rows is not None and rows > 4 and (rows - 2).bit_count() == 1:
        return rows - 2  # BART and OPT keep two rows in front of the first position.
    return rows
