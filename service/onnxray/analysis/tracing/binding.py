"""Give the model's input dimensions their sizes, and its small inputs their values."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxray.analysis.decoders import Axis, Decoder, axis_names, find_decoder
from onnxray.analysis.operators.known import CARRIED_ELEMENTS, Dims, Known
from onnxray.analysis.reading.attributes import element_count
from onnxray.analysis.reading.dtypes import Array
from onnxray.report.base import Json
from onnxray.report.dtypes import DTYPES
from onnxray.report.graph import Port
from onnxray.report.input_sizes import LARGEST_DIM, MOST_VALUE_ELEMENTS
from onnxray.text.cleaning import clean_text
from onnxray.text.units import format_shape


def as_array(value: Json, dtype_name: str | None) -> Array | None:
    """Return a scalar or a short list as an array of the type, or None if the type cannot hold it."""
    elements = list(value) if isinstance(value, list | tuple) else [value]
    dtype = DTYPES.get(dtype_name or "")
    if dtype is None or len(elements) > MOST_VALUE_ELEMENTS:
        return None
    if dtype.name == "string":
        return np.array([str(each).encode(errors="replace") for each in elements], object)
    if not all(isinstance(each, bool | int | float) for each in elements):
        return None
    try:
        with np.errstate(all="ignore"):
            array = np.array(elements, dtype.numpy)
    except (OverflowError, ValueError, TypeError):
        return None
    fits = np.isfinite(array.astype(np.float64)).all() if dtype.is_float else array.tolist() == elements
    return array if fits else None


def with_value(known: Known, value: Json) -> Known:
    """Return an input with its elements. A scalar fills it; one too large to carry along stays as it is."""
    count, array = element_count(known.shape), as_array(value, known.dtype)
    if array is None or count is None or count > CARRIED_ELEMENTS or array.size not in (1, count):
        return known
    shape = [size or 0 for size in known.shape or ()]
    if not count or len(shape) > 32:
        return known
    return Known(known.dtype, known.shape, np.resize(array, shape), static=known.static)


Formula = list[list[str]]  # A sum of products of dimensions and numbers.
_CACHE_OUTPUT = [Port("present", None, [None] * 4)]


@dataclass
class Binding:
    dims: dict[str, int] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)
    shapes: dict[str, Dims | None] = field(default_factory=dict)  # By input, as are `axes` and `values`.
    unused: dict[str, str] = field(default_factory=dict)  # A given name, and why it could not be used.
    axes: dict[str, list[Axis] | None] = field(default_factory=dict)
    values: dict[str, Json] = field(default_factory=dict)
    formulas: dict[str, Formula] = field(default_factory=dict)  # For dimensions that follow from others.
    implied: list[str] = field(default_factory=list)  # Not given, and worked out instead of assumed.

    @property
    def independent_dims(self) -> dict[str, int]:
        return {name: size for name, size in self.dims.items() if name not in self.formulas}

    def resized(self, sizes: Mapping[str, int | None]) -> "Binding":
        """Return the binding at these sizes of the independent dimensions, with no values.

        None leaves a size unknown.
        """
        dims = {name: size for name, size in sizes.items() if size is not None}
        for name, terms in self.formulas.items():
            if not any(factor in self.dims and factor not in dims for term in terms for factor in term):
                dims[name] = _evaluate(terms, dims)
        return Binding(dims, shapes={name: _sized(axes, dims) for name, axes in self.axes.items()})

    def without_assumptions(self) -> "Binding":
        loose = self.resized({**self.independent_dims, **dict.fromkeys(self.assumed)})
        return replace(loose, values=self.values)

    def with_pins(self, pins: Mapping[str, int]) -> "Binding":
        """Return the binding with each assumed dimension that works at one size only set to that size."""
        pinned = {name: size for name, size in pins.items() if name in self.assumed}
        assumed = [name for name in self.assumed if name not in pinned]
        return replace(self.assuming(pinned), assumed=assumed, implied=[*self.implied, *pinned])

    def assuming(self, sizes: Mapping[str, int]) -> "Binding":
        """Return the binding with other sizes for some of its assumed dimensions."""
        sized = self.resized({**self.independent_dims, **sizes})
        return replace(self, dims=sized.dims, shapes=sized.shapes)

    def assumed_or_resting_on_assumed(self) -> list[str]:
        """Return the assumed dimensions, and those that follow from one without their name saying so."""
        resting = [
            name
            for name, terms in self.formulas.items()
            if not re.search(r"[+*]", name)
            and any(factor in self.assumed for term in terms for factor in term)
        ]
        return self.assumed + resting


def bind_inputs(
    inputs: Sequence[Port],
    dims: Mapping[str, int],
    shapes: Mapping[str, Sequence[int]],
    values: Mapping[str, Json] | None = None,
    item_dims: Sequence[str] = (),
) -> Binding:
    """Return the size of every dimension: given, implied by others, or else taken as 1.

    A `shape` or a list of values also binds the names in that input, for every input; a `dim` wins over it.
    `item_dims` are the names of dimensions inside sequence inputs.
    """
    for name, sizes in (*((name, [size]) for name, size in dims.items()), *shapes.items()):
        if not all(isinstance(size, int) and 0 <= size <= LARGEST_DIM for size in sizes):
            raise ValueError(f"The size of {name!r} must be a whole number from 0 to {LARGEST_DIM:,}.")
    binding = Binding()
    given = {clean_text(name): size for name, size in dims.items()}
    axes = {port.name: _axes(port, shapes.get(port.name)) for port in inputs}
    for name, shape in shapes.items():
        if problem := _apply_shape(axes, clean_text(name), shape, given):
            binding.unused[clean_text(name)] = problem
    ports = {port.name: port for port in inputs}
    for name, value in ((clean_text(name), value) for name, value in (values or {}).items()):
        if problem := _apply_value(ports, axes, name, value, given):
            binding.unused[name] = problem
        else:
            binding.values[name] = _plain(value)

    names = dict.fromkeys(axis for each in axes.values() for axis in each or () if isinstance(axis, str))
    names |= dict.fromkeys(item_dims)
    formulas = {
        name: terms for name in names if name not in given and (terms := _sum_of_products(name, names))
    }
    # Only the inputs bear on these sizes, so any output of a cache will do.
    if decoder := find_decoder(inputs, _CACHE_OUTPUT):
        _relate_mask_to_cache(decoder, names, given, formulas, binding.implied)
    for name in names:
        if name not in formulas:
            binding.dims[name] = given.get(name, 1)
            binding.assumed += [] if name in given else [name]
    for name, terms in formulas.items():
        binding.dims[name] = _evaluate(terms, binding.dims)
    for name in given.keys() - binding.dims.keys():
        binding.unused[name] = f"no input has a dimension named {name!r}"
    binding.axes, binding.formulas = axes, formulas
    binding.implied += formulas
    binding.shapes = {name: _sized(each, binding.dims) for name, each in axes.items()}
    return binding


def _relate_mask_to_cache(
    decoder: Decoder,
    names: Collection[str],
    given: dict[str, int],
    formulas: dict[str, Formula],
    implied: list[str],
) -> None:
    """A decoder's mask covers the past tokens and the new ones, so two of the lengths give the third."""
    total, new = decoder.mask_length, decoder.new_tokens
    past = decoder.past[0].length if decoder.past else None
    if not isinstance(total, str) or not isinstance(past, str) or new is None or len({total, past, new}) < 3:
        return
    if total not in names or past not in names or (isinstance(new, str) and new not in names):
        return
    factors = {factor for terms in formulas.values() for term in terms for factor in term}
    if past in formulas or new in formulas or total in factors:
        return
    new_size = new if isinstance(new, int) else given.get(new)
    if total not in given:
        formulas[total] = [[past], [str(new)]]
    elif past not in given and new_size is not None and given[total] >= new_size:
        given[past] = given[total] - new_size
        implied.append(past)
    elif past in given and new_size is None and given[total] > given[past]:
        given[str(new)] = given[total] - given[past]
        implied.append(str(new))


def _sized(axes: list[Axis] | None, dims: dict[str, int]) -> Dims | None:
    return None if axes is None else tuple(dims.get(axis) if isinstance(axis, str) else axis for axis in axes)


def _axes(port: Port, given: Sequence[int] | None) -> list[Axis] | None:
    if port.shape is not None:
        return axis_names(port)
    return None if given is None else axis_names(Port(port.name, port.dtype, [None] * len(given)))


def _apply_shape(
    axes: dict[str, list[Axis] | None], name: str, shape: Sequence[int], given: dict[str, int]
) -> str | None:
    declared = axes.get(name)
    if declared is None:
        return f"the model has no input named {name!r}"
    fits = len(shape) == len(declared) and all(
        isinstance(axis, str) or axis == size for axis, size in zip(declared, shape, strict=False)
    )
    if not fits:
        return f"the shape {format_shape(shape)} does not fit the input {name!r}, {format_shape(declared)}"
    for position, (axis, size) in enumerate(zip(list(declared), shape, strict=True)):
        if isinstance(axis, str) and given.setdefault(axis, size) != size:
            # Exporters reuse a name for sizes that differ, and runtimes let them.
            declared[position] = f"{name}[{position}]"
            given[f"{name}[{position}]"] = size
    return None


def _apply_value(
    ports: Mapping[str, Port],
    axes: dict[str, list[Axis] | None],
    name: str,
    value: Json,
    given: dict[str, int],
) -> str | None:
    """Return why the input cannot take the value. A list that fits sets the last axis that is still free."""
    if name not in ports:
        return f"the model has no input named {name!r}"
    array = as_array(value, ports[name].dtype)
    if array is None:
        return f"the input {name!r}, of type {ports[name].dtype}, cannot take the value {ascii(value)[:80]}"
    is_list = isinstance(value, list | tuple)
    declared = axes[name]
    if declared is None:
        axes[name] = [array.size] if is_list else []
    if declared is None or not is_list:
        return None
    free = [axis for axis in declared if isinstance(axis, str) and axis not in given]
    fixed = math.prod(given.get(axis, 1) if isinstance(axis, str) else axis for axis in declared)
    if free and fixed and array.size % fixed == 0:
        given[free[-1]] = array.size // fixed
    elif array.size != fixed:
        return f"{array.size} values do not fit the input {name!r}, {format_shape(declared)}"
    return None


def _plain(value: Json) -> Json:
    """Return a value as a report may hold it."""
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bool | float) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return clean_text(str(value))


def _sum_of_products(formula: str, names: Collection[str]) -> Formula | None:
    """The terms of a name such as "past_length + 1" or "2*batch", if it is built from other dimensions."""
    if len(formula) > 200 or not re.search(r"[+*]", formula):
        return None
    terms = [[factor.strip() for factor in term.split("*")] for term in formula.split("+")]
    factors = {factor for term in terms for factor in term}
    return terms if all(factor in names or re.fullmatch("[0-9]{1,9}", factor) for factor in factors) else None


def _evaluate(terms: Formula, dims: dict[str, int]) -> int:
    total = 0
    for term in terms:
        product = 1
        for factor in term:
            product *= dims[factor] if factor in dims else int(factor)
        total += product
    return min(total, LARGEST_DIM)
