"""Uploading, finding, deleting and analysing again."""

from collections.abc import Sequence
from typing import Any

import marshmallow as ma
from flask import request
from werkzeug.datastructures import MultiDict

from onnxray.registry import records
from onnxray.registry.errors import Invalid
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.kinds import MODELS
from onnxray.registry.jobs import queue
from onnxray.registry.records import Window
from onnxray.registry.search import VersionQuery
from onnxray.registry.versions import edits, uploads
from onnxray.report.input_sizes import InputSizes, parse_dims, parse_shapes, parse_values
from onnxray.web.api import bodies
from onnxray.web.api.answers import Version, linked_version, list_of, listing
from onnxray.web.api.parameters import (
    Parameters,
    Text,
    VersionSearch,
    checked_by,
    load_query,
    repeated,
    wait_field,
)
from onnxray.web.api.receiving import receive, upload_folder
from onnxray.web.api.routes import BINARY, NOTHING, VERSION, BodySpec, ResponseSpec, Routes
from onnxray.web.context import current_access, current_catalog, current_registry

routes = Routes("versions", __name__, description="Each upload is a version, and never changes.")

_Created = tuple[Version, int, dict[str, str]]
_PENDING, _ENDED = "The analysis is still pending.", "The analysis has ended; see `status`."
_FORM = {
    "type": "object",
    "required": ["model"],
    "properties": {"model": BINARY, "data": {"type": "array", "items": BINARY}},
}


class Waiting(Parameters):
    wait = wait_field("Seconds to hold the answer until the analysis ends. It may come sooner.")


class Deletion(Parameters):
    with_model = ma.fields.Boolean(
        load_default=False,
        metadata={
            "description": "Also delete the model if it then has no version, no policy and no samples."
        },
    )


class Reanalysis(Waiting):
    dim = repeated(Text(longest=1000), "`NAME=VALUE`: the size of a named dimension.", "batch_size=1", 500)
    shape = repeated(Text(longest=1000), "`INPUT=1x3x224x224`: the shape of an input.", "image=1x3x8x8", 500)
    value = repeated(
        Text(longest=1000), "`INPUT=VALUE`: the value of a small input.", "use_cache_branch=false", 500
    )

    @ma.post_load
    def _sizes(self, values: dict[str, Any], **_: Any) -> dict[str, Any]:
        sizes = InputSizes(
            checked_by(parse_dims, values, "dim"),
            checked_by(parse_shapes, values, "shape"),
            checked_by(parse_values, values, "value"),
        )
        return values | {"sizes": sizes}


class UploadParameters(Reanalysis):
    version = Text("The label. By default, the model's next integer.")
    commit = Text("The commit that it was built from.", "9fceb02")
    branch = Text("Its branch.", "main")
    pull_request = Text("The pull request's number, if the build is of one.", "17", longest=64)
    base_branch = Text("The branch that the pull request would be merged into.", "main")
    gated = ma.fields.Boolean(
        load_default=False,
        metadata={"description": "The build will record a verdict. Until one passes, this is no baseline."},
    )
    run = ma.fields.Boolean(
        load_default=True, metadata={"description": "Whether to run it once it is analysed."}
    )
    samples = Text("A sample set of the model, to stand in for `default` in this version's runs.")
    build_url = Text(
        "The build's page.",
        "https://ci.example.com/builds/7",
        longest=2000,
        checks=[ma.validate.Regexp(r"^https?://", error="Must start with http:// or https://.")],
    )
    tag = repeated(Text(longest=1200), "`KEY=VALUE`.", "team=search")
    sha256 = Text(
        "If given, the model file or its archive must have this digest.",
        checks=[ma.validate.Regexp(r"^[0-9a-fA-F]{64}$", error="Must be 64 hexadecimal digits.")],
    )

    @ma.post_load
    def _tags(self, values: dict[str, Any], **_: Any) -> dict[str, Any]:
        return values | {"tags": checked_by(_parse_tags, values, "tag")}


@routes.operation(
    "POST /models/<model>/versions",
    ResponseSpec(Version, {201: _ENDED, 202: _PENDING, 200: "These bytes are this version already."}),
    scope="write",
    query=UploadParameters,
    body=BodySpec({"application/octet-stream": {"schema": BINARY}, "multipart/form-data": {"schema": _FORM}}),
    errors=(409, 507),
)
def upload_version(options: dict[str, Any], model: str) -> _Created:
    """Upload a model

    The body is the file, whatever its Content-Type, or a form with one `model` part and any `data` parts.
    Zip, tar and gzip are recognised by content. A form may also carry the parameters. Retries are safe.
    The same files with other sizes are another version, so they cannot have the same label.
    A version that failed gives up its label. One that lacks data gives it to the same model with that data.
    """
    registry, access = current_registry(), current_access()
    MODELS.check_names(access, model, options.get("version"))
    queue.check_room(registry, "analyses")
    with upload_folder() as folder:
        received = receive(folder, registry.settings)
        options = with_form_fields(UploadParameters(), received.fields)
        check_digest(options.get("sha256"), received.sent_sha256, received.content.model.sha256)
        upload = uploads.Upload(model, received.content, options.get("samples"), **push_fields(options))
        version, created = uploads.accept(registry, access, upload)
    return _after_waiting(
        version, options["wait"], pending=202 if created else 200, ended=201 if created else 200
    )


@routes.operation("GET /versions", list_of(Version), query=VersionSearch)
def search_versions(search: tuple[Window, VersionQuery]) -> object:
    """Search the versions of all models

    Newest first. Every filter must hold.
    """
    window, query = search
    return listing(current_catalog().versions(None, query, window), linked_version)


@routes.operation("GET /models/<model>/versions", list_of(Version), query=VersionSearch)
def list_versions(search: tuple[Window, VersionQuery], model: str) -> object:
    """List a model's versions

    Newest first. Every filter must hold.
    """
    window, query = search
    return listing(current_catalog().versions(model, query, window), linked_version)


@routes.operation(f"GET {VERSION}", Version, query=Waiting)
def get_version(options: dict[str, float], model: str, ref: str) -> Version:
    """Get a version"""
    catalog = current_catalog()
    return linked_version(catalog.wait(catalog.version(model, ref), options["wait"]))


@routes.operation(f"DELETE {VERSION}", NOTHING, scope="admin", query=Deletion, errors=(409,))
def delete_version(options: dict[str, bool], model: str, ref: str) -> None:
    """Delete a version

    With its report, and the files that no other version uses. One that has an alias is refused.
    """
    edits.delete_version(current_registry(), current_access(), model, ref, with_model=options["with_model"])


@routes.operation(f"POST {VERSION}/discard", NOTHING, scope="write", errors=(409,))
def discard_version(model: str, ref: str) -> None:
    """Discard a failed upload

    Deletes a version whose analysis failed or that lacks data. The model goes too if it has no other version, no
    policy and no samples.
    """
    edits.discard_version(current_registry(), current_access(), model, ref)


@routes.operation(
    f"POST {VERSION}/reanalyze",
    ResponseSpec(Version, {200: _ENDED, 202: _PENDING}),
    scope="write",
    query=Reanalysis,
    errors=(410, 429),
)
def reanalyze_version(options: dict[str, Any], model: str, ref: str) -> _Created:
    """Analyse a version again

    At other sizes, or after an upgrade. The old report stays until the new one is stored. If the new analysis
    fails, the old report stands and `error` says why.
    """
    current_catalog().version(model, ref)
    if bodies.document().strip() not in (b"", b"{}"):
        raise Invalid(
            "invalid_body", "This takes no body. Give the sizes in the query, as in ?dim=batch_size=4."
        )
    version = edits.reanalyze(current_registry(), current_access(), model, ref, options["sizes"])
    return _after_waiting(version, options["wait"], pending=202, ended=200)


def _after_waiting(version: records.Version, seconds: float, *, pending: int, ended: int) -> _Created:
    linked = linked_version(current_catalog().wait(version, seconds))
    return linked, pending if linked.pending else ended, {"Location": linked.links.self}


def with_form_fields(schema: UploadParameters, fields: MultiDict[str, str]) -> Any:
    """Loads the parameters of the query together with those of the form."""
    return load_query(schema, MultiDict([*request.args.items(multi=True), *fields.items(multi=True)]))


def push_fields(options: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a `Push`, given an upload's parameters."""
    if "base_branch" in options and "pull_request" not in options:
        raise Invalid("invalid_parameter", "base_branch belongs to a pull request. Give pull_request too.")
    origin = Origin(
        options.get("branch"), options.get("pull_request"), options.get("base_branch"), options["gated"]
    )
    same_name = {name: options.get(name) for name in ("commit", "build_url", "tags", "sizes", "run")}
    return {"label": options.get("version"), "origin": origin, **same_name}


def check_digest(wanted: str | None, sent: str, unpacked: str | None = None) -> None:
    if wanted and wanted.lower() not in (sent, unpacked):
        raise Invalid(
            "checksum_mismatch",
            f"What arrived has the SHA-256 {sent}, not {wanted}. Nothing was stored.",
        )


def _parse_tags(texts: Sequence[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise ValueError(f"{text!r}: a tag is KEY=VALUE, such as team=search.")
        if tags.setdefault(key, value) != value:
            raise ValueError(f"{key!r} is given twice.")
    return tags
