"""Say where a result did not help."""

from collections.abc import Iterator

from onnxray.report.fixes import Drawback, Fix

SLOWER = 1.1
_NOTICEABLE_MS = 0.05  # Below it, two timings of one tiny model differ as much.
_SMALLER = 0.95


def drawbacks_of(fix: Fix) -> Iterator[Drawback]:
    """Size counts only where it is the goal: a rewrite for a target or a repair may well add bytes."""
    before, after, options = fix.before, fix.after, fix.options
    assert before is not None and after is not None
    old, new = before.latency_ms, after.latency_ms
    if old and new and new > max(SLOWER * old, old + _NOTICEABLE_MS):
        yield Drawback("slower", f"it takes {new / old:.2f} times as long on ONNX Runtime's CPU")
    is_lowered, is_smaller = options.float16 or options.int8, after.file_bytes < before.file_bytes
    is_clean_up = not (is_lowered or fix.target or options.dims or options.shapes or options.repair)
    if is_lowered and after.file_bytes > _SMALLER * before.file_bytes:
        yield Drawback("not_smaller", f"it is {'hardly' if is_smaller else 'no'} smaller")
    elif is_clean_up and not is_smaller and after.node_count >= before.node_count:
        yield Drawback("not_smaller", "it is no smaller")
    if after.verdict == "partial" and (after.partitions == 0 or after.macs_share == 0):
        what = "nodes" if after.partitions == 0 else "MACs"
        yield Drawback("nothing_delegated", f"{fix.target} takes none of its {what}")
    if (asked := fix.options.int8_mode) and fix.int8_mode not in (None, asked):
        yield Drawback("other_mode", f"no node computes in {asked} int8, so its mode is {fix.int8_mode}")
