"""The part of a fix that its target asks for: rewriting by the target's facts, and then asking its real engine."""

from contextlib import ExitStack
from pathlib import Path

from onnxray.fixing.draft.model import Draft
from onnxray.fixing.engine.check import Engine, NoEngineError, start_engine
from onnxray.fixing.engine.search import EngineSearch
from onnxray.fixing.errors import BlockedError, CannotFixError, EngineFaultError
from onnxray.fixing.targeting.unreached import fit_every_branch
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.checks import blocking_obstacles, figures_of
from onnxray.fixing.verify.probes import has_branches
from onnxray.fixing.verify.reference import Original
from onnxray.report.fixes import Fix
from onnxray.report.runs import Run
from onnxray.running import Model
from onnxray.running.findings import bounded
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target, builtin_targets, check_targets, correct_by_run

_MOST_LISTED_ISSUES = 5


class TargetStep:
    """The engine's process ends with `stack`."""

    def __init__(
        self,
        fix: Fix,
        draft: Draft,
        target: Target,
        reference: Original,
        stack: ExitStack,
        scratch: Path,
        unconfined: bool,
    ) -> None:
        self._fix = fix
        self._draft = draft
        self._target = target
        self._reference = reference
        self._engine: Engine | None = None
        self._why_not_verified: str | None = None
        self._run: Run | None = None  # Of the draft as it stands, if the engine answered it correctly.
        try:
            self._engine = stack.enter_context(start_engine(target, draft.process, scratch, unconfined))
        except NoEngineError as error:
            self._why_not_verified = str(error)

    @property
    def ran_on_engine(self) -> bool:
        """Whether the engine ran the draft and showed no fault."""
        return self._run is not None

    def rewrite(self) -> None:
        """Raises CannotFixError if the target is predicted to refuse the draft, and its engine does not disagree."""
        try:
            fit_every_branch(self._draft, self._target, self._reference, self._fix.options)
        except BlockedError as predicted:
            if not self._can_overrule():
                raise
            try:
                self._search(None, None)
            except (EngineFaultError, NoEngineError):
                raise predicted from None

    def check_on_engine(self, result: Model) -> bool:
        """Returns whether the draft had to change, and so must be verified again. Raises CannotFixError."""
        self._run = None
        if self._engine is None or self._engine.is_reference:
            return False
        before, comparison = self._draft.changes.records(), self._fix.comparison
        try:
            self._search(result, comparison.relative_error if comparison and self._fix.options.int8 else None)
        except NoEngineError as error:
            self._why_not_verified = str(error)
        return self._draft.changes.records() != before

    def conclude(self, result: Model) -> None:
        """Fills in the verdict. Raises CannotFixError if the target is predicted to refuse the result."""
        fix, engine = self._fix, self._engine
        (entry,) = check_targets(result.report, [self._target], offers_a_fix=False)
        if entry.verdict == "blocked" and not (self._run and self._can_overrule()):
            raise CannotFixError(*blocking_obstacles(self._draft, result.report, entry))
        if self._run:
            (entry,) = correct_by_run([entry], self._run)
        fix.after = figures_of(result.report, entry)
        if entry.verdict != "runs":
            fix.notes.append(entry.message)
            fix.notes += [
                each.reason for each in entry.issues[:_MOST_LISTED_ISSUES] if each.effect != "warning"
            ]
        if not self._run and has_branches(result.report) and self._has_unreached_nodes(result):
            fix.notes.append(
                "A branch never ran unless it was forced to, which was done only to verify its rewrites, and on the "
                "CPU. Give samples that take it."
            )
        why_not = self._why_not_verified or self._empty_output_in_words()
        if engine and not why_not:
            fix.target_runtime = engine.identity
        else:
            fix.notes.append(f"The verdict for {self._target.id} is a prediction. {why_not}")

    def _search(self, written: Model | None, int8_error: float | None) -> None:
        assert self._engine is not None
        reference = self._reference
        # The engine's own variations of size do not seek the branches that these take.
        trials = reference.trials_with("sizes") if self._draft.has_subgraphs else reference.trials
        search = EngineSearch(
            self._draft, self._engine, self._target, trials, reference.probes("values"), int8_error
        )
        tried = search.run(written)
        self._run, self._why_not_verified = tried.run, tried.why_unverified
        self._fix.notes += search.notes + tried.notes

    def _has_unreached_nodes(self, result: Model) -> bool:
        with self._draft.scratch() as folder:
            staged = StagedModel(result, folder, self._draft.process)
            return bool(unreached_values(staged, self._reference.trials_with("sizes")))

    def _empty_output_in_words(self) -> str | None:
        """Two empty answers agree whatever the engine computed. The same program needs no answer as proof."""
        empty = self._reference.empty_outputs
        if not empty or (self._engine and self._engine.is_reference and self._reference.is_same_program):
            return None
        return bounded(f'The output "{empty[0]}" was always empty.')

    def _can_overrule(self) -> bool:
        """A run outranks a prediction, but not a team's own limits, and says nothing of a branch that it skips."""
        is_built_in = self._target.id in builtin_targets()
        is_other_engine = self._engine is not None and not self._engine.is_reference
        return is_other_engine and is_built_in and not self._draft.has_subgraphs
