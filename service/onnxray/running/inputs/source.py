"""Where a run's inputs come from: the user's samples, or a search among generated ones."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxray.analysis.reading.numbers import plain_elements
from onnxray.report.graph import MAX_LISTED_ELEMENTS, Port
from onnxray.report.input_sizes import InputSizes
from onnxray.report.runs import Run
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.generating import InputGenerator
from onnxray.running.inputs.given import check_values, given_dims
from onnxray.running.inputs.sizes import SizeLadder
from onnxray.running.inputs.trials import Attempt, Trial, TrialSearch, attempt, sample_trials
from onnxray.running.process.client import RemoteSession
from onnxray.running.staging import StagedModel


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
