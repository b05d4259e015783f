"""What the client says while it works. All of it goes to standard error."""

from __future__ import annotations

import sys
import time

from onnxray.text.cleaning import printable
from onnxray.text.units import format_bytes

_REMINDER_SECONDS = 60
_REDRAW_SECONDS = 0.1
_BAR_WIDTH = 30


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class Wait:
    """A time limit, which says what is awaited when that changes and otherwise once a minute."""

    def __init__(self, seconds: int) -> None:
        self.seconds = seconds
        self._started = self._said_at = time.monotonic()
        self._said = ""

    @property
    def remaining(self) -> float:
        return max(0, self._started + self.seconds - time.monotonic())

    def report(self, state: str) -> None:
        now = time.monotonic()
        if state != self._said:
            note(state)
        elif now - self._said_at >= _REMINDER_SECONDS:
            note(f"{state} ({now - self._started:.0f} of {self.seconds} s)")
        else:
            return
        self._said, self._said_at = state, now


class UploadBar:
    """Shows an upload's progress on a terminal, and nothing in a log."""

    def __init__(self, total_bytes: int) -> None:
        self._total = max(total_bytes, 1)
        self._sent = 0
        self._started = time.monotonic()
        self._next_drawing = 0.0
        self._width = 0
        self._shown = sys.stderr.isatty()

    def advance(self, count: int) -> None:
        self._sent += count
        now = time.monotonic()
        if not self._shown or now < self._next_drawing:
            return
        self._next_drawing = now + _REDRAW_SECONDS
        sign = "━" if "utf" in sys.stderr.encoding.lower() else "="
        bar = sign * max(1, _BAR_WIDTH * self._sent // self._total)
        speed = self._sent / max(now - self._started, _REDRAW_SECONDS)
        self._draw(
            f"{bar:{_BAR_WIDTH}} {format_bytes(self._sent)} of {format_bytes(self._total)}, "
            f"{format_bytes(speed)}/s, {(self._total - self._sent) / speed:.0f} s left"
        )

    def clear(self) -> None:
        if self._width:
            self._draw("")

    def _draw(self, line: str) -> None:
        print(line.ljust(self._width), end="\r", file=sys.stderr, flush=True)
        self._width = len(line)
