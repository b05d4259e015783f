"""Messages between the two processes: JSON, followed by the bytes of its arrays.

A model may have corrupted the runtime's process, so nothing is pickled and a message's size is bounded.
"""

import contextlib
import json
import math
import socket
import struct
import time
from typing import Any, NamedTuple

import numpy as np

from onnxray.running.runtimes.base import Array

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 2 << 20


class Setup(NamedTuple):
    """What the runtime's process is started with."""

    runtime: str
    provider: str | None
    provider_options: dict[str, str]
    descriptor: int  # Of its end of the channel.
    parent: int
    memory_bytes: int
    models: str  # The folder that it may read.
    scratch: str  # The folder in which it may write.
    unconfined: bool  # Only ever because the user asked.


class MessageTooLargeError(Exception):
    pass


class Channel:
    """Raises EOFError when the other side has gone, and TimeoutError at `deadline` (by `time.monotonic`)."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        with contextlib.suppress(OSError):  # With the usual room, a large array takes many turns to pass.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self.deadline: float | None = None

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, message: Any) -> None:
        arrays: list[Array] = []
        text = json.dumps(_encoded(message, arrays)).encode()
        for part in [memoryview(_LENGTH.pack(len(text)) + text), *map(_bytes_of, arrays)]:
            self._set_timeout()
            try:
                if len(part):
                    self._connection.sendall(part)
            except ConnectionError:
                raise EOFError from None

    def receive(self, most_bytes: float = math.inf) -> Any:
        self._room = most_bytes
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size).tobytes())
        return self._decoded(json.loads(self._read(length).tobytes()))

    def _decoded(self, tree: Any) -> Any:
        if isinstance(tree, list):
            return [self._decoded(item) for item in tree]
        if not isinstance(tree, dict):
            return tree
        if "pairs" in tree:
            return {key: self._decoded(item) for key, item in tree["pairs"]}
        if "strings" in tree:
            return np.array(tree["strings"], object).reshape(tree["shape"])
        if not hasattr(np, tree["dtype"]):
            import ml_dtypes  # noqa: F401 - it teaches numpy the names of bfloat16 and its kin.
        dtype = np.dtype(tree["dtype"])
        return self._read(math.prod(tree["shape"]) * dtype.itemsize).view(dtype).reshape(tree["shape"])

    def _read(self, count: int) -> Array:
        self._room -= count
        if self._room < 0:
            raise MessageTooLargeError
        content = np.empty(count, np.uint8)
        position = 0
        while position < count:
            self._set_timeout()
            try:
                received = self._connection.recv_into(content[position:].data)
            except ConnectionError:
                received = 0
            if not received:
                raise EOFError
            position += received
        return content

    def _set_timeout(self) -> None:
        if self.deadline is not None:
            left = self.deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError
            self._connection.settimeout(left)


def _encoded(item: Any, arrays: list[Array]) -> Any:
    if isinstance(item, list | tuple):
        return [_encoded(each, arrays) for each in item]
    if isinstance(item, dict):
        return {"pairs": [[key, _encoded(each, arrays)] for key, each in item.items()]}
    if not isinstance(item, np.ndarray):
        return item
    if item.dtype.hasobject:
        return {"strings": item.ravel().tolist(), "shape": item.shape}
    arrays.append(item)
    return {"dtype": item.dtype.name, "shape": item.shape}


def _bytes_of(array: Array) -> memoryview:
    return array.ravel().view(np.uint8).data
