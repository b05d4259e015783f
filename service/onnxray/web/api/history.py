"""The routes that models and bundles share: aliases, policies, verdicts and acceptances.

Each is declared once, and registered for both kinds at the end of this file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import marshmallow as ma
import msgspec
from flask import Response, jsonify

from onnxray.gate import Policy
from onnxray.registry import hiding
from onnxray.registry.bundles.verdicts import ReleaseGate
from onnxray.registry.errors import Invalid, NotFound
from onnxray.registry.history import aliases, policies
from onnxray.registry.history.builds import Origin
from onnxray.registry.history.gate import Gate
from onnxray.registry.jobs.results import LONGEST_WAIT_SECONDS
from onnxray.registry.records import AcceptedRegression, Alias, Window, page_of
from onnxray.registry.versions.verdicts import VersionGate
from onnxray.web.api import bodies, bundles, diffs, examples, models, verdict_formats, versions
from onnxray.web.api.answers import list_of, listing
from onnxray.web.api.parameters import Paged, Parameters, Text, choice, wait_field
from onnxray.web.api.revisions import is_expected
from onnxray.web.api.routes import NOTHING, TEXT, BodySpec, ResponseSpec, Routes, json_body
from onnxray.web.context import current_access, current_catalog, current_registry

routes = Routes("policies", __name__, description="The rules that a model's builds are judged by.")

_View = Callable[..., Any]


class AliasTarget(ma.Schema):
    version = Text("A label, another alias, or `latest`.", required=True)

    @ma.pre_load
    def _number_as_label(self, values: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {"version": str(values["version"])} if type(values.get("version")) is int else values


class PolicyParameters(Parameters):
    format = choice(
        ("json", "text"), "JSON spells out every shorthand; text is what was stored.", load_default="json"
    )


class BuildParameters(Parameters):
    branch = Text(
        "With `pull_request`, which of the version's builds is meant. By default, its last.", "main"
    )
    pull_request = Text("As in that build's upload.", "17", longest=64)

    @ma.post_load
    def _origin(self, values: dict[str, Any], **_: Any) -> dict[str, Any]:
        return values | {"origin": Origin(values.get("branch"), values.get("pull_request"))}


class VerdictParameters(BuildParameters):
    format = choice(verdict_formats.FORMATS, "The form of the verdict.", load_default="json")


class CheckParameters(VerdictParameters):
    wait = wait_field(
        "Seconds to wait for the runs that the policy needs. After that the answer is 429 `run_pending`.",
        LONGEST_WAIT_SECONDS,
    )


class RecordingParameters(CheckParameters):
    record = ma.fields.Boolean(
        load_default=False,
        metadata={"description": "Keep the verdict with the version, as its build's. Needs the write scope."},
    )


class AcceptanceRequest(ma.Schema):
    reason = Text(
        "Why the regression is intended.",
        longest=2000,
        required=True,
        checks=[ma.validate.Regexp(r"\s*\S", error="Say why the regression is intended.")],
    )
    rules = ma.fields.List(
        Text(longest=1000),
        load_default=list,
        metadata={
            "description": "As a verdict names them. By default, those that its recorded verdict fails, "
            "or with none recorded, those that fail the stored policy now."
        },
    )
    lasting = ma.fields.Boolean(
        load_default=False,
        metadata={
            "description": "Also cover the later commits and the merge of this change, if they are no worse."
        },
    )


@dataclass(frozen=True)
class _Kind:
    gate: type[Gate]
    policy_example: dict[str, Any]
    rule_example: str

    def operation(
        self, routes: Routes, route: str, bundle_id: str, answer: Any, **options: Any
    ) -> Callable[[_View], None]:
        """Registers a view at a path under a model's or a bundle's, whose name it gets as `name`.

        The operation's id is the view's name for a model, and `bundle_id` for a bundle.
        """
        noun = self.gate.history.noun
        method, path = route.split()

        def register(view: _View) -> None:
            @wraps(view)
            def named(*query: Any, **arguments: Any) -> Any:
                return view(*query, name=arguments.pop(noun), **arguments)

            named.__name__ = bundle_id if self.gate is ReleaseGate else view.__name__
            named.__doc__ = (view.__doc__ or "").format(noun=noun)
            routes.operation(f"{method} /{noun}s/<{noun}>{path}", answer, **options)(named)

        return register


def _add_preflight_route(kind: _Kind, routes: Routes) -> None:
    history, body = kind.gate.history, BodySpec(kind.policy_example, required=False)

    @kind.operation(routes, "POST /preflight", "preflight_bundle", NOTHING, scope="write", body=body)
    def preflight(name: str) -> None:
        """Check before a long upload

        Checks the token, the {noun}'s name and, if the body holds one, a policy. Stores nothing.
        """
        history.check_names(current_access(), name)
        if policy := bodies.document():
            policies.read_policy(current_catalog(), history, policy)


def _add_alias_routes(kind: _Kind, routes: Routes) -> None:
    history, operation = kind.gate.history, partial(kind.operation, routes)
    body = json_body(AliasTarget, {"version": "latest"})

    @operation("GET /aliases", "list_bundle_aliases", list_of(Alias), query=Paged)
    def list_aliases(paging: tuple[Window, object], name: str) -> object:
        """List a {noun}'s aliases"""
        found = aliases.list_aliases(current_registry(), current_access(), history, name)
        return listing(page_of(found, paging[0]))

    @operation("PUT /aliases/<alias>", "set_bundle_alias", Alias, scope="write", body=body, errors=(409,))
    def set_alias(name: str, alias: str) -> Alias:
        """Create or move an alias"""
        ref = bodies.json_document(AliasTarget())["version"]
        return aliases.set_alias(current_registry(), current_access(), history, name, alias, ref)

    @operation("DELETE /aliases/<alias>", "delete_bundle_alias", NOTHING, scope="write")
    def delete_alias(name: str, alias: str) -> None:
        """Delete an alias"""
        aliases.delete_alias(current_registry(), current_access(), history, name, alias)


def _add_policy_routes(kind: _Kind, routes: Routes) -> None:
    history, operation = kind.gate.history, partial(kind.operation, routes)
    json_or_text = ResponseSpec(history.policy_type, other_types={"text/plain": TEXT})
    editing = {"scope": "write", "errors": (412,)}

    @operation("GET /policy", "get_bundle_policy", json_or_text, query=PolicyParameters)
    def get_policy(options: dict[str, str], name: str) -> Response:
        """Get a {noun}'s policy

        Its ETag names this revision.
        """
        stored = policies.find_policy(current_catalog(), history, name)
        if stored is None:
            raise NotFound("policy_not_found", f"{name} has no policy. PUT one here.")
        as_text = options["format"] == "text"
        response = Response(stored.text, mimetype="text/plain") if as_text else jsonify(stored.policy)
        response.set_etag(stored.revision)
        return response

    @operation(
        "PUT /policy", "set_bundle_policy", history.policy_type, body=BodySpec(kind.policy_example), **editing
    )
    def set_policy(name: str) -> Response:
        """Store a {noun}'s policy

        YAML or JSON, whatever the Content-Type. With If-Match, only that revision is replaced; with `If-None-Match: *`,
        none is. If the policy names something that does not exist yet, the answer also has `warnings`.
        """
        stored = policies.store_policy(current_catalog(), history, name, bodies.document(), is_expected)
        warnings = policies.warnings_about(current_catalog(), history, name, stored.policy)
        response = jsonify(msgspec.to_builtins(stored.policy) | ({"warnings": warnings} if warnings else {}))
        response.set_etag(stored.revision)
        return response

    @operation("DELETE /policy", "delete_bundle_policy", NOTHING, **editing)
    def delete_policy(name: str) -> None:
        """Delete a {noun}'s policy"""
        policies.delete_policy(current_catalog(), history, name, is_expected)


def _add_verdict_routes(kind: _Kind, routes: Routes) -> None:
    history, operation = kind.gate.history, partial(kind.operation, routes, errors=(409,))
    verdict = ResponseSpec(
        history.verdict_type, {200: "The verdict, whether it passes or not."}, verdict_formats.MEDIA_TYPES
    )

    def judge(gate: Gate, policy: Policy | None, options: dict[str, Any], *, record: bool) -> object:
        judged = gate.judge(policy, options["wait"], record=record)
        # The names in the caller's own policy are no secret, but someone else may have started a run.
        if policy is None or hiding.has_hidden_run(current_access(), judged):
            judged = hiding.visible_verdict(current_access(), judged)
        return verdict_formats.answer(judged, gate, options["format"])

    @operation("GET /versions/<ref>/check", "check_release", verdict, query=CheckParameters)
    def check_version(options: dict[str, Any], name: str, ref: str) -> object:
        """Judge a version by the stored policy, as that stands now

        With none stored, it forbids any error. It starts any run that the policy needs.
        """
        return judge(kind.gate(current_catalog(), name, ref, options["origin"]), None, options, record=False)

    @operation(
        "POST /versions/<ref>/check",
        "check_release_against",
        verdict,
        query=RecordingParameters,
        body=BodySpec(kind.policy_example),
    )
    def check_version_against(options: dict[str, Any], name: str, ref: str) -> object:
        """Judge a version by the policy in the body

        The policy is not stored.
        """
        current_access().require("write" if options["record"] else "read")
        policy = policies.read_policy(current_catalog(), history, bodies.document())
        return judge(
            kind.gate(current_catalog(), name, ref, options["origin"]),
            policy,
            options,
            record=options["record"],
        )

    @operation(
        "POST /versions/<ref>/verdict",
        "record_release_verdict",
        verdict,
        scope="write",
        query=CheckParameters,
    )
    def record_verdict(options: dict[str, Any], name: str, ref: str) -> object:
        """Judge a version by the stored policy, and keep the verdict as its build's"""
        gate = kind.gate(current_catalog(), name, ref, options["origin"])
        if bodies.document().strip():
            raise Invalid("invalid_body", "This takes no body. POST a policy to check, with record=true.")
        return judge(gate, None, options, record=True)

    @operation("GET /versions/<ref>/verdict", "get_release_verdict", verdict, query=VerdictParameters)
    def get_recorded_verdict(options: dict[str, Any], name: str, ref: str) -> object:
        """Get the verdict that a version's build was given"""
        gate = kind.gate(current_catalog(), name, ref, options["origin"])
        if recorded := gate.recorded():
            return verdict_formats.answer(recorded, gate, options["format"])
        gate.require_reports()
        raise NotFound(
            "verdict_not_found", "No verdict was recorded. POST here, or to check with record=true."
        )

    @operation(
        "GET /versions/<ref>/acceptances",
        "list_release_acceptances",
        list_of(AcceptedRegression),
        query=Paged,
        errors=(),
    )
    def list_acceptances(paging: tuple[Window, object], name: str, ref: str) -> object:
        """List the regressions that were accepted for a version"""
        return listing(page_of(kind.gate(current_catalog(), name, ref).accepted(), paging[0]))

    @operation(
        "POST /versions/<ref>/acceptances",
        "accept_release_regression",
        ResponseSpec(AcceptedRegression, {201: "Accepted."}),
        scope="write",
        query=BuildParameters,
        body=json_body(AcceptanceRequest, {"reason": "A larger vocabulary.", "rules": [kind.rule_example]}),
    )
    def accept_regression(options: dict[str, Any], name: str, ref: str) -> AcceptedRegression:
        """Let a version pass although some rules fail

        Its recorded verdict then says so too.
        """
        given = bodies.json_document(AcceptanceRequest())
        gate = kind.gate(current_catalog(), name, ref, options["origin"])
        return gate.accept(given["reason"].strip(), given["rules"], lasting=given["lasting"])


_MODELS = _Kind(VersionGate, examples.POLICY_BODY, "limits.file_bytes.max")
_add_preflight_route(_MODELS, versions.routes)
_add_alias_routes(_MODELS, models.routes)
_add_policy_routes(_MODELS, routes)
_add_verdict_routes(_MODELS, diffs.routes)

_BUNDLES = _Kind(ReleaseGate, examples.BUNDLE_POLICY_BODY, "decoder:limits.macs.max")
_add_preflight_route(_BUNDLES, bundles.routes)
_add_alias_routes(_BUNDLES, bundles.routes)
_add_policy_routes(_BUNDLES, diffs.bundle_routes)
_add_verdict_routes(_BUNDLES, diffs.bundle_routes)
