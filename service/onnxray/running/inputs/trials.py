"""Choose the inputs to run a model on: the user's samples, or generated ones that it accepts."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from onnxray.analysis.reading.attributes import plain_elements
from onnxray.analysis.tracing.binding import bind_inputs
from onnxray.report.base import Json
from onnxray.report.dimensions import given_dims
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Port
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.report.structure import Summary
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import InputGenerator, Style
from onnxray.running.inputs.given import check_values, given_value
from onnxray.running.inputs.sizes import SizeLadder
from onnxray.running.runtimes.base import Array, Feed, RuntimeFailure
from onnxray.running.session.client import CrashError, RemoteSession
from onnxray.running.session.staging import StagedModel
from onnxray.samples import SampleSummary, check_fit, fit_case, read_samples
from onnxray.samples.recording import PairedRecording

# How many sets of inputs a comparison draws, up to how many MACs and input elements.
_DRAWS = [(64, 10**7, 10**4), (4, 5 * 10**9, 10**6)]
_MOST_ATTEMPTS = 60
_LONGEST_SEARCH_SECONDS = 30
_BYTES_TO_GENERATE_AN_ELEMENT = 16
_LARGEST_GUESSED_INPUTS = 2**24  # Elements, at any rung after the first.


@dataclass(frozen=True, eq=False)
class Trial:
    """One set of inputs."""

    feed: Feed
    sizes: InputSizes
    name: str = ""  # Of its case in the samples.
    expected: Feed = field(default_factory=dict)
    flags: dict[str, bool] = field(default_factory=dict)  # What was chosen for inputs that are flags.
    style: Style = "usual"
    draw: int = 0  # Above 0 for the further draws that only a comparison makes.
    is_sample: bool = False  # The user gave it. Decisions are judged on samples only.
    labels: Array | None = None  # The true class of each row.
    recording: PairedRecording | None = None  # Of the PyTorch module that gave `expected`.


@dataclass(frozen=True)
class Attempt:
    trial: Trial
    outputs: Feed | None = None
    failure: RuntimeFailure | None = None


class Runnable(Protocol):
    """A loaded model, or something that runs one piece by piece."""

    @property
    def is_open(self) -> bool: ...

    def run(self, feed: Feed) -> Feed: ...


def attempt(session: Runnable, trial: Trial) -> Attempt:
    """Runs it. Raises a failure that says nothing about the model, such as the end of the time."""
    try:
        return Attempt(trial, session.run(trial.feed))
    except RuntimeFailure as failure:
        if failure.cause == "unsupported":
            raise
        return Attempt(trial, failure=failure)


def sample_trials(path: Path, summary: Summary, values: Mapping[str, Json]) -> tuple[list[Trial], list[str]]:
    """Returns a trial for each case, and notes on what was converted. Raises SamplesError."""
    cases = read_samples(path)
    notes = check_fit(
        SampleSummary(len(cases), [case.summary for case in cases]), summary.inputs, summary.outputs
    )
    trials = []
    for fitted in (each for case in cases for each in fit_case(case, summary.inputs, summary.outputs)):
        feed: Feed = dict(fitted.inputs)
        shapes = {name: list(item.shape) for name, item in feed.items() if isinstance(item, np.ndarray)}
        for port in summary.inputs:
            if port.name in values:
                feed[port.name] = given_value(port, values[port.name], tuple(shapes.get(port.name, ())))
        sizes = InputSizes(bind_inputs(summary.inputs, {}, shapes).dims, shapes)
        trials.append(
            Trial(
                feed,
                sizes,
                fitted.name,
                dict(fitted.expected),
                is_sample=True,
                labels=fitted.labels,
                recording=fitted.recording,
            )
        )
    return trials, notes


class TrialSearch:
    """Tries generated inputs until the model accepts some."""

    def __init__(self, model: StagedModel, generator: InputGenerator, ladder: SizeLadder) -> None:
        self._model = model
        self._generator = generator
        self._ladder = ladder

    def attempts(self, session: Runnable) -> Iterator[Attempt]:
        """Yields one attempt, or one for each way of the model's flags."""
        for flag in (False, True) if self._generator.flags else (False,):
            yield self._search(session, flag)

    def in_style(self, trial: Trial, style: Style) -> Trial:
        feed = self._generator.feed(trial.sizes, style, any(trial.flags.values()), trial.draw)
        return replace(trial, feed=feed, style=style)

    def further_draws(self, trial: Trial, macs: int | None) -> list[Trial]:
        """Returns more inputs like these, since one row says little about a tree or a small classifier.

        Their number follows from the model and not from the clock, so that a comparison repeats exactly.
        """
        elements = sum(math.prod(shape) for shape in trial.sizes.shapes.values())
        if macs is None or trial.style not in ("usual", "positive"):
            return []
        fitting = (count for count, most_macs, most in _DRAWS if macs <= most_macs and elements <= most)
        return [self.in_style(replace(trial, draw=draw), trial.style) for draw in range(1, next(fitting, 1))]

    def _search(self, session: Runnable, flag: bool) -> Attempt:
        """Returns the first attempt that runs or, if none does, the one that got furthest."""
        end = time.monotonic() + min(_LONGEST_SEARCH_SECONDS, self._model.process.seconds_left() / 3)
        furthest: Attempt | None = None
        for count, sizes in enumerate(self._affordable_sizes()):
            flags = dict.fromkeys(self._generator.flags, flag)
            tried = attempt(session, Trial(self._generator.feed(sizes, "usual", flag), sizes, flags=flags))
            if tried.failure is None or isinstance(tried.failure, CrashError) or not session.is_open:
                return tried
            self._ladder.learn(sizes, tried.failure.message)
            if furthest is None or self._progress(tried) > self._progress(furthest):
                furthest = tried
            if count >= _MOST_ATTEMPTS or time.monotonic() > end:
                break
        if furthest is None:
            raise RuntimeFailure("Its inputs are too large for the limit on memory.", "memory")
        for style in ("ones", "zeros"):
            if time.monotonic() < end and session.is_open:
                tried = attempt(session, self.in_style(furthest.trial, style))
                if tried.failure is None:
                    return tried
        return furthest

    def _affordable_sizes(self) -> Iterator[InputSizes]:
        most = self._model.process.limits.memory_bytes / 2 / _BYTES_TO_GENERATE_AN_ELEMENT
        for sizes in self._ladder:
            elements = sum(math.prod(shape) for shape in sizes.shapes.values())
            if elements <= most:
                yield sizes
                most = min(most, max(elements, _LARGEST_GUESSED_INPUTS))

    def _progress(self, tried: Attempt) -> int:
        names = tried.failure.names if tried.failure else []
        node = self._model.names.find(names[0]) if names else None
        return node.id if node else -1


# Where a run's inputs come from: the user's samples, or a search among generated ones.


class InputSource:
    """Reads the samples at once, so that unfit ones raise SamplesError before anything is loaded."""

    def __init__(
        self,
        model: StagedModel,
        flow: Dataflow,
        samples: Path | None,
        sizes: InputSizes,
        base_inputs: list[Port],
    ) -> None:
        summary = model.report.summary
        check_values(summary.inputs, sizes.values)
        self._values = dict(sizes.values)
        self._cases: list[Trial] = []
        self.notes: list[str] = []
        self.search: TrialSearch | None = None
        if samples is not None:
            self._cases, self.notes = sample_trials(samples, summary, sizes.values)
        else:
            self._values = summary.values | self._values
            generator = InputGenerator(flow, self._values)
            # The sizes that the version was analysed at count as given, unless a whole shape is asked for.
            dims = ({} if sizes.shapes else given_dims(summary)) | sizes.dims
            ladder = SizeLadder(flow, generator.roles, dims, sizes.shapes, base_inputs)
            self.search = TrialSearch(model, generator, ladder)
        self.case_count = len(self._cases)

    def attempts(self, session: RemoteSession) -> Iterator[Attempt]:
        if self.search:
            return self.search.attempts(session)
        return (attempt(session, trial) for trial in self._cases)

    def describe(self, run: Run, trial: Trial) -> None:
        """Records the trial's sizes and chosen values in the run."""
        run.dims = trial.sizes.dims
        arrays = {name: item for name, item in trial.feed.items() if isinstance(item, np.ndarray)}
        run.input_shapes = {name: list(array.shape) for name, array in arrays.items()}
        run.values = dict(trial.flags)
        for name in self._values:
            elements = plain_elements(arrays[name].ravel()[:MAX_LISTED_ELEMENTS])
            run.values[name] = (
                elements if isinstance(self._values[name], list) or not elements else elements[0]
            )
