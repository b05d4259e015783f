"""Search for the edits under which a model gives its samples' expected outputs.

Every edit is screened on one sample. It *fits* if it then brings all samples within rounding of what they expect,
and cuts the error tenfold. If none fits, the one that helps most is kept, and the search looks for a further one.
"""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxray.report.runs import NOTICEABLE_ERROR, Run, Suspect
from onnxray.running.checks.consistency import NEGLIGIBLE
from onnxray.running.checks.expected import explained_error
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.items import arrays_in, is_float
from onnxray.running.node_names import node_label
from onnxray.running.options import Model
from onnxray.running.repair.edits import Edit, possible_edits
from onnxray.running.repair.rerunning import Rerunner, rerunning
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import StagedModel

_LOOSEST_FIT = 0.01  # However coarse the model's types are.
_LEAST_GAIN = 10
_HELPS = 0.8  # The share of the error that may be left by an edit which is kept for the next round.
_MOST_ROUNDS = 3
# A fit whose error is this near the best one's is just as good, for all that the samples show.
_RIVAL_FACTOR, _RIVAL_FLOOR = 3, 1e-6
# What a fit must put right, so that it is no coincidence: distinct floats, or labels and indices.
_FEWEST_FLOATS, _FEWEST_LABELS = 4, 32
_FEWEST_INPUT_VALUES = 4
_RUN_SECONDS, _SECONDS_AFTER_A_FIT, _RUN_SAMPLES, _MOST_SUSPECTS = 30, 1, 8, 5


@dataclass(frozen=True)
class Fit:
    edits: tuple[Edit, ...]
    error: float  # On the worst sample.


@dataclass
class SearchResult:
    error: float  # Of the model as it is, on the worst sample.
    fits: list[Fit] = field(default_factory=list)  # Those that are as good as the best, the smallest first.
    is_telling: bool = True  # Whether the samples are varied enough for a fit to mean something.
    tried: int = 0
    untried: int = 0  # How many edits there was no time for.


def agreeing_error(flow: Dataflow, trials: Sequence[Trial]) -> float:
    """Returns the relative error that rounding explains, in the model's types and those of the expected outputs."""
    return explained_error(Run(), flow, trials[0].expected) or NOTICEABLE_ERROR


def output_error(model: Model, trial: Trial, outputs: Feed | None, expected: Feed) -> float:
    """Returns the worst part's relative error, or the share of labels that differ. Another shape is infinite."""
    if outputs is None:
        return math.inf
    comparer = OutputComparer(model)
    comparer.add(replace(trial, is_sample=False), outputs, expected)
    errors = [0.0]
    for output in comparer.result().outputs:
        if output.mismatch:
            return math.inf
        if not any(map(is_float, arrays_in(expected[output.name]))):
            errors.append(1 - (output.agreement or 0))
        elif output.cosine or (output.max_error or 0) > NEGLIGIBLE:  # Zeros have no relative error.
            errors.append(output.relative_error or 0)
    return max(errors)


def judged_trials(flow: Dataflow, trials: Sequence[Trial]) -> list[Trial]:
    """Returns the trials that expect an output which is not random, and expecting only those."""
    fixed = [
        replace(
            each,
            expected={name: each.expected[name] for name in each.expected if name not in flow.random_outputs},
        )
        for each in trials
    ]
    return [trial for trial in fixed if trial.expected]


class EditSearch:
    """Every method may raise RuntimeFailure."""

    def __init__(
        self, model: StagedModel, flow: Dataflow, rerunner: Rerunner, trials: Sequence[Trial]
    ) -> None:
        self._model, self._flow, self._rerunner = model, flow, rerunner
        self._trials = sorted(trials, key=_input_elements)
        self.tolerance = agreeing_error(flow, trials)

    def search(
        self, seconds: float, *, stops_early: bool = False, among: Collection[int] = ()
    ) -> SearchResult:
        """`among` narrows the search to edits of these nodes. `stops_early` ends it soon after the first fit."""
        end = time.monotonic() + seconds
        errors, is_telling = self._survey()
        result = SearchResult(max(errors), is_telling=is_telling)
        if result.error <= self.tolerance or not is_telling:
            return result
        goal = min(self.tolerance, _LOOSEST_FIT, result.error / _LEAST_GAIN)
        # The smallest sample that shows the fault clearly.
        clear = max(self.tolerance, min(result.error, 1) / _LEAST_GAIN)
        screen, left = next(pair for pair in zip(self._trials, errors, strict=True) if pair[1] >= clear)
        self._rerunner.remember(screen.feed)
        edits = possible_edits(self._model.editable(), self._flow)
        edits = [edit for edit in edits if not among or any(site.node.id in among for site in edit.sites)]
        kept: tuple[Edit, ...] = ()
        for _ in range(_MOST_ROUNDS):
            best = None
            for count, edit in enumerate(edits):
                if time.monotonic() > end:
                    result.untried = len(edits) - count
                    break
                result.tried += 1
                error = self._error(screen, (*kept, edit))
                if error <= goal and (fit := self._fit((*kept, edit), goal)):
                    result.fits.append(fit)
                    end = min(end, time.monotonic() + _SECONDS_AFTER_A_FIT) if stops_early else end
                elif error < _HELPS * left and (best is None or error < best[0]):
                    best = error, edit
            if result.fits or result.untried or best is None:
                break
            left, kept = best[0], (*kept, best[1])
            edits = [edit for edit in edits if set(edit.sites).isdisjoint(best[1].sites)]
        result.fits = _rivals(result.fits)
        if result.fits and not stops_early:
            result.fits = _rivals([*result.fits, *self._variants(result.fits[0], goal)])
        return result

    def _variants(self, fit: Fit, goal: float) -> Iterator[Fit]:
        """Yields the fits that leave one of its nodes alone, or that choose another value for an earlier edit."""
        for index, edit in enumerate(fit.edits):
            others = fit.edits[:index] + fit.edits[index + 1 :]
            changed = [
                (*others, replace(edit, sites=tuple(each for each in edit.sites if each is not site)))
                for site in edit.sites
            ]
            if index < len(fit.edits) - 1:
                addresses = [site.address for site in edit.sites]
                changed += [
                    (*others, other)
                    for other in possible_edits(self._model.editable(), self._flow)
                    if other.words != edit.words and [site.address for site in other.sites] == addresses
                ]
            for edits in changed:
                if variant := self._fit(tuple(each for each in edits if each.sites), goal):
                    yield variant

    def _fit(self, edits: tuple[Edit, ...], goal: float) -> Fit | None:
        worst = 0.0
        for trial in self._trials:
            if (worst := max(worst, self._error(trial, edits))) > goal:
                return None
        return Fit(edits, worst)

    def _error(self, trial: Trial, edits: Sequence[Edit]) -> float:
        return output_error(
            self._model.model, trial, self._rerunner.outputs(trial.feed, edits), trial.expected
        )

    def _survey(self) -> tuple[list[float], bool]:
        """Returns each sample's error, and whether enough is wrong on varied inputs to tell a cause from chance."""
        errors, labels = [], 0
        floats: set[float] = set()
        inputs: set[object] = set()
        for trial in self._trials:
            outputs = self._rerunner.outputs(trial.feed)
            errors.append(output_error(self._model.model, trial, outputs, trial.expected))
            if errors[-1] <= self.tolerance:
                continue
            for array in (each for item in trial.feed.values() for each in arrays_in(item)):
                inputs.update(np.unique(array)[:_FEWEST_INPUT_VALUES].tolist())
            for name, item in trial.expected.items():
                given = arrays_in((outputs or {}).get(name))
                for index, array in enumerate(arrays_in(item)):
                    other = given[index] if index < len(given) and given[index].shape == array.shape else None
                    if not is_float(array):
                        labels += array.size if other is None else int(np.count_nonzero(array != other))
                        continue
                    is_wrong = True if other is None else ~(abs(array - other) <= self.tolerance * abs(array))
                    floats.update(np.unique(array[is_wrong & np.isfinite(array)])[:_FEWEST_FLOATS].tolist())
        is_enough = len(floats) >= _FEWEST_FLOATS or labels >= _FEWEST_LABELS
        return errors, is_enough and len(inputs) >= _FEWEST_INPUT_VALUES


def _rivals(fits: list[Fit]) -> list[Fit]:
    limit = max(_RIVAL_FACTOR * min((fit.error for fit in fits), default=0), _RIVAL_FLOOR)
    return sorted(
        (fit for fit in fits if fit.error <= limit),
        key=lambda fit: (sum(len(edit.sites) * len(edit.settings) for edit in fit.edits), fit.error),
    )


def _input_elements(trial: Trial) -> int:
    return sum(array.size for item in trial.feed.values() for array in arrays_in(item))


def blame_attributes(run: Run, model: StagedModel, flow: Dataflow, trials: Sequence[Trial]) -> str | None:
    """Puts the nodes whose edit gives the expected outputs into `run.expected.suspects`, each with its `change`.

    Suspects that a recording has named narrow the search. Returns what was left undone, if time ran out.
    """
    comparison, trials = run.expected, judged_trials(flow, trials)
    if comparison is None or not trials:
        return None
    tolerance = agreeing_error(flow, trials)
    if not any(
        output.mismatch in ("shape", "non_finite")
        or ((output.relative_error or 0) > tolerance and (output.max_error or 0) > NEGLIGIBLE)
        for output in comparison.outputs
        if not output.random
    ):
        return None
    worst = comparison.worst_inputs.sample if comparison.worst_inputs else None
    trials = sorted(trials, key=lambda trial: trial.name != worst)[:_RUN_SAMPLES]
    recorded = {each: suspect for suspect in reversed(comparison.suspects) for each in suspect.node_ids}
    seconds = min(_RUN_SECONDS, model.process.seconds_left() / 3)
    with rerunning(model) as rerunner:
        result = EditSearch(model, flow, rerunner, trials).search(seconds, stops_early=True, among=recorded)
    if result.untried and not result.fits:
        total = result.tried + result.untried
        return f"There was time for {result.tried:,} of {total:,} changes of an attribute. fix --repair tries all."

    found: dict[int, Suspect] = {}
    least = result.fits[0].edits if result.fits else ()
    for edit in (edit for fit in result.fits for edit in fit.edits):
        if len(edit.sites) > 1 and edit not in least:  # Fewer nodes explain it too.
            continue
        for node in (site.node for site in edit.sites if site.node.id not in found):
            error = 1.0 if math.isinf(result.error) else result.error
            suspect = recorded.get(node.id) or Suspect(node.id, "", "", node.module, error)
            suspect.node_id, suspect.node, suspect.op_type = node.id, node_label(node), node.op_type
            suspect.change = bounded(edit.words)
            found[node.id] = suspect
    ranked = {id(each): each for each in (*comparison.suspects, *found.values())}
    comparison.suspects = list(ranked.values())[:_MOST_SUSPECTS]
    return None
