"""The pages that concern every model: runners, targets and webhooks."""

import yaml
from flask import render_template, request

from onnxray.registry.records import Window
from onnxray.registry.reports import team_targets
from onnxray.registry.revisions import revision_of
from onnxray.registry.runners import roster
from onnxray.registry.webhooks import log, subscriptions
from onnxray.registry.webhooks.records import EVENT_TYPES, Delivery
from onnxray.targets import builtin_targets, describe_target, parse_target
from onnxray.web.api.webhooks import DeliverySearch
from onnxray.web.context import current_access, current_registry
from onnxray.web.dashboard.common import pages, read_parameters
from onnxray.web.guard import needs


@pages.get("/runners")
def runner_list() -> str:
    registry = current_registry()
    return render_template(
        "runners.html", local=roster.describe(registry), runners=roster.list_runners(registry)
    )


# The deployment targets: the built-in ones and a team's own.


_STARTER_TARGET = """\
title: Our NPU
kind: delegate  # A node that it refuses falls back to the CPU. With `runtime`, the model is blocked.
opset_range: [11, 17]
dynamic_shapes: false
ops: [Add, Conv, MatMul, Relu]
"""


@pages.get("/targets")
def target_list() -> str:
    built_in = builtin_targets()
    base = request.args.get("extends")
    return render_template(
        "targets/list.html",
        own=[each for each in team_targets.all_targets(current_registry()) if each.id not in built_in],
        built_in=list(built_in.values()),
        starter=f"extends: {base}\nremove: []  # Operators to take out.\n"
        if base in built_in
        else _STARTER_TARGET,
    )


@pages.get("/targets/<target>")
def target_page(target: str) -> str:
    definition = (
        None if target in builtin_targets() else team_targets.find_definition(current_registry(), target)
    )
    found = builtin_targets()[target] if definition is None else parse_target(definition, target)
    return render_template(
        "targets/target.html",
        target=found,
        facts=describe_target(found),
        definition=definition
        and yaml.safe_dump(definition, sort_keys=False, default_flow_style=None, width=100),
        revision=revision_of(definition),
    )


# Webhooks and their deliveries. No page holds a secret: only the API's answer that makes one does.


@pages.get("/webhooks")
@needs("admin")
def webhook_list() -> str:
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
def webhook_page(name: str) -> str:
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
