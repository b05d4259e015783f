"""What is wrong with a model, and which of it `onnxray fix` can mend."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

from onnxray.report.base import Record
from onnxray.text.remedies import either

Severity = Literal["error", "warning", "info"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # The gravest first.

# Every code that an analysis can raise. docs/figures.md says what each one means.
FINDING_SEVERITIES: dict[str, Severity] = {
    "checker_error": "error",
    "checksum_mismatch": "error",
    "cyclic_graph": "error",
    "dangling_input": "error",
    "invalid_tensor": "error",
    "missing_external_data": "error",
    "non_finite_weights": "error",
    "shape_error": "error",
    "unsorted_graph": "warning",
    "all_zero_weights": "warning",
    "custom_operator": "warning",
    "dead_node": "warning",
    "duplicate_node_name": "warning",
    "duplicate_weights": "warning",
    "float16_overflow": "warning",
    "float64_compute": "warning",
    "leaked_paths": "warning",
    "may_saturate": "warning",
    "near_protobuf_limit": "warning",
    "pinned_dimension": "warning",
    "shape_mismatch": "warning",
    "training_leftover": "warning",
    "unknown_dim": "warning",
    "unused_initializer": "warning",
    "unused_input": "warning",
    "assumed_dims_unfit": "info",
    "data_dependent_shape": "info",
    "initializer_as_input": "info",
    "newer_than_analyser": "info",
    "odd_block": "info",
    "unreferenced_data": "info",
}


class Place(Record):
    """Where a finding applies: a node, a stored tensor, or just a name (of an input, a file, a dim)."""

    name: str
    node_id: int | None = None
    tensor_id: int | None = None


class Finding(Record, omit_defaults=True):
    code: str
    severity: Severity
    message: str
    advice: str
    count: int  # How many places there are; `places` lists the first of them.
    places: list[Place]
    # Only for `shape_mismatch`: the declared and the inferred element type at the first place.
    dtypes: tuple[str | None, str | None] | None = None
    named: list[str] = []  # The places that `message` names, so that a verdict need not list them again.


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def places_by_code(findings: Iterable[Finding]) -> Counter[str]:
    """Counts the places of each code. A finding without any counts as one."""
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding.code] += max(finding.count, 1)
    return counts


# The codes of the findings and savings that the clean-up of every fix takes care of.
CLEANED_UP = (
    "dead_node",
    "duplicate_node_name",
    "duplicate_weights",
    "shape_mismatch",
    "strippable_metadata",
    "transposed_weights",
    "unreferenced_data",
    "unsorted_graph",
    "unused_initializer",
    "unused_weights",
    "wasteful_encoding",
)
# By the code of a saving, the precision to which a fix must convert the model to make it.
PRECISIONS = {"float16": "float16", "int8": "int8", "float_in_quantized_model": "int8"}


def fix_command(options: str = "") -> str:
    return f"`onnxray fix MODEL -o OUT {options}`" if options else "`onnxray fix MODEL -o OUT`"


def with_fix_command(code: str, advice: str) -> str:
    """Returns the advice, followed by the command that carries it out if there is one."""
    if code in PRECISIONS:
        return either(advice, f"Run {fix_command(f'--{PRECISIONS[code]}')}.")
    return either(advice, f"Run {fix_command()}.") if code in CLEANED_UP else advice
