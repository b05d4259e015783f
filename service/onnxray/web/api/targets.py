"""Deployment targets: the built-in ones and a team's own."""

from functools import partial
from typing import Literal

from onnxray.registry.records import Window, page_of
from onnxray.registry.reports import team_targets
from onnxray.registry.revisions import revision_of
from onnxray.report.base import Record
from onnxray.report.compatibility import Basis, Coverage
from onnxray.targets import Target, builtin_targets, describe_target, parse_target
from onnxray.web.api import bodies, examples
from onnxray.web.api.answers import list_of, listing
from onnxray.web.api.parameters import Paged
from onnxray.web.api.revisions import etag, is_expected
from onnxray.web.api.routes import NOTHING, BodySpec, ResponseSpec, Routes
from onnxray.web.context import current_access, current_registry

routes = Routes("targets", __name__, description="The runtimes that every version is checked against.")


class TargetFacts(Record):
    """The fields that every target has. The rest of its definition stands beside them."""

    id: str
    title: str
    kind: Literal["runtime", "delegate"]
    version: str | None
    basis: Basis
    coverage: Coverage
    caveats: list[str]
    operator_count: int
    built_in: bool


@routes.operation("GET /targets", list_of(TargetFacts), query=Paged)
def list_targets(paging: tuple[Window, object]) -> object:
    """List targets, without their operators"""
    return listing(
        page_of(team_targets.all_targets(current_registry()), paging[0]), partial(_facts, ops=False)
    )


@routes.operation("GET /targets/<target>", TargetFacts)
def get_target(target: str) -> object:
    """Get a target, with its operators

    For a target of your own, the ETag names this revision.
    """
    if target in builtin_targets():
        return _facts(builtin_targets()[target])
    definition = team_targets.find_definition(current_registry(), target)
    return _facts(parse_target(definition, target)), etag(revision_of(definition))


@routes.operation(
    "PUT /targets/<target>",
    ResponseSpec(TargetFacts, {200: "Replaced.", 201: "Created."}),
    scope="admin",
    body=BodySpec(examples.TARGET_BODY),
    errors=(409, 412),
)
def set_target(target: str) -> tuple[object, int, dict[str, str]]:
    """Create or replace a target of your own

    It applies to existing versions too, from their stored reports. With If-Match, only that revision is
    replaced; with `If-None-Match: *`, none is.
    """
    stored, revision, created = team_targets.put_target(
        current_registry(), current_access(), target, bodies.document(), is_expected
    )
    return _facts(stored), 201 if created else 200, etag(revision)


@routes.operation("DELETE /targets/<target>", NOTHING, scope="admin", errors=(409, 412))
def delete_target(target: str) -> None:
    """Delete a target of your own"""
    team_targets.delete_target(current_registry(), current_access(), target, is_expected)


def _facts(target: Target, *, ops: bool = True) -> dict[str, object]:
    return describe_target(target, ops=ops) | {"built_in": target.id in builtin_targets()}
