"""Show the steps of long work on standard error, and nothing of short work."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click

from onnxray.text.cleaning import printable

_QUIET_SECONDS = 5.0


class _Steps(logging.Handler):
    """Keeps the latest step to itself until `show` is called."""

    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()
        self._is_shown = False
        self._latest: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        self._latest = printable(f"[{minutes}:{seconds:02}] {record.getMessage()}")
        if self._is_shown:
            click.echo(self._latest, err=True)

    def show(self) -> None:
        assert self.lock is not None
        with self.lock:
            self._is_shown = True
            if self._latest:
                click.echo(self._latest, err=True)


@contextmanager
def showing_progress(log: logging.Logger) -> Iterator[None]:
    steps, level = _Steps(), log.level
    timer = threading.Timer(_QUIET_SECONDS, steps.show)
    log.addHandler(steps)
    log.setLevel(logging.INFO)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        log.setLevel(level)
        log.removeHandler(steps)
