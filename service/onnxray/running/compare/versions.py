"""Compare a model with a base on the same inputs: its outputs, its latency, and the nodes to blame."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np

from onnxray.report import Report
from onnxray.report.findings import Finding
from onnxray.report.graph import Node, Port
from onnxray.report.runs import (
    NOTICEABLE_ERROR,
    Comparison,
    OutputComparison,
    Ratio,
    RunOutput,
    VersionComparison,
)
from onnxray.running.checks.failures import read_failure
from onnxray.running.checks.outputs import random_outputs
from onnxray.running.compare.changed_samples import ChangedRow
from onnxray.running.compare.outputs import OutputComparer, pair_across_precision
from onnxray.running.compare.suspects import find_suspects, is_retrained
from onnxray.running.compare.varied import VariedComparison
from onnxray.running.dataflow import Dataflow
from onnxray.running.findings import MORE_TIME, as_sentence, run_finding
from onnxray.running.float16 import load_rounded, needs_rounding
from onnxray.running.inputs.given import numpy_dtype
from onnxray.running.inputs.trials import Trial
from onnxray.running.inputs.variations import Variations
from onnxray.running.items import is_float, type_name
from onnxray.running.latency_causes import measure_latency_causes
from onnxray.running.options import Model
from onnxray.running.runtimes.base import Feed, Item, LoadOptions, RuntimeFailure
from onnxray.running.session.client import CHUNK_BYTES, OutOfTimeError, RemoteSession, RuntimeProcess
from onnxray.running.session.staging import StagedModel
from onnxray.running.steps import Steps
from onnxray.running.timing import measure_ratio, thread_count

_LONGEST_WAIT_FOR_A_LOAD = 3


class NotComparableError(Exception):
    """Its message says why, as a sentence."""


class ComparedModel:
    def __init__(self, base: StagedModel, head: Model, threads: int = 1) -> None:
        self.staged = base
        self.threads = threads
        self.name = base.model.name
        self._head = head
        self.rounds_float16 = needs_rounding(base)
        self._session: RemoteSession | None = None
        self._own_process: RuntimeProcess | None = None
        self._loading: Callable[[], RemoteSession] | None = None
        self._refusal: NotComparableError | None = None
        # The head's name for each output of the base that it still has.
        self.head_outputs = pair_across_precision(base.report.summary.outputs, head.report.summary.outputs)

    @cached_property
    def has_same_files(self) -> bool:
        base, head = self.staged.model, self._head
        if base.data.keys() != head.data.keys():
            return False
        pairs = [(base.path, head.path), *((base.data[name], head.data[name]) for name in base.data)]
        try:
            return all(self._are_equal(old, new) for old, new in pairs)
        except OSError:
            return False

    def feed(self, head_feed: Feed) -> Feed:
        """Raises NotComparableError unless both take the same inputs, apart from names and precision."""
        ports = self.staged.report.summary.inputs
        names = pair_across_precision(ports, self._head.report.summary.inputs)
        for port in ports:
            if port.name not in names:
                raise NotComparableError(f'{self.name} has the input "{port.name}", and this model does not.')
        for name in head_feed.keys() - names.values():
            raise NotComparableError(f'This model has the input "{name}", and {self.name} does not.')
        return {port.name: self._converted(head_feed[names[port.name]], port) for port in ports}

    def begin_load(self) -> None:
        """Starts to load the base in a process of its own, where that saves time. `session` reports any failure."""
        if self.rounds_float16 or self.has_same_files:
            return
        sizes = (model.report.summary.weight_bytes for model in (self.staged, self._head))
        if process := self.staged.process.second(max(sizes)):
            self._own_process = process
            with suppress(RuntimeFailure, OSError):
                self._loading = self.staged.begin_load(LoadOptions(self.threads), process)

    def await_load(self) -> None:
        if self._own_process and self._loading:
            seconds = min(_LONGEST_WAIT_FOR_A_LOAD, self.staged.process.seconds_left() / 10)
            self._own_process.await_reply(max(seconds, 0))

    def session(self) -> RemoteSession:
        """Returns the loaded base. Raises NotComparableError."""
        if self._refusal:
            raise self._refusal
        if self._session is None or not self._session.is_open:
            loading, self._loading = self._loading, None
            try:
                self._session = loading() if loading else self._load()
            except OSError as error:
                raise NotComparableError(f"The files of {self.name} could not be read.") from error
            except RuntimeFailure as failure:
                self._refusal = self._explained("could not be loaded", failure)
                raise self._refusal from None
        return self._session

    def run(self, head_feed: Feed) -> Feed:
        """Returns its outputs by its own names. Raises NotComparableError."""
        feed = self.feed(head_feed)
        try:
            return self.session().run(feed)
        except OutOfTimeError:
            raise
        except RuntimeFailure as failure:
            raise self._explained("does not run on the same inputs", failure) from None

    def try_run(self, head_feed: Feed) -> Feed | None:
        """Returns its outputs by the head's names, or None if it is the same model or gives none."""
        try:
            outputs = None if self.has_same_files else self.run(head_feed)
        except (NotComparableError, RuntimeFailure):
            return None
        if outputs is None:
            return None
        return {self.head_outputs[name]: item for name, item in outputs.items() if name in self.head_outputs}

    def close(self) -> None:
        if self._own_process:
            self._own_process.stop()
            self._own_process = self._loading = None
        if self._session:
            self._session.close()

    def _load(self) -> RemoteSession:
        if self.rounds_float16:
            return load_rounded(self.staged, self.threads)
        return self.staged.load(LoadOptions(self.threads))

    def _are_equal(self, first: Path, second: Path) -> bool:
        if first.stat().st_size != second.stat().st_size:
            return False
        if first.samefile(second):
            return True
        with first.open("rb") as one, second.open("rb") as other:
            while chunk := one.read(CHUNK_BYTES):
                self.staged.process.check_time()
                if chunk != other.read(CHUNK_BYTES):
                    return False
        return True

    def _converted(self, item: Item, port: Port) -> Item:
        if (
            not isinstance(item, np.ndarray)
            or port.dtype in (None, type_name(item))
            or "(" in (port.dtype or "")
        ):
            return item
        kinds = [name.rstrip("0123456789").lstrip("bu") for name in (type_name(item), port.dtype or "")]
        if kinds[0] == kinds[1]:
            converted = item.astype(numpy_dtype(port.name, port.dtype or ""))
            is_exact = np.array_equal(converted, item)
            if is_exact or (is_float(item) and np.array_equal(np.isfinite(converted), np.isfinite(item))):
                return converted
        raise NotComparableError(
            f'{self.name} takes "{port.name}" as {port.dtype}, and this model as {type_name(item)}.'
        )

    def _explained(self, what: str, failure: RuntimeFailure) -> NotComparableError:
        return NotComparableError(
            as_sentence(f"{self.name} {what}: {read_failure(self.staged, failure).message}")
        )


def same_files_comparison(name: str, outputs: list[RunOutput]) -> VersionComparison:
    compared = [
        OutputComparison(output.name, None, None, None, 1.0, random=output.random)
        if output.dtype == "string"
        else OutputComparison(output.name, 1.0, 0.0, 0.0, 1.0, random=output.random)
        for output in outputs
    ]
    ratio = Ratio(1.0, 1.0, 1.0)
    return VersionComparison(
        cosine=1.0,
        relative_error=0.0,
        outputs=compared,
        version=name,
        latency_ratio=ratio,
        suspects=[],
        same_files=True,
    )


def comparing_threads(*reports: Report) -> int:
    """Returns how many threads both models get. Several would race where a scatter's indices repeat."""
    nodes = (node for report in reports for node in (*report.nodes, *report.function_nodes))
    return 1 if any(map(_may_repeat_indices, nodes)) else thread_count()


def _may_repeat_indices(node: Node) -> bool:
    return node.op_type.startswith("Scatter") and (
        node.attributes.get("reduction", "none") != "none"
        or any(each.constant == "never" for each in node.inputs[1:2])
    )


class VersionComparer:
    """`compare` comes first, and the other methods add to what it returned."""

    def __init__(self, head: StagedModel, base: ComparedModel, findings: list[Finding], steps: Steps) -> None:
        self._head = head
        self._base = base
        self._findings = findings
        self._steps = steps
        self.changed_rows: list[ChangedRow] = []

    def compare(
        self, trials: list[Trial], variations: Variations, loaded: RemoteSession
    ) -> VersionComparison:
        """Raises NotComparableError, or RuntimeFailure if the limits leave no room for it.

        The head's `loaded` session is used if it is open and on as many threads as the base, and else closed.
        """
        self._base.feed(trials[0].feed)  # Before anything is loaded.
        rounds, threads = needs_rounding(self._head), self._base.threads
        if rounds or threads != thread_count():
            loaded.close()
        self._base.session()

        def load() -> RemoteSession:
            return load_rounded(self._head, threads) if rounds else self._head.load(LoadOptions(threads))

        varied = VariedComparison(self._head, self._base, variations, load)
        with ExitStack() as stack:
            session = loaded if loaded.is_open else stack.enter_context(load())
            outputs, compared = self._compare_outputs(session, trials, variations)
            with self._steps.needed("Other sizes were not compared"):
                outputs = varied.add_to(outputs, session)
                self._findings += varied.findings_of_limits()
        self.changed_rows = varied.changed_rows or self.changed_rows
        if varied.failure:
            self._findings.append(varied.failure)
        self._timed_feed = next(trial.feed for trial in trials if trial in compared)
        self._worst_trial = varied.worst.trial if varied.worst else compared[0]
        self._comparison = VersionComparison(
            **msgspec.structs.asdict(outputs), version=self._base.name, latency_ratio=None
        )
        return self._comparison

    def add_ratio(self, is_wanted: Callable[[], bool]) -> None:
        """Both models get fresh sessions on one thread of one process, so that neither has an advantage."""
        comparison, feed = self._comparison, self._timed_feed

        def settles(ratio: Ratio) -> bool:
            comparison.latency_ratio = ratio
            try:
                return not is_wanted()
            finally:
                comparison.latency_ratio = None  # In case the rest fails.

        with self._steps.optional("The latency ratio was not measured"), ExitStack() as stack:
            base, head = (
                stack.enter_context(each.load(LoadOptions())) for each in (self._base.staged, self._head)
            )
            for session, own_feed in ((head, feed), (base, self._base.feed(feed))):
                session.run(own_feed)
                session.prepare(own_feed)
            comparison.latency_ratio = measure_ratio(head, base, self._head.process.seconds_left(), settles)

    def add_latency_causes(self) -> None:
        ratio, feed = self._comparison.latency_ratio, self._timed_feed
        if ratio and ratio.low > 1 and self._head.process.is_reference:
            with self._steps.optional("The cause of the slowdown was not found"):
                self._comparison.latency_causes = measure_latency_causes(
                    self._head, feed, self._base.staged, self._base.feed(feed)
                )

    def _compare_outputs(
        self, session: RemoteSession, trials: list[Trial], variations: Variations
    ) -> tuple[Comparison, list[Trial]]:
        """Returns the comparison and the trials that it covers, the one with the largest error first."""
        names = self._base.head_outputs
        comparer = OutputComparer(self._head.model, variations.padding)
        compared: list[Trial] = []
        random: set[str] = set()
        for trial, head_outputs, base_outputs in self._answers(session, trials):
            if not compared and (flow := Dataflow(self._base.staged.report)).random_outputs:
                random = random_outputs(flow, base_outputs, self._base.run(trial.feed))
            new = {name: head_outputs[name] for name in names.values()}
            old = {names.get(name, name): item for name, item in base_outputs.items()}
            comparer.add(trial, new, old)
            compared.append(trial)
        compared.sort(key=lambda trial: trial is not comparer.worst_trial)
        comparison = comparer.result({names[name] for name in random if name in names})
        self.changed_rows = comparer.changed_rows
        return comparison, compared

    def _answers(self, session: RemoteSession, trials: list[Trial]) -> Iterator[tuple[Trial, Feed, Feed]]:
        """Yields the head's and the base's outputs for each trial that both run in time."""
        reserve = self._head.process.seconds_left() / 3
        left_out, count = None, 0
        for trial in trials:
            if trial.draw and not count:
                break
            if count and self._head.process.seconds_left() < reserve:
                left_out = left_out if trial.draw else NotComparableError("There was no time for the others.")
                break
            try:
                base_outputs = self._base.run(trial.feed)
                head_outputs = session.run(trial.feed)
            except (NotComparableError, RuntimeFailure) as error:
                if not session.is_open or (isinstance(error, RuntimeFailure) and not trial.draw):
                    raise
                # A further draw that fails is our own guess gone wrong.
                left_out = left_out if trial.draw else NotComparableError(str(error))
                continue
            count += 1
            yield trial, head_outputs, base_outputs
        if left_out and not count:
            raise left_out
        if left_out:
            message = f"Only {count:,} of {len(trials):,} sets of inputs were compared. {left_out}"
            is_late = self._head.process.seconds_left() < reserve
            self._findings.append(run_finding("cut_short", message, MORE_TIME if is_late else ""))

    def add_suspects(self) -> None:
        comparison, trial = self._comparison, self._worst_trial
        if not any(map(_has_moved, comparison.outputs)):
            return
        if is_retrained(self._base.staged.report, self._head.report):
            message = f"No suspects were sought: nearly every weight differs from {self._base.name}, as after training."
            self._steps.skip(message)
            return
        with self._steps.optional("No suspects were found"):
            comparison.suspects, comparison.node_errors = find_suspects(
                self._head.on_cpu, trial.feed, self._base.staged.on_cpu, self._base.feed(trial.feed)
            )


def _has_moved(output: OutputComparison) -> bool:
    if output.random or output.mismatch == "missing":
        return False
    if output.relative_error is None:
        return output.agreement != 1
    return output.relative_error > NOTICEABLE_ERROR
