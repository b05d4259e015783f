"""A small disk of a test's own, which can really be filled."""

import errno
import subprocess
from contextlib import contextmanager

import pytest


@contextmanager
def small_disk(folder, megabytes=16):
    """Mounts a tmpfs of that size on `folder`, and yields the folder. Skips the test where that is not allowed."""
    folder.mkdir(parents=True, exist_ok=True)
    command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", str(folder)]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"A tmpfs cannot be mounted here, which needs root: {getattr(error, 'stderr', error)}")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", str(folder)], check=True)


@contextmanager
def filled(folder, leaving_bytes=0):
    """Fills the small disk that holds `folder` until the block ends."""
    ballast = folder / "ballast"
    with ballast.open("wb", buffering=0) as file:
        try:
            for _ in range(1024):
                file.write(bytes(1 << 20))
            raise AssertionError(f"{folder} is not on a small disk.")
        except OSError as error:
            assert error.errno == errno.ENOSPC
            file.truncate(max(file.tell() - leaving_bytes, 0))
    try:
        yield
    finally:
        ballast.unlink()
