"""Compare another runtime's outputs with ONNX Runtime's on the CPU, to catch a conversion that is wrong.

Two right answers differ by rounding. So an output is held to a tolerance for the model's types, widened to a
multiple of how far ONNX Runtime moves it by itself when its optimisations are off. Where the runtime chose a
narrower type, it is asked again in full precision before it is blamed.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property

from onnxray.report.findings import Finding, Place
from onnxray.report.runs import Comparison, OutputComparison, Run
from onnxray.running.checks.non_finite import computes_in_float16
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.compare.versions import ComparedModel, NotComparableError
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import run_finding
from onnxray.running.inputs.trials import Trial
from onnxray.running.runtimes.base import Feed, LoadOptions, RuntimeFailure
from onnxray.running.session.staging import StagedModel
from onnxray.running.timing import thread_count
from onnxray.text.units import format_share

# The relative error that rounding may cause in float32, in float16, and in a quantized model.
_FLOAT32, _FLOAT16, _QUANTIZED = 0.01, 0.05, 0.25
_NOISE_FACTOR = 5
_GROSS_FACTOR = 10  # This many tolerances, or half the output's norm, make an error of a warning.
_NEGLIGIBLE = 1e-5  # An output that is nearly zero has a large relative error from rounding alone.
_LEAST_AGREEMENT = 0.9  # Of integers, which a tie can flip.
_MOST_TRIALS = 16
_FURTHER_LOADS = 2


class CpuReference(ComparedModel):
    """The head itself, on ONNX Runtime's CPU provider."""

    def __init__(self, head: StagedModel) -> None:
        super().__init__(head.on_cpu, head.model)
        self.name = "ONNX Runtime on the CPU"

    @cached_property
    def has_same_files(self) -> bool:
        return False  # It has, but that is no reason not to run it.


class ReferenceCheck:
    def __init__(
        self, head: StagedModel, reference: CpuReference, flow: Dataflow, trials: list[Trial]
    ) -> None:
        self._head = head
        self._reference = reference
        self._flow = flow
        self._trials = trials[:_MOST_TRIALS]
        self._dtypes = {port.name: port.dtype or "" for port in head.report.summary.outputs}

    def add_to(self, run: Run) -> None:
        """Sets `run.reference`, and adds any finding. Raises NotComparableError or RuntimeFailure."""
        self._reference.session()
        run.reference = self._measure(self._head, LoadOptions(thread_count()))
        differing = self._beyond_tolerance(run.reference.outputs, lambda _: self._rounding)
        if differing:
            differing = self._beyond_tolerance(differing, self._tolerance)
        if not differing:
            return
        runtime = self._head.process.identify().in_words
        varies = False
        if run.precision != "float32":
            in_full = self._differing_in_a_new_load(full_precision=True)
            varies = not in_full and run.precision is None and self._varies_between_loads()
            if not in_full and not varies:
                run.findings.append(_precision_finding(runtime, run.precision, differing))
                return
            differing = in_full or differing
        run.findings.append(self._mismatch_finding(runtime, differing, varies))

    def _differing_in_a_new_load(self, full_precision: bool) -> list[OutputComparison]:
        measured = self._measure(self._head, LoadOptions(thread_count(), full_precision=full_precision))
        return self._beyond_tolerance(measured.outputs, self._tolerance)

    def _varies_between_loads(self) -> bool:
        """Precision is the cause only if the default is wrong in every load, and full precision in none."""
        return any(
            not self._differing_in_a_new_load(full_precision=False)
            or self._differing_in_a_new_load(full_precision=True)
            for _ in range(_FURTHER_LOADS)
        )

    def _measure(self, model: StagedModel, options: LoadOptions) -> Comparison:
        comparer = OutputComparer(model.model)
        reserve = model.process.seconds_left() * 0.8
        with model.load(options) as session:
            for trial in self._trials:
                expected: Feed = self._reference.run(trial.feed)
                comparer.add(trial, session.run(trial.feed), expected)
                if model.process.seconds_left() < reserve:
                    break
        return comparer.result(self._flow.random_outputs)

    @cached_property
    def _rounding(self) -> float:
        if self._head.report.structure.quantization.scheme:
            return _QUANTIZED
        return _FLOAT16 if computes_in_float16(self._flow) else _FLOAT32

    @cached_property
    def _noise(self) -> dict[str, float]:
        """The relative error of each output between ONNX Runtime with and without its optimisations."""
        with suppress(RuntimeFailure, NotComparableError):
            plain = self._measure(self._head.on_cpu, LoadOptions(thread_count(), optimise=False))
            return {output.name: output.relative_error or 0 for output in plain.outputs}
        return {}

    def _tolerance(self, name: str) -> float:
        return max(self._rounding, _NOISE_FACTOR * self._noise.get(name, 0))

    def _beyond_tolerance(
        self, outputs: Iterable[OutputComparison], tolerance: Callable[[str], float]
    ) -> list[OutputComparison]:
        """Returns the outputs that differ by more than rounding explains, the worst first."""

        def differs(output: OutputComparison) -> bool:
            if output.mismatch:
                return True
            if not self._is_float(output) and (output.agreement or 0) >= _LEAST_AGREEMENT:
                return False
            if output.relative_error is None:  # Strings.
                return True
            return (output.max_error or 0) > _NEGLIGIBLE and output.relative_error > tolerance(output.name)

        differing = [output for output in outputs if not output.random and differs(output)]
        return sorted(differing, key=lambda output: (not output.mismatch, -(output.relative_error or 0)))

    def _is_float(self, output: OutputComparison) -> bool:
        return "float" in self._dtypes[output.name]

    def _is_gross(self, output: OutputComparison) -> bool:
        """A tie can change an index, and what a threshold lets through, so neither is proof of a fault."""
        if any(gap.reason == "data_dependent" for gap in self._head.report.structure.shapes.gaps):
            return False
        if output.mismatch:
            return True
        tolerance = self._tolerance(output.name)
        gross = max(min(_GROSS_FACTOR * tolerance, 0.5), 2 * tolerance)
        return self._is_float(output) and (output.relative_error or 0) > gross

    def _mismatch_finding(self, runtime: str, differing: list[OutputComparison], varies: bool) -> Finding:
        return run_finding(
            "runtime_mismatch",
            f"{runtime} runs the model, but answers otherwise than ONNX Runtime on the CPU: {_worst(differing)}."
            + (" Its answer changes from one load to the next, and is sometimes right." if varies else ""),
            "Do not ship it on this runtime until you know which is right. Try another opset or release.",
            [Place(output.name) for output in differing],
            "error" if any(map(self._is_gross, differing)) else "warning",
        )


def _precision_finding(runtime: str, precision: str | None, differing: list[OutputComparison]) -> Finding:
    is_large = any(output.mismatch or (output.relative_error or 0) > _FLOAT16 for output in differing)
    return run_finding(
        "reduced_precision",
        f"On this machine {runtime} computes in {precision or 'reduced precision'} by default, which moves the "
        f"answer from that of ONNX Runtime on the CPU: {_worst(differing)}. In full precision the two agree.",
        "If that is too much, have the runtime keep full precision where you deploy it.",
        [Place(output.name) for output in differing],
        "warning" if is_large else "info",
    )


def _worst(differing: list[OutputComparison]) -> str:
    output = differing[0]
    if output.mismatch:
        how = f"has {output.detail}"
    elif output.relative_error is None:
        how = f"agrees in {format_share(output.agreement)} of its values"
    else:
        how = f"has a relative error of {format_share(output.relative_error)}"
    others = f", and {len(differing) - 1} more differ" if len(differing) > 1 else ""
    return f'the output "{output.name}" {how}{others}'
