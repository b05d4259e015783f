"""One attempt to send an event to a webhook."""

import sqlalchemy as sa

from onnxray.registry import Registry
from onnxray.registry.jobs.records import Claim
from onnxray.registry.records import Failure
from onnxray.registry.webhooks import attempts
from onnxray.registry.webhooks.attempts import Reply, post
from onnxray.registry.webhooks.schedule import DELIVERY
from onnxray.settings import Settings
from onnxray_workers.kind import Context, JobLimits, Kind, Task, register


def prepare(context: Context) -> Task[Reply]:
    request = attempts.signed_request(context.registry, context.claim.job.key)
    return lambda: post(request.address, request.headers, request.body)


def store(registry: Registry, connection: sa.Connection, claim: Claim, result: Reply | Failure) -> None:
    if isinstance(result, Failure) and result.code == "limit_exceeded":
        seconds = registry.settings.webhook_seconds
        result = Failure(result.code, f"No answer came within {seconds:g} s (ONNXRAY_WEBHOOK_SECONDS).")
    attempts.store_attempt(connection, claim, result)


def limits(settings: Settings) -> JobLimits:
    return JobLimits(settings.webhook_seconds, settings.job_memory_bytes)


register(Kind(DELIVERY, prepare, Reply, store, limits, remedy="send it again"))
