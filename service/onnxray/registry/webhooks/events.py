"""The events. Call each inside the `Registry.write` that causes it, so that both are stored or neither."""

import secrets
from fnmatch import fnmatchcase

import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import deliveries, webhooks
from onnxray.gate import Verdict
from onnxray.registry.history.kinds import BUNDLES, MODELS, History
from onnxray.registry.records import Failure
from onnxray.registry.webhooks import schedule
from onnxray.registry.webhooks.records import EventType
from onnxray.report.runs import Run


def version_analysed(connection: sa.Connection, version_id: int, failure: Failure | None) -> None:
    outcome = "failed" if failure else "succeeded"
    _emit(
        connection,
        MODELS,
        "version.analysed",
        version_id,
        outcome,
        error_code=failure.code if failure else None,
    )


def run_ended(connection: sa.Connection, version_id: int, run: Run) -> None:
    _emit(connection, MODELS, "run.ended", version_id, run.outcome, run=run.id, runner=run.runner)


def verdict_recorded(connection: sa.Connection, history: History, version_id: int, verdict: Verdict) -> None:
    outcome = ("passed" if verdict.passed else "failed") if verdict.results else None
    failed = [result.rule for result in verdict.results if result.status == "failed"]
    _emit(
        connection,
        history,
        "verdict.recorded",
        version_id,
        outcome,
        baseline=verdict.baseline,
        failed_rules=failed,
    )


def alias_moved(
    connection: sa.Connection, history: History, version_id: int, alias: str, previous: str | None
) -> None:
    _emit(connection, history, "alias.moved", version_id, None, alias=alias, previous_version=previous)


def _emit(
    connection: sa.Connection,
    history: History,
    event: EventType,
    version_id: int,
    outcome: str | None,
    **details: object,
) -> None:
    """Queues an event of a model's or a bundle's version, for each webhook that wants it."""
    # The lock only keeps a webhook from being deleted before its delivery is stored.
    every = connection.execute(sa.select(webhooks).with_for_update(read=True, key_share=True))
    listening = [webhook for webhook in every if event in webhook.events]
    if not listening:
        return
    owners, versions = history.owners, history.versions
    # `model` has a bundle's name too, so that a receiver can word all events alike.
    names = [owners.c.name.label(key) for key in (["model", "bundle"] if history is BUNDLES else ["model"])]
    facts = sa.select(
        *names, versions.c.label.label("version"), *versions.c["commit", "branch", "pull_request"]
    )
    version = connection.execute(
        facts.select_from(versions.join(owners)).where(versions.c.id == version_id)
    ).one()
    data, time = {**version._asdict(), "outcome": outcome, **details}, now(connection)
    for webhook in listening:
        if not any(fnmatchcase(version.model, pattern) for pattern in webhook.models or ["*"]):
            continue
        message_id = f"msg_{secrets.token_hex(16)}"
        connection.execute(
            sa.insert(deliveries).values(
                webhook_id=webhook.id,
                message_id=message_id,
                type=event,
                data=data,
                status="pending",
                failures=0,
                attempts=[],
                created_at=time,
            )
        )
        schedule.add(connection, webhook, message_id)
