"""Keeps threads free for reads: transfers and waiting callers may each use only a share of them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flask import Flask, current_app

from onnxray.registry.errors import Busy
from onnxray.registry.records import Version
from onnxray.web.context import current_catalog

LONGEST_WAIT = 3600

# Set when this process is asked to stop, so that waiting callers get their answer and can ask another.
stopping = threading.Event()


def register(app: Flask) -> None:
    share = app.extensions["onnxray.registry"].settings.web_threads * 3 // 8
    app.extensions["onnxray.transfers"] = threading.Semaphore(share)
    app.extensions["onnxray.waits"] = threading.Semaphore(share)


@contextmanager
def transfer() -> Iterator[None]:
    """Around anything whose pace the caller sets."""
    with _place("onnxray.transfers") as taken:
        if not taken:
            raise Busy(
                "too_many_transfers", "Too many uploads and downloads are under way. Try again shortly."
            )
        yield


def wait_for(version: Version, seconds: float) -> Version:
    """If too many are waiting already, the answer comes at once and is still pending."""
    if not seconds or not version.pending:
        return version
    with _place("onnxray.waits") as taken:
        return (
            current_catalog().wait(version, min(seconds, LONGEST_WAIT), stopping.wait) if taken else version
        )


@contextmanager
def _place(kind: str) -> Iterator[bool]:
    places: threading.Semaphore = current_app.extensions[kind]
    taken = places.acquire(blocking=False)
    try:
        yield taken
    finally:
        if taken:
            places.release()
