"""What the rules on a whole release read of it, and whether its parts fit together.

A part's output must fit the inputs of the same name in other parts. Nothing says which parts an application uses
together, so a port needs to fit only one of its counterparts. If some of those have its own precision in their
names, it must fit one of these, in its type too.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from onnxray.report.findings import Finding, Place
from onnxray.report.graph import Port
from onnxray.report.structure import Summary
from onnxray.text.units import format_shape, plural

_PRESENT = re.compile(r"^present(_key_values)?\.")
_PAST = "past_key_values."
# In a diffusion pipeline this names both the finished image and the denoiser's latent, which never meet.
_AMBIGUOUS_NAMES = ("sample",)
_PRECISION = re.compile(r"b?f(p|loat)?(4|8|16)|u?int(4|8|16)|q\d+(f\d+)?|bnb4|half|quant(ized)?|w\d+a\d+")
_MISFIT_ADVICE = "Export these parts from one checkpoint, with the same settings."
_LISTED = 2

_Precision = frozenset[str]  # The words in a part's name that say one, such as "fp16". Empty for float32.


class _PartPort(NamedTuple):
    part: str
    port: Port
    precision: _Precision

    @property
    def facts(self) -> tuple[object, ...]:
        return self.part, self.port.name, self.port.dtype, self.port.shape

    def __str__(self) -> str:
        return f'"{self.port.name}" of {self.part} ({self.port.dtype} {format_shape(self.port.shape)})'


@dataclass(frozen=True)
class Fit:
    links: int  # How many names connect two parts.
    misfits: list[str]  # A sentence for each.
    keys: list[str]  # The same as JSON.


def check_fit(parts: Mapping[str, Summary]) -> Fit:
    outputs: dict[str, list[_PartPort]] = defaultdict(list)
    inputs: dict[str, list[_PartPort]] = defaultdict(list)
    for part, summary in parts.items():
        precision = frozenset(filter(_PRECISION.fullmatch, re.split(r"[._-]", part.lower())))
        taken = {port.name for port in summary.inputs}
        for port in summary.inputs:
            inputs[port.name].append(_PartPort(part, port, precision))
        for port in summary.outputs:
            names = {port.name, _PRESENT.sub(_PAST, port.name)}
            # A part that takes its own cache back feeds itself, and the others that take it are its variants.
            if names.isdisjoint(taken):
                for name in names:
                    outputs[name].append(_PartPort(part, port, precision))
    linked = [name for name in inputs if name in outputs and name not in _AMBIGUOUS_NAMES]
    pairs = [pair for name in linked for pair in _misfits(outputs[name], inputs[name])]
    sentences = [f"The output {output} does not fit the input {consumer}." for output, consumer in pairs]
    keys = {json.dumps([output.facts, consumer.facts]) for output, consumer in pairs}
    return Fit(len(linked), list(dict.fromkeys(sentences)), sorted(keys))


def _misfits(outputs: list[_PartPort], inputs: list[_PartPort]) -> Iterator[tuple[_PartPort, _PartPort]]:
    """Yields an output and an input for each port that fits no counterpart, in shape and then in type."""
    outputs_of, inputs_of = _by_precision(outputs), _by_precision(inputs)
    for consumer in inputs:
        producers = outputs_of[consumer.precision] or outputs
        if not any(_shapes_fit(producer.port, consumer.port) for producer in producers):
            yield producers[0], consumer
    for producer in outputs:
        consumers = inputs_of[producer.precision] or inputs
        if not any(_shapes_fit(producer.port, consumer.port) for consumer in consumers):
            yield producer, consumers[0]
    # All of one precision count together, since a name need not show that a part is a variant.
    clashing = {each for each, consumers in inputs_of.items() if _types_clash(outputs_of[each], consumers)}
    for consumer in inputs:
        if consumer.precision in clashing:
            yield outputs_of[consumer.precision][0], consumer


def _types_clash(producers: list[_PartPort], consumers: list[_PartPort]) -> bool:
    given, taken = ({each.port.dtype for each in ports} for ports in (producers, consumers))
    return bool(given) and None not in given | taken and given.isdisjoint(taken)


def _by_precision(ports: list[_PartPort]) -> defaultdict[_Precision, list[_PartPort]]:
    groups = defaultdict(list)
    for port in ports:
        groups[port.precision].append(port)
    return groups


def _shapes_fit(output: Port, consumer: Port) -> bool:
    """Only a rank, or a size that is fixed on both sides, can disagree."""
    if output.shape is None or consumer.shape is None or output.shape == consumer.shape:
        return True
    if len(output.shape) != len(consumer.shape):
        return False
    pairs = list(zip(output.shape, consumer.shape, strict=True))
    if consumer.name.startswith(_PAST) and len(pairs) > 1:
        del pairs[-2]  # The tokens. A caller copies a cache of fixed length into a longer one.
    return not any(_is_fixed(given) and _is_fixed(taken) and given != taken for given, taken in pairs)


def _is_fixed(size: int | str | None) -> bool:
    return isinstance(size, int) and size > 0


@dataclass(frozen=True)
class Contents:
    label: str
    fingerprint: str
    file_bytes: int  # A data file that parts share counts once.
    parts: dict[str, Summary]
    unused_sizes: list[str]  # The names of given sizes that no part has.
    commit: str | None = None
    branch: str | None = None

    def total(self, figure: str) -> int:
        return self.file_bytes if figure == "file_bytes" else sum(self.by_part(figure).values())

    def by_part(self, figure: str) -> dict[str, int]:
        return {name: getattr(summary, figure) for name, summary in self.parts.items()}

    @cached_property
    def fit(self) -> Fit:
        return check_fit(self.parts)

    def misfit_findings(self) -> list[Finding]:
        misfits = self.fit.misfits
        if not misfits:
            return []
        more = len(misfits) - _LISTED
        message = " ".join(misfits[:_LISTED]) + (f" And {more:,} more." if more > 0 else "")
        return [Finding("parts_do_not_fit", "error", message, _MISFIT_ADVICE, len(misfits), [])]

    def size_findings(self) -> list[Finding]:
        unused = self.unused_sizes
        if not unused:
            return []
        names = ", ".join(map(repr, unused[:10]))
        message = f"{plural(len(unused), 'given size')} went unused: no part has {names}."
        dims = sorted({name for summary in self.parts.values() for name in summary.dims})
        advice = f"The parts' dimensions are: {', '.join(dims[:20]) or 'none'}."
        return [Finding("unknown_dim", "warning", message, advice, len(unused), list(map(Place, unused)))]
