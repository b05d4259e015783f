"""One attempt at a delivery: what it sends, and what follows from how it ends."""

import http.client
import io
import random
import re
import ssl
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import msgspec
import sqlalchemy as sa

from onnxray import __version__
from onnxray.db.engine import now
from onnxray.db.tables import deliveries, webhooks
from onnxray.registry.core import Registry
from onnxray.registry.errors import NotFound
from onnxray.registry.jobs.records import Claim
from onnxray.registry.lookup import Row
from onnxray.registry.records import Failure
from onnxray.registry.webhooks import log, schedule
from onnxray.registry.webhooks.records import DeliveryAttempt
from onnxray.registry.webhooks.signing import signed_headers
from onnxray.registry.webhooks.subscriptions import Address, allowed_address
from onnxray.report.base import Record

# `post` does not use `HttpClient`, which obeys proxy variables, reads an answer of any size and quotes it in errors.
# The limit on time is that of the job's process, which also covers looking up the name and an answer that trickles in.
_MOST_HEAD_BYTES = 64 << 10


class Reply(Record):
    status: int
    retry_after: int = 0  # Seconds.


def post(address: Address, headers: Mapping[str, str], body: bytes) -> Reply | Failure:
    """Sends the body, and reads the status and headers of the answer. No error quotes the receiver or the URL."""
    own = {"Content-Type": "application/json", "User-Agent": f"onnxray/{__version__}", "Connection": "close"}
    try:
        with closing(_connection(address)) as connection:
            connection.request("POST", address.target, body, {**own, **headers})
            with connection.getresponse() as response:
                wait = response.getheader("Retry-After", "").strip()
                return Reply(response.status, int(wait) if re.fullmatch(r"[0-9]{1,9}", wait) else 0)
    except ssl.SSLCertVerificationError as error:
        return _failure(f"The receiver's certificate was refused: {error.verify_message}")
    except OSError as error:
        return _failure(f"The connection failed: {error.strerror or 'it was closed without an answer'}")
    except _HeadTooLong:
        return _failure(f"The answer's headers are longer than {_MOST_HEAD_BYTES:,} bytes")
    except http.client.HTTPException:
        return _failure("The answer is not valid HTTP")


def _connection(address: Address) -> http.client.HTTPConnection:
    host = address.host.strip("[]")
    connection: http.client.HTTPConnection
    if address.scheme == "https":
        connection = http.client.HTTPSConnection(host, address.port, context=ssl.create_default_context())
    else:
        connection = http.client.HTTPConnection(host, address.port)
    connection.response_class = _BoundedResponse
    return connection


def _failure(cause: str) -> Failure:
    return Failure("delivery_failed", f"{cause.rstrip('.')}.")


class _HeadTooLong(Exception):
    pass


class _BoundedReader(io.BufferedReader):
    """Bounds all the lines of an answer together, where `http.client` bounds each one."""

    _left = _MOST_HEAD_BYTES

    def readline(self, size: int | None = -1, /) -> bytes:
        line = super().readline(self._left + 1)
        self._left -= len(line)
        if self._left < 0:
            raise _HeadTooLong
        return line


class _BoundedResponse(http.client.HTTPResponse):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = _BoundedReader(self.fp.detach())


_MINUTE, _HOUR = 60, 3600
# The seconds between attempts. When they run out, the delivery has failed.
_DELAYS = (5, _MINUTE, 5 * _MINUTE, 30 * _MINUTE, 2 * _HOUR, 5 * _HOUR, 10 * _HOUR, 24 * _HOUR, 24 * _HOUR)
_GONE = 410

# After a slow failure, a webhook rests for several times as long, which leaves the workers to the others.
_SLOW_SECONDS = 1
_REST_FACTOR = 6


@dataclass(frozen=True, repr=False)
class Request:
    address: Address
    headers: dict[str, str]
    body: bytes


def signed_request(registry: Registry, message_id: str) -> Request:
    """Returns what to send now. Raises a Refusal if the webhook is gone, or its host is no longer allowed."""
    query = sa.select(deliveries, *webhooks.c["url", "secret", "old_secret", "old_secret_until"])
    query = query.select_from(deliveries.join(webhooks)).where(deliveries.c.message_id == message_id)
    with registry.database.read() as connection:
        row = connection.execute(query).first()
        time = now(connection)
    if row is None:
        raise NotFound("webhook_not_found", "The webhook has just been deleted.")
    address = allowed_address(row.url, registry.settings.webhook_hosts)
    data = row.data | {"links": _links(registry.settings.public_url, row)}
    body = msgspec.json.encode({"type": row.type, "timestamp": row.created_at, "data": data})
    keys = [row.secret]
    if row.old_secret is not None and time < row.old_secret_until:
        keys.append(row.old_secret)
    return Request(address, signed_headers(message_id, int(time.timestamp()), body, keys), body)


def store_attempt(connection: sa.Connection, claim: Claim, result: Reply | Failure) -> None:
    """Adds the attempt to the log, and either ends the delivery or queues the next attempt."""
    own = deliveries.c.message_id == claim.job.key
    owner = sa.select(webhooks).where(webhooks.c.id.in_(sa.select(deliveries.c.webhook_id).where(own)))
    webhook = connection.execute(owner.with_for_update(key_share=True)).first()
    if webhook is None:
        return
    delivery = connection.execute(sa.select(deliveries).where(own)).one()
    seconds = round((now(connection) - claim.claimed_at).total_seconds(), 3)
    status = result.status if isinstance(result, Reply) else None
    error = result.message if isinstance(result, Failure) else None
    attempt = DeliveryAttempt(claim.claimed_at, seconds, status, error)
    if status is not None and 200 <= status < 300:
        log.add_attempt(connection, delivery, attempt, status="delivered")
        return
    is_last = status == _GONE or delivery.failures >= len(_DELAYS)
    outcome = "failed" if is_last else "pending"
    log.add_attempt(connection, delivery, attempt, status=outcome, failures=delivery.failures + 1)
    if not is_last:
        schedule.add(connection, webhook, delivery.message_id, _delay(delivery.failures, result))
    if seconds >= _SLOW_SECONDS:
        until = now(connection) + timedelta(seconds=seconds * _REST_FACTOR)
        connection.execute(sa.update(webhooks).where(webhooks.c.id == webhook.id).values(rests_until=until))
        schedule.put_off(connection, webhook.id, until)


def _delay(earlier_failures: int, result: Reply | Failure) -> float:
    """Returns the seconds until the next attempt. They vary, so that a backlog does not return all at once."""
    asked_for = result.retry_after if isinstance(result, Reply) else 0
    return max(_DELAYS[earlier_failures] * random.uniform(1, 1.1), min(asked_for, _DELAYS[-1]))


def _links(public_url: str | None, delivery: Row) -> dict[str, Any] | None:
    if public_url is None:
        return None
    root = public_url.rstrip("/")
    collection = "bundles" if "bundle" in delivery.data else "models"
    path = f"/{collection}/{delivery.data['model']}/versions/{delivery.data['version']}"
    version = f"{root}/api/v1{path}"
    links = {"version": version, "dashboard": root + path}
    if delivery.type == "run.ended":
        links["run"] = f"{version}/runs/{delivery.data['run']}"
    if delivery.type == "verdict.recorded":
        links["verdict"] = f"{version}/verdict"
    return links
