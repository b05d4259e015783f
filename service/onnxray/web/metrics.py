"""/metrics. Figures about jobs come from SQL; those about requests are summed over this machine's processes."""

import hashlib
from collections.abc import Iterator
from itertools import accumulate

import werkzeug
from flask import Blueprint, Flask, Response, current_app, request
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from onnxray.db.engine import OUTAGES
from onnxray.registry.errors import Refusal
from onnxray.registry.jobs import counters
from onnxray.web import guard
from onnxray.web.context import current_registry
from onnxray.web.request_counts import RequestCounts
from onnxray.web.request_log import seconds_so_far

blueprint = Blueprint("metrics", __name__)

# Digests of the tokens that this process last saw to be valid here.
_scrapers: set[bytes] = set()

_COUNTERS = (
    (counters.OUTCOMES, "onnxray_jobs", "Analyses that have ended.", "outcome"),
    (counters.FAILURES, "onnxray_job_failures", "Analyses that failed.", "code"),
    (counters.RETRIES, "onnxray_job_retries", "Jobs that were queued again.", "cause"),
    (counters.ENDED, "onnxray_queue_ended", "Jobs that have ended.", "queue"),
    (counters.FAILED, "onnxray_queue_failed", "Jobs that ended without their result.", "queue"),
)
_GAUGES = (
    ("queued", "onnxray_queue_depth", "onnxray_queue_waiting", "jobs that wait for a worker."),
    ("running", "onnxray_jobs_running", "onnxray_queue_running", "jobs that a worker holds."),
    (
        "oldest_queued_seconds",
        "onnxray_queue_age_seconds",
        "onnxray_queue_oldest_seconds",
        "how long the oldest has waited.",
    ),
)
_HISTOGRAMS = (
    (counters.WAITS, "onnxray_job_wait_seconds", "From being queued to the last attempt's start."),
    (counters.DURATIONS, "onnxray_job_seconds", "From the last attempt's start to its stored result."),
)


class _Jobs(Collector):
    def collect(self) -> Iterator[Metric]:
        try:
            figures = counters.job_figures(current_registry())
        except OUTAGES:
            yield _database_up(False)
            return
        yield _database_up(True)
        for field, of_analyses, by_queue, meaning in _GAUGES:
            yield GaugeMetricFamily(
                of_analyses, f"Analyses: {meaning}", getattr(figures.queues["analyses"], field)
            )
            gauges = GaugeMetricFamily(by_queue, f"By queue: {meaning}", labels=["queue"])
            for queue, queue_figures in figures.queues.items():
                gauges.add_metric([queue], getattr(queue_figures, field))
            yield gauges
        for key, name, meaning, label_name in _COUNTERS:
            family = CounterMetricFamily(name, meaning, labels=[label_name])
            for label, value in figures.counters[key].items():
                family.add_metric([label], value)
            yield family
        for key, name, meaning in _HISTOGRAMS:
            counts = figures.counters[key]
            totals = accumulate(counts.get(bound, 0) for bound in counters.BOUNDS)
            buckets = list(zip(counters.BOUNDS, totals, strict=True))
            yield HistogramMetricFamily(name, meaning, buckets, counts.get(counters.SUM, 0))


class _DatabaseDown(Collector):
    def collect(self) -> Iterator[Metric]:
        yield _database_up(False)


def _database_up(up: bool) -> Metric:
    return GaugeMetricFamily("onnxray_database_up", "Whether the figures about jobs could be read.", int(up))


def register(app: Flask) -> None:
    app.register_blueprint(blueprint)
    app.after_request(_observe)


def start_counting(app: Flask) -> None:
    """Call it once the app has all its routes."""
    processes = app.extensions["onnxray.registry"].settings.web_processes
    app.extensions["onnxray.request_counts"] = RequestCounts([*app.view_functions, "none"], processes)


def request_counts(app: Flask) -> RequestCounts:
    counts: RequestCounts = app.extensions["onnxray.request_counts"]
    return counts


@blueprint.get("/metrics", provide_automatic_options=False)
@guard.public
def metrics() -> werkzeug.Response:
    """Needs a read token, which it checks by itself, since it must answer when the database does not."""
    collected = CollectorRegistry()
    credentials = hashlib.sha256(request.headers.get("Authorization", "").encode()).digest()
    try:
        if refusal := guard.admit("read"):
            return refusal
    except OUTAGES:
        collected.register(_DatabaseDown())
        if credentials not in _scrapers:  # It learns only what /readyz tells anyone.
            return Response(generate_latest(collected), content_type=CONTENT_TYPE_LATEST)
    except Refusal:
        _scrapers.discard(credentials)
        raise
    else:
        collected.register(_Jobs())
        if request.authorization and request.authorization.type == "bearer":
            _scrapers.add(credentials)
    collected.register(request_counts(current_app))
    return Response(generate_latest(collected), content_type=CONTENT_TYPE_LATEST)


def _observe(response: Response) -> Response:
    endpoint = request.endpoint or "none"  # Never the path, which holds names of models.
    request_counts(current_app).add(endpoint, response.status_code, seconds_so_far())
    return response
