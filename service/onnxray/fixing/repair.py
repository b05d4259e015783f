"""Repair the attribute that keeps a model from giving its samples' expected outputs.

A wrong repair is worse than none. So every edit is tried, and if several fit the samples, they must also agree
with each other on other sizes, other scales and each way of the model's flags.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from onnxray.analysis import analyze_files
from onnxray.fixing.draft.model import MOST_LISTED_NAMES, ChangeLog
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.inputs import generated_attempts
from onnxray.fixing.verify.recording import explain
from onnxray.modelfile.writing import write_model
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.runs import Comparison
from onnxray.running import Model
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_TIME, bounded
from onnxray.running.inputs.trials import Trial, sample_trials
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import is_float
from onnxray.running.node_names import node_label
from onnxray.running.repair.edits import Edit, apply_edits, forget_shapes
from onnxray.running.repair.rerunning import Rerunner, rerunning
from onnxray.running.repair.search import (
    EditSearch,
    Fit,
    SearchResult,
    agreeing_error,
    judged_trials,
    output_error,
)
from onnxray.running.runtimes.base import LoadOptions, RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.samples import SamplesError
from onnxray.text.units import format_share

_SHARE_OF_THE_TIME = 0.75
_SCALES = (100, 0.01)
_MORE_SAMPLES = "Add samples of real inputs, at other sizes and for each branch of the model."


@dataclass(frozen=True)
class Repair:
    model: Model  # The original itself, if it needed none.
    edits: Sequence[Edit] = ()

    def log(self, changes: ChangeLog) -> None:
        for edit in self.edits:
            names = [node_label(site.node) for site in edit.sites]
            first = ", ".join(f'"{name}"' for name in names[:3]) + (", ..." if names[3:] else "")
            text = f"Repaired {{}} ({first}): {edit.words}."
            changes.add("repaired", text, f"{edit.sites[0].node.op_type} node", names)


def expecting_samples(path: Path, model: Model) -> list[Trial]:
    """Returns the cases that hold expected outputs. Raises SamplesError if there is none."""
    trials = judged_trials(Dataflow(model.report), sample_trials(path, model.report.summary, {})[0])
    if not trials:
        raise SamplesError(
            "A repair needs samples with expected outputs, and these hold none that is free of randomness."
        )
    return trials


def repair(original: StagedModel, trials: list[Trial], path: Path) -> Repair:
    """Writes the model to `path` with the one edit that the samples call for. Raises CannotFixError."""
    flow = Dataflow(original.report)
    try:
        with original.load(LoadOptions(optimise=False)) as session:
            for trial in trials:
                session.run(trial.feed)
    except RuntimeFailure as failure:
        what = "The model does not run on the samples, so it cannot be repaired"
        raise CannotFixError(explain(what, original, failure)) from None
    with rerunning(original) as rerunner:
        search = EditSearch(original, flow, rerunner, trials)
        result = search.search(_SHARE_OF_THE_TIME * original.process.seconds_left())
        if result.error <= search.tolerance:
            return Repair(original.model)
        _check_has_fit(result)
        best, *rivals = result.fits
        for trial in _other_inputs(original, flow, trials) if rivals else ():
            _check_alike(original.model, rerunner, trial, best, rivals, search.tolerance)

    proto = ModelProto.FromString(original.skeleton.encoded)
    apply_edits(proto, best.edits)
    forget_shapes(proto, of_outputs=False)
    source = original.model
    write_model(proto.SerializeToString(), original.skeleton.payloads, source.path, path)
    return Repair(replace(source, path=path, report=analyze_files(path, source.data).report), best.edits)


def verify_repair(result: StagedModel, trials: list[Trial]) -> Comparison:
    """Compares the finished model with the expected outputs. Raises CannotFixError unless every sample agrees."""
    flow, comparer = Dataflow(result.report), OutputComparer(result.model)
    trials = judged_trials(flow, trials)
    if not trials:
        reason = (
            "No sample with expected outputs has the sizes that were fixed, so the repair cannot be verified."
        )
        raise CannotFixError(Obstacle(reason, "Add a sample of those sizes."))
    tolerance = agreeing_error(flow, trials)
    with result.load(LoadOptions()) as session:
        for trial in trials:
            outputs = session.run(trial.feed)
            comparer.add(trial, outputs, trial.expected)
            if (error := output_error(result.model, trial, outputs, trial.expected)) > tolerance:
                sample = f'the sample "{trial.name}"' if trial.name else "the sample"
                raise CannotFixError(Obstacle(bounded(f"On {sample}, the result would be {_off_by(error)}.")))
    return comparer.result()


def _off_by(error: float) -> str:
    return "off by a shape or a NaN" if np.isinf(error) else f"off by {format_share(error)}"


def _check_has_fit(result: SearchResult) -> None:
    differs = f"The outputs are {_off_by(result.error)}"
    if not result.is_telling:
        reason = (
            f"{differs}, but the samples are so few or so uniform that a change could fit them by chance."
        )
        raise CannotFixError(Obstacle(reason, _MORE_SAMPLES))
    if result.untried:
        reason = f"There was time for only {result.tried:,} of {result.tried + result.untried:,} changes."
        if result.fits:
            reason += f" One fits, and so might another: {_in_words(result.fits[0])}."
        raise CannotFixError(Obstacle(bounded(reason), MORE_TIME))
    if not result.fits:
        raise CannotFixError(
            Obstacle(
                f"{differs}, and no usual value of an attribute mends that ({result.tried:,} tried).",
                "Check that the samples were made with these weights, in evaluation mode.",
            )
        )


def _other_inputs(model: StagedModel, flow: Dataflow, samples: list[Trial]) -> Iterator[Trial]:
    first = samples[0]
    for scale in _SCALES:
        floats = {
            name: item for name, item in first.feed.items() if isinstance(item, np.ndarray) and is_float(item)
        }
        scaled = {name: np.asarray(item * scale, item.dtype) for name, item in floats.items()}
        yield replace(first, feed=first.feed | scaled)
    for alternatives in Variations(flow, samples, (), model.report.summary.macs).against(model.report):
        yield from (variation.trial for variation in alternatives)
    generated = []
    with suppress(RuntimeFailure), model.load(LoadOptions()) as session:
        generated = generated_attempts(model, session, FixOptions())
    model.process.check_time()
    yield from (each.trial for each in generated)


def _check_alike(
    model: Model, rerunner: Rerunner, trial: Trial, best: Fit, rivals: list[Fit], tolerance: float
) -> None:
    random = Dataflow(model.report).random_outputs
    own = rerunner.outputs(trial.feed, best.edits)
    for rival in rivals:
        other = rerunner.outputs(trial.feed, rival.edits)
        if own is None and other is None:
            continue
        if (
            own is None
            or output_error(model, trial, other, {k: own[k] for k in own.keys() - random}) > tolerance
        ):
            nodes = {
                site.node.id: site.node for fit in (best, rival) for edit in fit.edits for site in edit.sites
            }
            listed = list(nodes.values())[:MOST_LISTED_NAMES]
            reason = "Two changes both fit the samples, and give different outputs on other inputs"
            raise CannotFixError(
                Obstacle(
                    bounded(f"{reason}: {_in_words(best)}; or {_in_words(rival)}."),
                    _MORE_SAMPLES,
                    node_count=len(nodes),
                    nodes=[node_label(node) for node in listed],
                    node_ids=[node.id for node in listed],
                )
            )


def _in_words(fit: Fit) -> str:
    return " and ".join(
        f'{edit.words} in "{node_label(edit.sites[0].node)}"'
        + (f" and {len(edit.sites) - 1:,} more" if edit.sites[1:] else "")
        for edit in fit.edits
    )
