"""The connections that a process needs."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from onnxray.broker import Queue
from onnxray.broker.connection import Broker
from onnxray.db import Database
from onnxray.settings import Settings
from onnxray.storage import open_storage


class Registry:
    """Nothing connects until it is used, so a process may make one and then fork."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = Database(settings)
        self.storage = open_storage(settings)
        self.broker = Broker(settings)

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A transaction that may queue jobs. Workers are told of them once it has committed."""
        queued: Counter[Queue] = Counter()
        with self.database.write() as connection:
            yield connection.execution_options(queued=queued)
        for queue, count in queued.items():
            self.broker.announce(queue, count)


def announce_after_commit(connection: sa.Connection, queue: Queue) -> None:
    """Notes a new job, on a connection that `Registry.write` gave."""
    connection.get_execution_options()["queued"][queue] += 1
