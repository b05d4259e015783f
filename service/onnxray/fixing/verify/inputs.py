"""Choose the inputs on which a result is compared with the original."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.report import Report
from onnxray.report.fixes import FixOptions
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.sizes import SizeLadder
from onnxray.running.inputs.trials import Attempt, Runnable, Trial, TrialSearch, attempt, sample_trials
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import StagedModel
from onnxray.samples import SamplesError

_MOST_VARIED_ALONE = 4


def fitting_samples(path: Path, report: Report, sizes: Binding) -> tuple[list[Trial], list[str]]:
    """Returns the cases that have the sizes which are being fixed, and notes. Raises SamplesError."""
    trials, notes = sample_trials(path, report.summary, {})
    fitting = [trial for trial in trials if has_sizes(trial, sizes)]
    if not fitting:
        raise SamplesError("No case of the samples has the sizes that are being fixed.")
    if len(fitting) < len(trials):
        notes.append(f"Only {len(fitting):,} of the {len(trials):,} cases have the sizes that were fixed.")
    return fitting, notes


def generated_attempts(model: StagedModel, session: Runnable, options: FixOptions) -> list[Attempt]:
    """Runs generated inputs: the usual ones, others of the same size, and another size if any is free."""
    flow = Dataflow(model.report)
    generator = InputGenerator(flow, {})
    search = TrialSearch(model, generator, SizeLadder(flow, generator.roles, options.dims, options.shapes))
    attempts = list(search.attempts(session))
    free = bind_inputs(model.report.summary.inputs, options.dims, options.shapes).assumed

    def attempt_at(first: Trial, dims: dict[str, int]) -> bool:
        sizes = next(iter(SizeLadder(flow, generator.roles, dims | options.dims, options.shapes)))
        feed = generator.feed(sizes, "usual", any(first.flags.values()))
        tried = attempt(session, replace(first, feed=feed, sizes=sizes))
        if tried.failure is None:
            attempts.append(tried)
        return tried.failure is None

    for first in [each.trial for each in attempts if each.failure is None]:
        # Outputs that are NaN on the usual inputs, as a logarithm's are, would agree whatever was changed.
        positive = search.in_style(first, "positive")
        if _differ(positive.feed, first.feed):
            attempts.append(attempt(session, positive))
        usual = {name: first.sizes.dims[name] for name in free}
        if _can_change_rank(model.report) and any(size > 1 for size in usual.values()):
            attempt_at(first, dict.fromkeys(usual, 1))
        for dims in _other_sizes(usual):
            if attempt_at(first, dims):
                break
    return attempts


def _can_change_rank(report: Report) -> bool:
    """Returns whether a size of 1 may give a value another rank than the one that rewrites rely on."""
    return any(
        use.op_type == "If"
        or (use.op_type == "Squeeze" and not any(use.inputs[1:]) and "axes" not in use.attributes)
        for use in report.operator_uses.uses
    )


def _other_sizes(dims: dict[str, int]) -> Iterator[dict[str, int]]:
    """Yields sizes to try, first those that change every dimension."""
    larger = {name: 2 if size == 1 else size + 32 for name, size in dims.items()}
    if len(dims) > 1:
        yield larger
        yield {name: larger[name] if size > 1 else size for name, size in dims.items()}
    for name in list(dims)[:_MOST_VARIED_ALONE]:
        yield dims | {name: larger[name]}
    if any(size > 1 for size in dims.values()):
        yield {name: max(size // 2, 1) for name, size in dims.items()}


def has_sizes(trial: Trial, sizes: Binding) -> bool:
    for name, shape in trial.sizes.shapes.items():
        fixed = sizes.shapes.get(name) or ()
        if any(wanted not in (None, size) for wanted, size in zip(fixed, shape, strict=False)):
            return False
    return True


def _differ(first: Feed, second: Feed) -> bool:
    return any(
        isinstance(item, np.ndarray) and not np.array_equal(item, second[name])
        for name, item in first.items()
    )
