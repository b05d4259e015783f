"""Changes to a model's inputs and outputs, and which of them would break a caller."""

import json
from collections.abc import Iterator, Mapping
from typing import Literal

from onnxray.compare.figures import size_mismatch
from onnxray.compare.matching.ports import pair_ports
from onnxray.compare.records import BreakingChange, InterfaceChange
from onnxray.report import Report
from onnxray.report.base import Json, Shape
from onnxray.report.graph import Port
from onnxray.report.vocabularies import Column, Vocabulary, input_categories, output_labels
from onnxray.text.units import first_few, format_shape


def reported_pins(report: Report) -> dict[str, int]:
    """Returns the size of each dimension that a `pinned_dimension` finding names.

    The summary also lists those that nobody expects to vary, such as an image's channels.
    """
    findings = [finding for finding in report.findings if finding.code == "pinned_dimension"]
    named = {place.name for finding in findings for place in finding.places}
    return {name: size for name, size in report.summary.pinned_dims.items() if name in named}


def working_shape(port: Port, pins: Mapping[str, int]) -> Shape:
    """Returns an input's declared shape, with each pinned dimension replaced by its one size."""
    if port.shape is None:
        return None
    shape = list(port.shape)
    for axis, declared in enumerate(port.shape):
        # An axis without a name of its own is called INPUT[AXIS].
        for name in (declared, f"{port.name}[{axis}]"):
            if isinstance(name, str) and name in pins:
                shape[axis] = pins[name]
    return shape


def knows_its_pins(report: Report) -> bool:
    """Whether a dimension that the report does not list as pinned can be taken as free."""
    # In a model that works at no size, no dimension shows as pinned.
    is_broken = any(finding.code == "shape_error" for finding in report.findings)
    return not predates_pins(report) and (bool(report.summary.pinned_dims) or not is_broken)


def predates_pins(report: Report) -> bool:
    """Whether the report is from the release that did not look for pinned dimensions."""
    return report.analyser_version == "0.1.0"


# Changes to the class labels of outputs and to the categories of inputs.


_LISTED_WORDS = 5


def label_changes(base: Report, head: Report) -> Iterator[BreakingChange]:
    """Yields each change of labels once, for the first output that shows it."""
    before, after = output_labels(base), output_labels(head)
    if not before or not after:
        return
    pairs = pair_ports(base.summary.outputs, head.summary.outputs)
    reported = set()
    for name, old in before.items():
        new = after.get(pairs.get(name, ""))
        if new is None:
            continue
        difference = _difference(old.vocabulary, new.vocabulary)
        if not difference and old.by_position and new.by_position and old.vocabulary != new.vocabulary:
            difference = "they come in another order"
        if difference and difference not in reported:
            reported.add(difference)
            message = f'The class labels of output "{name}" changed: {difference}.'
            yield BreakingChange(
                "labels_changed", name, message, _word_changes(old.vocabulary, new.vocabulary)
            )


def category_changes(base: Report, head: Report) -> Iterator[BreakingChange | InterfaceChange]:
    """Yields the columns whose categories changed. One breaks if the model now fails on a value that it took."""
    before = input_categories(base)
    if not before:
        return
    after = input_categories(head)
    pairs = pair_ports(base.summary.inputs, head.summary.inputs)
    for column, old in before.items():
        new = after.get(Column(pairs.get(column.input, ""), column.position))
        if new is None:
            continue
        name, place = column.input, _place(base, column)
        difference = _difference(old.vocabulary, new.vocabulary)
        if new.strict and _lost_some(old.vocabulary, new.vocabulary):
            message = f"The categories of {place} changed: {difference}. A run fails on one that is gone."
            details = {"column": column.position} | _word_changes(old.vocabulary, new.vocabulary)
            yield BreakingChange("input_narrowed", name, message, details)
        elif new.strict and not old.strict:
            message = f"A run now fails on an unknown category in {place}, which the base accepted."
            yield BreakingChange("input_narrowed", name, message, {"column": column.position})
        elif difference:
            message = f"The categories of {place} changed: {difference}."
            yield InterfaceChange("categories_changed", name, message)


def _place(report: Report, column: Column) -> str:
    shape = next((port.shape for port in report.summary.inputs if port.name == column.input), None)
    has_columns = column.position != 0 or (shape is not None and len(shape) > 1 and shape[-1] != 1)
    return f'column {column.position} of input "{column.input}"' if has_columns else f'input "{column.input}"'


def _only_in(first: Vocabulary, second: Vocabulary) -> list[str]:
    others = set(map(_spelled, second.words or ()))
    return [word for word in map(_spelled, first.words or ()) if word not in others]


def _spelled(word: Json) -> str:
    return json.dumps(word, ensure_ascii=False)


def _lost_some(old: Vocabulary, new: Vocabulary) -> bool:
    if old.words is None or new.words is None:
        return new.size < old.size
    return bool(_only_in(old, new))


def _word_changes(old: Vocabulary, new: Vocabulary) -> dict[str, Json]:
    if old.words is None or new.words is None:
        return {"base": old.size, "head": new.size}
    return {"removed": _only_in(old, new), "added": _only_in(new, old)}


def _difference(old: Vocabulary, new: Vocabulary) -> str | None:
    """Says which words are gone and which are new. Of a list too long for a report, only the size is known."""
    if old.words is None or new.words is None:
        if old.size != new.size:
            return f"{old.size:,} became {new.size:,}"
        return f"some of the {old.size:,} differ" if old.hash and new.hash and old.hash != new.hash else None
    groups = _word_changes(old, new)
    return "; ".join(f"{_sample_of(words)} {what}" for what, words in groups.items() if words) or None


def _sample_of(words: list[str]) -> str:
    return first_few([word[:80] for word in words], _LISTED_WORDS)


PortChange = BreakingChange | InterfaceChange


def interface_changes(base: Report, head: Report) -> tuple[list[BreakingChange], list[InterfaceChange]]:
    """Returns the changes that would break a caller, and then those that a caller survives."""
    changes = [*_input_changes(base, head), *_output_changes(base, head)]
    changes += [*category_changes(base, head), *label_changes(base, head)]
    return (
        [change for change in changes if isinstance(change, BreakingChange)],
        [change for change in changes if isinstance(change, InterfaceChange)],
    )


def _input_changes(base: Report, head: Report) -> Iterator[PortChange]:
    base_ports, head_ports = base.summary.inputs, head.summary.inputs
    pairs = pair_ports(base_ports, head_ports)
    head_by_name = {port.name: port for port in head_ports}
    for old in base_ports:
        name = old.name
        if name not in pairs:
            yield BreakingChange("input_removed", name, f'Input "{name}" was removed.')
            continue
        new = head_by_name[pairs[name]]
        if new.name != name:
            message = f'Input "{name}" is now called "{new.name}".'
            yield BreakingChange("input_renamed", name, message, {"head": new.name})
        if new.dtype != old.dtype:
            message = _went("Input", name, old.dtype, new.dtype)
            yield BreakingChange("input_retyped", name, message, {"base": old.dtype, "head": new.dtype})
        if change := _input_shape_change(base, old, head, new):
            yield change
    kept = set(pairs.values())
    for new in head_ports:
        if new.name not in kept:
            yield BreakingChange("input_added", new.name, f'Input "{new.name}" was added.')
    before = [pairs[port.name] for port in base_ports if port.name in pairs]
    after = [port.name for port in head_ports if port.name in kept]
    if moved := [name for name, other in zip(before, after, strict=False) if name != other]:
        yield InterfaceChange("input_reordered", moved[0], f'Input "{moved[0]}" has another place.')


def _input_shape_change(base: Report, old: Port, head: Report, new: Port) -> PortChange | None:
    name = old.name
    reshaped = _went("Input", name, format_shape(old.shape), format_shape(new.shape))
    if not _accepts(new.shape, old.shape):
        if not _accepts(new.shape, working_shape(old, base.summary.pinned_dims)):
            return BreakingChange("input_narrowed", name, reshaped, {"base": old.shape, "head": new.shape})
        if not _more_tightly_pinned(head, new, base, old):
            message = f"{reshaped} It did not work at other sizes before."
            return InterfaceChange("input_redeclared", name, message)
    if pinned := _more_tightly_pinned(head, new, base, old):
        message = f'Input "{name}" is declared as {format_shape(new.shape)} but now works only at {pinned}.'
        details = {"head": new.shape, "works_at": working_shape(new, reported_pins(head))}
        return BreakingChange("input_narrowed", name, message, details)
    if not _accepts(old.shape, new.shape):
        return InterfaceChange("input_widened", name, reshaped)
    if pinned := _more_tightly_pinned(base, old, head, new):
        return InterfaceChange("input_widened", name, f'Input "{name}" is no longer held to {pinned}.')
    if old.shape != new.shape:
        return InterfaceChange("dim_renamed", name, reshaped)
    return None


def _more_tightly_pinned(report: Report, port: Port, other: Report, other_port: Port) -> str | None:
    """Returns the shape that `port` works at, as text, if the other model is known to take more."""
    shape = working_shape(port, reported_pins(report))
    other_shape = working_shape(other_port, other.summary.pinned_dims)
    if shape == port.shape or not knows_its_pins(other) or _accepts(shape, other_shape):
        return None
    return format_shape(shape)


def _output_changes(base: Report, head: Report) -> Iterator[PortChange]:
    base_ports, head_ports = base.summary.outputs, head.summary.outputs
    pairs = pair_ports(base_ports, head_ports)
    head_places = {port.name: place for place, port in enumerate(head_ports)}
    base_places = {port.name: place for place, port in enumerate(base_ports)}
    # Declarations often leave every axis open, so the inferred shapes count too where they compare.
    comparable = size_mismatch(base, head) is None
    base_inferred = _inferred_shapes(base)
    head_inferred = _inferred_shapes(head) if comparable else {}
    removed = 0
    for name, place in base_places.items():
        if name not in pairs:
            removed += 1
            yield BreakingChange("output_removed", name, f'Output "{name}" was removed.')
            continue
        new_place = head_places[pairs[name]]
        old, new = base_ports[place], head_ports[new_place]
        if new.name != name:
            message = f'Output "{name}" is now called "{new.name}".'
            yield BreakingChange("output_renamed", name, message, {"head": new.name})
        # Closing the gap of a removed output is part of that removal.
        if new_place not in (place, place - removed):
            message = f'Output "{name}" moved from place {place} to {new_place}.'
            yield BreakingChange("output_reordered", name, message, {"base": place, "head": new_place})
        if new.dtype != old.dtype:
            message = _went("Output", name, old.dtype, new.dtype)
            yield BreakingChange("output_retyped", name, message, {"base": old.dtype, "head": new.dtype})
        yield from _output_shape_change(old, new, base_inferred.get(name), head_inferred.get(new.name))
    kept = set(pairs.values())
    for name in head_places:
        if name not in kept:
            yield InterfaceChange("output_added", name, f'Output "{name}" was added.')


def _inferred_shapes(report: Report) -> dict[str, Shape]:
    return {value.name: value.shape for value in report.graphs[0].outputs}


def _output_shape_change(
    old: Port, new: Port, old_inferred: Shape, new_inferred: Shape
) -> Iterator[PortChange]:
    # A caller never got the declared shape if the graph gives another, so correcting that breaks nobody.
    was_stale = _contradict(old.shape, old_inferred) and not _contradict(old_inferred, new.shape)
    declared = [] if was_stale else [(old.shape, new.shape)]
    for before, after in (*declared, (old_inferred, new_inferred)):
        if _contradict(before, after):
            message = _went("Output", old.name, format_shape(before), format_shape(after))
            yield BreakingChange("output_reshaped", old.name, message, {"base": before, "head": after})
            return
    if old.shape != new.shape:
        message = _went("Output", old.name, format_shape(old.shape), format_shape(new.shape))
        only_names = _fixed_sizes(old.shape) == _fixed_sizes(new.shape)
        yield InterfaceChange("dim_renamed" if only_names else "output_redeclared", old.name, message)


def _went(side: Literal["Input", "Output"], name: str, before: str | None, after: str | None) -> str:
    return f'{side} "{name}" went from {before or "no type"} to {after or "no type"}.'


def _fixed_sizes(shape: Shape) -> list[int | None] | None:
    return None if shape is None else [size if isinstance(size, int) else None for size in shape]


def _accepts(wide: Shape, narrow: Shape) -> bool:
    """Whether every tensor that fits `narrow` fits `wide`."""
    if wide is None or narrow is None:
        return wide is None
    return len(wide) == len(narrow) and all(
        not isinstance(size, int) or size == other for size, other in zip(wide, narrow, strict=True)
    )


def _contradict(first: Shape, second: Shape) -> bool:
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)
    )
