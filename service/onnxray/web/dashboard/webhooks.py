"""Webhooks and their deliveries. No page holds a secret: only the API's answer that makes one does."""

from flask import Blueprint, render_template

from onnxray.registry.records import Window
from onnxray.registry.webhooks import log, subscriptions
from onnxray.registry.webhooks.records import EVENT_TYPES, Delivery
from onnxray.web.api.webhooks import DeliverySearch
from onnxray.web.context import current_access, current_registry
from onnxray.web.dashboard.addresses import read_parameters
from onnxray.web.guard import needs

pages = Blueprint("webhooks", __name__)


@pages.get("/webhooks")
@needs("admin")
def listing() -> str:
    webhooks = subscriptions.list_webhooks(current_registry(), current_access())
    return render_template(
        "webhooks/list.html",
        webhooks=webhooks,
        last={webhook.name: _last_delivery(webhook.name) for webhook in webhooks},
        event_types=EVENT_TYPES,
        hosts=current_registry().settings.webhook_hosts,
    )


@pages.get("/webhooks/<name>")
@needs("admin")
def page(name: str) -> str:
    registry, access = current_registry(), current_access()
    window, filters = read_parameters(DeliverySearch())
    webhook = subscriptions.get_webhook(registry, access, name)
    return render_template(
        "webhooks/webhook.html",
        webhook=webhook,
        revision=subscriptions.webhook_revision(webhook),
        page=log.list_deliveries(registry, access, name, window, filters.get("status")),
        window=window,
        event_types=EVENT_TYPES,
        hosts=registry.settings.webhook_hosts,
    )


def _last_delivery(name: str) -> Delivery | None:
    newest = log.list_deliveries(current_registry(), current_access(), name, Window(1), None)
    return next(iter(newest.items), None)
