"""`onnxray.diff`: what changed between two models."""

from onnxray import compare
from onnxray.library.results import Shown
from onnxray.library.sources import Dims, ModelSource, Shapes, Values, Workspace, input_sizes
from onnxray.render.diff import BRIEF, diff_outline
from onnxray.report import Report
from onnxray.report.input_sizes import InputSizes
from onnxray.text.blocks import Block


class Diff(Shown, compare.Diff, dict=True, gc=True):
    base_name = "base"
    head_name = "head"

    def outline(self, limit: int = BRIEF) -> list[Block]:
        return diff_outline(self, self.base_name, self.head_name, limit)

    def _gist(self) -> str:
        return self.headline


def diff(
    base: ModelSource | Report,
    head: ModelSource | Report,
    *,
    dims: Dims = None,
    shapes: Shapes = None,
    values: Values = None,
) -> Diff:
    """Says what changed from `base` to `head`, whatever their internal names. Either may be a report."""
    sizes = input_sizes(dims, shapes, values)
    (old, base_name), (new, head_name) = _analysed(base, "base", sizes), _analysed(head, "head", sizes)
    return Diff.of(compare.diff(old, new), base_name=base_name, head_name=head_name)


def _analysed(source: ModelSource | Report, side: str, sizes: InputSizes) -> tuple[Report, str]:
    if isinstance(source, Report):
        return source, side
    with Workspace() as workspace:
        file = workspace.model(source, side)
        return file.analyze(sizes), file.given_as
