"""What ONNX's schemas say of the operators in a model, kept in the report for readers that have no onnx."""

from functools import lru_cache

from onnx.defs import OpSchema

from onnxray.analysis.facts import Facts
from onnxray.analysis.reading.attributes import plain_attribute
from onnxray.report.base import Json


def _schemas(facts: Facts) -> dict[str, OpSchema]:
    operators = facts.steps_by_operator.items()
    return {
        f"{domain}::{op_type}": schema
        for (domain, op_type), steps in operators
        if (schema := steps[0].schema)
    }


def attribute_defaults(facts: Facts) -> dict[str, dict[str, Json]]:
    return {name: dict(_defaults(schema)) for name, schema in _schemas(facts).items() if _defaults(schema)}


def input_names(facts: Facts) -> dict[str, list[str]]:
    return {name: [formal.name for formal in schema.inputs] for name, schema in _schemas(facts).items()}


@lru_cache(maxsize=4096)
def _defaults(schema: OpSchema) -> dict[str, Json]:
    defaults = {name: attribute.default_value for name, attribute in schema.attributes.items()}
    return {name: plain_attribute(default) for name, default in defaults.items() if default.type}
