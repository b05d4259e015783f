"""Finds the few rules that tell an operator's refused uses from those that load.

A false alarm costs more than a miss, so a rule may match hardly any use that loaded: a wrong computation
sometimes gives the right answer.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from onnxray.analysis.operators.schemas import revisions
from onnxray.probing.edits import TYPE_ATTRIBUTES
from onnxray.report.base import DEFAULT_DOMAIN, Json
from onnxray.report.compatibility import BROADCASTING, Operand, OperatorUse, Trait
from onnxray.report.graph import PER_AXIS_DEFAULTS
from onnxray.targets.catalog import Signature, operator_table
from onnxray.targets.judging.rules import attribute_value, failure_miss, has_last_axis
from onnxray.targets.spec import Entry, OpsetRange, Rule, Target

ANY_PROBED_RUNTIME = Target("probe", "probe", probes=1)

_CONTROL_FLOW = ("If", "Loop", "Scan")
_JOINING = ("Concat", "Max", "Mean", "Min", "Sum")
_LIKELY, _POSSIBLE, _UNLIKELY = 1, 2, 4
_MOST_CONDITIONS = 5
_COST_OF_ONE_FAILURE = 4  # A rule may cost this, and more for each doubling of the failures that it explains.
_COST_PER_DOUBLING = 1.5
# How many failures a rule must explain for each working use that it matches: one that blocks, and one that gives
# only `unknown`. At a low price, a rule swallows the few forms that work, which are those that exporters write.
_PRICE, _PRICE_IN_DOUBT = 20, 1
_FEWEST_IN_DOUBT = 8
_MANY = 100  # Uses that work.
_NOTABLE_SHARE = 0.1  # Of a rule's failures, for their kind to be named.
_BEAM = 40

Uses = int  # A set of uses, with a bit for each.


class Condition(NamedTuple):
    """One part of a failure. Of two that explain as much, the one with the lower `cost` is the likelier cause."""

    cost: int
    opsets: OpsetRange | None = None
    binding: tuple[str, str] | None = None  # A type parameter and its type.
    rules: tuple[Rule, ...] = ()
    unless: tuple[Rule, ...] = ()


def as_entry(conditions: Iterable[Condition]) -> Entry:
    parts = sorted(conditions, key=lambda each: (each.cost, repr(each)))
    ranges = [each.opsets for each in parts if each.opsets]
    low = max((low for low, _ in ranges if low), default=None)
    high = min((high for _, high in ranges if high), default=None)
    types = {each.binding[0]: frozenset([each.binding[1]]) for each in parts if each.binding}
    return Entry(
        opsets=(low, high) if ranges else None,
        types=types or None,
        rules=tuple(dict.fromkeys(rule for each in parts for rule in each.rules)),
        unless=tuple(rule for each in parts for rule in each.unless),
    )


def matches(use: OperatorUse, failure: Entry) -> bool:
    return failure_miss(use, failure, ANY_PROBED_RUNTIME) is not None


def conditions_of(
    use: OperatorUse, input_count: int, attributes: Iterable[str], traits: Iterable[Trait] = ()
) -> Iterator[Condition]:
    """Yields what is so of a use. The other arguments span all the uses of its operator."""
    for parameter, dtype in use.types.items():
        if dtype is not None:
            # Nearly every seed is float32, so that type goes with a failure without causing it.
            yield Condition(_UNLIKELY if dtype == "float32" else _LIKELY, binding=(parameter, dtype))
    if revision := revision_of(use):
        low, high = revision
        yield Condition(_POSSIBLE, opsets=(low, None))
        if high is not None:
            yield Condition(_POSSIBLE, opsets=(None, high))
    for position in range(input_count):
        yield from _of_input(position, use.operand(position))
    for name in attributes:
        if name not in TYPE_ATTRIBUTES:  # Those repeat a type that the type parameters hold.
            yield from _of_attribute(name, use)
    if use.axis_count is not None:
        if use.axis_count < 2:
            yield Condition(_POSSIBLE, rules=(Rule(axis_count=(use.axis_count,)),))
        else:
            yield Condition(_POSSIBLE, unless=(Rule(axis_count=(0, 1)),))
    if has_last_axis(use) is False:
        yield Condition(_POSSIBLE, unless=(Rule(last_axis=True),))
    if use.op_type == "Cast" and not does_nothing(use):
        yield Condition(_LIKELY, unless=(Rule(same_type=True),))
    if use.broadcasts:
        yield Condition(_LIKELY, unless=(Rule(no_broadcast=True),))
    elif use.op_type in BROADCASTING:
        yield Condition(_POSSIBLE, rules=(Rule(no_broadcast=True),))
    for trait in traits:
        if (has_trait := use.has_trait(trait)) is not None:
            lacks = (Rule(without=trait),)
            yield Condition(_POSSIBLE, unless=lacks) if has_trait else Condition(_POSSIBLE + 1, rules=lacks)
    if use.product is not None:
        yield Condition(_POSSIBLE, rules=(Rule(product=(use.product,)),))
    if use.untyped_body:
        yield Condition(_LIKELY, unless=(Rule(typed_body=True),))
    if use.unusual_rounding:
        yield Condition(_LIKELY, unless=(Rule(usual_rounding=True),))
    if use.has_value_info:
        yield Condition(_POSSIBLE, unless=(Rule(no_value_info=True),))
    if use.op_type in _CONTROL_FLOW:
        return  # Its refusal may be the fault of any node inside it, which a count would only stand in for.
    for count in range(1, min(use.output_count, 4)):
        yield Condition(_POSSIBLE, unless=(Rule(max_outputs=count),))
    yield Condition(_UNLIKELY, rules=(Rule(max_outputs=use.output_count),))


def does_nothing(use: OperatorUse) -> bool:
    if use.op_type in _JOINING:
        return len(use.inputs) == 1
    if use.op_type == "Cast":
        return len(set(use.types.values())) == 1
    traits = set(use.traits or ())
    moves_elements = traits & {"negative_step", "first_axis", "second_axis", "middle_axis", "final_axis"}
    is_unchanged = "unchanged_shape" in traits and not moves_elements
    return is_unchanged or (use.op_type in ("Identity", "Dropout") and use.output_count == 1)


def form_of(use: OperatorUse) -> str:
    """Returns what two uses share if they differ only in which inputs are stored."""
    inputs = [operand and (operand.dtype, operand.rank, operand.empty) for operand in use.inputs]
    return repr(
        (use.opset, inputs, use.output_count, use.types, use.attributes, use.axis_count, use.broadcasts)
    )


def shown_to_matter(loaded: Iterable[OperatorUse], refused: Iterable[OperatorUse]) -> Iterator[Condition]:
    """Yields that an input is stored, as a likely cause, where a refused use loads once it is not."""
    loading = defaultdict(list)
    for use in loaded:
        loading[form_of(use)].append(use)
    for use in refused:
        for twin in loading[form_of(use)]:
            for position, (ours, theirs) in enumerate(zip(use.inputs, twin.inputs, strict=True)):
                if ours and theirs and (ours.constant, theirs.constant) == ("always", "never"):
                    yield _is_stored(position, _LIKELY)


def _is_stored(position: int, cost: int) -> Condition:
    rules = Rule(input=position, must_be="present"), Rule(input=position, must_be="constant")
    return Condition(cost, rules=rules)


def revision_of(use: OperatorUse) -> tuple[int, int | None] | None:
    """Returns the opsets over which a standard operator is defined as it is for this use."""
    if use.opset is None or not use.is_standard:
        return None
    versions = [schema.since_version for schema in revisions(DEFAULT_DOMAIN, use.op_type)]
    since = max((each for each in versions if each <= use.opset), default=None)
    until = min((each - 1 for each in versions if each > use.opset), default=None)
    return None if since is None else (since, until)


def _of_input(position: int, operand: Operand | None) -> Iterator[Condition]:
    present = Rule(input=position, must_be="present")
    if operand is None:
        yield Condition(_POSSIBLE, unless=(present,))
        return
    yield Condition(_POSSIBLE, unless=(Rule(input=position, must_be="absent"),))
    constant = Rule(input=position, must_be="constant")
    if operand.constant == "never":
        yield Condition(_LIKELY if position else _POSSIBLE, unless=(constant,))
    elif operand.constant == "always":
        yield _is_stored(position, _UNLIKELY)
    if operand.empty:
        yield Condition(_LIKELY, unless=(Rule(input=position, must_be="non_empty"),))
    else:
        yield Condition(_POSSIBLE, rules=(present, Rule(input=position, must_be="non_empty")))
    if operand.quantized_as is not None:
        is_quantized = (Rule(input=position, must_be="unquantized"),)
        yield Condition(_POSSIBLE, unless=is_quantized)
        has_type = (Rule(input=position, quantized_as=frozenset([operand.quantized_as])),)
        yield Condition(_LIKELY, rules=has_type, unless=is_quantized)
    if operand.scales == "per_channel":
        yield Condition(_LIKELY, unless=(Rule(input=position, must_be="per_tensor"),))
    if operand.free_axes:
        yield Condition(_LIKELY, unless=(Rule(input=position, max_free_axes=1),))
    if operand.rank is not None:
        yield Condition(_POSSIBLE + 1, rules=(present, Rule(input=position, rank=(operand.rank,))))
        if operand.rank < 4:
            yield Condition(
                _POSSIBLE + 1, rules=(present, Rule(input=position, rank=tuple(range(operand.rank + 1))))
            )
        for highest in range(operand.rank):
            yield Condition(_POSSIBLE, unless=(Rule(input=position, rank=tuple(range(highest + 1))),))


def _of_attribute(name: str, use: OperatorUse) -> Iterator[Condition]:
    present = Rule(attribute=name, must_be="present")
    value, default = attribute_value(use, name), use.defaults.get(name)
    if name not in use.defaults:
        way_out = Rule(attribute=name, must_be="absent") if name in use.attributes else present
        # To write a per-axis default out seldom matters, and goes with other causes by chance.
        yield Condition(_UNLIKELY if name in PER_AXIS_DEFAULTS else _POSSIBLE, unless=(way_out,))
    elif name not in use.attributes:  # A converter may not know the default.
        yield Condition(_UNLIKELY + 1, unless=(present,))
    if name in PER_AXIS_DEFAULTS:
        plain = (Rule(attribute=name, all_equal=PER_AXIS_DEFAULTS[name]),)
        is_plain = not isinstance(value, list) or all(each == PER_AXIS_DEFAULTS[name] for each in value)
        yield Condition(_POSSIBLE + 1, rules=plain) if is_plain else Condition(_POSSIBLE, unless=plain)
    elif isinstance(value, int | float | str):
        if value != default and isinstance(default, int | float):
            yield Condition(
                _attribute_cost(name, value) + 1, unless=(Rule(attribute=name, one_of=(default,)),)
            )
        if isinstance(default, float) and value not in (default, 0):  # A factor of 0 switches a term off.
            yield Condition(_UNLIKELY + 1, unless=(Rule(attribute=name, one_of=(default, 0.0)),))
        if not isinstance(value, float) and name != "hidden_size":  # No engine minds one size of a layer.
            equal = Rule(attribute=name, one_of=(value,))
            if value == default:
                yield Condition(_UNLIKELY, rules=(equal,))
            else:
                yield Condition(_attribute_cost(name, value), rules=(present, equal))


def _attribute_cost(name: str, value: Json) -> int:
    """A word or a flag picks a path through a runtime's code, which an axis or a size seldom does."""
    is_choice = isinstance(value, str) or (value in (0, 1) and "axis" not in name)
    return _LIKELY if is_choice else _UNLIKELY


# With this many refusals or fewer, anything that they share may be the cause. In cross-validation, a higher
# count turned about five true blocks into `unknown` for each false one.
FEW = 2


def with_certainty(failure: Entry, loaded: Sequence[OperatorUse], refused: Sequence[OperatorUse]) -> Entry:
    """Returns the failure with `certain_for` set, if the refused uses do not show it for all that it matches."""
    evidence = [use for use in refused if matches(use, failure)]
    if not evidence:
        return failure
    uses = [*loaded, *refused]
    if _independent_count(evidence, failure) <= FEW and not _is_shown_by_a_twin(failure, evidence, loaded):
        return replace(failure, certain_for=_in_common(evidence, uses))
    # An empty input has no values to compute, so a runtime that needs a constant may still take it.
    limits = [
        Rule(input=rule.input, must_be="non_empty") for rule in failure.unless if rule.must_be == "constant"
    ]
    # Another input may stand in for an omitted one, as STFT's frame length does for its window.
    omitted = [rule.input for rule in failure.unless if rule.must_be == "present" and rule.input is not None]
    if omitted:
        others = [position for position in range(_input_count(uses)) if position not in omitted]
        limits += [Rule(input=position, must_be="absent") for position in others]
    shared = tuple(rule for rule in limits if all(matches(use, Entry(rules=(rule,))) for use in evidence))
    # The node tests have many empty inputs, and real models few.
    is_about_emptiness = any(
        rule.must_be == "non_empty" or rule.without == "empty_output" for rule in failure.unless
    )
    non_empty = (Rule(input=position, must_be="non_empty") for position in range(_input_count(uses)))
    empty = tuple(
        rule
        for rule in non_empty
        if not is_about_emptiness and all(matches(use, Entry(unless=(rule,))) for use in evidence)
    )
    return replace(failure, certain_for=Entry(rules=shared, unless=empty)) if shared or empty else failure


def _independent_count(evidence: Sequence[OperatorUse], failure: Entry) -> int:
    """One node that is refused with its inputs stored and without counts once, unless the failure is about that.

    Several conditions may fit one node by chance, however many types and opsets it was tried in.
    """
    if condition_count(failure) > 1:
        return len(set(map(_outline, evidence)))
    if any(rule.must_be == "constant" for rule in (*failure.rules, *failure.unless)):
        return len(evidence)
    return len(set(map(form_of, evidence)))


def condition_count(failure: Entry) -> int:
    tests = [rule for rule in failure.rules if rule.must_be != "present"]
    return len(tests) + len(failure.unless) + len(failure.types or ()) + bool(failure.opsets)


def _outline(use: OperatorUse) -> str:
    inputs = [operand and (operand.rank, operand.empty, operand.constant) for operand in use.inputs]
    return repr((inputs, use.output_count, use.attributes, use.axis_count, use.broadcasts))


def _is_shown_by_a_twin(
    failure: Entry, evidence: Sequence[OperatorUse], loaded: Sequence[OperatorUse]
) -> bool:
    """Whether the failure is about a type alone, and a node that it matches works in another."""
    if not failure.types or condition_count(failure) > 1:
        return False
    working = {(use.opset, _outline(use)) for use in loaded}
    return any((use.opset, _outline(use)) in working for use in evidence)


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


class Evidence(NamedTuple):
    """The uses of one operator, by what became of them."""

    refused: Sequence[OperatorUse] = ()
    wrong: Sequence[OperatorUse] = ()
    right: Sequence[OperatorUse] = ()
    unjudged: Sequence[OperatorUse] = ()  # They loaded, which says nothing against a wrong answer.


class _Sets(NamedTuple):
    refused: Uses
    wrong: Uses
    right: Uses
    unjudged: Uses

    def has_wrong_answers(self, matched: Uses) -> bool:
        return _is_notable(self.wrong, matched & (self.refused | self.wrong))

    def exceptions(self, matched: Uses) -> Uses:
        return matched & (self.right if self.has_wrong_answers(matched) else self.right | self.unjudged)


def _is_notable(kind: Uses, failures: Uses) -> bool:
    return (kind & failures).bit_count() > _NOTABLE_SHARE * failures.bit_count()


def failures_of(evidence: Evidence) -> list[Entry]:
    """Returns entries for `failures` that match as many of an operator's failing uses as can be.

    Refusals and wrong answers are learnt together, since one fault may end in either, by the sizes.
    """
    if not evidence.refused and not evidence.wrong:
        return []
    uses = [use for group in evidence for use in group]
    ends = list(accumulate(map(len, evidence), initial=0))
    sets = _Sets(*((1 << end) - (1 << start) for start, end in pairwise(ends)))
    failed, loaded = uses[: ends[2]], uses[ends[2] :]
    meeting = _uses_by_condition(failed, uses)
    sure, doubtful = [], []
    unexplained = sets.refused | sets.wrong
    for is_sure in (True, False):
        while found := _best_rule(meeting, unexplained, sets, is_sure=is_sure):
            conditions, matched = found
            shown_by = [use for index, use in enumerate(failed) if matched >> index & 1]
            entry = _within_evidence(as_entry(conditions), shown_by)
            if sets.has_wrong_answers(matched):
                is_mixed = _is_notable(sets.refused, matched & unexplained)
                entry = replace(entry, wrong_answer=True, fatal=is_mixed)
            if is_sure:
                sure.append(entry)
            else:
                count = (matched & unexplained).bit_count()
                share = count / (count + sets.exceptions(matched).bit_count())
                doubtful.append(replace(entry, failed_share=round(share, 2)))
            unexplained &= ~matched
    kept = [entry for entry in _merged(sure) if len(loaded) < _MANY or not _is_a_coincidence(entry, failed)]
    return [*(with_certainty(entry, loaded, failed) for entry in kept), *doubtful]


def _is_a_coincidence(entry: Entry, failed: Sequence[OperatorUse]) -> bool:
    """Among many probes, some pair of conditions singles out any one of them."""
    evidence = [use for use in failed if matches(use, entry)]
    return condition_count(entry) > 1 and _independent_count(evidence, entry) == 1


def _uses_by_condition(refused: Sequence[OperatorUse], uses: Sequence[OperatorUse]) -> dict[Condition, Uses]:
    """Returns the uses that meet each condition. Of conditions that the same uses meet, one is kept."""
    input_count = max(len(use.inputs) for use in uses)
    attributes = sorted({name for use in uses for name in use.attributes})
    traits = sorted({trait for use in uses for trait in use.traits or ()})
    conditions = dict.fromkeys(
        each for use in refused for each in conditions_of(use, input_count, attributes, traits)
    )
    # A parameter with one type only stands for its input or output being there.
    bindings = Counter(name for name, _ in {binding for use in uses for binding in use.types.items()})
    conditions = {each: None for each in conditions if not each.binding or bindings[each.binding[0]] > 1}
    conditions |= dict.fromkeys(shown_to_matter(uses[len(refused) :], refused))
    if any(use.qdq == "operator" for use in uses):
        conditions[Condition(_POSSIBLE, rules=(Rule(input=0, must_be="unquantized"),))] = None
    by_uses: dict[Uses, Condition] = {}
    for condition in sorted(conditions, key=lambda each: each.cost):
        entry = as_entry([condition])
        met = sum(1 << index for index, use in enumerate(uses) if matches(use, entry))
        by_uses.setdefault(met, condition)
    return {condition: met for met, condition in by_uses.items()}


def _best_rule(
    meeting: dict[Condition, Uses], unexplained: Uses, sets: _Sets, *, is_sure: bool
) -> tuple[tuple[Condition, ...], Uses] | None:
    """Beam search for the simplest rule that covers the most failures and the fewest uses that work."""

    def score(matched: Uses, cost: int) -> float:
        gain = (matched & unexplained).bit_count()
        gain -= (_PRICE if is_sure else _PRICE_IN_DOUBT) * sets.exceptions(matched).bit_count()
        return gain / (1 + cost / 6) if is_sure or gain >= _FEWEST_IN_DOUBT else 0

    everything = sets.refused | sets.wrong | sets.right | sets.unjudged
    if unexplained and not sets.exceptions(everything):
        return (), everything
    best, best_score = None, 0.0
    beam: dict[Uses, tuple[Condition, ...]] = {everything: ()}
    for _ in range(_MOST_CONDITIONS):
        extended: dict[Uses, tuple[Condition, ...]] = {}
        for matched, conditions in beam.items():
            for condition, met in meeting.items():
                narrowed, rule = matched & met, (*conditions, condition)
                count, cost = (narrowed & unexplained).bit_count(), _cost(rule)
                if count / (1 + cost / 6) <= best_score or narrowed == matched or cost > _highest_cost(count):
                    continue
                if score(narrowed, cost) > best_score:
                    best, best_score = (rule, narrowed), score(narrowed, cost)
                if sets.exceptions(narrowed) and (
                    narrowed not in extended or cost < _cost(extended[narrowed])
                ):
                    extended[narrowed] = rule
        promising = sorted(extended, key=lambda each: -_promise(each, unexplained, sets.exceptions(each)))
        beam = {matched: extended[matched] for matched in promising[:_BEAM]}
    return best


def _highest_cost(failures: int) -> float:
    """A rule that costs more fits its probes by chance, and blocks other models falsely."""
    return _COST_OF_ONE_FAILURE + _COST_PER_DOUBLING * math.log2(failures)


def _cost(conditions: Sequence[Condition]) -> int:
    return sum(condition.cost for condition in conditions)


def _promise(matched: Uses, unexplained: Uses, loaded: Uses) -> float:
    right, wrong = (matched & unexplained).bit_count(), (matched & loaded).bit_count()
    return right * right / (right + wrong)


def _within_evidence(entry: Entry, evidence: Sequence[OperatorUse]) -> Entry:
    """Starts a rule about something that is left out at the oldest revision in which that was refused.

    An older one may say the same in another way, as with an attribute in place of an input.
    """
    if not any(rule.must_be == "present" for rule in entry.unless):
        return entry
    oldest = min(revision[0] if revision else 0 for revision in map(revision_of, evidence))
    if oldest <= (evidence[0].first_opset or 0):
        return entry
    return replace(entry, opsets=(oldest, entry.opsets[1] if entry.opsets else None))


def _merged(entries: Sequence[Entry]) -> list[Entry]:
    """Joins entries that differ only in the type of one parameter."""
    kept: list[Entry] = []
    for entry in entries:
        for index, other in enumerate(kept):
            if joined := _joined(other, entry):
                kept[index] = joined
                break
        else:
            kept.append(entry)
    return kept if len(kept) == len(entries) else _merged(kept)


def _joined(first: Entry, second: Entry) -> Entry | None:
    ours, theirs = first.types, second.types
    if not isinstance(ours, dict) or not isinstance(theirs, dict) or ours.keys() != theirs.keys():
        return None
    if replace(second, types=ours) != first or sum(ours[name] != theirs[name] for name in ours) > 1:
        return None
    return replace(first, types={name: ours[name] | theirs[name] for name in ours})
