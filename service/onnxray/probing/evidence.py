"""Keeps a learnt failure from blocking nodes that its probes say too little about."""

from collections.abc import Sequence

from msgspec.structs import replace

from onnxray.probing.conditions import as_entry, conditions_of, form_of, matches
from onnxray.report.operator_uses import OperatorUse
from onnxray.targets.catalog import Signature, operator_table
from onnxray.targets.spec import Entry, Rule

# With this many refusals or fewer, anything that they share may be the cause. In cross-validation, a higher
# count turned about five true blocks into `unknown` for each false one.
_FEW = 2


def with_certainty(failure: Entry, loaded: Sequence[OperatorUse], refused: Sequence[OperatorUse]) -> Entry:
    """Returns the failure with `certain_for` set, if the refused uses do not show it for all that it matches."""
    evidence = [use for use in refused if matches(use, failure)]
    if not evidence:
        return failure
    uses = [*loaded, *refused]
    if _independent_count(evidence, failure) <= _FEW:
        return replace(failure, certain_for=_in_common(evidence, uses))
    # An empty input has no values to compute, so a runtime that needs a constant may still take it.
    doubts = [
        Rule(input=rule.input, must_be="non_empty") for rule in failure.unless if rule.must_be == "constant"
    ]
    # Another input may stand in for an omitted one, as STFT's frame length does for its window.
    omitted = [rule.input for rule in failure.unless if rule.must_be == "present" and rule.input is not None]
    if omitted:
        others = [position for position in range(_input_count(uses)) if position not in omitted]
        doubts += [Rule(input=position, must_be="absent") for position in others]
    shared = tuple(rule for rule in doubts if all(matches(use, Entry(rules=(rule,))) for use in evidence))
    # The node tests have many empty inputs, and real models few.
    non_empty = (Rule(input=position, must_be="non_empty") for position in range(_input_count(uses)))
    empty = tuple(
        rule
        for rule in non_empty
        if rule not in failure.unless and all(matches(use, Entry(unless=(rule,))) for use in evidence)
    )
    return replace(failure, certain_for=Entry(rules=shared, unless=empty)) if shared or empty else failure


def _independent_count(evidence: Sequence[OperatorUse], failure: Entry) -> int:
    """One node that is refused with its inputs stored and without counts once, unless the failure is about that."""
    if any(rule.must_be == "constant" for rule in (*failure.rules, *failure.unless)):
        return len(evidence)
    return len(set(map(form_of, evidence)))


def _input_count(uses: Sequence[OperatorUse]) -> int:
    """Counts the inputs that the operator can have, and not only those that a probe gave it."""
    signature = operator_table().get(uses[0].operator, Signature())
    return max(len(signature.inputs), *(len(use.inputs) for use in uses))


def _in_common(evidence: Sequence[OperatorUse], uses: Sequence[OperatorUse]) -> Entry:
    """Returns an entry of all the conditions that the evidence shares. `uses` are all those of the operator."""
    signature = operator_table().get(uses[0].operator, Signature())
    attributes = sorted({*signature.attributes, *(name for use in uses for name in use.attributes)})
    common = as_entry(
        condition
        for condition in conditions_of(evidence[0], _input_count(uses), attributes)
        if all(matches(use, as_entry([condition])) for use in evidence)
    )
    return replace(
        common, unless=tuple(rule for rule in common.unless if not _is_implied(rule, common.rules))
    )


def _is_implied(exception: Rule, rules: Sequence[Rule]) -> bool:
    """Whether `rules` already exclude this exception, which makes it redundant."""
    if exception.input is None:
        return False
    of_input = [rule for rule in rules if rule.input == exception.input]
    if exception.rank is not None:
        return any(rule.rank is not None for rule in of_input)
    return exception.must_be == "absent" and bool(of_input)
