"""Webhooks and the logs of their deliveries."""

from datetime import timedelta
from typing import Any, get_args

import marshmallow as ma

from onnxray.registry.records import Window, page_of
from onnxray.registry.webhooks import log, subscriptions
from onnxray.registry.webhooks.records import EVENT_TYPES, Delivery, DeliveryStatus, Webhook
from onnxray.web.api import bodies
from onnxray.web.api.answers import list_of, listing
from onnxray.web.api.parameters import Paged, Parameters, Text, choice, whole
from onnxray.web.api.revisions import etag, is_expected
from onnxray.web.api.routes import NOTHING, ResponseSpec, Routes, json_body
from onnxray.web.context import current_access, current_registry

routes = Routes("webhooks", __name__, description="Signed requests that tell other systems of events.")

_EXAMPLE = {"url": "https://hooks.example.com/onnxray", "events": ["alias.moved"], "models": ["minilm*"]}
_MODEL_PATTERN = ma.validate.Regexp(
    r"^[A-Za-z0-9._*?-]+$", error="Each item is one model's name, which may hold * and ?."
)


class WebhookRequest(Parameters):
    url = Text("Its host must be in ONNXRAY_WEBHOOK_HOSTS.", longest=2000, required=True)
    events = ma.fields.List(
        choice(EVENT_TYPES, "An event."),
        validate=ma.validate.Length(1, 64, error="Give 1 to 64 events, or leave this out for all."),
        load_default=None,
        metadata={"description": "By default, all of them."},
    )
    models = ma.fields.List(
        Text(checks=[_MODEL_PATTERN], longest=128),
        validate=ma.validate.Length(1, 64, error="Give 1 to 64 names, or leave this out for all."),
        load_default=None,
        metadata={"description": "Names, which may hold `*` and `?`. By default, every model."},
    )


class Rotation(Parameters):
    overlap_hours = whole(0, 720, "For how long the old secret signs too.", load_default=24)


class DeliverySearch(Paged):
    status = choice(get_args(DeliveryStatus), "Only the deliveries that have this status.")


@routes.operation("GET /webhooks", list_of(Webhook), scope="admin", query=Paged)
def list_webhooks(paging: tuple[Window, object]) -> object:
    """List webhooks"""
    return listing(page_of(subscriptions.list_webhooks(current_registry(), current_access()), paging[0]))


@routes.operation("GET /webhooks/<name>", Webhook, scope="admin")
def get_webhook(name: str) -> tuple[Webhook, dict[str, str]]:
    """Get a webhook, without its secret

    Its ETag names this revision.
    """
    webhook = subscriptions.get_webhook(current_registry(), current_access(), name)
    return webhook, etag(subscriptions.webhook_revision(webhook))


@routes.operation(
    "PUT /webhooks/<name>",
    ResponseSpec(
        Webhook, {200: "Changed. It keeps its secret.", 201: "Created. Only this answer has the secret."}
    ),
    scope="admin",
    body=json_body(WebhookRequest, _EXAMPLE),
    errors=(412,),
)
def set_webhook(name: str) -> tuple[Webhook, int, dict[str, str]]:
    """Create or change a webhook

    With If-Match, only that revision is changed; with `If-None-Match: *`, none is.
    """
    given = bodies.json_document(WebhookRequest())
    events = given["events"] or list(EVENT_TYPES)
    webhook = subscriptions.put_webhook(
        current_registry(), current_access(), name, given["url"], events, given["models"], is_expected
    )
    return webhook, 201 if webhook.secret else 200, etag(subscriptions.webhook_revision(webhook))


@routes.operation("DELETE /webhooks/<name>", NOTHING, scope="admin", errors=(412,))
def delete_webhook(name: str) -> None:
    """Delete a webhook, with its log and its pending deliveries"""
    subscriptions.delete_webhook(current_registry(), current_access(), name, is_expected)


@routes.operation("POST /webhooks/<name>/secret", Webhook, scope="admin", query=Rotation)
def rotate_webhook_secret(rotation: dict[str, int], name: str) -> Webhook:
    """Give a webhook a new secret

    Only this answer shows it.
    """
    overlap = timedelta(hours=rotation["overlap_hours"])
    return subscriptions.rotate_secret(current_registry(), current_access(), name, overlap)


@routes.operation("GET /webhooks/<name>/deliveries", list_of(Delivery), scope="admin", query=DeliverySearch)
def list_deliveries(search: tuple[Window, dict[str, Any]], name: str) -> object:
    """List a webhook's deliveries with their attempts, newest first"""
    window, filters = search
    return listing(
        log.list_deliveries(current_registry(), current_access(), name, window, filters.get("status"))
    )


@routes.operation(
    "POST /webhooks/<name>/deliveries/<delivery>/resend",
    ResponseSpec(Delivery, {202: "Queued."}),
    scope="admin",
)
def resend_delivery(name: str, delivery: str) -> Delivery:
    """Send a delivery again now, under the same id"""
    return log.resend(current_registry(), current_access(), name, delivery)
