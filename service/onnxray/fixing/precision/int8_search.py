"""Convert everything to int8, and then take back what does the most harm for the size and time that it saves.

A node first stops computing in integers, which costs time and no size. Then its weights go to float16,
which is nearly exact at half of the size, and only then to float32.
"""

import bisect
import itertools
from pathlib import Path
from typing import NamedTuple

from onnxray.fixing.cleanup.steps import tidy
from onnxray.fixing.draft.facts import DraftAnalysis
from onnxray.fixing.draft.graphs import name_of
from onnxray.fixing.draft.model import Draft
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.precision.harm import (
    RUINOUS,
    allowed_loss,
    harm_of,
    likely_loss,
    share_out,
    weight_of_errors,
)
from onnxray.fixing.precision.int8 import COMPUTING_IN_INTEGERS, Form, Int8, Plan
from onnxray.fixing.precision.qdq import values_to_calibrate
from onnxray.fixing.precision.ranges import measure_ranges
from onnxray.fixing.precision.scheme import Scheme
from onnxray.fixing.precision.sparing import without_sensitive_products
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
from onnxray.report.fixes import Int8Mode, Obstacle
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
# What a node gives up, in this order.
_ARITHMETIC, _INT8_WEIGHTS, _FLOAT16_WEIGHTS = _RUNGS = range(3)
_FLOAT16_SAVING = 2 / 3  # Of the bytes that int8 saves.
# The share of the saved bytes that may be given back only to make the goal likely on other inputs too.
_MOST_SPENT_ON_MARGIN = 1 - _FLOAT16_SAVING
_KEPT_ARITHMETIC = (
    "Kept the arithmetic of {} in float32, with int8 weights, as the outputs would otherwise miss the goal."
)


class _Retreat(NamedTuple):
    """One thing that a node can give up."""

    node: str
    rung: int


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
        if scheme.has_blocks:
            nodes = without_sensitive_products(draft, nodes)
        self._forms = {name_of(node): self._int8.forms(node) for node in nodes}
        macs = {node.name: node.macs or 0 for node in facts.report.nodes}
        self._time_shares = _shares({name: macs.get(clean_text(name), 0) for name in self._forms})
        self._size_shares = _shares(
            {name_of(node): weight.tensor.size for node in nodes if (weight := weight_of(node, 1))}
        )
        self._start = draft.snapshot()
        self._is_converted = False
        self._preferred: Plan = {}  # The best form of each node.
        self._rungs: list[Plan] = []  # For each rung, the nodes that have a form on it.
        self._applied: Plan = {}

    @property
    def mode(self) -> Int8Mode:
        """The mode that the draft is in. It is not the scheme's if no node could take or keep that."""
        forms = set(self._applied.values())
        return "static" if "static" in forms else "dynamic" if "dynamic" in forms else "weights"

    def run(self, path: Path) -> Model:
        """Leaves the draft converted as far as the goal allows, and writes it. Raises CannotFixError."""
        self._preferred = self._accepted(self._forms)
        self._note_refusals()
        result, judgement = self._write_and_judge(self._preferred, path)
        if not judgement.misses and self._has_margin(judgement):
            return result
        self._rungs = self._find_rungs()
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
        raise out_of_reach(self._draft, ranked, len(ranked) - 1, "int8", judgement.misses[0])

    def _find_rungs(self) -> list[Plan]:
        integers = {name: form for name, form in self._preferred.items() if form in COMPUTING_IN_INTEGERS}
        stored = {
            name: [form for form in self._forms[name] if form not in COMPUTING_IN_INTEGERS]
            for name, preferred in self._preferred.items()
            if preferred != "blocks"  # A scale for each channel would be coarser.
        }
        self._restore()
        halved: dict[str, list[Form]] = {
            name_of(node): ["float16"]
            for node in self._draft.nodes()
            if name_of(node) in self._preferred and self._int8.can_store_in_float16(node)
        }
        return [integers, self._accepted(stored), self._accepted(halved)]

    def _search(self, first: Judgement) -> tuple[list[Plan], int, list[str]]:
        """Returns ever gentler plans, the index of the first that seems to do, and the nodes, the worst first."""
        forms = {name: [rung[name] for rung in self._rungs if name in rung] for name in self._preferred}
        self._restore()
        report_progress("Measuring the harm of each node in int8")
        with (
            self._draft.scratch() as folder,
            Switchboard(self._draft, self._int8, forms, self._reference, folder) as board,
        ):
            harms = self._measure_harms(board, first)
            retreats = sorted(
                harms, key=lambda each: (-harms[each] / self._cost(each), each.rung, self._cost(each))
            )
            plans = self._plans(retreats, harms)
            affordable = sum(self._given_back(plan) <= _MOST_SPENT_ON_MARGIN for plan in plans) - 1
            rounds = itertools.count(2)
            # Probes are dear, and gentler plans seldom miss on one that the first passed.
            with_probes = any(
                not any(miss.trial is trial for trial in self._reference.trials) for miss in first.misses
            )

            def will_do(index: int) -> bool:
                report_progress(f"Trying int8 with {self._describe(plans[index])}, round {next(rounds)}")
                judgement = self._reference.judge_session(
                    board.set_to(plans[index]), self._goal, with_probes=with_probes, to_first_miss=True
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
        error_weight = weight_of_errors(self._reference, self._goal, judgement.answers)
        # Integer arithmetic is measured against the same int8 weights, so that their harm counts only once.
        backgrounds: list[Plan] = [self._rungs[_INT8_WEIGHTS], {}, {}]
        in_float = _outputs(board, {}, trials)
        bases = [_outputs(board, plan, trials) if plan else in_float for plan in backgrounds]

        def measure(group: list[_Retreat]) -> float:
            rung = group[0].rung
            plan = {each.node: self._rungs[rung][each.node] for each in group}
            outputs = _outputs(board, {**backgrounds[rung], **plan}, trials)
            answers = [
                AnswerPair(*each) for each in zip(trials, outputs, bases[rung], strict=True) if each[2]
            ]
            is_broken = not all(answer.new for answer in answers)
            return RUINOUS if is_broken else harm_of(self._reference, self._goal, answers, error_weight)

        is_slow = self._reference.is_random or self._reference.is_large
        halvings = iter(range(_MOST_HALVINGS_WITH_LOADS if is_slow else _MOST_HALVINGS))
        reserve = self._draft.process.seconds_left() / 2
        return share_out(
            [[_Retreat(name, rung) for name in self._rungs[rung]] for rung in _RUNGS],
            measure,
            lambda: next(halvings, None) is not None and self._draft.process.seconds_left() > reserve,
        )

    def _form_after(self, retreat: _Retreat) -> Form | None:
        name = retreat.node
        return next((rung[name] for rung in self._rungs[retreat.rung + 1 :] if name in rung), None)

    def _cost(self, retreat: _Retreat) -> float:
        name = retreat.node
        time = self._time_shares[name] if name in self._rungs[_ARITHMETIC] else 0
        size = self._size_shares[name] * _share_given_back(self._form_after(retreat))
        return time + _SIZE_OVER_TIME * size or 1e-9

    def _plans(self, retreats: list[_Retreat], harms: dict[_Retreat, float]) -> list[Plan]:
        """Returns plans that each leave clearly less harm than the one before. The last has one node in int8."""
        plan, left = dict(self._preferred), dict(harms)
        plans: list[Plan] = [dict(plan)]
        in_int8 = set(plan)
        bound = _HARM_LEFT_BY_A_STEP * sum(left.values())
        for retreat in retreats:
            name, form = retreat.node, self._form_after(retreat)
            leaves_int8 = form in ("float16", None)
            if retreat not in left or (leaves_int8 and in_int8 == {name}):
                continue
            if leaves_int8:
                in_int8.discard(name)
            if form:
                plan[name] = form
            else:
                del plan[name]
            for rung in range(retreat.rung + 1):
                left.pop(_Retreat(name, rung), None)
            if (harm := sum(left.values())) <= bound:
                plans.append(dict(plan))
                bound = _HARM_LEFT_BY_A_STEP * harm
        return plans if plan == plans[-1] else [*plans, plan]

    def _given_back(self, plan: Plan) -> float:
        return sum(self._size_shares[name] * _share_given_back(plan.get(name)) for name in self._preferred)

    def _describe(self, plan: Plan) -> str:
        integers = sum(form in COMPUTING_IN_INTEGERS for form in plan.values())
        count = len(self._preferred)
        floats = count - sum(form != "float16" for form in plan.values())
        return f"{integers:,} of {plural(count, 'node')} in integers and {floats:,} with float weights"

    def _accepted(self, forms: dict[str, list[Form]]) -> Plan:
        """Returns each node's first form that the target neither refuses nor moves off its accelerator.

        It removes those before it from `forms`.
        """
        target = self._scheme.target
        in_float = self._refused(self._in_float) if target else set()
        while True:
            plan = {name: left[0] for name, left in forms.items() if left}
            if not target or not plan:
                return plan
            self._convert(plan, as_a_trial=True)
            origins = {origin for origin, _ in self._refused(self._draft.analyse().report) - in_float}
            refused = [name for name in plan if self._origin(name) in origins]
            if not refused:
                return plan
            for name in refused:
                forms[name].remove(plan[name])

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
        self._applied = plan
        if not as_a_trial:
            log = self._draft.changes.add
            changed = [
                name for name, form in self._preferred.items() if plan.get(name) not in (form, "float16")
            ]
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


def _share_given_back(form: Form | None) -> float:
    """Of the bytes that int8 saves. With no form, a node stays in float32."""
    return 1 if form is None else 1 - _FLOAT16_SAVING if form == "float16" else 0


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
