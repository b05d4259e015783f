"""Checks what a runner posts, since it comes from outside the service."""

from typing import Any, TypeVar

import msgspec

from onnxray.registry.errors import Invalid
from onnxray.report.runners import LARGEST_REPRODUCER_BYTES, JobOutcome
from onnxray.report.runs import RUN_FINDING_SEVERITIES, RUN_FORMAT_VERSION, Profile, Run, Runtime
from onnxray.text.cleaning import clean_text

T = TypeVar("T")

_LONGEST_TEXT = 2000
_LONGEST_LIST = 20_000
_DEEPEST = 16
_MOST_FINDINGS = 200
_ROUNDING = 1e-6


def decode(body: bytes, shape: type[T]) -> T:
    """Returns the body as a record whose texts are short and safe to store. Raises Invalid."""
    try:
        # Decoding by type first turns base64 into bytes, which must not be cut as a text is.
        fields = msgspec.to_builtins(msgspec.json.decode(body, type=shape), builtin_types=[bytes])
        return msgspec.convert(_bounded(fields), shape)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise Invalid("invalid_body", f"The body is no {shape.__name__}: {error}.") from error


def check_result(outcome: JobOutcome, runtime: Runtime, node_count: int) -> None:
    """Raises Invalid unless this could be an ended run, on this runtime, of a model with that many nodes."""
    if problem := _problem(outcome, runtime, node_count):
        raise Invalid("invalid_body", f"The result was not stored: {problem}.")


def _problem(outcome: JobOutcome, runtime: Runtime, node_count: int) -> str | None:
    run, profile = outcome.run, outcome.profile
    if run.format_version != RUN_FORMAT_VERSION:
        return "the runner's release of onnxray writes another format than the service's"
    if run.status != "ended" or run.outcome is None:
        return "it has no outcome"
    if run.outcome != "ran" and run.error is None:
        return "it did not run, and gives no reason"
    if run.outcome != "not_tried" and run.runtime != runtime:
        return "its runtime is not the one that the runner registered"
    if len(run.findings) > _MOST_FINDINGS:
        return f"it has more than {_MOST_FINDINGS} findings"
    for finding in run.findings:
        if finding.code not in RUN_FINDING_SEVERITIES:
            return (
                f"the service knows no finding {finding.code[:100]!r}, so the runner may be a newer release"
            )
    if any(figure is not None and figure < 0 for figure in _amounts(run)):
        return "a time, a size, a count or an error is negative"
    if any(figure is not None and abs(figure) > 1 + _ROUNDING for figure in _shares(run)):
        return "a cosine or an agreement is beyond 1"
    if len(outcome.reproducer or b"") > LARGEST_REPRODUCER_BYTES:
        return "its reproducer is too large"
    if run.provider_nodes and not 0 <= run.provider_nodes.node_share <= 1:
        return "its provider's share of the nodes is not between 0 and 1"
    if any(each is not None and not 0 <= each < node_count for each in _node_ids(run, profile)):
        return "it names a node that the model does not have"
    return None


def _amounts(run: Run) -> list[float | None]:
    amounts: list[float | None] = [run.peak_memory_bytes, run.macs, run.case_count, run.inference_count]
    if run.latency_ms:
        amounts += msgspec.structs.astuple(run.latency_ms)
    if run.against:
        amounts += [each.error for each in run.against.node_errors]
        amounts += [each.harm for each in run.against.suspects]
        amounts += [cause.milliseconds for cause in run.against.latency_causes]
    if run.against and run.against.latency_ratio:
        amounts += msgspec.structs.astuple(run.against.latency_ratio)
    for comparison in filter(None, (run.expected, run.against, run.reference)):
        amounts += [
            comparison.case_count,
            comparison.relative_error,
            *(output.relative_error for output in comparison.outputs),
        ]
    return amounts


def _shares(run: Run) -> list[float | None]:
    shares = []
    for comparison in filter(None, (run.expected, run.against, run.reference)):
        shares.append(comparison.cosine)
        for output in comparison.outputs:
            shares += [output.cosine, output.agreement]
    return shares


def _node_ids(run: Run, profile: Profile | None) -> list[int | None]:
    ids = [place.node_id for finding in run.findings for place in finding.places]
    if run.error:
        ids.append(run.error.node_id)
    for comparison in filter(None, (run.against, run.expected, run.reference)):
        ids += [each for suspect in comparison.suspects for each in (suspect.node_id, *suspect.node_ids)]
    if run.against:
        ids += [each.node_id for each in run.against.node_errors]
        ids += [cause.node_id for cause in run.against.latency_causes]
    if run.provider_nodes:
        ids += run.provider_nodes.cpu_node_ids
    if profile:
        ids += [row.node_id for row in profile.nodes]
    return ids


def _bounded(value: Any, depth: int = 0) -> Any:
    if depth > _DEEPEST:
        raise ValueError("it is nested too deeply")
    if isinstance(value, list | dict) and len(value) > _LONGEST_LIST:
        raise ValueError(f"a list has more than {_LONGEST_LIST:,} items")
    if isinstance(value, int) and abs(value) >= 2**63:
        raise ValueError("an integer is too large")
    if isinstance(value, str):
        return clean_text(value)[:_LONGEST_TEXT]
    if isinstance(value, list):
        return [_bounded(item, depth + 1) for item in value]
    if isinstance(value, dict):
        return {_bounded(key): _bounded(item, depth + 1) for key, item in value.items()}
    return value
