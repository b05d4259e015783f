"""Input sizes in a JSON body."""

from typing import Any

import marshmallow as ma

from onnxray.report.input_sizes import InputSizes, format_settings, parse_dims, parse_shapes
from onnxray.web.api.parameters import Text, checked_by


def by_name(values: ma.fields.Field[Any], meaning: str) -> ma.fields.Dict:
    most = ma.validate.Length(max=500)
    return ma.fields.Dict(Text(longest=1000), values, validate=most, metadata={"description": meaning})


def dims_field(meaning: str) -> ma.fields.Dict:
    return by_name(ma.fields.Integer(strict=True), meaning)


def shapes_field(meaning: str) -> ma.fields.Dict:
    return by_name(ma.fields.List(ma.fields.Integer(strict=True)), meaning)


def take_sizes(given: dict[str, Any]) -> InputSizes:
    """Removes `dims` and `shapes` from a loaded body. They pass through text, to meet the rules of a query."""
    texts = {kind: format_settings(given.pop(kind, {})) for kind in ("dims", "shapes")}
    return InputSizes(checked_by(parse_dims, texts, "dims"), checked_by(parse_shapes, texts, "shapes"))
