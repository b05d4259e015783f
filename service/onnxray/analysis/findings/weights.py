"""Checks of the stored tensors."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import MOST_QUOTED, Found, at_node, at_tensor, check, grouped, quoted
from onnxray.analysis.operators.roles import (
    BOUND_ATTRIBUTES,
    KEEPING_NAN_APART,
    MARKER_ATTRIBUTES,
    TAKING_INFINITY,
)
from onnxray.analysis.reading.attributes import NonFinite
from onnxray.analysis.reading.source import Attribute
from onnxray.analysis.tracing.trace import Origin, Step
from onnxray.modelfile.locations import compiled_files
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.report.findings import Place
from onnxray.report.graph import Statistics, StoredTensor
from onnxray.text.units import format_bytes, plural

_MOST_CAUSES = 20
# Just under the largest float32 and bfloat16. Masks and open bounds use those in place of infinity.
_STANDS_FOR_INFINITY = 1e38
_LARGE_ZEROS_BYTES = 64 * 1024


@check("unused_initializer")
def unused_initializer(facts: Facts) -> Iterator[Found]:
    unused = [tensor for tensor in facts.unused_tensors if tensor.kind == "initializer"]
    size = format_bytes(sum(tensor.bytes for tensor in unused))
    yield from grouped(
        f"No node reads {{}} ({size})", "initializer", list(map(at_tensor, unused)), "Remove them."
    )


@check("duplicate_weights")
def duplicate_weights(facts: Facts) -> Iterator[Found]:
    duplicates = [each for each in facts.duplicates if not _is_equal_by_nature(each.copy, facts)]
    if duplicates:
        largest = max(duplicates, key=lambda each: each.copy.bytes)
        size = format_bytes(sum(each.copy.disk_bytes for each in duplicates))
        yield Found(
            f"The file stores {plural(len(duplicates), 'weight')} ({size}) a second time; "
            f"{quoted([largest.copy.name])} is {quoted([largest.original.name])}"
            f"{' transposed' if largest.transposed else ' again'}.",
            "Store tied weights once and let every node read that one.",
            [at_tensor(each.copy) for each in duplicates],
            named=[at_tensor(largest.copy)],
        )


def _is_equal_by_nature(tensor: StoredTensor, facts: Facts) -> bool:
    """Zero points, and small runs of zeros such as initial states, are equal without being tied weights."""
    if tensor.statistics and tensor.statistics.zero_share == 1 and tensor.bytes < _LARGE_ZEROS_BYTES:
        return True
    roles = facts.roles(tensor.id)
    return bool(roles) and all(role.is_zero_point for role in roles)


@check("float16_overflow")
def float16_overflow(facts: Facts) -> Iterator[Found]:
    places = [
        at_tensor(tensor)
        for tensor in facts.tensors
        if tensor.dtype in ("float32", "float64", "bfloat16")
        and (found := tensor.statistics)
        and max(found.max or 0, -(found.min or 0)) > LARGEST_FLOAT["float16"]
        and not _is_mask_or_bound(tensor, found, facts)
    ]
    advice = (
        "They become infinite on a float16 target. Clamp or rescale them, or keep those nodes in float32."
    )
    yield from grouped("Values beyond float16's 65,504 are stored in {}", "tensor", places, advice)


def _is_mask_or_bound(tensor: StoredTensor, found: Statistics, facts: Facts) -> bool:
    extremes = [abs(each) for each in (found.min, found.max) if each]
    if min(extremes) < _STANDS_FOR_INFINITY:
        return False
    return not any(role.is_matrix_operand for role in facts.roles(tensor.id))


@check("all_zero_weights")
def all_zero_weights(facts: Facts) -> Iterator[Found]:
    zeros = [
        each
        for each in facts.tensors
        if each.statistics and each.statistics.zero_share == 1 and each.parameters > 1
    ]
    advice = "The layer ignores its input. Check that the checkpoint was loaded before the export."
    places = [at_tensor(tensor) for tensor in zeros if _multiplies(tensor, facts)]
    yield from grouped("Every element is zero in {}", "weight", places, advice)


def _multiplies(tensor: StoredTensor, facts: Facts) -> bool:
    """Biases, zero points, masks and initial states are often zero; a matrix, table or scale should not be."""
    is_matrix = len(tensor.shape) > 1 and tensor.dtype not in ("int64", "int32", "bool")
    for role in facts.roles(tensor.id):
        is_table = (role.op_type, role.position) == ("Gather", 0)
        if role.is_norm_scale or (is_matrix and (is_table or role.is_matrix_operand)):
            return True
    return False


@check("invalid_tensor")
def invalid_tensor(facts: Facts) -> Iterator[Found]:
    broken = [stored for stored in facts.model.tensors if stored.problem]
    if broken:
        first, others = broken[0], f" ({len(broken) - 1:,} more cannot either)" if len(broken) > 1 else ""
        yield Found(
            f"The tensor {quoted([first.record.name])} cannot be read: {first.problem}{others}.",
            "The file is damaged or was written wrongly. Export the model again.",
            [at_tensor(stored.record) for stored in broken],
            named=[at_tensor(first.record)],
        )


@check("missing_external_data")
def missing_external_data(facts: Facts) -> Iterator[Found]:
    located = [
        (payload, at_tensor(stored.record))
        for stored in facts.model.tensors
        for payload in stored.payloads
        if payload.missing
    ]
    located += [
        (payload, Place("an attribute")) for payload in facts.model.attribute_payloads if payload.missing
    ]
    causes = defaultdict(list)
    for payload, place in located:
        causes[payload.missing].append((payload.location or "", place))
    for cause, affected in list(causes.items())[:_MOST_CAUSES]:
        yield Found(
            f"The data file {quoted(location for location, _ in affected)} {cause}, "
            f"so {plural(len(affected), 'tensor')} could not be read.",
            "Send each data file whole with the model, under its location relative to the model's folder.",
            [place for _, place in affected],
        )
    compiled = compiled_files(facts.skeleton, [file.path for file in facts.size.data_files])
    if absent := [location for location, name in compiled.items() if name is None]:
        places = [Place(location) for location in absent]
        yield Found(
            f"The compiled graph of an EPContext node is in {quoted(absent)}, which did not come with the model.",
            "Send it with the model, under its location relative to the model's folder.",
            places,
            named=places[:MOST_QUOTED],
        )


@check("non_finite_weights")
def non_finite_weights(facts: Facts) -> Iterator[Found]:
    judge = _NonFiniteCheck(facts)
    tensors = [
        at_tensor(stored.record)
        for stored in facts.model.tensors
        if stored.non_finite and judge.is_corrupt_constant(stored.record.id, stored.non_finite)
    ]
    attributes = [
        Place(f"{at_node(step).name}.{attribute.name}", step.node.id)
        for step in facts.trace.steps
        for attribute in step.attributes
        if attribute.non_finite and judge.is_corrupt_attribute(step, attribute, attribute.non_finite)
    ]
    advice = "Training diverged or a conversion overflowed. Export from a sound checkpoint."
    noun = "place" if tensors and attributes else "attribute" if attributes else "tensor"
    yield from grouped("NaN or infinity is stored in {}", noun, tensors + attributes, advice)


class _NonFiniteCheck:
    """Tells a NaN or infinity that is a fault from one that is meant, such as a mask or a bound."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts

    def is_corrupt_constant(self, origin: Origin, found: NonFinite) -> bool:
        roles = self._facts.roles(origin)
        if (
            found.has_nan
            and origin in self._tested_for_nan
            and not any(role.is_matrix_operand for role in roles)
        ):
            found = replace(found, has_nan=False)
            if not found.has_infinity:
                return False
        if roles and all(role.op_type in TAKING_INFINITY for role in roles):
            return found.has_nan and found.elements > 1
        is_mask = found.rest_is_zero and not found.has_nan and not found.has_positive_infinity
        return not is_mask or any(role.is_factor for role in roles)

    def is_corrupt_attribute(self, step: Step, attribute: Attribute, found: NonFinite) -> bool:
        op_type = step.node.op_type
        if step.graphs:
            return False  # A function's attribute is judged where its body uses it.
        if op_type == "Constant":
            return self.is_corrupt_constant(step, found)
        if op_type == "ConstantOfShape":  # Usually a fill that is overwritten or selected from.
            roles = self._facts.roles(step)
            spreads_nan = found.has_nan and any(role.op_type in ("Add", "Sub", "Div") for role in roles)
            is_computed_with = spreads_nan or any(role.is_factor for role in roles)
            return is_computed_with and self.is_corrupt_constant(step, found)
        if attribute.name in MARKER_ATTRIBUTES.get(op_type, ()):
            return False
        if step.schema is None and found.elements == 1:
            return False  # For all we know, this operator takes it as a bound or a marker.
        return found.has_nan or attribute.name not in BOUND_ATTRIBUTES

    @cached_property
    def _tested_for_nan(self) -> set[Origin]:
        """What reaches a test for NaN before any operator could spread a NaN over its neighbours."""
        pending = [step for step in self._facts.trace.steps if _tests_for_nan(step)]
        reached: set[Origin] = set()
        while pending:
            for edge in pending.pop().inputs:
                origin = edge.origin if edge else None
                if origin is not None and origin not in reached:
                    reached.add(origin)
                    if isinstance(origin, Step) and origin.node.op_type in KEEPING_NAN_APART:
                        pending.append(origin)
        return reached


def _tests_for_nan(step: Step) -> bool:
    node = step.node
    if node.op_type == "Equal":  # Only NaN differs from itself.
        return len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
    if node.op_type == "Imputer":
        return node.attributes.get("replaced_value_float") == "NaN"
    return node.op_type == "IsNaN"
