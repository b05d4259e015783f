"""Which rewrites a target allows. Advice and fixes both ask here."""

from onnxray.report.compatibility import OperatorUse
from onnxray.targets.catalog import operator_table
from onnxray.targets.judging.rules import Miss, best_entry, failure_miss
from onnxray.targets.rewrites.table import REWRITES, Rewrite
from onnxray.targets.spec import Entry, Target, operator_key, short_name


def offered_rewrites(use: OperatorUse, target: Target) -> list[Rewrite]:
    """Returns the rewrites that apply to the use and need only what the target has, the best first."""
    return [
        rewrite
        for rewrite in REWRITES.get(short_name(use.operator), ())
        if rewrite.suits(use, target) and all(takes(target, name, use) for name in rewrite.needs)
    ]


def takes(target: Target, name: str, like: OperatorUse) -> bool:
    """Whether the target has an operator for the opset, type and rank of `like`."""
    key = operator_key(name)
    entries = target.ops.get(key)
    if entries is None:
        return False
    if name in ("QuantizeLinear", "DequantizeLinear", "Not"):  # Their types are not those of the node.
        return True
    first = like.inputs[:1]
    parameter = operator_table()[key].inputs[0]
    opset = like.opset if like.is_standard else None
    probe = OperatorUse(
        key, opset, inputs=first, types={parameter: first[0].dtype} if first and first[0] else {}
    )
    # The stand-in has no attributes or further inputs, so only failures by type or opset say anything of it.
    plain = [each for each in target.failures.get(key, ()) if not each.rules and not each.unless]
    if target.probes and any(failure_miss(probe, each, target) for each in plain):
        return False
    outcome = best_entry(probe, entries, target)
    return isinstance(outcome, Entry) or outcome.miss is Miss.UNLESS_FIXED
