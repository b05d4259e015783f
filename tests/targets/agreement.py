"""Verdicts set against really creating an InferenceSession."""

from typing import NamedTuple

from onnxray.analysis import analyze


class Outcome(NamedTuple):
    name: str
    verdict: str
    reason: str | None
    error: str | None  # ONNX Runtime's; None if the model loaded.
    fell_back: bool = False  # The model loaded, and `error` says that a delegate left a node on the CPU.
    is_evidence: bool = True  # False if all depends on an answer that could not be judged.

    @property
    def truth(self):
        return "runs" if self.error is None else "partial" if self.fell_back else "blocked"

    @property
    def agrees(self):
        """`unknown` counts as a miss."""
        return self.verdict == self.truth

    @property
    def falsely_blocked(self):
        """The verdict is worse than the truth. On a delegate, that includes a fallback that does not happen."""
        return not self.agrees and (
            self.verdict == "blocked" or (self.verdict, self.truth) == ("partial", "runs")
        )


def compare_with_loads(paths, wheels):
    """For each release in `wheels`, an Outcome for each model."""
    errors = {release: wheel.load_errors(paths) for release, wheel in wheels.items()}
    outcomes = {release: [] for release in wheels}
    for index, path in enumerate(paths):
        results = {result.target: result for result in analyze(path).compatibility}
        for release in wheels:
            result = results[f"ort-cpu-{release}"]
            reason = result.issues[0].reason if result.issues else None
            outcomes[release].append(Outcome(path.stem, result.verdict, reason, errors[release][index]))
    return outcomes
