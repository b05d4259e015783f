"""How far a result's outputs may lie from the original's."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from onnxray.fixing.errors import CannotFixError
from onnxray.report import Report
from onnxray.report.fixes import FixOptions, Obstacle
from onnxray.report.runs import Comparison, OutputComparison
from onnxray.running.inputs.trials import Trial
from onnxray.text.units import format_percent

# Where the user names none.
_INT8_COSINE, _APPROXIMATE_COSINE = 0.99, 0.999
_INT8_KEPT = 0.95
# What rounding in another order can add to the relative error.
_ROUNDING, _COARSE_ROUNDING = 1e-4, 1e-2
_ROOM_ON_PROBES = 20
_NEGLIGIBLE_ERROR = 1e-7  # An output that is all but zero has no meaningful relative error.
_SHORT_FLOATS = ("float16", "bfloat16")
_MISMATCH_ADVICE = "Keep the model's precision and operators, since no cosine allows this difference."
_SHAPE_ADVICE = (
    "If a threshold decides that size, as in NonMaxSuppression, fix an export that ends before it."
)


class Shortfall(NamedTuple):
    how: str
    advice: str = "Allow a lower cosine."
    trial: Trial | None = None  # The inputs that show it best.
    is_failure: bool = False  # The result gave no answer at all.


@dataclass(frozen=True)
class Goal:
    min_cosine: float | None
    max_error: float  # Relative.
    is_exact: bool
    float_outputs: set[str]
    min_kept: float | None
    max_accuracy_drop: float | None

    @property
    def allows_only_rounding(self) -> bool:
        return self.is_exact and self.max_error <= _ROUNDING

    def for_probes(self) -> "Goal":
        """Unusual inputs magnify rounding, so exact changes get more room on them."""
        return replace(self, max_error=_ROOM_ON_PROBES * self.max_error) if self.is_exact else self

    def miss(self, comparison: Comparison) -> Shortfall | None:
        """Returns the first way in which the comparison misses the goal, or None if it meets it."""
        decisions, change = comparison.decisions, comparison.accuracy_change
        # Labels that are counted as decisions have a goal of their own.
        counted = decisions.output if decisions and self.min_kept is not None and not self.is_exact else None
        for output in sorted(comparison.outputs, key=lambda each: not each.mismatch):
            is_counted = output.name == counted and output.name not in self.float_outputs
            if (output.mismatch or not is_counted) and (miss := self.output_miss(output)):
                return miss
        if decisions and decisions.share is not None and decisions.share < (self.min_kept or 0):
            return Shortfall(
                f"it {decisions.in_words}, and the goal is {format_percent(self.min_kept or 0)}",
                "Allow a lower share of the decisions to be kept.",
            )
        if change and self.max_accuracy_drop is not None and -change.value > self.max_accuracy_drop:
            return Shortfall(f"its accuracy moves by {change.in_words}", "Allow a larger drop in accuracy.")
        return None

    def output_miss(self, output: OutputComparison) -> Shortfall | None:
        subject = f'the output "{output.name}"'
        if output.mismatch:
            advice = _SHAPE_ADVICE if output.mismatch == "shape" else _MISMATCH_ADVICE
            return Shortfall(f"{subject} has {output.detail}", advice)
        if output.name not in self.float_outputs or output.cosine is None:
            # Labels and indices have no direction, so the share that agrees stands for the cosine.
            if (output.agreement or 0) < (1 if self.is_exact else self.min_cosine or 1):
                return Shortfall(f"only {output.agreement:.2%} of {subject} agrees with the original")
            return None
        error = output.relative_error or 0
        if (output.max_error or 0) <= _NEGLIGIBLE_ERROR and error >= 1:
            return None
        if part := next((part for part in output.parts if part.relative_error == error), None):
            subject = f"the part {part.slice} of {subject}"
        if self.min_cosine is not None and output.cosine < self.min_cosine - 1e-12:
            return Shortfall(
                f"{subject} has a cosine of {output.cosine:.7g}, and the goal is {self.min_cosine:.7g}"
            )
        if error > self.max_error:
            return Shortfall(f"{subject} has a relative error of {format_percent(error)}")
        return None


def goal_for(options: FixOptions, report: Report, approximates: bool) -> Goal:
    cosine = options.min_cosine
    if approximates:
        cosine = cosine or (_INT8_COSINE if options.int8 else _APPROXIMATE_COSINE)
        # A cosine is blind to scale. This allows twice the error that the angle alone would explain.
        error = max(2 * (2 * (1 - cosine)) ** 0.5, _ROUNDING)
    else:
        types = {dtype for use in report.operator_uses.uses for dtype in use.types.values()}
        is_coarse = types.intersection(_SHORT_FLOATS) or report.structure.quantization.scheme is not None
        error = _COARSE_ROUNDING if is_coarse else _ROUNDING
    kept = _INT8_KEPT if options.int8 and options.min_kept is None else options.min_kept
    return Goal(cosine, error, not approximates, float_outputs(report), kept, options.max_accuracy_drop)


def check_is_measured(options: FixOptions, comparison: Comparison) -> None:
    """Raises CannotFixError if the user set a goal for which the comparison has no figure."""
    if options.min_kept and (comparison.decisions is None or comparison.decisions.share is None):
        reason = "No decisions could be counted on the samples, so the share that is kept is unknown."
        advice = "Give more samples, for which the model has an answer, or set the goal as a cosine."
        raise CannotFixError(Obstacle(reason, advice))
    if options.max_accuracy_drop is not None and comparison.accuracy_change is None:
        reason = "The samples have no labels that fit an output, so the drop in accuracy is unknown."
        raise CannotFixError(Obstacle(reason, "Add the true class of each row to the samples."))


def float_outputs(report: Report) -> set[str]:
    ports = zip(report.summary.outputs, report.graphs[0].outputs, strict=False)
    dtypes = {port.name: port.dtype or value.dtype or "" for port, value in ports}
    return {name for name, dtype in dtypes.items() if "float" in dtype or "complex" in dtype}
