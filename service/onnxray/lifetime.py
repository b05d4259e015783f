"""Ties a child process to its parent."""

import ctypes
import os
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def end_with_parent(parent: int, signal_number: int) -> None:
    """Makes this new child process get the signal when its parent dies, even by `kill -9`. Linux only."""
    if _prctl is not None:
        _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal_number))
    if os.getppid() != parent:
        os._exit(1)
