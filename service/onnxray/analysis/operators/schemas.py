"""ONNX's definitions of its operators. Fetching one is slow, so each is kept for the life of the process."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import onnx
from onnx import FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from onnxray.report.base import DEFAULT_DOMAIN


@lru_cache(maxsize=4096)
def revisions(domain: str, op_type: str) -> tuple[OpSchema, ...]:
    """Return every revision of an operator, the newest first. There are none if ONNX does not define it."""
    onnx_domain = "" if domain == DEFAULT_DOMAIN else domain
    found = []
    version = 10_000  # Newer than any.
    while onnx.defs.has(op_type, version, onnx_domain):
        found.append(onnx.defs.get_schema(op_type, version, onnx_domain))
        version = found[-1].since_version - 1
    return tuple(found)


@lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int | None) -> OpSchema | None:
    """Return the revision that holds at an opset. No opset, or one newer than the installed onnx, gets the newest."""
    for schema in revisions(domain, op_type):
        if opset is None or schema.since_version <= opset:
            return schema
    return None


def body_opsets(schema: Any) -> list[int]:
    """Return the opsets for which ONNX defines the operator by a function. Its type stubs lack these fields."""
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]


def body_opset(schema: OpSchema, opset: int) -> int | None:
    """Return the opset of the function body that holds at `opset`."""
    return max((each for each in body_opsets(schema) if each <= opset), default=None)


def function_body(
    schema: Any, opset: int, call: NodeProto, types: Sequence[TypeProto]
) -> FunctionProto | None:
    """Return the function by which ONNX defines a call with these input types, if there is one."""
    version = body_opset(schema, opset)
    if version is None:
        return None
    if version in schema.context_dependent_function_opset_versions:
        try:
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [each.SerializeToString() for each in types]
            )
        except MemoryError:
            raise
        except Exception:  # Each builder refuses bad attributes with an error of its own kind.
            return None
    else:
        encoded = schema.get_function_with_opset_version(version)
    body = FunctionProto.FromString(encoded)
    return body if body.node else None
