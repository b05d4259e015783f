"""The stages that follow a run's checks: they measure, warn or explain, and a verdict may do without them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from onnxray.report.findings import Finding
from onnxray.report.runs import Run
from onnxray.report.stages import STAGES, Stage
from onnxray.running.checks import consistency, outputs
from onnxray.running.compare.engine_fault import blame_engine
from onnxray.running.compare.recorded import add_recorded_suspects
from onnxray.running.compare.reference import WrongAnswer
from onnxray.running.compare.versions import VersionComparer
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import Variations
from onnxray.running.measuring import Measurer
from onnxray.running.observing import Observations
from onnxray.running.repair.search import blame_attributes
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import SharedSession, StagedModel
from onnxray.running.steps import Steps


@dataclass(frozen=True)
class Checked:
    """What the checks of a model that ran leave for the stages."""

    seen: Observations
    variations: Variations
    first: Trial
    first_outputs: Feed  # With the runtime's optimisations, and with no rounding to float16.
    comparer: VersionComparer | None  # None unless it was compared with a base.
    wrong_answer: WrongAnswer | None


@dataclass
class Stages:
    run: Run
    head: StagedModel
    session: SharedSession
    steps: Steps
    measurer: Measurer
    checked: Checked
    choose: Callable[[list[Stage]], Collection[Stage]]  # Which of the pending stages are still wanted.
    seeks_attribute: bool
    reproducer: Path | None

    def perform(self, done: Collection[Stage]) -> None:
        """Performs the wanted stages in order. What one finds can make an earlier one wanted."""
        actions: dict[Stage, Callable[[], None]] = {
            "self_checks": self._check_against_itself,
            "latency": self._take_latency,
            "ratio": self._take_ratio,
            "suspects": self._find_suspects,
            "latency_causes": self._find_latency_causes,
            "profile": self._take_profile,
            "searches": self._search,
        }
        self._pending = [stage for stage in STAGES if stage not in done]
        while stage := next(iter(self._wanted()), None):
            if stage not in ("self_checks", "latency"):
                self.session.close()  # The others load copies of their own.
            actions[stage]()
            self._pending.remove(stage)

    def _wanted(self) -> list[Stage]:
        chosen = self.choose(list(self._pending)) if self._pending else ()
        return [stage for stage in self._pending if stage in chosen]

    def _check_against_itself(self) -> None:
        head, checked = self.head, self.checked
        flow, random = checked.seen.flow, checked.seen.random
        with self.steps.needed("Another batch was not tried", "self_checks"):
            self._add(
                consistency.batch_finding(head, flow, self.session.opened(), checked.variations, random)
            )
        self.session.close()
        if head.process.is_reference:
            with self.steps.needed("The model was not run without optimisations", "self_checks"):
                self._add(
                    consistency.optimizer_finding(head, flow, checked.first, checked.first_outputs, random)
                )

    def _take_latency(self) -> None:
        with self.steps.optional("Latency was not measured"):
            session, feed = self.session.opened(), self.checked.first.feed
            session.run(feed)
            self.measurer.take_latency(session, feed, lambda: "latency" in self._wanted())

    def _take_ratio(self) -> None:
        if comparer := self.checked.comparer:
            comparer.add_ratio(lambda: "ratio" in self._wanted())

    def _find_suspects(self) -> None:
        seen = self.checked.seen
        with self.steps.optional("No suspects were found"):
            add_recorded_suspects(self.run, self.head.on_cpu, seen.flow, seen.ran)
        if comparer := self.checked.comparer:
            comparer.add_suspects()

    def _find_latency_causes(self) -> None:
        if comparer := self.checked.comparer:
            comparer.add_latency_causes()

    def _take_profile(self) -> None:
        with self.steps.optional("No profile was taken"):
            self.measurer.take_profile(self.checked.first.feed)
        if not self.head.process.is_reference:
            self._add(outputs.limits_finding(self.head.process.identify(), bool(self.measurer.profile)))

    def _search(self) -> None:
        seen = self.checked.seen
        if (wrong := self.checked.wrong_answer) and (comparison := self.run.reference):
            what = "The node that the runtime gets wrong was not found"
            with self.steps.optional(what):
                if reason := blame_engine(comparison, self.head, seen.flow, wrong, self.reproducer):
                    self.steps.skip(f"{what}. {reason}")
        if self.seeks_attribute:
            what = "No wrong attribute was found"
            with self.steps.optional(what):
                if undone := blame_attributes(self.run, self.head.on_cpu, seen.flow, seen.ran):
                    self.steps.skip(f"{what}. {undone}")

    def _add(self, finding: Finding | None) -> None:
        if finding:
            self.run.findings.append(finding)
