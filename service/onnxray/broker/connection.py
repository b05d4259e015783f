"""The Celery application, on Redis or a folder, and the sending of messages through it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery

from onnxray.broker import Queue
from onnxray.broker.kombu_patches import FolderTransport
from onnxray.settings import Settings, SettingsError

TASK = "onnxray.take_next_job"
_CERTIFICATE_REQUIREMENTS = ("required", "optional", "none")

_log = logging.getLogger(__name__)


class BrokerError(Exception):
    """The broker cannot be reached."""


def celery_queue(queue: Queue) -> str:
    """Returns the name that a queue has in the broker."""
    return f"onnxray-{queue}"


def create_celery(settings: Settings) -> Celery:
    app = Celery("onnxray", set_as_current=False, fixups=[])
    app.conf.update(
        task_default_queue=celery_queue("analyses"),
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
    )
    url = _with_tls_checks(settings.broker_url) if settings.broker_url else "filesystem://localhost"
    # Unlike `broker_url`, these win over another program's CELERY_BROKER_URL.
    app.conf.broker_read_url = app.conf.broker_write_url = url
    if settings.broker_url:
        app.conf.broker_transport_options = {
            "socket_timeout": 10,
            "socket_connect_timeout": 5,
            "socket_keepalive": True,
        }
    else:
        folder = str(settings.data_dir.absolute() / "queue")
        app.conf.broker_transport = FolderTransport
        app.conf.broker_transport_options = {
            "data_folder_in": folder,
            "data_folder_out": folder,
            "polling_interval": 0.02,
        }
    return app


def _with_tls_checks(url: str) -> str:
    """Makes a `rediss://` URL check the certificate and host name by default, which kombu does not do."""
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url
    options = dict(parse_qsl(parts.query))
    requirement = options.get("ssl_cert_reqs", "required").lower().removeprefix("cert_")
    if requirement not in _CERTIFICATE_REQUIREMENTS:
        choices = " or ".join(_CERTIFICATE_REQUIREMENTS)
        raise SettingsError(f"ssl_cert_reqs in ONNXRAY_BROKER_URL must be {choices}.")
    options["ssl_cert_reqs"] = requirement
    if requirement != "none":
        options.setdefault("ssl_check_hostname", "true")  # Older releases of redis-py leave it off.
    return parts._replace(query=urlencode(options)).geturl()


class Broker:
    """The sending side. No call takes much more than a second, even if Redis is frozen."""

    def __init__(self, settings: Settings) -> None:
        self._app = create_celery(settings)

    def warm_up(self) -> None:
        """Imports now what the first message would, so that no request pays for it. It opens no connection."""
        _ = self._app.amqp
        self._app.connection_for_write().get_transport_cls()

    def announce(self, queue: Queue, count: int = 1) -> None:
        """Tells workers that jobs are waiting. Call it after the commit. A failure is only logged."""
        try:
            with self._connection() as connection:
                for _ in range(count):
                    self._app.send_task(
                        TASK, [queue], queue=celery_queue(queue), connection=connection, ignore_result=True
                    )
        except BrokerError as error:
            _log.warning("The broker cannot be reached, so the sweeper will announce the job: %s", error)

    def waiting(self, queue: Queue) -> int:
        """Returns the number of messages that no worker has taken. Raises BrokerError."""
        with self._connection() as connection:
            return int(connection.default_channel.queue_declare(celery_queue(queue)).message_count)

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        impatient = {"socket_timeout": 1, "socket_connect_timeout": 1, "max_retries": 0}
        try:
            with self._app.connection_for_write(transport_options=impatient) as connection:
                yield connection
        except Exception as error:  # Each transport has errors of its own, and kombu wraps only some.
            raise BrokerError(str(error) or type(error).__name__) from error
