"""Checks of the stored tensors."""

from collections import defaultdict
from collections.abc import Iterator

from onnxray.analysis.facts import Facts
from onnxray.analysis.findings.registry import Found, at_tensor, check, grouped, listed
from onnxray.report.dtypes import LARGEST_FLOAT
from onnxray.report.findings import Place
from onnxray.report.tensors import Statistics, StoredTensor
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
            f"{listed([largest.copy.name])} is {listed([largest.original.name])}"
            f"{' transposed' if largest.transposed else ' again'}.",
            "Store tied weights once and let every node read that one.",
            [at_tensor(each.copy) for each in duplicates],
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
            f"The tensor {listed([first.record.name])} cannot be read: {first.problem}{others}.",
            "The file is damaged or was written wrongly. Export the model again.",
            [at_tensor(stored.record) for stored in broken],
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
            f"The data file {listed(location for location, _ in affected)} {cause}, "
            f"so {plural(len(affected), 'tensor')} could not be read.",
            "Send each data file whole with the model, under its location relative to the model's folder.",
            [place for _, place in affected],
        )
