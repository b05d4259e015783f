"""One declaration for each operation gives its access rule, validation, serialisation and description."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import marshmallow as ma
import msgspec
import msgspec.inspect as types
from flask import request
from flask_smorest import Blueprint

from onnxray.registry.access import Scope
from onnxray.text import names
from onnxray.web.api import examples
from onnxray.web.api.parameters import Parameters, load_query
from onnxray.web.guard import View, needs
from onnxray.web.problems import MEDIA_TYPE, Problem

# Marshmallow schemas derived from record types, so that one declaration both serialises and documents.


_SCALARS: dict[type[types.Type], tuple[type[ma.fields.Field[Any]], str]] = {
    types.BoolType: (ma.fields.Boolean, "boolean"),
    types.DateTimeType: (ma.fields.DateTime, "string"),
    types.FloatType: (ma.fields.Float, "number"),
    types.IntType: (ma.fields.Integer, "integer"),
    types.StrType: (ma.fields.String, "string"),
}


class _RecordSchema(ma.Schema):
    def dump(self, obj: Any, *, many: bool | None = None) -> Any:
        """msgspec follows the same declaration, many times as fast."""
        return msgspec.to_builtins(obj)


@cache
def schema_of(record: type[msgspec.Struct]) -> type[ma.Schema]:
    info = types.type_info(record)
    assert isinstance(info, types.StructType)
    omits = record.__struct_config__.omit_defaults
    fields = {
        each.encode_name: _field(each.type, required=each.required or not omits) for each in info.fields
    }
    # Without `Meta`, apispec would say that no other field may ever appear.
    meta = type("Meta", (), {"unknown": ma.INCLUDE, "register": False})
    doc = inspect.cleandoc(record.__doc__) if record.__doc__ else None
    return type(record.__name__, (_RecordSchema,), {**fields, "Meta": meta, "__doc__": doc})


def narrowed(record: type[msgspec.Struct], name: str, *left_out: str) -> type[msgspec.Struct]:
    """A record type like another, without some of its fields. `narrow` makes its instances."""
    kept = [
        (field.name, field.type) for field in msgspec.structs.fields(record) if field.name not in left_out
    ]
    return msgspec.defstruct(name, kept)


def narrow(record: msgspec.Struct, into: type[msgspec.Struct]) -> msgspec.Struct:
    return into(*(getattr(record, name) for name in into.__struct_fields__))


def _field(kind: types.Type, **options: Any) -> ma.fields.Field[Any]:
    match kind:
        case types.UnionType():
            return _union(kind, options)
        case types.StructType(cls=record):
            # Late, since a tree holds itself.
            return ma.fields.Nested(lambda: schema_of(record)(), **options)
        case types.CollectionType(item_type=item):
            return ma.fields.List(_field(item), **options)
        case types.TupleType(item_types=items):
            return ma.fields.List(
                _field(items[0] if len(set(map(repr, items))) == 1 else types.AnyType()), **options
            )
        case types.DictType(value_type=value):
            return ma.fields.Dict(ma.fields.String(), _field(value), **options)
        case types.LiteralType(values=values):
            return ma.fields.String(validate=ma.validate.OneOf(values), **options)
        case types.BytesType():
            return ma.fields.String(metadata={"contentEncoding": "base64"}, **options)
        case types.AnyType():
            return ma.fields.Raw(**options)
    return _SCALARS[type(kind)][0](**options)


def _union(kind: types.UnionType, options: dict[str, Any]) -> ma.fields.Field[Any]:
    members = [member for member in kind.types if not isinstance(member, types.NoneType)]
    if len(members) == 1:
        return _field(members[0], allow_none=True, **options)
    if not all(type(member) in _SCALARS for member in members):
        return ma.fields.Raw(**options)
    names = [_SCALARS[type(member)][1] for member in members] + ["null"] * kind.includes_none
    return ma.fields.Raw(metadata={"type": names}, **options)


PREFIX = "/api/v1"
VERSION = "/models/<model>/versions/<ref>"
BUNDLE = "/bundles/<bundle>"
RELEASE = f"{BUNDLE}/versions/<ref>"

TEXT = {"type": "string"}
BINARY = {"type": "string", "format": "binary"}

_PROBLEMS = {
    400: ("BadRequest", "bad_request", "The request is not valid HTTP, or its URL is too long."),
    401: ("Unauthorized", "token_required", "The token is missing, unknown or revoked."),
    403: ("Forbidden", "insufficient_scope", "The token may not do this."),
    404: ("NotFound", "model_not_found", "It does not exist, or lies outside the token's pattern."),
    408: ("Stalled", "upload_stalled", "The body stopped coming."),
    409: ("Conflict", "analysis_pending", "Its present state does not allow this."),
    410: ("Gone", "files_dropped", "The version's files are no longer kept."),
    412: ("Changed", "policy_changed", "It has changed since the revision that If-Match names."),
    413: ("TooLarge", "limit_exceeded", "The body is larger than the limit."),
    422: ("Invalid", "invalid_parameter", "A parameter or the body is not valid."),
    429: ("Busy", "queue_full", "The service is busy. Try again after Retry-After seconds."),
    503: ("Unavailable", "database_unavailable", "The database or storage is failing. Try again."),
    507: ("StorageFull", "storage_full", "Storage is full."),
}
_PATH_PARAMETERS = {
    "model": ("The model's name.", "minilm", {"type": "string", "pattern": f"^{names.MODEL_NAME}$"}),
    "bundle": ("The bundle's name.", "whisper", {"type": "string", "pattern": f"^{names.MODEL_NAME}$"}),
    "ref": ("A version's label, an alias, or `latest`.", "latest", TEXT),
    "alias": ("The alias.", "production", {"type": "string", "pattern": f"^{names.LABEL}$"}),
    "target": ("The target's id.", "tensorrt", TEXT),
    "run": ("The run's id, or `latest`.", "latest", TEXT),
    "fix": ("The fix's id, or `latest`.", "latest", TEXT),
    "name": ("The name.", "default", {"type": "string", "pattern": f"^{names.LABEL}$"}),
    "delivery": ("As the list of deliveries gives it.", "msg_5f0c2a9e71b04c3d8e6f1a2b3c4d5e6f", TEXT),
    "job": ("As the claim gives it.", "12-1", TEXT),
    "sha256": ("The file's digest, as the job gives it.", "0" * 64, TEXT),
    "path": ("As the list of files gives it.", "model.onnx", TEXT),
    "node_id": ("Ids after those of the list are nodes of function bodies.", 0, {"type": "integer"}),
    "tensor_id": ("As the list of tensors gives it.", 0, {"type": "integer"}),
}


@dataclass(frozen=True)
class BodySpec:
    """Describes a body, which the view reads by itself."""

    content: Mapping[str, Any]  # OpenAPI's media type objects.
    required: bool = True


@dataclass(frozen=True)
class ResponseSpec:
    record: type[msgspec.Struct] | None = None
    statuses: Mapping[int, str] = field(default_factory=lambda: {200: "OK"})  # The first is the usual one.
    # Media types beside JSON, with their schemas.
    other_types: Mapping[str, Any] = field(default_factory=dict)


NOTHING = ResponseSpec(statuses={204: "Done."})


class Routes(Blueprint):  # type: ignore[misc]
    def operation(
        self,
        route: str,
        answer: ResponseSpec | type[msgspec.Struct],
        *,
        scope: Scope = "read",
        query: type[Parameters] | None = None,
        body: BodySpec | None = None,
        errors: tuple[int, ...] = (),
    ) -> Callable[[View], View]:
        """`route` reads "GET /path". With `query`, the view's first argument is what that schema loads."""
        method, path = route.split()
        answer = answer if isinstance(answer, ResponseSpec) else ResponseSpec(answer)
        schema = (query or Parameters)()
        variables = re.findall(r"(\w+)>", path)
        statuses = _error_statuses(errors, names_something=bool(variables), has_body=bool(body))

        def register(view: View) -> View:
            @wraps(view)
            def validated(**arguments: Any) -> Any:
                loaded = load_query(schema, request.args)
                return view(loaded, **arguments) if query else view(**arguments)

            described = self.doc(**_description(view.__name__, scope, query, body, statuses))(validated)
            self.add_url_rule(
                path,
                view_func=needs(scope)(self._answering(described, answer)),
                methods=[method],
                parameters=[_path_parameter(name) for name in variables],
            )
            return view

        return register

    def _answering(self, view: Callable[..., Any], answer: ResponseSpec) -> Callable[..., Any]:
        schema = schema_of(answer.record) if answer.record else None
        example = examples.ANSWERS.get(answer.record.__name__) if answer.record else None
        (usual, meaning), *others = answer.statuses.items()
        if schema or not answer.other_types:
            view = self.response(usual, schema, description=meaning, example=example)(view)
        for media_type, other in answer.other_types.items():
            view = self.alt_response(usual, schema=other, content_type=media_type, description=meaning)(view)
        for status, meaning in others:
            view = self.alt_response(status, schema=schema, description=meaning, success=True)(view)
        return view


def json_body(schema: type[ma.Schema], example: object, *, required: bool = True) -> BodySpec:
    return BodySpec({"application/json": {"schema": schema, "example": example}}, required)


def problem_responses() -> Iterator[tuple[str, dict[str, Any]]]:
    for status, (name, code, meaning) in _PROBLEMS.items():
        example = {"status": status, "title": name, "code": code, "detail": meaning, "request_id": "5f0c2a9e"}
        content = {MEDIA_TYPE: {"schema": schema_of(Problem), "example": example}}
        yield name, {"description": meaning, "content": content}


def _error_statuses(own: tuple[int, ...], *, names_something: bool, has_body: bool) -> set[int]:
    statuses = {400, 401, 403, 422, 503, *own}
    if names_something:
        statuses.add(404)
    if has_body:
        statuses.update((408, 413, 429))
    if 409 in own:  # It reads a report, and so may have to wait for a worker.
        statuses.add(429)
    return statuses


def _description(
    name: str, scope: Scope, query: type[Parameters] | None, body: BodySpec | None, errors: set[int]
) -> dict[str, Any]:
    description: dict[str, Any] = {
        "operationId": name,
        "x-scope": scope,
        "responses": {status: _PROBLEMS[status][0] for status in sorted(errors)},
    }
    if query:
        description["parameters"] = [{"in": "query", "schema": query}]
    if body:
        description["requestBody"] = {"required": body.required, "content": dict(body.content)}
    return description


def _path_parameter(name: str) -> dict[str, Any]:
    meaning, example, schema = _PATH_PARAMETERS[name]
    return {"in": "path", "name": name, "description": meaning, "example": example, "schema": dict(schema)}
