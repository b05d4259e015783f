"""A webhook's deliveries: reading them, sending one again, and keeping them within bounds."""

from datetime import timedelta
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray.db.engine import now
from onnxray.db.tables import deliveries, jobs
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import NotFound
from onnxray.registry.lookup import Row
from onnxray.registry.records import Page, Window
from onnxray.registry.webhooks import schedule
from onnxray.registry.webhooks.records import Delivery, DeliveryAttempt
from onnxray.registry.webhooks.subscriptions import find_webhook

_KEPT_DELIVERIES = 1000  # Of each webhook, beside those that are pending.
_KEPT_ATTEMPTS = 20  # Of each delivery.
_LONGEST_WAIT = timedelta(days=7)
_BATCH = 200

_HAS_ENDED = deliveries.c.status != "pending"


def list_deliveries(
    registry: Registry, access: Access, name: str, window: Window, status: str | None
) -> Page[Delivery]:
    """Returns the webhook's deliveries, newest first."""
    with registry.database.read() as connection:
        which = deliveries.c.webhook_id == find_webhook(connection, access, name).id
        if status is not None:
            which &= deliveries.c.status == status
        total = connection.execute(sa.select(sa.func.count(deliveries.c.id)).where(which)).scalar_one()
        return Page(_load(connection, which, window), total, window.following(total))


def resend(registry: Registry, access: Access, name: str, message_id: str) -> Delivery:
    """Makes the delivery due now, under the same id and with all its retries ahead of it."""
    with registry.write() as connection:
        webhook = find_webhook(connection, access, name, lock=True)
        own = (deliveries.c.webhook_id == webhook.id) & (deliveries.c.message_id == message_id)
        status = connection.scalar(sa.select(deliveries.c.status).where(own).with_for_update())
        if status is None:
            raise NotFound("delivery_not_found", f"The log of {name} has no delivery {message_id[:200]!r}.")
        connection.execute(sa.update(deliveries).where(own).values(status="pending", failures=0))
        if status != "pending":
            schedule.add(connection, webhook, message_id)
        schedule.bring_forward(connection, message_id)
        return _load(connection, own, Window())[0]


def add_attempt(connection: sa.Connection, delivery: Row, attempt: DeliveryAttempt, **changes: Any) -> None:
    attempts = [*delivery.attempts, msgspec.to_builtins(attempt)][-_KEPT_ATTEMPTS:]
    own = deliveries.c.id == delivery.id
    connection.execute(sa.update(deliveries).where(own).values(attempts=attempts, **changes))


def drop_oldest(registry: Registry) -> bool:
    """Deletes one batch of the ended deliveries that lie beyond the bound. Returns true if there may be more."""
    place = sa.func.row_number().over(partition_by=deliveries.c.webhook_id, order_by=deliveries.c.id.desc())
    ended = sa.select(deliveries.c.id, place.label("place")).where(_HAS_ENDED).subquery()
    with registry.database.read() as connection:
        ids = connection.scalars(
            sa.select(ended.c.id).where(ended.c.place > _KEPT_DELIVERIES).limit(_BATCH)
        ).all()
    if ids:
        free = sa.select(deliveries.c.id).where(deliveries.c.id.in_(ids), _HAS_ENDED)
        with registry.database.write() as connection:
            connection.execute(
                sa.delete(deliveries).where(deliveries.c.id.in_(free.with_for_update(skip_locked=True)))
            )
    return len(ids) == _BATCH


def give_up_overdue(registry: Registry) -> bool:
    """Fails one batch of the deliveries whose turn never came. Returns true if there may be more.

    Without this, the backlog of a receiver that always times out could grow for ever.
    """
    with registry.database.read() as connection:
        time = now(connection)
        overdue = schedule.IS_WAITING & (jobs.c.created_at < time - _LONGEST_WAIT)
        keys = connection.scalars(sa.select(jobs.c.key).where(overdue).limit(_BATCH)).all()
    reason = f"It was given up after waiting {_LONGEST_WAIT.days} days for its turn."
    for key in keys:
        with registry.database.write() as connection:
            own = sa.select(deliveries).where(deliveries.c.message_id == key)
            delivery = connection.execute(own.with_for_update()).first()
            its_job = schedule.unlocked(overdue & (jobs.c.key == key))
            if connection.execute(sa.delete(jobs).where(its_job)).rowcount and delivery is not None:
                add_attempt(connection, delivery, DeliveryAttempt(time, None, None, reason), status="failed")
    return len(keys) == _BATCH


def _load(connection: sa.Connection, which: sa.ColumnElement[bool], window: Window) -> list[Delivery]:
    its_job = (jobs.c.kind == schedule.DELIVERY) & (jobs.c.key == deliveries.c.message_id)
    query = sa.select(deliveries, jobs.c.available_at).select_from(deliveries.outerjoin(jobs, its_job))
    query = query.where(which).order_by(deliveries.c.id.desc()).limit(window.limit).offset(window.offset)
    return [
        Delivery(
            id=row.message_id,
            type=row.type,
            status=row.status,
            data=row.data,
            created_at=row.created_at,
            next_attempt_at=row.available_at,
            attempts=msgspec.convert(row.attempts, list[DeliveryAttempt]),
        )
        for row in connection.execute(query)
    ]
