"""Finds the few rules that tell an operator's refused uses from those that load.

A false alarm costs more than a miss, so no rule may match any use that loaded.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from onnxray.probing.conditions import (
    Condition,
    as_entry,
    conditions_of,
    matches,
    revision_of,
    shown_to_matter,
)
from onnxray.probing.evidence import with_certainty
from onnxray.report.operator_uses import OperatorUse
from onnxray.targets.spec import Entry

_MOST_CONDITIONS = 4
_HIGHEST_COST = 5  # A rule that costs more fits its probes by chance, and blocks other models falsely.
_BEAM = 40

Uses = int  # A set of uses, with a bit for each.


def failures_of(loaded: Sequence[OperatorUse], refused: Sequence[OperatorUse]) -> list[Entry]:
    """Returns entries for `failures` that match as many of the refused uses of one operator as can be."""
    uses = [*refused, *loaded]
    all_refused = (1 << len(refused)) - 1
    all_loaded = ((1 << len(uses)) - 1) ^ all_refused
    meeting = _uses_by_condition(refused, uses)
    entries = []
    unexplained = all_refused
    while found := _best_rule(meeting, unexplained, all_loaded):
        conditions, matched = found
        evidence = [use for index, use in enumerate(refused) if matched >> index & 1]
        entries.append(_within_evidence(as_entry(conditions), evidence))
        unexplained &= ~matched
    return [with_certainty(entry, loaded, refused) for entry in _merged(entries)]


def _uses_by_condition(refused: Sequence[OperatorUse], uses: Sequence[OperatorUse]) -> dict[Condition, Uses]:
    """Returns the uses that meet each condition. Of conditions that the same uses meet, one is kept."""
    input_count = max(len(use.inputs) for use in uses)
    attributes = sorted({name for use in uses for name in use.attributes})
    conditions = dict.fromkeys(
        each for use in refused for each in conditions_of(use, input_count, attributes)
    )
    conditions |= dict.fromkeys(shown_to_matter(uses[len(refused) :], refused))
    by_uses: dict[Uses, Condition] = {}
    for condition in sorted(conditions, key=lambda each: each.cost):
        entry = as_entry([condition])
        met = sum(1 << index for index, use in enumerate(uses) if matches(use, entry))
        by_uses.setdefault(met, condition)
    return {condition: met for met, condition in by_uses.items()}


def _best_rule(
    meeting: dict[Condition, Uses], unexplained: Uses, loaded: Uses
) -> tuple[tuple[Condition, ...], Uses] | None:
    """Beam search for the simplest rule that covers the most refusals and matches no model that loaded."""
    best, best_score = None, 0.0
    beam: dict[Uses, tuple[Condition, ...]] = {-1: ()}
    for _ in range(_MOST_CONDITIONS):
        extended: dict[Uses, tuple[Condition, ...]] = {}
        for matched, conditions in beam.items():
            for condition, met in meeting.items():
                narrowed, rule = matched & met, (*conditions, condition)
                score = (narrowed & unexplained).bit_count() / (1 + _cost(rule) / 2)
                if score <= best_score or narrowed == matched or _cost(rule) > _HIGHEST_COST:
                    continue
                if not narrowed & loaded:
                    best, best_score = (rule, narrowed), score
                elif narrowed not in extended or _cost(rule) < _cost(extended[narrowed]):
                    extended[narrowed] = rule
        promising = sorted(extended, key=lambda matched: -_promise(matched, unexplained, loaded))
        beam = {matched: extended[matched] for matched in promising[:_BEAM]}
    return best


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
    revisions = [revision_of(use) for use in evidence]
    oldest = min(revision[0] if revision else 0 for revision in revisions)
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
