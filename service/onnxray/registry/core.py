"""The connections that a process needs."""

from onnxray.broker import Broker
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
