"""Bundles: uploading, listing and deleting their versions."""

from typing import Any

import msgspec

from onnxray.modelfile.parts import split_into_parts, without_outer_folder
from onnxray.registry.bundles import edits, reading, uploads
from onnxray.registry.bundles.reading import Bundle
from onnxray.registry.history.kinds import BUNDLES
from onnxray.registry.jobs import queue
from onnxray.registry.records import Window
from onnxray.report.base import Record
from onnxray.web.api.answers import VersionLinks, links_under, list_of, listing, version_links
from onnxray.web.api.parameters import ModelSearch, Paged, Text
from onnxray.web.api.receiving import receive_folder, upload_folder
from onnxray.web.api.routes import BINARY, BUNDLE, NOTHING, RELEASE, BodySpec, ResponseSpec, Routes
from onnxray.web.api.versions import UploadParameters, Waiting, check_digest, push_fields, with_form_fields
from onnxray.web.context import current_access, current_catalog, current_registry

routes = Routes("bundles", __name__, description="Several models that are released together.")

_FILES = {"type": "array", "items": BINARY}
_FORM = {"type": "object", "required": ["model"], "properties": {"model": _FILES, "data": _FILES}}
_UPLOADED = {
    201: "The analyses have ended; see `status`.",
    202: "An analysis is still pending.",
    200: "These files are this version already.",
}


class BundlePart(reading.BundlePart):
    """An ordinary version, of the model BUNDLE.PART."""

    links: VersionLinks


class ReleaseLinks(Record):
    self: str
    check: str
    verdict: str
    dashboard: str


class Release(reading.Release):
    """A version of a bundle: several models that were released together."""

    parts: list[BundlePart]  # type: ignore[assignment]
    links: ReleaseLinks


class ReleaseParameters(UploadParameters):
    sha256 = Text(
        "If given, the archive, or the form's first file, must have this digest.",
        checks=UploadParameters().fields["sha256"].validators,
    )

    class Meta:
        exclude = ("samples",)


class ReleaseSearch(Paged):
    branch = Text("The branch.", "main")


@routes.operation(
    f"POST {BUNDLE}/versions",
    ResponseSpec(Release, _UPLOADED),
    scope="write",
    query=ReleaseParameters,
    body=BodySpec({"application/octet-stream": {"schema": BINARY}, "multipart/form-data": {"schema": _FORM}}),
    errors=(409, 507),
)
def upload_release(options: dict[str, Any], bundle: str) -> tuple[Release, int, dict[str, str]]:
    """Upload several models as one version of a bundle

    The body is a zip or a tar, or a form whose filenames are paths in the folder. Each `.onnx` file becomes a
    version of the model BUNDLE.PART. Either all are stored or none is, and retries are safe.
    """
    registry, access = current_registry(), current_access()
    BUNDLES.check_names(access, bundle, options.get("version"))
    queue.check_room(registry, "analyses")
    with upload_folder() as folder:
        received = receive_folder(folder, registry.settings)
        options = with_form_fields(ReleaseParameters(), received.fields)
        check_digest(options.get("sha256"), received.sent_sha256)
        members = received.members
        if received.is_archive:
            members = without_outer_folder(members, reading.latest_paths(current_catalog(), bundle))
        parts = split_into_parts(bundle, members, registry.settings.max_nodes)
        upload = uploads.ReleaseUpload(bundle, parts, **push_fields(options))
        release, created = uploads.accept(registry, access, upload)
    linked = _linked(reading.wait(current_catalog(), release, options["wait"]))
    status = 202 if linked.pending else 201
    return linked, status if created else 200, {"Location": linked.links.self}


@routes.operation("GET /bundles", list_of(Bundle), query=ModelSearch)
def list_bundles(search: tuple[Window, str | None]) -> object:
    """List bundles

    The one with the newest upload first.
    """
    return listing(reading.list_bundles(current_catalog(), *search))


@routes.operation(f"GET {BUNDLE}", Bundle)
def get_bundle(bundle: str) -> Bundle:
    """Get a bundle"""
    return reading.get_bundle(current_catalog(), bundle)


@routes.operation(f"DELETE {BUNDLE}", NOTHING, scope="admin", errors=(409,))
def delete_bundle(bundle: str) -> None:
    """Delete a bundle

    With all its versions, their parts, its aliases and its policy.
    """
    edits.delete_bundle(current_registry(), current_access(), bundle)


@routes.operation(f"GET {BUNDLE}/versions", list_of(Release), query=ReleaseSearch)
def list_releases(search: tuple[Window, dict[str, str]], bundle: str) -> object:
    """List a bundle's versions

    Newest first.
    """
    window, filters = search
    return listing(reading.list_releases(current_catalog(), bundle, window, filters.get("branch")), _linked)


@routes.operation(f"GET {RELEASE}", Release, query=Waiting)
def get_release(options: dict[str, float], bundle: str, ref: str) -> Release:
    """Get a version of a bundle, with its parts"""
    catalog = current_catalog()
    return _linked(reading.wait(catalog, reading.get_release(catalog, bundle, ref), options["wait"]))


@routes.operation(f"DELETE {RELEASE}", NOTHING, scope="admin", errors=(409,))
def delete_release(bundle: str, ref: str) -> None:
    """Delete a version of a bundle

    With its parts. One that has an alias is refused.
    """
    edits.delete_release(current_registry(), current_access(), bundle, ref)


def _linked(release: reading.Release) -> Release:
    fields = msgspec.structs.asdict(release)
    fields["parts"] = [
        BundlePart(**msgspec.structs.asdict(part), links=version_links(part)) for part in release.parts
    ]
    path = f"/bundles/{release.bundle}/versions/{release.version}"
    return Release(**fields, links=links_under(ReleaseLinks, path))
