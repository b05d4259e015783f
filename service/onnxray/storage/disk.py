"""Files in a folder, local or shared."""

import os
from pathlib import Path
from typing import IO

from onnxray.storage.base import MissingFileError, StorageError, disk_errors
from onnxray.storage.scratch import Scratch


class DiskStorage:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.scratch = Scratch(root / "scratch")  # On the same file system, so that storing is a rename.

    def put(self, key: str, source: Path) -> None:
        path = self._path(key)
        with disk_errors():
            if not path.exists():
                _sync(source)
                path.parent.mkdir(exist_ok=True)
                source.replace(path)
            _sync(path.parent)
            _sync(self._root)

    def open(self, key: str) -> IO[bytes]:
        with disk_errors():
            return self.fetch(key, self._root).open("rb")

    def fetch(self, key: str, folder: Path) -> Path:
        path = self._path(key)
        with disk_errors():
            try:
                path.stat()
            except FileNotFoundError:
                raise MissingFileError(key) from None
        return path

    def delete(self, key: str) -> None:
        with disk_errors():
            self._path(key).unlink(missing_ok=True)

    def check(self) -> None:
        with disk_errors():
            self.scratch.root.mkdir(parents=True, exist_ok=True)
        if not os.access(self.scratch.root, os.W_OK):
            raise StorageError("the folder is not writable")

    def _path(self, key: str) -> Path:
        return self._root / key[:2] / key


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
