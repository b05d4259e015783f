"""How far a run can be trusted to say something about the model."""

from onnxray.gate.evidence import Missing
from onnxray.gate.rules.outcome import Outcome, doubtful
from onnxray.report.findings import Finding
from onnxray.report.runs import RUN_FINDING_SEVERITIES, Run


def is_doubt(finding: Finding) -> bool:
    """Whether a run found what would be an error, but the inputs may be to blame or it may be meant."""
    return RUN_FINDING_SEVERITIES.get(finding.code) == "error" and finding.severity != "error"


def in_doubt(message: str, run: Run) -> Outcome:
    """A warning rather than a failure, which asks for samples if the run had none."""
    if run.samples is not None:
        return doubtful(message)
    return doubtful(f"{message} Generated inputs may not suit this model: send real ones with --samples.")


def why_no_answer(run: Run | Missing) -> str:
    """Says in a sentence why a run tells nothing: there is none, it has not ended, or it was not tried."""
    if isinstance(run, Missing):
        reason = run.message
    elif run.outcome is None:
        reason = "its run has not ended"
    else:
        reason = run.error.message if run.error else "no reason was given"
    reason = reason.rstrip(". ")
    stop = "" if reason.endswith(("?", "!")) else "."
    return f"The model was not run: {reason}{stop}"
