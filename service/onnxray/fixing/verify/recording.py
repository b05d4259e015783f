"""Run the original on the usual inputs and on probes, and keep its outputs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack

import numpy as np

from onnxray.analysis.tracing.binding import Binding, bind_inputs
from onnxray.fixing.errors import CannotFixError
from onnxray.fixing.verify.goals import float_outputs
from onnxray.fixing.verify.inputs import generated_attempts, has_sizes
from onnxray.fixing.verify.loading import Loader
from onnxray.fixing.verify.probes import (
    Probe,
    has_branches,
    hold_out,
    probes_for,
)
from onnxray.fixing.verify.sameness import Program
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.running.checks.failures import read_failure
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import as_sentence, bounded
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.trials import Attempt, Runnable, Trial, attempt
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import arrays_in, is_finite
from onnxray.running.node_names import node_label
from onnxray.running.runtimes.base import Feed, RuntimeFailure
from onnxray.running.session.staging import StagedModel


class Recording:
    def __init__(
        self,
        staged: StagedModel,
        loader: Loader,
        samples: list[Trial],
        options: FixOptions,
        *,
        defers_probes: bool,
        optimise: bool = True,
    ) -> None:
        """Raises RuntimeFailure if the original does not load, and CannotFixError if it does not run."""
        self.staged = staged
        self.trials: list[Trial] = []
        self.outputs: list[Feed] = []
        self.calibration: list[Trial] = []  # The samples that int8 is calibrated on.
        self.size_checks: list[Attempt] = []  # Inputs that a candidate must run on, with any numbers.
        self.padding: Padding | None = None
        self.program: Program | None = None
        self.empty_outputs: list[str] = []  # On every trial.
        self.no_evidence: Obstacle | None = None  # Set if no other output would show a loss of accuracy.
        self.notes: list[str] = []
        self._probes: list[tuple[Probe, Feed]] = []
        self._loader = loader
        self._optimise = optimise
        self._defers_probes = defers_probes
        self._flow = Dataflow(staged.report)
        self._is_lowered = options.float16 or options.int8
        inputs = staged.report.summary.inputs
        self._fixed = bind_inputs(inputs, options.dims, options.shapes).without_assumptions()
        self._record(samples, options)

    def probes(self) -> Iterator[tuple[Probe, Feed]]:
        """Yields each probe with the original's outputs. If they were deferred, it runs them."""
        yield from self._probes
        if self._defers_probes:
            with self._open() as session:
                yield from self._run_probes(session)

    def _open(self) -> AbstractContextManager[Runnable]:
        return self._loader.open(self.staged, optimise=self._optimise)

    def _record(self, samples: list[Trial], options: FixOptions) -> None:
        is_lowered, fixed = self._is_lowered, self._fixed
        with self._open() as session:
            if samples and options.int8_mode == "static":
                samples = self._hold_out(session, samples, fixed)
            attempts = [attempt(session, trial) for trial in samples]
            failed = [each.failure for each in attempts if each.failure]
            generated = [] if failed else self._generated(session, options, is_optional=bool(samples))
            if samples and is_lowered:
                # A lower precision is tuned to the range of the samples, which generated inputs may leave.
                known = [trial.sizes.shapes for trial in samples]
                others = [each for each in generated if each.outputs and each.trial.sizes.shapes not in known]
                self.size_checks = [] if self._flow.random_nodes else others[-1:]
                self._probes = self._other_flags(samples, generated)
            else:
                attempts += generated
            ran = [each for each in attempts if each.outputs is not None]
            if failed or not ran:
                failure = failed[0] if failed else attempts[0].failure
                assert failure is not None
                inputs = "the samples" if samples else "generated inputs"
                advice = None if samples else "Give samples of real inputs."
                what = f"The original does not run on {inputs}, so no result can be verified"
                raise CannotFixError(explain(what, self.staged, failure, advice))
            self.trials = [each.trial for each in ran]
            self.outputs = [each.outputs or {} for each in ran]
            self._varied = self._variations([each for each in self.trials if each.is_sample] or self.trials)
            self.padding = self._varied.padding if is_lowered else None
            self.program = self._loader.program
            if not (self._defers_probes or self._loader.is_large):
                self._probes += self._run_probes(session)
        if self._flow.random_nodes:  # A candidate starts with fresh generators, so the original must too.
            with self._open() as session:
                self.outputs = [session.run(trial.feed) for trial in self.trials]
                again = [(probe, attempt(session, probe.trial).outputs) for probe, _ in self._probes]
                self._probes = [
                    (probe, outputs) for probe, outputs in again if outputs and is_finite(outputs)
                ]
            self.notes.append("The model is random by design. Both were compared with the same seeds.")
        if not any(map(is_finite, self.outputs)):
            self.notes.append("The original gives NaN or infinity. Only the other elements were compared.")
        self._check_empty_outputs(options)

    def _variations(self, trials: list[Trial]) -> Variations:
        return Variations(self._flow, trials, (), self.staged.report.summary.macs)

    def _hold_out(self, session: Runnable, samples: list[Trial], fixed: Binding) -> list[Trial]:
        """Sets samples aside for calibration, and returns those to judge on."""
        batches = [name for name in self._variations(samples).batch_dims if name not in fixed.dims]
        self.calibration, held = hold_out(self.staged.report, samples, batches)
        new = self.calibration if held[0] in samples else [*self.calibration, *held]
        if held is samples or any(attempt(session, trial).failure for trial in new):
            self.calibration = samples
            self.notes.append(
                "Accuracy was measured on the samples that it was calibrated on, as none could be set aside. "
                "Other inputs may fare worse."
            )
            return samples
        self.notes.append("It was calibrated on half of the samples, and measured on the other half.")
        return held

    def _other_flags(self, samples: list[Trial], generated: list[Attempt]) -> list[tuple[Probe, Feed]]:
        """Returns generated inputs whose flags take a branch that no sample takes."""
        for each in generated if has_branches(self.staged.report) else ():
            flags = each.trial.flags.items()
            is_new = not any(all(np.all(one.feed[name] == on) for name, on in flags) for one in samples)
            if is_new and each.outputs and is_finite(each.outputs):
                return [(Probe("other flags", "sizes", each.trial), each.outputs)]
        return []

    def _run_probes(self, session: Runnable) -> Iterator[tuple[Probe, Feed]]:
        """Yields the probes to which the original gives finite answers."""
        with ExitStack() as stack:
            for alternatives in probes_for(self._flow, self._varied, self.trials[0], self._fixed.dims):
                for probe in alternatives:
                    if (self._is_lowered and probe.kind == "huge") or not has_sizes(probe.trial, self._fixed):
                        continue
                    if not session.is_open:  # The probe before has ended the runtime's process.
                        session = stack.enter_context(self._open())
                    if (outputs := attempt(session, probe.trial).outputs) is not None:
                        if is_finite(outputs):
                            yield probe, outputs
                        break

    def _check_empty_outputs(self, options: FixOptions) -> None:
        """A detector finds nothing in noise, and two empty answers agree whatever was changed."""
        filled = {
            name
            for outputs in self.outputs
            for name, item in outputs.items()
            if any(array.size for array in arrays_in(item))
        }
        empty = self.empty_outputs = [name for name in self.outputs[0] if name not in filled]
        if not empty:
            return
        others = f" So are {len(empty) - 1:,} more." if len(empty) > 1 else ""
        reason = bounded(
            f'The output "{empty[0]}" is empty on every input tried, so it shows no error.{others}'
        )
        advice = "Give samples for which the model has an answer."
        telling = float_outputs(self.staged.report) or self.outputs[0].keys()
        if filled.isdisjoint(telling):
            self.no_evidence = Obstacle(reason, advice)
            if options.float16 or options.int8:
                raise CannotFixError(self.no_evidence)
        self.notes.append(f"{reason} {advice}")

    def _generated(self, session: Runnable, options: FixOptions, is_optional: bool) -> list[Attempt]:
        try:
            return generated_attempts(self.staged, session, options)
        except RuntimeFailure as failure:
            if is_optional:
                return []
            what = "The original could not be run, so no result can be verified"
            raise CannotFixError(explain(what, self.staged, failure)) from None


def explain(what: str, model: StagedModel, failure: RuntimeFailure, advice: str | None = None) -> Obstacle:
    """Returns the runtime's failure as an obstacle, with the node that it blames."""
    fault = read_failure(model, failure).as_error()
    obstacle = Obstacle(as_sentence(f"{what}: {fault.message}"), advice)
    if fault.node_id is not None:
        node = model.report.node(fault.node_id)
        obstacle.op_type, obstacle.node_count = node.op_type, 1
        obstacle.nodes, obstacle.node_ids = [node_label(node)], [node.id]
    return obstacle
