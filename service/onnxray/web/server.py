"""The app under gunicorn, whose threaded worker needs some help with slow and refused uploads."""

import contextlib
import ctypes
import gc
import platform
import socket
import struct
import threading
import time
from typing import Any

import msgspec
from flask import Flask
from gunicorn.app.base import BaseApplication
from gunicorn.glogging import Logger
from gunicorn.http.errors import ParseException
from gunicorn.workers.gthread import ThreadWorker

from onnxray.registry import Registry
from onnxray.web import capacity
from onnxray.web.app import create_app
from onnxray.web.metrics import request_counts
from onnxray.web.problems import MEDIA_TYPE, Problem

_LINGER_SECONDS, _LINGER_SILENCE_SECONDS = 30, 2
_SMALL_BODY = 16 << 10
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def run_web(registry: Registry, listener: socket.socket) -> None:
    """Until SIGTERM, which lets requests under way end, or SIGINT."""
    _reuse_large_buffers()
    app = create_app(registry)
    registry.broker.warm_up()
    gc.freeze()  # Else every full collection walks all that is imported, and stops each request meanwhile.
    _Server(app, registry, listener).run()


class _Server(BaseApplication):  # type: ignore[misc]
    def __init__(self, app: Flask, registry: Registry, listener: socket.socket) -> None:
        self._app = app
        self._listener = listener
        self.settings = registry.settings
        super().__init__()

    def load_config(self) -> None:
        options = {
            "bind": f"fd://{self._listener.detach()}",
            "workers": self.settings.web_processes,
            "threads": self.settings.web_threads,
            "worker_connections": self.settings.web_threads + 1000,
            "worker_class": _Worker,
            "logger_class": _Logger,
            "pre_fork": self._give_table_of_counts,
            "pre_request": _close_after_large_body,
            "graceful_timeout": max(1, round(self.settings.shutdown_seconds)),
            "timeout": 120,
            "keepalive": 75,  # Longer than a load balancer's, so that it is the one to close.
            "limit_request_line": 8190,
            "forwarded_allow_ips": "",  # Only our own settings say whether to believe a proxy.
            "control_socket_disable": True,
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def _give_table_of_counts(self, arbiter: Any, worker: Any) -> None:
        """The new process inherits a table that no living one writes to."""
        counts = request_counts(self._app)
        taken = {other.table_of_counts for other in arbiter.WORKERS.values()}
        free = set(range(len(counts.tables))) - taken
        counts.own_table = worker.table_of_counts = min(free, default=0)

    def load(self) -> Flask:
        return self._app


class _Logger(Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        self.error_log.propagate = True
        self.error_log.setLevel("WARNING")


class _Worker(ThreadWorker):  # type: ignore[misc]
    def enqueue_req(self, conn: Any) -> None:
        if not conn.initialized:
            # gunicorn has no timeouts of its own, and clears Python's; the kernel's stay.
            seconds, fraction = divmod(self.app.settings.stall_seconds, 1)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                with contextlib.suppress(OSError):
                    conn.sock.setsockopt(
                        socket.SOL_SOCKET, option, struct.pack("ll", int(seconds), int(fraction * 1e6))
                    )
            # Its own graceful close holds up every other connection while it waits for the client.
            client = conn.sock
            conn.close = lambda graceful=False: _start_lingering(client) if graceful else client.close()
        super().enqueue_req(conn)

    def handle_error(self, req: Any, client: socket.socket, addr: Any, exc: BaseException) -> None:
        """A request that never reaches the app gets an error of the usual shape too."""
        if not isinstance(exc, ParseException):
            super().handle_error(req, client, addr, exc)
            return
        # The error's own text may quote a header, and so a token.
        detail = f"This is not valid HTTP, or its URL or headers are too long ({type(exc).__name__})."
        body = msgspec.json.encode(Problem(400, "Bad Request", "bad_request", detail, request_id=""))
        head = f"HTTP/1.1 400 Bad Request\r\nContent-Type: {MEDIA_TYPE}\r\nContent-Length: {len(body)}\r\n"
        with contextlib.suppress(OSError):
            client.sendall(f"{head}Connection: close\r\n\r\n".encode() + body)

    def handle_exit(self, sig: int, frame: Any) -> None:
        capacity.stopping.set()
        super().handle_exit(sig, frame)


def _close_after_large_body(_worker: Any, request: Any) -> None:
    """To keep the connection, gunicorn would spend a thread on reading the rest of a refused upload."""
    headers = dict(request.headers)
    if "TRANSFER-ENCODING" in headers or int(headers.get("CONTENT-LENGTH", 0)) > _SMALL_BODY:
        request.force_close()


def _start_lingering(client: socket.socket) -> None:
    threading.Thread(target=_linger, args=[client], daemon=True).start()


def _linger(client: socket.socket) -> None:
    """Discard what is still coming. Many clients send it all before they read, and would see a broken pipe."""
    deadline = time.monotonic() + _LINGER_SECONDS
    with client, contextlib.suppress(OSError):
        client.shutdown(socket.SHUT_WR)
        client.settimeout(_LINGER_SILENCE_SECONDS)
        while client.recv(1 << 16) and time.monotonic() < deadline:
            pass


def _reuse_large_buffers() -> None:
    """By default glibc maps fresh pages for each megabyte of an upload, which costs more than hashing it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 16 << 20)
        mallopt(_M_MMAP_THRESHOLD, 4 << 20)
