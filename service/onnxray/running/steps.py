"""Keeps account of the steps of a run, so that none that a policy's rule depends on is lost silently.

Three things can stop a step, and they are never mixed:

- The model. That is a finding. A crash counts only if a second try crashes too.
- The machine: a killed process, or a file that cannot be read or written. Then the whole try is void. The runtime's
  process keeps a list of these, so a step that catches the exception cannot hide one.
- A limit, or something that onnxray cannot do. That is a `cut_short` finding, and also one of the run's `gaps`
  unless the step is optional. A rule that needs what is missing fails.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxray.report.findings import Finding
from onnxray.report.runs import Gap, GapKind, Run
from onnxray.running.findings import MORE_MEMORY, MORE_TIME, run_finding
from onnxray.running.runtimes.base import RuntimeFailure
from onnxray.running.session.client import Interruptions, OutOfTimeError


def advice_on(error: Exception) -> str:
    """Says which limit to raise, if the error is that one was met."""
    if isinstance(error, OutOfTimeError):
        return MORE_TIME
    return MORE_MEMORY if isinstance(error, RuntimeFailure) and error.cause == "memory" else ""


class Steps:
    def __init__(self, run: Run, interruptions: Interruptions, explain: Callable[[Exception], str]) -> None:
        self._run = run
        self._interruptions = interruptions
        self._explain = explain
        # The `cut_short` findings that are a gap already, or need not be.
        self._accounted: list[Finding] = []
        self._timeouts_accounted: list[OutOfTimeError] = []

    @contextmanager
    def needed(self, what_is_missing: str, kind: GapKind | None = "checks") -> Iterator[None]:
        """Wraps a step that can raise a finding, or that gives figures from part of the inputs if it stops early.

        It leaves a gap if it fails, adds a `cut_short` finding, or meets the time limit, even if it catches that.
        """
        first_finding, first_timeout = len(self._run.findings), len(self._interruptions.timeouts)
        try:
            yield
        except Exception as error:
            self._interruptions.note(error)
            self._run.findings.append(
                run_finding("cut_short", f"{what_is_missing}. {self._explain(error)}", advice_on(error))
            )
        else:
            self._report_caught_timeout(what_is_missing, first_timeout)
        self._timeouts_accounted += self._interruptions.timeouts[first_timeout:]
        self._account(first_finding, kind)

    @contextmanager
    def optional(self, what_is_missing: str) -> Iterator[None]:
        """Wraps a step that only explains, such as the search for suspects, or whose figure stays None if it fails."""
        with self.needed(what_is_missing, None):
            yield

    def skip(self, message: str) -> None:
        """Says that an optional step was left out."""
        self._run.findings.append(run_finding("cut_short", message))
        self._accounted.append(self._run.findings[-1])

    def finish(self) -> None:
        """Makes a gap of whatever was cut short outside any step."""
        self._account(0, "checks")
        has_gap = any(gap.kind != "self_checks" for gap in self._run.gaps or ())
        if self._run.outcome != "not_tried" and not has_gap:
            self._report_caught_timeout("Not every check was made", 0)
            self._account(0, "checks")

    def _report_caught_timeout(self, what_is_missing: str, first: int) -> None:
        for timeout in self._interruptions.timeouts[first:]:
            if timeout not in self._timeouts_accounted:
                self._run.findings.append(
                    run_finding("cut_short", f"{what_is_missing}. {timeout.message}", MORE_TIME)
                )
                return

    def _account(self, first: int, kind: GapKind | None) -> None:
        for finding in self._run.findings[first:]:
            if finding.code == "cut_short" and finding not in self._accounted:
                self._accounted.append(finding)
                if kind is not None:
                    self._run.gaps = [*(self._run.gaps or ()), Gap(kind, finding.message, finding.advice)]
