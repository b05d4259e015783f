"""Temporary folders that can be cleared after `kill -9`.

A folder's owner holds a lock on a file in it. The kernel drops the lock when the owner dies, so a folder that
can be locked is abandoned, however young it is, and a slow upload is safe, however old.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root

    @contextmanager
    def folder(self) -> Iterator[Path]:
        self.clean()
        with ExitStack() as stack:
            with _locked(self.root, fcntl.LOCK_EX):
                folder = Path(tempfile.mkdtemp(prefix="work-", dir=self.root))
                stack.callback(_remove, folder, os.getpid())
                stack.enter_context(_locked(folder, fcntl.LOCK_EX))
            yield folder

    def clean(self) -> None:
        """Remove abandoned folders."""
        self.root.mkdir(parents=True, exist_ok=True)
        abandoned = []
        with _locked(self.root, fcntl.LOCK_EX):  # No folder is between its creation and its lock.
            for folder in self.root.glob("work-*"):
                with suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    abandoned.append(folder)
        for folder in abandoned:
            shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child may leave through the same `with`.
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    with (folder / ".lock").open("ab") as file:
        fcntl.flock(file, mode)
        yield
