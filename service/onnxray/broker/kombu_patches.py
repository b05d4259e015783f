"""Corrections to kombu's folder and Redis transports, without which a worker can stop taking messages."""

import json
import time
import uuid
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import filesystem, virtual


class _FolderChannel(filesystem.Channel):
    """kombu's own channel shows a message before it is written, and one empty message ends the worker."""

    supports_fanout = False  # So the routing table stays in memory, where `kill -9` cannot tear it.

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)  # type: ignore[no-untyped-call]
        self._folder = Path(self.data_folder_in)
        self._folder.mkdir(parents=True, exist_ok=True)

    def get_table(self, exchange: str) -> Any:
        return self.state.exchanges[exchange]["table"]

    def _put(self, queue: str, payload: Any, **_: Any) -> None:  # type: ignore[override]
        draft = self._folder / f"{time.time_ns()}_{uuid.uuid4().hex}"
        try:
            draft.write_text(json.dumps(payload))
            draft.replace(f"{draft}.{queue}.msg")
        finally:
            draft.unlink(missing_ok=True)  # On a full disk, each of the sweeper's rounds would leave one.

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        for path in sorted(self._folder.glob(f"*.{queue}.msg")):
            # Whoever removes a message owns it. One that a power cut has emptied is dropped.
            with suppress(FileNotFoundError, ValueError):
                payload = path.read_bytes()
                path.unlink()
                return json.loads(payload)
        raise Empty


class FolderTransport(filesystem.Transport):
    Channel = _FolderChannel

    def drain_events(self, connection: Any, timeout: float | None = None) -> Any:  # type: ignore[override]
        """Celery notices a request to stop only between these calls, and asks for two seconds each."""
        return super().drain_events(connection, timeout and min(timeout, 0.2))  # type: ignore[no-untyped-call]


def free_slots_of_failed_acknowledgements() -> None:
    """Patches the Redis transport in this process. kombu keeps a message's slot if acknowledging it fails.

    A worker has one slot. Without it, the worker never reads from Redis again, and so never notices that it must
    reconnect. Redis may deliver the message a second time, which does no harm.
    """
    from kombu.transport import redis  # Only here, so that a web process with no Redis does not load it.

    class FreeingQoS(redis.QoS):
        def ack(self, delivery_tag: str) -> None:
            try:
                super().ack(delivery_tag)  # type: ignore[no-untyped-call]
            except Exception:
                virtual.QoS.ack(self, delivery_tag)  # type: ignore[no-untyped-call]
                raise

    redis.Channel.QoS = FreeingQoS
