"""Periodic repairs and housekeeping. Any number of sweepers may run at once."""

import logging
import signal
import threading
import time
from collections.abc import Callable

from onnxray.broker.connection import BrokerError
from onnxray.db.engine import OUTAGES, describe_outage
from onnxray.registry import Registry, leftovers, unattended
from onnxray.registry.jobs import queue, results
from onnxray.registry.reports import team_verdicts
from onnxray.registry.versions import files
from onnxray.registry.webhooks import log as delivery_log
from onnxray.storage import StorageError

_log = logging.getLogger(__name__)


def _settle_team_verdicts(registry: Registry) -> bool:
    """Returns true only if time ran out. Verdicts that wait for a worker are no reason to hurry."""
    start = time.monotonic()
    return not team_verdicts.settle(registry, seconds=1) and time.monotonic() - start >= 1


# Each does a bounded piece of work, and returns true if more is waiting.
_CHORES: tuple[Callable[[Registry], bool | None], ...] = (
    queue.recover_expired,
    queue.announce_forgotten,
    unattended.record_verdicts,
    files.drop_old_files,
    leftovers.drop_unused_samples,
    leftovers.drop_unused_figures,
    files.collect,
    results.drop_oldest,
    delivery_log.give_up_overdue,
    delivery_log.drop_oldest,
    lambda registry: registry.storage.scratch.clean(),
    _settle_team_verdicts,
)


def run_sweeper(registry: Registry) -> None:
    """Sweeps until SIGTERM or SIGINT."""
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    _log.info("Sweeping")
    while not stopping.is_set():
        rest = time.monotonic() + (0.05 if sweep(registry) else registry.settings.sweep_seconds)
        while not stopping.is_set() and time.monotonic() < rest:
            time.sleep(0.05)  # Event.wait could deadlock with the signal handler's own use of the event.


def sweep(registry: Registry) -> bool:
    """Runs each chore once, even if another fails. Returns true if more work is waiting."""
    more = False
    for chore in _CHORES:
        try:
            more |= bool(chore(registry))
        except (BrokerError, StorageError, OSError, *OUTAGES) as error:
            _log.warning("A chore must wait: %s", describe_outage(error))
        except Exception:
            _log.exception("A chore failed")
    return more
