"""Run each trial once, and keep only what later steps need, so that memory does not grow with the cases."""

from collections import Counter
from dataclasses import dataclass, field

from onnxray.running.compare.decisions import LabelCounter
from onnxray.running.compare.outputs import OutputComparer
from onnxray.running.dataflow import Dataflow
from onnxray.running.inputs.padding import Padding
from onnxray.running.inputs.roles import input_roles
from onnxray.running.inputs.trials import Attempt, Trial
from onnxray.running.items import count_non_finite
from onnxray.running.runtimes.base import Feed


@dataclass
class Observations:
    flow: Dataflow
    expected: OutputComparer  # Of the outputs with those that the samples hold.
    labels: LabelCounter
    ran: list[Trial] = field(default_factory=list)
    first_outputs: Feed = field(default_factory=dict)
    failed: list[Attempt] = field(default_factory=list)
    random: set[str] = field(default_factory=set)  # The outputs that are random by design.
    non_finite_counts: Counter[str] = field(default_factory=Counter)
    # The first trial with NaN or infinity that its samples do not expect, with only the outputs that hold it.
    non_finite: Attempt | None = None

    def add(self, tried: Attempt) -> None:
        if tried.outputs is None:
            self.failed.append(tried)
            return
        trial, outputs = tried.trial, tried.outputs
        if not self.ran:
            self.first_outputs = outputs
        self.ran.append(trial)
        if trial.expected:
            if self.expected.padding is None:
                self.expected.padding = Padding(self.flow.report.summary, input_roles(self.flow), trial.feed)
            self.expected.add(trial, outputs, trial.expected)
        self.labels.add(trial, outputs)
        counts = {name: count_non_finite(item) for name, item in outputs.items()}
        self.non_finite_counts.update(counts)
        faulty = [
            name for name, count in counts.items() if count > count_non_finite(trial.expected.get(name))
        ]
        if faulty and self.non_finite is None:
            self.non_finite = Attempt(trial, {name: outputs[name] for name in faulty})
