"""The Celery worker. It runs one job at a time, in its main thread, from which it can safely fork."""

import gc
import logging
import time
import warnings
from collections.abc import Collection

from celery import signals
from celery.exceptions import SecurityWarning
from celery.worker import state

import onnxray_workers.kinds  # noqa: F401
from onnxray.analysis import warm_up
from onnxray.broker import Queue
from onnxray.broker.connection import TASK, celery_queue, create_celery
from onnxray.broker.kombu_patches import free_slots_of_failed_acknowledgements
from onnxray.db.engine import OUTAGES, describe_outage
from onnxray.registry import Registry
from onnxray.registry.jobs.queue import claim_next
from onnxray_workers.job import work_on

_log = logging.getLogger(__name__)


def run_worker(registry: Registry, queues: Collection[Queue]) -> None:
    """Takes jobs until SIGTERM or SIGINT. A running job then has `shutdown_seconds` to end, or is handed back."""
    asked_at: list[float] = []

    def must_stop() -> bool:
        if state.should_terminate is not None:
            return True
        return bool(asked_at) and time.monotonic() - asked_at[0] > registry.settings.shutdown_seconds

    def take_next(announced: Queue) -> None:
        if asked_at:  # Celery takes one more message after it is asked to stop.
            registry.broker.announce(announced)
            return
        try:
            claim = claim_next(registry, queues)
            if claim is None:
                return
            if claim.job.queue != announced:  # The job that the message stood for still needs one.
                registry.broker.announce(announced)
            work_on(registry, claim, must_stop)
        except OUTAGES as error:
            _log.warning("The database cannot be reached: %s", describe_outage(error))

    signals.worker_shutting_down.connect(lambda **_: asked_at.append(time.monotonic()), weak=False)
    signals.worker_ready.connect(lambda **_: _log.info("Ready for jobs"), weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # A receiver makes Celery leave ours alone.
    warnings.filterwarnings("ignore", category=SecurityWarning)  # About running as root, at every start.
    free_slots_of_failed_acknowledgements()
    app = create_celery(registry.settings)
    app.task(name=TASK)(take_next)
    warm_up()
    gc.freeze()  # Else each child's first collection would copy all the pages that it shares with us.
    app.Worker(
        queues=[celery_queue(queue) for queue in queues],
        pool="solo",
        concurrency=1,
        quiet=True,
        redirect_stdouts=False,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    ).start()
