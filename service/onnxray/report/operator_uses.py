"""What targets need to know of a model's operators, so that they can judge a stored report without onnx."""

from onnxray.report.base import Record


class OperatorUses(Record):
    by_node: list[int] = []
