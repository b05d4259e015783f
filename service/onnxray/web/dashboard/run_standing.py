"""What a run says about whether the model works. Every page that shows a run takes its words and colour from here."""

from dataclasses import dataclass

from onnxray.report.runs import Comparison, OutputComparison, Run
from onnxray.text.units import format_share

# Below this relative error, outputs differ only by the order of a sum. A run names no suspects there either.
_ROUNDING_ERROR = 1e-4
# From this relative error on, outputs of all zeros would be as close.
_TOTAL_ERROR = 1.0


@dataclass(frozen=True)
class RunStanding:
    state: str  # One that `ui.badge` knows.
    label: str  # For a badge.
    headline: str

    @property
    def tone(self) -> str:
        return {"passed": "good", "failed": "bad", "warning": "warn", "unknown": "plain"}.get(
            self.state, "note"
        )


def run_standing(run: Run) -> RunStanding:
    """Only a run with nothing against it is green. How far outputs may move is for a policy to say."""
    if run.status == "queued":
        return RunStanding("queued", "run queued", "Waiting to be run")
    if run.status == "running":
        return RunStanding("running", "being run", "Being run")
    if run.outcome == "refused":
        return RunStanding("failed", "does not load", "The model does not load")
    if run.outcome == "failed":
        return RunStanding("failed", "fails to run", "The model loads, but does not run")
    if run.outcome != "ran":
        return RunStanding("unknown", "not tried", "Not tried, so whether the model works is unknown")
    severities = {finding.severity for finding in run.findings}
    if "error" in severities:
        return RunStanding("failed", "runs with errors", "The model runs, with errors")
    if "warning" in severities:
        return RunStanding("warning", "runs with warnings", "The model runs, with warnings")
    for comparison, other in ((run.expected, "the expected"), (run.against, "the baseline's")):
        if comparison and (comparison.relative_error or 0) >= _TOTAL_ERROR:
            headline = f"The model runs, but its outputs are far from {other}: off{_by_how_much(comparison)}"
            return RunStanding("warning", "outputs far off", headline)
    if run.expected and has_moved(run.expected):
        headline = f"The model runs, and its outputs differ from the expected{_by_how_much(run.expected)}"
        return RunStanding("info", "outputs differ", headline)
    if run.against and has_moved(run.against):
        headline = f"The model runs, and its outputs moved{_by_how_much(run.against)}"
        return RunStanding("info", "outputs moved", headline)
    return RunStanding("passed", "runs", "The model runs")


def has_moved(comparison: Comparison) -> bool:
    return any(_output_moved(output) for output in comparison.outputs if not output.random)


def worst_first(outputs: list[OutputComparison]) -> list[OutputComparison]:
    return sorted(
        outputs,
        key=lambda each: (each.random, not each.mismatch, -(each.relative_error or 0), each.agreement or 0),
    )


def _output_moved(output: OutputComparison) -> bool:
    if output.mismatch:
        return True
    if output.relative_error is None:
        return output.agreement not in (None, 1)
    return output.relative_error >= _ROUNDING_ERROR


def _by_how_much(comparison: Comparison) -> str:
    """Returns nothing where the figure leaves out what moved, such as an output of strings."""
    error = comparison.relative_error
    return f" by {format_share(error)}" if error is not None and error >= _ROUNDING_ERROR else ""
