"""What every kind of storage does."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Protocol

from onnxray.storage.scratch import Scratch


class StorageError(Exception):
    """Storage is failing or full. The same call may succeed later."""

    def __init__(self, message: str, *, full: bool = False) -> None:
        super().__init__(message)
        self.full = full


class MissingFileError(Exception):
    """Storage works, and does not have the file."""


class Storage(Protocol):
    """Keys are SHA-256 digests. No call holds a file in memory, and each may raise StorageError."""

    scratch: Scratch

    def put(self, key: str, source: Path) -> None:
        """Store a file from `scratch`, whole and durably or not at all. May consume `source`."""

    def open(self, key: str) -> IO[bytes]:
        """Raises MissingFileError."""

    def fetch(self, key: str, folder: Path) -> Path:
        """The file on a local disk, for reading; downloaded into `folder` if need be. Likewise."""

    def delete(self, key: str) -> None:
        """Also whatever a broken `put` has left. An absent file is no error."""

    def check(self) -> None:
        """Raise StorageError unless storage can be reached."""


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise StorageError(error.strerror or str(error), full=full) from error
