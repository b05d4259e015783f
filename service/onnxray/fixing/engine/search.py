"""Try other forms of the nodes that an engine refuses or gets wrong, until it answers correctly."""

from collections.abc import Iterator
from contextlib import suppress

import onnx_ir as ir

from onnxray.fixing.cleanup.steps import inline_functions, tidy
from onnxray.fixing.draft.graphs import name_of, subgraphs
from onnxray.fixing.draft.model import Checkpoint, Draft
from onnxray.fixing.engine.check import Engine, EngineFault, NearTieError, NoEngineError, Trying
from onnxray.fixing.engine.forms import Form, forms_of
from onnxray.fixing.errors import EngineFaultError
from onnxray.fixing.progress import report_progress
from onnxray.fixing.targeting.opsets import fold_leftovers
from onnxray.fixing.targeting.rewriting import RewriteLog, Rewriter
from onnxray.fixing.verify.branches import unreached_values
from onnxray.fixing.verify.probes import Probe
from onnxray.running import Model
from onnxray.running.compare.versions import NotComparableError
from onnxray.running.findings import MORE_TIME, bounded
from onnxray.running.inputs.trials import Trial
from onnxray.running.node_names import node_in_words
from onnxray.running.session.client import OutOfTimeError
from onnxray.running.session.staging import StagedModel
from onnxray.targets import Target
from onnxray.text.cleaning import clean_text
from onnxray.text.remedies import either

_MOST_ROUNDS, _ROUNDS_FOR_A_FAULT = 80, 8
_MOST_SUSPECTS = 3


class EngineSearch:
    """Its methods raise NoEngineError if the engine cannot judge a model."""

    def __init__(
        self,
        draft: Draft,
        engine: Engine,
        target: Target,
        trials: list[Trial],
        probes: list[Probe],
        int8_error: float | None = None,
    ) -> None:
        self.notes: list[str] = []  # One for each fault that another form has ended.
        self._draft = draft
        self._engine = engine
        self._target = target
        self._trials = trials
        self._probes = probes
        self._int8_error = int8_error
        self._rounds = 0
        self._unreached: set[str] = set()

    def run(self, written: Model | None = None) -> Trying:
        """Leaves the draft in a form that the engine answers correctly. Raises EngineFaultError.

        `written` is the draft as it stands, if that is on disk already.
        """
        tried = self._try(written)
        if tried.fault and inline_functions(self._draft):
            with suppress(NoEngineError):
                tried = self._try()
        if tried.fault:
            self._unreached = self._find_unreached()
        while fault := tried.fault:
            names = [name_of(node) for node in self._suspects(fault)]
            advice = "Write that part with other operators in the source model." if names else None
            try:
                found = self._get_past(fault) if self._rounds < _MOST_ROUNDS else None
            except OutOfTimeError:
                found, advice = None, either(MORE_TIME, advice)
            if found is None:
                reason = fault.reason + (" No other form that onnxray knows avoids that." if names else "")
                raise EngineFaultError(self._draft.obstacle(reason, advice, names))
            where = node_in_words(self._draft.origins.get(names[0], fault.nodes[0]))
            self.notes.append(bounded(f"Until {where} had another form: {fault.reason}"))
            tried = found
        return tried

    def _get_past(self, first: EngineFault) -> Trying | None:
        """Returns the first try that shows no fault at these nodes, or None with the draft as it was.

        Single forms come first, and then forms of the nodes that those made.
        """
        draft, start, last_round = self._draft, self._draft.snapshot(), self._rounds + _ROUNDS_FOR_A_FAULT
        origins = self._origins(list(map(name_of, self._suspects(first))))
        states: list[tuple[Checkpoint, EngineFault, frozenset[object]]] = [(start, first, frozenset())]
        for state, fault, used in states:
            draft.restore(state)
            for name, key, form in list(self._forms(self._suspects(fault))):
                if self._rounds >= last_round or (name, key) in used:
                    continue
                draft.restore(state)
                if not (changed := self._apply(name, form)):
                    continue
                try:
                    tried = self._try()
                except NearTieError:
                    raise
                except (
                    NotComparableError,
                    NoEngineError,
                ):  # A known fault stands until the engine is seen right.
                    continue
                if (after := tried.fault) is None:
                    return tried
                blamed = self._origins(list(map(name_of, self._suspects(after))))
                is_refused_anew = first.has_answered and not after.has_answered
                if blamed and not is_refused_anew and blamed.isdisjoint(origins | self._origins(changed)):
                    return tried
                states.append((draft.snapshot(), after, used | {(name, key)}))
        draft.restore(start)
        return None

    def _forms(self, suspects: list[ir.Node]) -> Iterator[tuple[str, object, Form]]:
        facts = self._draft.analyse()
        for suspect in suspects[:_MOST_SUSPECTS]:
            for node in (suspect, *(inner for graph in subgraphs(suspect) for inner in graph.all_nodes())):
                if use := facts.use(node):
                    yield from ((name_of(node), key, form) for key, form in forms_of(use))

    def _apply(self, name: str, form: Form) -> list[str]:
        """Changes the node and all that are like it, which likely share its fault. Returns their names."""
        draft, history = self._draft, RewriteLog()
        facts = draft.analyse()
        use = next(facts.use(node) for node in draft.nodes() if node.name == name)
        rewriter = Rewriter(draft, facts, self._target, history)
        alike = [
            node
            for node in draft.nodes()
            if facts.use(node) == use and self._unreached.isdisjoint(map(name_of, node.outputs))
        ]
        changed = [name_of(node) for node in alike if form(rewriter, node)]
        if changed:
            tidy(draft)
            fold_leftovers(draft, draft.analyse(), history)
        return changed

    def _try(self, written: Model | None = None) -> Trying:
        self._rounds += 1
        report_progress(f"Running it on {self._engine.identity.in_words}, round {self._rounds}")
        with self._draft.scratch() as folder:
            model = written or self._draft.write(folder / "trial.onnx")
            return self._engine.try_model(model, folder, self._trials, self._probes, self._int8_error)

    def _find_unreached(self) -> set[str]:
        if not self._draft.has_subgraphs:
            return set()
        with self._draft.scratch() as folder:
            model = self._draft.write(folder / "trial.onnx")
            return unreached_values(StagedModel(model, folder / "staged", self._draft.process), self._trials)

    def _suspects(self, fault: EngineFault) -> list[ir.Node]:
        """Finds the draft's nodes by their outputs, since a node with no name is written with none."""
        makers = {clean_text(name_of(value)): node for node in self._draft.nodes() for value in node.outputs}
        names = (next((value.name for value in node.outputs if value.name), "") for node in fault.nodes)
        return [makers[name] for name in names if name and name in makers]

    def _origins(self, names: list[str]) -> set[object]:
        origins = self._draft.origins
        return {origins[name].id if name in origins else name for name in names}
