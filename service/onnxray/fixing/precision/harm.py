"""Measure the harm that a lower precision does to outputs and decisions, and find the nodes that do it."""

import bisect
import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import TypeVar

import numpy as np

from onnxray.fixing.verify.goals import Goal
from onnxray.fixing.verify.reference import AnswerPair, Original
from onnxray.running import Model
from onnxray.running.compare.decisions import DecisionCounter
from onnxray.running.items import is_float
from onnxray.running.runtimes.base import Feed

T = TypeVar("T", bound=Hashable)

RUINOUS = 1e9  # The harm of a failure, a NaN or another shape.
_MAGNIFICATIONS = [2 ** (step / 2) for step in range(-8, 21)]
_TELLING_COUNT, _TELLING_SHARE = 20, 0.25  # Either is enough lost decisions to estimate from.
_TYPICAL_SHARE = 0.5  # For ranking on two samples, where a smaller share would be that of one close call.
_LEAST_ALLOWED_LOSS = 0.01  # The estimate is never 0, so even a goal of 100% must allow some.
_SMALL_SHARE = 0.04  # Of all the harm that is left. A group with less is not halved.


def likely_loss(model: Model, answers: list[AnswerPair], share: float = _TELLING_SHARE) -> float:
    """Estimates the share of decisions that would be lost on many inputs like these. It is 0 if there are none.

    A few samples seldom hold a close call, so counting says little. Losses grow about in step with the error.
    So the error is magnified, in both directions, until this `share` is lost, and the loss is scaled back.
    """

    @cache
    def count(factor: float) -> tuple[int, int]:
        lost = total = 0
        for signed in (factor, -factor):
            counter = DecisionCounter(model)
            for trial, new, old in answers:
                if trial.is_sample:
                    counter.add(trial, _magnified(new, old, signed), old, {})
            if decisions := counter.result():
                lost, total = lost + decisions.total - decisions.kept, total + decisions.total
        return lost, total

    def is_telling(factor: float) -> bool:
        lost, total = count(factor)
        return lost >= min(_TELLING_COUNT, share * total)

    index = _MAGNIFICATIONS.index(1)
    lost, total = count(1.0)
    if not is_telling(1.0):
        index = bisect.bisect_left(_MAGNIFICATIONS[:-1], True, lo=index + 1, key=is_telling)
    elif lost > share * total:  # It is shrunk instead, or all large errors would look alike.
        index = bisect.bisect_left(_MAGNIFICATIONS, True, hi=index, key=is_telling)
    lost, total = count(_MAGNIFICATIONS[index])
    return lost / total / _MAGNIFICATIONS[index] if total else 0.0


def allowed_loss(goal: Goal) -> float:
    return max(1 - goal.min_kept, _LEAST_ALLOWED_LOSS) if goal.min_kept else math.inf


def weight_of_errors(reference: Original, goal: Goal, answers: list[AnswerPair]) -> float:
    """Returns how much an output's error should count, given what it does to the decisions of many samples.

    The decisions of two samples can miss an error by luck. So weighted, it cannot pass for harmless.
    """
    of_errors = _harm_to_outputs(reference, goal, answers)
    return 1 + _harm_to_decisions(reference, goal, answers) / of_errors if of_errors else 1


def harm_of(reference: Original, goal: Goal, answers: list[AnswerPair], error_weight: float) -> float:
    """Returns how much of the goal's room the error takes up. It is a square, so that nodes' harms add up."""
    of_errors = _harm_to_outputs(reference, goal, answers)
    if of_errors >= RUINOUS:
        return RUINOUS
    return error_weight * of_errors + _harm_to_decisions(reference, goal, answers)


def _harm_to_outputs(reference: Original, goal: Goal, answers: list[AnswerPair]) -> float:
    harm = 0.0
    for trial, new, old in answers:
        comparer = reference.comparer()
        comparer.add(trial, new, old)
        outputs = comparer.result().outputs
        if any(output.mismatch for output in outputs):
            return RUINOUS
        errors = [
            (each.relative_error or 0)
            if each.name in goal.float_outputs
            else math.sqrt(1 - (each.agreement or 0))
            for each in outputs
        ]
        # The cosine allows half of the largest error.
        harm += min(2 * max(errors, default=0) / goal.max_error, math.sqrt(RUINOUS)) ** 2 / len(answers)
    return harm


def _harm_to_decisions(reference: Original, goal: Goal, answers: list[AnswerPair]) -> float:
    room = allowed_loss(goal)
    if goal.max_accuracy_drop is not None:
        room = min(room, max(goal.max_accuracy_drop, _LEAST_ALLOWED_LOSS))
    return (
        (likely_loss(reference.staged.model, answers, _TYPICAL_SHARE) / room) ** 2 if room < math.inf else 0
    )


def share_out(
    groups: list[list[T]], measure: Callable[[list[T]], float], may_go_on: Callable[[], bool]
) -> dict[T, float]:
    """Returns the harm of each member, by halving the most harmful group again and again.

    That takes a few dozen measurements however many members there are. Those of one group share its harm.
    """
    harms = {tuple(group): measure(group) for group in groups if group}
    while may_go_on() and (divisible := [group for group in harms if len(group) > 1]):
        worst = max(divisible, key=harms.__getitem__)
        if harms[worst] <= _SMALL_SHARE * sum(harms[group] for group in divisible):
            break
        del harms[worst]
        for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :]):
            harms[half] = measure(list(half))
    return {member: harm / len(group) for group, harm in harms.items() for member in group}


def _magnified(new: Feed, old: Feed, factor: float) -> Feed:
    magnified = dict(new)
    for name, base in old.items():
        head = new.get(name)
        if isinstance(head, np.ndarray) and is_float(head) and head.shape == np.shape(base):
            magnified[name] = np.where(head == base, base, base + factor * (head - base))
    return magnified
