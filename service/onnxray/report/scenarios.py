"""Named input sizes and values, and a model's figures at them."""

from onnxray.report.base import Record
from onnxray.report.findings import Finding
from onnxray.report.input_sizes import InputSizes
from onnxray.report.structure import Summary


class Scenario(InputSizes):
    """One way in which a model is called, such as a language model's decoding step."""

    samples: str | None = None  # The name of the sample set to run it on.

    def __bool__(self) -> bool:
        return True  # Even with no sizes: it then stands for the automatic scenario of its name.


class ScenarioFigures(Record):
    summary: Summary
    findings: list[Finding]  # Only those that depend on the sizes: `unknown_dim`, `shape_error` and the like.
