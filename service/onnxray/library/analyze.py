"""`onnxray.analyze`: the report of a model."""

import os
from collections.abc import Sequence

from onnxray import report
from onnxray.library.errors import argument_errors
from onnxray.library.results import Shown
from onnxray.library.sources import (
    Dims,
    FilePath,
    ModelSource,
    Shapes,
    Values,
    Workspace,
    input_sizes,
    one_or_many,
)
from onnxray.render.report import report_outline
from onnxray.targets import TargetError, check_targets, load_target
from onnxray.text.blocks import Block


class Report(Shown, report.Report, dict=True, gc=True):
    name = "model"
    lists_issues = False

    def outline(self) -> list[Block]:
        return report_outline(self, self.name, with_issues=self.lists_issues)

    def _gist(self) -> str:
        return f"{self.name}, {self.in_brief}"


def analyze(
    model: ModelSource,
    *,
    dims: Dims = None,
    shapes: Shapes = None,
    values: Values = None,
    target: FilePath | Sequence[FilePath] = (),
) -> Report:
    """Reports a model's structure, size, faults and compatibility, without running it.

    `dims` gives sizes to named dimensions, `shapes` to whole inputs, and `values` sets small inputs. With a
    `target`, or several, only those are judged. Raises ModelError for a file that is no model.
    """
    sizes = input_sizes(dims, shapes, values)
    with argument_errors(TargetError, option="--target"):
        targets = [load_target(os.fspath(each)) for each in one_or_many(target)]
    with Workspace() as workspace:
        file = workspace.model(model)
        analysed = file.analyze(sizes)
    if targets:
        analysed.compatibility = check_targets(analysed, targets)
    return Report.of(analysed, name=file.given_as, lists_issues=bool(targets))
