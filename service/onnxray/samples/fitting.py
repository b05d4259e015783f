"""Match samples to a model's inputs and outputs, and convert what converts without surprise."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxray.report.graph import Port
from onnxray.samples.batching import Layout, input_layout, other_reading, output_layout, shape_fits
from onnxray.samples.recording import PairedRecording
from onnxray.samples.records import (
    MAX_CASES,
    Array,
    ArraySummary,
    Case,
    CaseSummary,
    Item,
    SamplesError,
    SampleSummary,
    Side,
    natural_order,
    too_many,
)
from onnxray.text.suggestions import suggestion
from onnxray.text.units import first_few, format_shape

_PLAIN_FLOATS = ("float16", "float32", "float64")
_LISTED_NAMES = 8
_LABELS = "labels"
_UNNAMED = re.compile(r"(arr_[0-9]+)?")  # As np.save and np.savez leave an array.
_NAME_THEM = "Name each array after its input or output, as in np.savez(file, INPUT_NAME=array)."


@dataclass(frozen=True)
class FittedCase:
    name: str
    inputs: dict[str, Item | None]  # In the model's own types. None is an optional input that is absent.
    expected: dict[str, Item | None]
    labels: Array | None = None  # A class for each row.
    recording: PairedRecording | None = None


class _Source(NamedTuple):
    position: int  # Among its case's arrays.
    layout: Layout


@dataclass
class _Plan:
    """Which arrays of a saved case serve which inputs and outputs, for `count` inferences."""

    name: str
    inputs: dict[str, _Source] = field(default_factory=dict)
    expected: dict[str, _Source] = field(default_factory=dict)
    labels: _Source | None = None
    count: int = 1
    notes: list[str] = field(default_factory=list)


def check_fit(summary: SampleSummary, inputs: list[Port], outputs: list[Port]) -> list[str]:
    """Returns a note for each input that will be converted. Raises SamplesError if a case does not fit.

    The shape of an expected output is not checked here: a difference in it is a result of the run.
    """
    plans = [plan for case in summary.cases for plan in _plans(case, inputs, outputs)]
    if sum(plan.count for plan in plans) > MAX_CASES:
        raise too_many(MAX_CASES, "cases, since the model takes the items of a stack one at a time")
    return list(dict.fromkeys(note for plan in plans for note in plan.notes))


def fit_case(case: Case, inputs: list[Port], outputs: list[Port]) -> Iterator[FittedCase]:
    """Yields the arrays of each inference that a saved case holds. It must have passed `check_fit`."""
    for plan in _plans(case.summary, inputs, outputs):
        for index in range(plan.count):
            fitted = _fitted(case.items, plan, index, inputs, outputs)
            # The sketches are of the whole batch, so they say nothing about one item of it.
            yield replace(fitted, recording=_paired_recording(case, plan)) if plan.count == 1 else fitted


def _paired_recording(case: Case, plan: _Plan) -> PairedRecording | None:
    if case.recording is None:
        return None
    steps = dict(enumerate(case.recording.outputs))
    positions = {name: case.summary.arrays[each.position].position for name, each in plan.expected.items()}
    paired = {name: steps[position] for name, position in positions.items() if position in steps}
    return PairedRecording(case.recording.steps, paired)


def first_input_shapes(summary: SampleSummary, inputs: list[Port]) -> dict[str, list[int]]:
    """Returns the shape that the first inference gives each input. What does not fit keeps its saved shape."""
    case = summary.cases[0]
    numbered = _numbered_cases(case, inputs, [])
    assigned = _assign(case, numbered[:1] or range(len(case.arrays)), inputs, [], strict=False)["input"]
    shapes = {}
    for port in inputs:
        if port.name in assigned and (shape := case.arrays[assigned[port.name]].shape) is not None:
            shapes[port.name] = (input_layout(shape, port) or Layout.EXACT).shape_of_one(shape)
    return shapes


def _fitted(
    items: list[Item], plan: _Plan, index: int, inputs: list[Port], outputs: list[Port]
) -> FittedCase:
    def take(source: _Source) -> Item:
        return source.layout.take(items[source.position], index)

    name = f"{plan.name}[{index}]" if plan.count > 1 else plan.name
    fitted = FittedCase(name, {}, {}, np.atleast_1d(take(plan.labels)) if plan.labels else None)
    for port in inputs:
        item = _unwrapped(take(plan.inputs[port.name]), port) if port.name in plan.inputs else None
        if isinstance(item, np.ndarray) and not item.dtype.hasobject and port.dtype:
            wanted = _without_optional(port.dtype)
            item = item.astype(getattr(ml_dtypes, wanted, wanted), copy=False)
        fitted.inputs[port.name] = item
    for port in outputs:
        if port.name in plan.expected:
            fitted.expected[port.name] = _unwrapped(take(plan.expected[port.name]), port)
    return fitted


def _plans(case: CaseSummary, inputs: list[Port], outputs: list[Port]) -> list[_Plan]:
    if numbered := _numbered_cases(case, inputs, outputs):
        names = ["/".join(filter(None, (case.name, case.arrays[each].name))) for each in numbered]
        return [
            _plan(case, name, [each], inputs, outputs) for name, each in zip(names, numbered, strict=True)
        ]
    return [_plan(case, case.name, range(len(case.arrays)), inputs, outputs)]


def _numbered_cases(case: CaseSummary, inputs: list[Port], outputs: list[Port]) -> list[int]:
    """Returns the arrays' positions if each is a case of its own, as image0.npy and image1.npy are."""
    arrays, ports = case.arrays, {port.name for port in inputs + outputs}
    stems = {re.sub("[0-9]+", "0", array.name) for array in arrays}
    if len(inputs) != 1 or len(arrays) < 2 or len(stems) > 1:
        return []
    if any(array.side or array.name in ports or not _fits(case, array, inputs[0]) for array in arrays):
        return []
    is_as_many_as_ports = len(arrays) <= 1 + len(outputs)
    if is_as_many_as_ports and any(_may_be_output(array, port) for array in arrays[1:] for port in outputs):
        return []
    return sorted(range(len(arrays)), key=lambda position: natural_order(arrays[position].name))


def _plan(
    case: CaseSummary, name: str, positions: Sequence[int], inputs: list[Port], outputs: list[Port]
) -> _Plan:
    plan, assigned = _Plan(name), _assign(case, positions, inputs, outputs)
    for port in inputs:
        if port.name in assigned["input"]:
            _add_input(plan, case, assigned["input"][port.name], port)
        elif not _is_optional(port):
            raise SamplesError(
                f'{_where(case)} nothing for the input "{port.name}", which takes {_described(port)}.'
            )
    layouts = {source.layout for source in plan.inputs.values()}
    layout = max(layouts, key=list(Layout).index, default=Layout.EXACT)
    for port in outputs:
        if (position := assigned["output"].get(port.name)) is not None:
            shape = case.arrays[position].shape
            plan.expected[port.name] = _Source(position, output_layout(shape, port, layout))
    for position in set(positions).difference(assigned["input"].values(), assigned["output"].values()):
        if not case.arrays[position].recorded:
            plan.labels = _Source(position, layout if layout.is_stack else Layout.EXACT)
    if layout.is_stack:
        plan.count = _stack_size(plan, case, inputs)
    return plan


def _add_input(plan: _Plan, case: CaseSummary, position: int, port: Port) -> None:
    array = case.arrays[position]
    if note := _check_input(case, array, port):
        plan.notes.append(note)
    layout = input_layout(array.shape, port) or Layout.EXACT
    plan.inputs[port.name] = _Source(position, layout)
    if layout is Layout.ITEM:
        plan.notes.append(f'The samples of "{port.name}" are given a batch axis of 1.')
    elif layout.is_stack:
        plan.notes.append(f'The samples of "{port.name}" are split along their first axis, into a case each.')


def _stack_size(plan: _Plan, case: CaseSummary, inputs: list[Port]) -> int:
    """Returns how many cases are stacked. An input that is no stack, such as a rate, serves them all."""
    first = next(name for name, source in plan.inputs.items() if source.layout.is_stack)
    count = (case.arrays[plan.inputs[first].position].shape or [0])[0]
    stack = f'{_where(case)} a stack of {count:,} for the input "{first}", which takes one at a time,'
    stacked = {name: source for name, source in plan.inputs.items() if source.layout.is_stack} | plan.expected
    for name, source in (stacked | ({_LABELS: plan.labels} if plan.labels else {})).items():
        array = case.arrays[source.position]
        if not array.shape or array.shape[0] != count:
            raise SamplesError(f'{stack} but {_described(array)} for "{name}". Stack as many of each.')
    for port in inputs:
        shared = plan.inputs.get(port.name)
        if not (shared and shared.layout is Layout.EXACT and port.shape) or isinstance(port.shape[0], int):
            continue
        if count > 1 and (case.arrays[shared.position].shape or [0])[0] == count:
            raise SamplesError(
                f'{stack} and "{port.name}" may hold a row for each or be meant whole for all. '
                "Save one case to a file."
            )
    return count


def _assign(
    case: CaseSummary, positions: Sequence[int], inputs: list[Port], outputs: list[Port], strict: bool = True
) -> dict[Side, dict[str, int]]:
    """Returns the position in `case.arrays` of each input, and of each expected output.

    Only the labels, and recorded arrays that the export dropped, are left out. Unless `strict`, so is
    an array that has no place.
    """
    names = {"input": [port.name for port in inputs], "output": [port.name for port in outputs]}
    found: dict[Side, dict[str, int]] = {
        "input": _pair_recorded(case, "input", inputs, lambda array, port: _fits(case, array, port)),
        "output": _pair_recorded(case, "output", outputs, _may_be_output),
    }
    unnamed = []
    for position in positions:
        array = case.arrays[position]
        if array.recorded:
            continue
        side: Side = array.side or ("input" if array.name in names["input"] else "output")
        name = array.name
        if name not in names[side]:
            if array.position is not None and array.position < len(names[side]):
                name = names[side][array.position]
            elif array.side is None and (_UNNAMED.fullmatch(name) or len(positions) == 1 < len(case.arrays)):
                unnamed.append(position)
                continue
            elif not strict or (array.side is None and name == _LABELS):
                continue
            else:
                raise _without_place(case, array, names["input"], names["output"])
        if found[side].setdefault(name, position) != position and strict:
            raise SamplesError(f'{_where(case)} the {side} "{name}" twice.')
    unplaced = _place_unnamed(case, unnamed, inputs, outputs, found)
    if unplaced and strict:
        raise SamplesError(f"{_where(case)} {unplaced} {_NAME_THEM}")
    return found


def _pair_recorded(
    case: CaseSummary, side: Side, ports: list[Port], fits: Callable[[ArraySummary, Port], bool]
) -> dict[str, int]:
    """Returns the position of each port's recorded array: the one of its name, or else the next in order.

    An export may have dropped an input that is unused, or all outputs but one. While either side has some
    to spare, what does not fit is passed over.
    """
    left = [index for index, array in enumerate(case.arrays) if array.recorded and array.side == side]
    left.sort(key=lambda index: case.arrays[index].position or 0)
    by_name = {case.arrays[index].name: index for index in left}
    paired = {port.name: by_name[port.name] for port in ports if port.name in by_name}
    left = [index for index in left if index not in paired.values()]
    open_ports = [port for port in ports if port.name not in paired]
    while left and open_ports:
        spare = len(left) - len(open_ports)
        pairs = [(skipped, 0) if spare > 0 else (0, skipped) for skipped in range(abs(spare) + 1)]
        array, port = next(
            (each for each in pairs if fits(case.arrays[left[each[0]]], open_ports[each[1]])), (0, 0)
        )
        paired[open_ports[port].name] = left[array]
        left, open_ports = left[array + 1 :], open_ports[port + 1 :]
    return paired


def _place_unnamed(
    case: CaseSummary,
    unnamed: list[int],
    inputs: list[Port],
    outputs: list[Port],
    found: dict[Side, dict[str, int]],
) -> str | None:
    """Adds to `found` each array with no name that has one possible place, or says why one has not.

    Their order decides nothing: a mask and token types that were swapped would run, and give wrong answers.
    """
    open_inputs = [port for port in inputs if port.name not in found["input"]]
    required = [port for port in open_inputs if not _is_optional(port)] or open_inputs
    if len(unnamed) == len(required) == 1:
        found["input"][required[0].name] = unnamed[0]
        return None
    may_hold_outputs = len(unnamed) > len(required)
    open_outputs = [port for port in outputs if may_hold_outputs and port.name not in found["output"]]
    while unnamed:
        places: dict[int, list[tuple[Side, str]]] = {}
        for position in unnamed[: len(inputs) + len(outputs) + 1]:
            array = case.arrays[position]
            places[position] = [("input", port.name) for port in open_inputs if _fits(case, array, port)]
            places[position] += [
                ("output", port.name) for port in open_outputs if _may_be_output(array, port)
            ]
        position = min(places, key=lambda each: len(places[each]) != 1)
        if len(places[position]) != 1:
            listed = _listed([f'the {side} "{name}"' for side, name in places[position]])
            why = f"could be any of {listed}" if places[position] else "fits no input or output that is left"
            return f"an array with no name, {_described(case.arrays[position])}, which {why}."
        [(side, name)] = places[position]
        found[side][name] = position
        unnamed = [each for each in unnamed if each != position]
        open_inputs = [port for port in open_inputs if port.name not in found["input"]]
        open_outputs = [port for port in open_outputs if port.name not in found["output"]]
    return None


def _fits(case: CaseSummary, array: ArraySummary, port: Port) -> bool:
    try:
        _check_input(case, array, port)
    except SamplesError:
        return False
    return True


def _may_be_output(array: ArraySummary, port: Port) -> bool:
    if array.shape is None or port.shape is None:
        return True
    return any(shape_fits(layout.shape_of_one(array.shape), port.shape) for layout in Layout)


def _check_input(case: CaseSummary, array: ArraySummary, port: Port) -> str | None:
    """Returns a note if the array's type will be converted. Raises SamplesError if it does not fit."""
    if port.dtype is None:
        return None
    given, wanted = array.dtype, _without_optional(port.dtype)
    unfit = f'{_where(case)} {_described(array)} for the input "{port.name}", which takes {_described(port)}.'
    if array.shape is None:
        allowed = [f"seq({wanted})", "seq(?)", "seq(seq(?))"] if _is_optional(port) else []
        allowed += [wanted, "seq(?)"] if wanted.startswith("seq(") else []
        if given not in allowed:
            raise SamplesError(unfit)
        return None
    layout = input_layout(array.shape, port)
    if layout is None:
        raise SamplesError(unfit)
    if doubt := other_reading(array.shape, port, layout):
        raise SamplesError(f"{unfit} {doubt}")
    if given == wanted:
        return None
    widens = given in _PLAIN_FLOATS and wanted in ("float64", "bfloat16")
    if not widens and wanted not in array.fits:
        same_kind = ("int" in given and "int" in wanted) or (
            given in _PLAIN_FLOATS and wanted in _PLAIN_FLOATS
        )
        raise SamplesError(f"{unfit} Its values are beyond the range of {wanted}." if same_kind else unfit)
    return f'The samples of "{port.name}" are converted from {given} to {wanted}.'


def _unwrapped(item: Item, port: Port) -> Item | None:
    """An OptionalProto is read as a list of one item or none."""
    if not _is_optional(port) or not isinstance(item, list):
        return item
    holds_sequence = (port.dtype or "").startswith("optional(seq(")
    if holds_sequence and item and not isinstance(item[0], list):
        return item
    return item[0] if item else None


def _is_optional(port: Port) -> bool:
    return (port.dtype or "").startswith("optional(")


def _without_optional(dtype: str) -> str:
    return dtype.removeprefix("optional(")[:-1] if dtype.startswith("optional(") else dtype


def _without_place(
    case: CaseSummary, array: ArraySummary, inputs: list[str], outputs: list[str]
) -> SamplesError:
    if array.side:
        names = _listed(inputs if array.side == "input" else outputs)
        return SamplesError(
            f"{_where(case)} {array.side}_{array.position}.pb, but the model's {array.side}s are only {names}."
        )
    key = array.name
    hint = suggestion(key, inputs + outputs) or f" {_NAME_THEM}"
    return SamplesError(
        f'{_where(case)} "{key}", which is neither an input ({_listed(inputs)}) '
        f"nor an output ({_listed(outputs)}) of the model.{hint}"
    )


def _where(case: CaseSummary) -> str:
    return f"The case {case.name} has" if case.name else "The samples have"


def _described(array: ArraySummary | Port) -> str:
    return f"{array.dtype}" if array.shape is None else f"{array.dtype} {format_shape(array.shape)}"


def _listed(names: list[str]) -> str:
    return first_few(names, _LISTED_NAMES) or "none"
