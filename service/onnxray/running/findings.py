"""Build a run's findings."""

from collections.abc import Sequence

from onnxray.report.findings import Finding, Place, Severity
from onnxray.report.runs import RUN_FINDING_SEVERITIES
from onnxray.text.cleaning import clean_text

_LONGEST_MESSAGE = 1000
_MOST_PLACES = 20
MORE_TIME = "Raise the limit on time (ONNXRAY_RUN_SECONDS, or --timeout of run, check and fix), or keep fewer samples."
MORE_MEMORY = (
    "Raise the limit on memory (ONNXRAY_RUN_MEMORY_BYTES, or --memory of run, check, fix and runner)."
)


def run_finding(
    code: str,
    message: str,
    advice: str = "",
    places: Sequence[Place] = (),
    severity: Severity | None = None,
    *,
    named: Sequence[Place] | None = None,
) -> Finding:
    """`named` has the places that the message names. By default that is the first."""
    return Finding(
        code,
        severity or RUN_FINDING_SEVERITIES[code],
        bounded(message),
        advice,
        max(len(places), 1),
        list(places[:_MOST_PLACES]),
        named=[place.name for place in (places[:1] if named is None else named)],
    )


def bounded(message: str) -> str:
    """Returns a message, which may quote a model or a runtime, as text that is short and safe to store."""
    cleaned = clean_text(message)
    return cleaned if len(cleaned) <= _LONGEST_MESSAGE else cleaned[:_LONGEST_MESSAGE] + "…"


def as_sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."
