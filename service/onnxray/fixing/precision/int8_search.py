"""Convert everything to int8, and then take back what does the most harm for the size and time that it saves.

A node first stops computing in integers, which costs time and no size. Only then do its weights return to float.
"""

import bisect
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from onnxray.fixing.cleanup.steps import tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import name_of
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.precision.harm import RUINOUS, allowed_loss, harm_of, likely_loss, share_out
from onnxray.fixing.precision.int8 import COMPUTING_IN_INTEGERS, Form, Int8, Plan
from onnxray.fixing.precision.qdq import values_to_calibrate
from onnxray.fixing.precision.ranges import measure_ranges
from onnxray.fixing.precision.scheme import Scheme
from onnxray.fixing.precision.switchboard import Switchboard
from onnxray.fixing.precision.trying import (
    KEPT_FOR_THE_GOAL,
    explaining_failures,
    only_reached,
    out_of_reach,
    refusals,
)
from onnxray.fixing.precision.weights import weight_of
from onnxray.fixing.progress import report_progress
from onnxray.fixing.verify.goals import Goal
from onnxray.fixing.verify.reference import AnswerPair, Judgement, Original
from onnxray.report import Report
from onnxray.report.fixes import Obstacle
from onnxray.report.size import LEAST_QUANTIZED_ELEMENTS
from onnxray.running import Model
from onnxray.running.inputs.trials import Trial, attempt
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import StagedModel
from onnxray.text.cleaning import clean_text
from onnxray.text.units import plural

_FEWEST_BLAMED_TRIALS, _MOST_BLAMED_TRIALS = 2, 3
_MOST_HALVINGS, _MOST_HALVINGS_WITH_LOADS = 20, 6  # A random or sliced model is loaded for each run.
_SIZE_OVER_TIME = 4  # A share of the size counts this many times as much as the same share of the time.
_HARM_LEFT_BY_A_STEP = 0.7
# The share of the weights that may stay in float only to make the goal likely on other inputs too.
_MOST_SPENT_ON_MARGIN = 0.25
_KEPT_ARITHMETIC = (
    "Kept the arithmetic of {} in float32, with int8 weights, as the outputs would otherwise miss the goal."
)


class _Retreat(NamedTuple):
    """One thing that a node can give up."""

    node: str
    of_weights: bool  # Or else only of its integer arithmetic.


class Int8Search:
    def __init__(
        self,
        draft: Draft,
        facts: DraftAnalysis,
        scheme: Scheme,
        goal: Goal,
        reference: Original,
        in_float: StagedModel,
    ) -> None:
        self._draft = draft
        self._scheme = scheme
        self._goal = goal
        self._reference = reference
        self._in_float = facts.report
        calibrated = values_to_calibrate(draft, facts, scheme) if scheme.mode == "static" else set()
        self._int8 = Int8(draft, scheme, measure_ranges(in_float, calibrated, reference.calibration))
        nodes = [node for node in draft.nodes() if self._int8.forms(node)]
        if not nodes:
            raise CannotFixError(_nothing_to_convert(draft))
        nodes = only_reached(draft, nodes, in_float, reference, "int8")
        self._forms = {name_of(node): self._int8.forms(node) for node in nodes}
        macs = {node.name: node.macs or 0 for node in facts.report.nodes}
        self._time_shares = _shares({name: macs.get(clean_text(name), 0) for name in self._forms})
        self._size_shares = _shares(
            {name_of(node): weight.tensor.size for node in nodes if (weight := weight_of(node, 1))}
        )
        self._start = draft.snapshot()
        self._is_converted = False
        self._preferred: Plan = {}  # The best form of each node,
        self._gentle: Plan = {}  # and the best that computes in float.

    def run(self, path: Path) -> Model:
        """Leaves the draft converted as far as the goal allows, and writes it. Raises CannotFixError."""
        self._preferred = self._accepted_forms(without=())
        self._note_refusals()
        result, judgement = self._write_and_judge(self._preferred, path)
        if not judgement.misses and self._has_margin(judgement):
            return result
        self._gentle = self._accepted_forms(without=COMPUTING_IN_INTEGERS)
        plans, step, ranked = self._search(judgement)
        if step == 0:
            self._convert(self._preferred)
            return result
        # The switchboard computes nearly what the written model does, so the first of these seldom fails.
        last = len(plans) - 1
        for index in sorted({min(step + 2**power - 1, last) for power in range(len(plans).bit_length() + 1)}):
            result, judgement = self._write_and_judge(plans[index], path)
            if not judgement.misses:
                return result
        raise out_of_reach(self._draft, ranked, len(ranked) - len(plans[last]), "int8", judgement.misses[0])

    def _search(self, first: Judgement) -> tuple[list[Plan], int, list[str]]:
        """Returns ever gentler plans, the index of the first that seems to do, and the nodes, the worst first."""
        forms = {
            name: list(dict.fromkeys([form, self._gentle.get(name, form)]))
            for name, form in self._preferred.items()
        }
        self._restore()
        report_progress("Measuring the harm of each node in int8")
        with (
            self._draft.scratch() as folder,
            Switchboard(self._draft, self._int8, forms, self._reference, folder) as board,
        ):
            harms = self._measure_harms(board, first)
            retreats = sorted(
                harms, key=lambda each: (-harms[each] / self._cost(each), each.of_weights, self._cost(each))
            )
            plans = self._plans(retreats, harms)
            affordable = sum(self._float_share(plan) <= _MOST_SPENT_ON_MARGIN for plan in plans) - 1
            rounds = itertools.count(2)

            def will_do(index: int) -> bool:
                report_progress(f"Trying int8 with {self._describe(plans[index])}, round {next(rounds)}")
                judgement = self._reference.judge_session(
                    board.set_to(plans[index]), self._goal, to_first_miss=True
                )
                return not judgement.misses and (index >= affordable or self._has_margin(judgement))

            step = 0
            if first.misses or affordable > 0:
                step = bisect.bisect_left(range(len(plans)), True, lo=1, key=will_do)
        if step == len(plans) and not first.misses:
            step = 0
        return plans, step, list(dict.fromkeys(retreat.node for retreat in retreats))

    def _has_margin(self, judgement: Judgement) -> bool:
        """Returns whether the share of decisions is likely to hold on other inputs too."""
        return likely_loss(self._reference.staged.model, judgement.answers) <= allowed_loss(self._goal)

    def _measure_harms(self, board: Switchboard, judgement: Judgement) -> dict[_Retreat, float]:
        """Returns the harm that each retreat would undo, on the inputs that fared worst."""
        trials = [miss.trial for miss in judgement.misses[:_MOST_BLAMED_TRIALS] if miss.trial]
        others = (
            each
            for each in self._reference.trials
            if each.is_sample and not any(each is one for one in trials)
        )
        trials += itertools.islice(others, max(_FEWEST_BLAMED_TRIALS - len(trials), 0))
        bases = {True: _outputs(board, {}, trials), False: _outputs(board, self._gentle, trials)}

        def measure(group: list[_Retreat]) -> float:
            of_weights = group[0].of_weights
            plan = {each.node: (self._gentle if of_weights else self._preferred)[each.node] for each in group}
            outputs = _outputs(board, plan if of_weights else {**self._gentle, **plan}, trials)
            answers = [
                AnswerPair(*each) for each in zip(trials, outputs, bases[of_weights], strict=True) if each[2]
            ]
            is_broken = not all(answer.new for answer in answers)
            return RUINOUS if is_broken else harm_of(self._reference, self._goal, answers)

        is_slow = self._reference.is_random or self._reference.is_large
        halvings = iter(range(_MOST_HALVINGS_WITH_LOADS if is_slow else _MOST_HALVINGS))
        reserve = self._draft.process.seconds_left() / 2
        groups = [
            [
                _Retreat(name, False)
                for name, form in self._preferred.items()
                if form in COMPUTING_IN_INTEGERS
            ],
            [_Retreat(name, True) for name in self._gentle],
        ]
        return share_out(
            groups,
            measure,
            lambda: next(halvings, None) is not None and self._draft.process.seconds_left() > reserve,
        )

    def _cost(self, retreat: _Retreat) -> float:
        name = retreat.node
        time = self._time_shares[name] if self._preferred[name] in COMPUTING_IN_INTEGERS else 0
        is_smaller = not retreat.of_weights and name in self._gentle
        return time + (0 if is_smaller else _SIZE_OVER_TIME * self._size_shares[name]) or 1e-9

    def _plans(self, retreats: list[_Retreat], harms: dict[_Retreat, float]) -> list[Plan]:
        """Returns plans that each leave clearly less harm than the one before. The last has one node in int8."""
        plan, left = dict(self._preferred), dict(harms)
        plans: list[Plan] = [dict(plan)]
        bound = _HARM_LEFT_BY_A_STEP * sum(left.values())
        for retreat in retreats:
            name = retreat.node
            if name in plan and name in self._gentle and not retreat.of_weights:
                plan[name] = self._gentle[name]
            elif len(plan) > 1:
                plan.pop(name, None)
                left.pop(_Retreat(name, True), None)
            left.pop(_Retreat(name, False), None)
            if (harm := sum(left.values())) <= bound and plan != plans[-1]:
                plans.append(dict(plan))
                bound = _HARM_LEFT_BY_A_STEP * harm
        return plans if plan == plans[-1] else [*plans, plan]

    def _float_share(self, plan: Plan) -> float:
        return sum(self._size_shares[name] for name in self._preferred if name not in plan)

    def _describe(self, plan: Plan) -> str:
        integers = sum(form in COMPUTING_IN_INTEGERS for form in plan.values())
        count = len(self._preferred)
        return f"{integers:,} of {plural(count, 'node')} in integers and {count - len(plan):,} with float weights"

    def _accepted_forms(self, without: Collection[Form]) -> Plan:
        """Returns each node's first form that the target neither refuses nor moves off its accelerator."""
        target = self._scheme.target
        in_float = self._refused(self._in_float) if target else set()
        while True:
            left = {
                name: [form for form in forms if form not in without] for name, forms in self._forms.items()
            }
            plan = {name: forms[0] for name, forms in left.items() if forms}
            if not target or not plan:
                return plan
            self._convert(plan, as_a_trial=True)
            origins = {origin for origin, _ in self._refused(self._draft.analyse().report) - in_float}
            refused = [name for name in plan if self._origin(name) in origins]
            if not refused:
                return plan
            for name in refused:
                self._forms[name].remove(plan[name])

    def _refused(self, report: Report) -> set[tuple[int | str, str]]:
        """At the edge of an accelerator's part, it is usual for QuantizeLinear to run on the CPU."""
        assert self._scheme.target is not None
        return {
            (self._origin(node.name), effect)
            for node, effect in refusals(report, self._scheme.target)
            if effect == "blocks" or node.op_type not in ("QuantizeLinear", "DequantizeLinear")
        }

    def _origin(self, name: str) -> int | str:
        origin = self._draft.origins.get(name)
        return name if origin is None else origin.id

    def _note_refusals(self) -> None:
        if not (target := self._scheme.target):
            return
        refused = [name for name in self._forms if name not in self._preferred]
        is_mode_met = not self._scheme.is_asked_for or self._scheme.mode in (
            "weights",
            *self._preferred.values(),
        )
        if not self._preferred or not is_mode_met:
            reason = f"{target.id} takes none of the nodes in {f'{self._scheme.mode} ' if self._preferred else ''}int8."
            advice = (
                "Leave the mode to be chosen."
                if self._preferred
                else "Keep the model in float32 for this target."
            )
            raise CannotFixError(self._draft.obstacle(reason, advice, self._forms))
        self._start.changes.add(
            "kept_in_float", "Kept {} in float32, as the target lacks them in int8.", "node", refused
        )
        self._draft.changes = self._start.changes.copy()

    def _restore(self) -> None:
        if self._is_converted:
            self._draft.restore(self._start)
        self._is_converted = True

    def _convert(self, plan: Plan, as_a_trial: bool = False) -> None:
        self._restore()
        self._int8.convert(plan)
        if not as_a_trial:
            log = self._draft.changes.add
            changed = [name for name, form in self._preferred.items() if plan.get(name) != form]
            log("kept_in_float", _KEPT_ARITHMETIC, "node", [name for name in changed if name in plan])
            log("kept_in_float", KEPT_FOR_THE_GOAL, "node", [name for name in changed if name not in plan])
        tidy(self._draft)

    def _write_and_judge(self, plan: Plan, path: Path) -> tuple[Model, Judgement]:
        report_progress(f"Verifying int8 with {self._describe(plan)}")
        self._convert(plan)
        result = self._draft.write(path)
        with self._draft.scratch() as folder:
            staged = StagedModel(result, folder, self._draft.process)
            with explaining_failures(self._draft, staged, "int8"):
                return result, self._reference.judge(staged, self._goal)


def _outputs(board: Switchboard, plan: Plan, trials: list[Trial]) -> list[Feed]:
    """The outputs of a trial that fails are empty."""
    session = board.set_to(plan)
    return [attempt(session, trial).outputs or {} for trial in trials]


def _shares(amounts: dict[str, int]) -> dict[str, float]:
    total = sum(amounts.values()) or 1
    return {name: amount / total for name, amount in amounts.items()}


def _nothing_to_convert(draft: Draft) -> Obstacle:
    sizes = {name_of(node): weight.tensor.size for node in draft.nodes() if (weight := weight_of(node, 1))}
    if sizes:
        reason = (
            f"The model's weights are too small to quantize: the largest has {plural(max(sizes.values()), 'element')}, "
            f"and int8 starts at {LEAST_QUANTIZED_ELEMENTS:,}."
        )
        return draft.obstacle(reason, "Keep the model in float32.", sizes)
    return Obstacle(
        "The model has no float32 weights of MatMul, Gemm, Conv or Gather that can be converted to int8."
    )
