"""Creates, reads, changes and deletes webhooks. They hear of every model, so a limited token may do none of it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import urlsplit

import sqlalchemy as sa

from onnxray.db import engine
from onnxray.db.engine import now, upsert
from onnxray.db.tables import webhooks
from onnxray.registry import names
from onnxray.registry.access import Access
from onnxray.registry.core import Registry
from onnxray.registry.errors import Invalid, NotFound
from onnxray.registry.lookup import Row
from onnxray.registry.revisions import Expectation, require_expected, revision_of
from onnxray.registry.webhooks import schedule
from onnxray.registry.webhooks.records import EventType, Webhook
from onnxray.registry.webhooks.signing import new_secret
from onnxray.settings import HOST_PATTERN

# Reads a webhook's URL, and checks it against the hosts that are allowed.
#
# A request is made from the parts that were checked, and never from the URL's text. So no second parser can find
# another host in it.


_USUAL_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True, repr=False)  # The target may hold a secret.
class Address:
    scheme: str
    host: str  # In lower case. An IPv6 address has its brackets.
    port: int
    target: str  # The path and the query.


def allowed_address(url: str, allowed_hosts: Sequence[str]) -> Address:
    """Returns the URL's parts. Raises Invalid, whose message repeats no more of the URL than its host and port."""
    address = _parse(url)
    if not any(_allows(entry, address) for entry in allowed_hosts):
        usual = address.port == _USUAL_PORTS[address.scheme]
        entry = address.host if usual else f"{address.host}:{address.port}"
        raise Invalid(
            "webhook_host_not_allowed",
            f"Webhooks may not reach {entry}. Add it to ONNXRAY_WEBHOOK_HOSTS, for the web server and the workers.",
        )
    return address


def _parse(url: str) -> Address:
    if not re.fullmatch(r"[!-~]+", url) or "\\" in url or "#" in url:
        raise _invalid("cannot hold spaces, backslashes, '#' or anything but ASCII. Percent-encode them")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _invalid("has no valid host") from None
    if parts.scheme not in _USUAL_PORTS:
        raise _invalid("must start with https:// or http://")
    if "@" in parts.netloc:
        raise _invalid("cannot hold a user name or a password. The signature proves who is calling")
    match = re.fullmatch(rf"(?P<host>{HOST_PATTERN})(:(?P<port>[0-9]{{1,5}}))?", parts.netloc.lower())
    if match is None:
        raise _invalid("needs a host name with no dot at its end, or an IP address, and may add a port")
    port = int(match["port"] or _USUAL_PORTS[parts.scheme])
    if not 0 < port < 65536:
        raise _invalid("needs a port from 1 to 65535")
    query = f"?{parts.query}" if parts.query else ""
    return Address(parts.scheme, match["host"], port, (parts.path or "/") + query)


def _allows(entry: str, address: Address) -> bool:
    """An entry without a port allows only the usual port of the URL's scheme."""
    spellings = [f"{address.host}:{address.port}"]
    if address.port == _USUAL_PORTS[address.scheme]:
        spellings.append(address.host)
    if entry.startswith("*."):
        return any(spelling.endswith(entry.removeprefix("*")) for spelling in spellings)
    return entry in spellings


def _invalid(fault: str) -> Invalid:
    return Invalid("invalid_url", f"A webhook's URL {fault}.")


def put_webhook(
    registry: Registry,
    access: Access,
    name: str,
    url: str,
    events: list[EventType],
    models: list[str] | None,
    is_expected: Expectation,
) -> Webhook:
    """Creates or changes the webhook. The result has the secret only if the webhook is new."""
    access.require_all_models()
    names.check_label(name, "A webhook's name")
    allowed_address(url, registry.settings.webhook_hosts)
    secret = new_secret()
    with registry.database.write() as connection:
        _require_expected(connection, name, is_expected)
        time = now(connection)
        values = {
            "url": url,
            "events": list(dict.fromkeys(events)),
            "models": models,
            "rests_until": None,
            "updated_at": time,
        }
        insert = upsert(connection, webhooks).values(name=name, secret=secret, created_at=time, **values)
        storing = insert.on_conflict_do_update(index_elements=["name"], set_=values)
        row = connection.execute(storing.returning(webhooks)).one()
    return _webhook(row, with_secret=row.secret == secret)


def rotate_secret(registry: Registry, access: Access, name: str, overlap: timedelta) -> Webhook:
    """Returns the webhook with a new secret. The one before it signs too, until the overlap is over."""
    with registry.database.write() as connection:
        old = find_webhook(connection, access, name, lock=True)
        time = now(connection)
        rotating = sa.update(webhooks).values(
            secret=new_secret(), old_secret=old.secret, old_secret_until=time + overlap, updated_at=time
        )
        row = connection.execute(rotating.where(webhooks.c.id == old.id).returning(webhooks)).one()
    return _webhook(row, with_secret=True)


def get_webhook(registry: Registry, access: Access, name: str) -> Webhook:
    with registry.database.read() as connection:
        return _webhook(find_webhook(connection, access, name))


def list_webhooks(registry: Registry, access: Access) -> list[Webhook]:
    access.require_all_models()
    with registry.database.read() as connection:
        return [_webhook(row) for row in connection.execute(sa.select(webhooks).order_by(webhooks.c.name))]


def delete_webhook(registry: Registry, access: Access, name: str, is_expected: Expectation) -> None:
    """Deletes the webhook with its log and all that it has not been sent yet."""
    access.require_all_models()
    with registry.database.write() as connection:
        _require_expected(connection, name, is_expected)
        webhook = find_webhook(connection, access, name, lock=True)
        connection.execute(sa.delete(webhooks).where(webhooks.c.id == webhook.id))
        schedule.cancel_all(connection, webhook.id)


def find_webhook(connection: sa.Connection, access: Access, name: str, *, lock: bool = False) -> Row:
    """Changes to a webhook and its deliveries take turns by its lock, which holds up no new event."""
    access.require_all_models()
    query = sa.select(webhooks).where(webhooks.c.name == name)
    row = connection.execute(query.with_for_update(key_share=True) if lock else query).first()
    if row is None:
        raise NotFound("webhook_not_found", f"There is no webhook {name[:200]!r}.")
    return row


def webhook_revision(webhook: Webhook) -> str:
    """It covers what an edit can change, so a new secret leaves it as it is."""
    return revision_of([webhook.url, webhook.events, webhook.models])


def _require_expected(connection: sa.Connection, name: str, is_expected: Expectation) -> None:
    engine.lock(connection, engine.Lock.WEBHOOK_EDITS)  # One that is being created has no row to lock.
    row = connection.execute(sa.select(webhooks).where(webhooks.c.name == name)).first()
    require_expected(is_expected, None if row is None else webhook_revision(_webhook(row)), "webhook", name)


def _webhook(row: Row, *, with_secret: bool = False) -> Webhook:
    secret = row.secret if with_secret else None
    return Webhook(row.name, row.url, row.events, row.models, secret, row.created_at, row.updated_at)
