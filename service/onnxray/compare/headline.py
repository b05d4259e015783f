"""The one sentence that a diff opens with."""

import re
from collections import Counter

from onnxray.compare.changes.nodes import estimator_clauses
from onnxray.compare.records import Change, Diff, NodeChanges, WeightChanges
from onnxray.report import Report
from onnxray.report.base import DEFAULT_DOMAIN
from onnxray.text.units import format_percent, plural

_SCHEMES = {"qdq": "QDQ", "operator": "operator form", "dynamic": "dynamic", "weight_only": "weights only"}
_QUANTIZED_TYPE = re.compile(r"u?int[1-8]$|u?int16|float[48]")
_MOST_UNFOLLOWED = 0.1  # The bytes of removed weights, as a share of those of the retyped ones.


def headline(diff: Diff, base: Report, head: Report, opsets: dict[str, Change]) -> str:
    if diff.identical:
        return "Identical: the same computation, interface and weights."
    clauses = [plural(len(diff.breaking), "breaking change") if diff.breaking else None]
    if conversion := _conversion(diff.weights, base, head):
        clauses += [conversion, _size(diff), _nodes(diff.nodes)]
    elif learned := estimator_clauses(diff, base, head):
        clauses += [*learned, _size(diff), _nodes(diff.nodes)]
        if diff.weights.changed or diff.weights.added or diff.weights.removed:
            clauses.append(_weights(diff.weights))
    else:
        clauses += [_nodes(diff.nodes) or _same_nodes(diff), _weights(diff.weights)]
    interface_changed = any(change.code not in ("dim_renamed", "output_rewired") for change in diff.interface)
    if interface_changed and not diff.breaking:
        clauses.append("the interface changed without breaking callers")
    for domain, change in opsets.items():
        name = "opset" if domain == DEFAULT_DOMAIN else f"{domain} opset"
        clauses.append(f"{name} {change.base} → {change.head}")
    sentence = "; ".join(filter(None, clauses))
    return f"{sentence[0].upper()}{sentence[1:]}."


def _conversion(weights: WeightChanges, base: Report, head: Report) -> str | None:
    """Describes a quantization or a change of precision, if the diff is one."""
    before, after = base.structure.quantization.scheme, head.structure.quantization.scheme
    retyped = [change for change in weights.changed if "dtype" in change.aspects]
    sizes: Counter[tuple[str | None, str | None]] = Counter()
    for change in retyped:
        sizes[change.base.dtype, change.head.dtype] += change.base.bytes
    source = {old for old, _ in sizes}
    types = ""
    if sizes:
        targets = " and ".join(dict.fromkeys(str(new) for (_, new), _ in sizes.most_common(2)))
        origin = f" from {source.pop()}" if len(source) == 1 else ""
        types = f": {plural(len(retyped), 'weight')} went{origin} to {targets}"
    if after and not before:
        # Where many weights were fused or repacked, the few that could be followed would understate it.
        if sum(weight.bytes for weight in weights.removed) > sizes.total() * _MOST_UNFOLLOWED:
            types = _quantized_share(head) or types
        return f"quantized ({_SCHEMES[after]}){types}"
    if before and not after:
        return f"no longer quantized{types}"
    return f"precision changed{types}" if sizes.total() * 2 > base.summary.weight_bytes else None


def _quantized_share(report: Report) -> str | None:
    """Says how much of the weights has the main quantized type."""
    precisions = report.structure.quantization.precisions
    shares = {each.dtype: each.weight_share or 0 for each in precisions if _QUANTIZED_TYPE.match(each.dtype)}
    if not any(shares.values()):
        return None
    dtype = max(shares, key=shares.__getitem__)
    return f": {format_percent(shares[dtype])} of the weights' bytes are now {dtype}"


def _same_nodes(diff: Diff) -> str:
    if any(change.code == "output_rewired" for change in diff.interface):
        return "an output was rewired"
    resized = any("shape" in change.aspects for change in diff.weights.changed)
    return "same nodes at other sizes" if resized else "same architecture"


def _size(diff: Diff) -> str | None:
    size = diff.summary.file_bytes
    if not size.base or not size.delta:
        return None
    return f"{format_percent(size.delta / size.base)} {'larger' if size.delta > 0 else 'smaller'}"


def _nodes(nodes: NodeChanges) -> str | None:
    counts = {"added": len(nodes.added), "removed": len(nodes.removed), "changed": len(nodes.changed)}
    return _counted("node", counts)


def _weights(weights: WeightChanges) -> str:
    changed = len({change.head.id for change in weights.changed})
    lone = {
        "added": len(weights.added),
        "removed": len(weights.removed),
        "not compared": len(weights.unknown),
    }
    if not changed:
        return _counted("weight", lone) or "no weight changed"
    total = changed + weights.unchanged + len(weights.unknown)
    rest = "".join(f", {count:,} {what}" for what, count in lone.items() if count)
    return f"{changed:,} of {plural(total, 'weight')} changed{rest}"


def _counted(noun: str, counts: dict[str, int]) -> str | None:
    """As in "3 nodes added, 1 removed"."""
    present = [(what, count) for what, count in counts.items() if count]
    parts = [
        f"{count:,} {what}" if place else f"{plural(count, noun)} {what}"
        for place, (what, count) in enumerate(present)
    ]
    return ", ".join(parts) or None
