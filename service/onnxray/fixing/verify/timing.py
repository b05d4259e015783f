"""Time the original and the result for as long as it takes to tell whether the result is slower."""

import statistics
import time
from contextlib import ExitStack

from onnxray.fixing.verify.drawbacks import SLOWER
from onnxray.fixing.verify.loading import Loader
from onnxray.fixing.verify.slices import SlicedModel
from onnxray.running.runtimes.base import Feed
from onnxray.running.session.staging import StagedModel

_SECONDS, _FEWEST_TURNS, _MOST_TURNS = 1.0, 3, 25
_LEAST_SECONDS = 0.05  # So that the figures of a quick model are steady.

Side = tuple[Loader, StagedModel]


def latencies(original: Side, result: Side, feed: Feed) -> list[float]:
    """Returns the median milliseconds of each. They take turns if both fit."""
    if original[0].is_large:
        return [_time_alone(side, feed) for side in (original, result)]
    return _median_times([original, result], feed)


def _time_alone(side: Side, feed: Feed) -> float:
    loader, model = side
    if not loader.is_sliced(model):
        return _median_times([side], feed)[0]
    seconds = 0.0
    for session, own_feed in SlicedModel(model).sessions(dict(feed)):
        session.prepare(own_feed)
        seconds += statistics.median(session.cpu_time(1) for _ in range(_FEWEST_TURNS))
    return round(1000 * seconds, 4)


def _median_times(sides: list[Side], feed: Feed) -> list[float]:
    times: list[list[float]] = [[] for _ in sides]
    with ExitStack() as stack:
        sessions = [stack.enter_context(loader.as_deployed(model)) for loader, model in sides]
        for session in sessions:
            session.prepare(feed)
            if not session.inference_count:
                session.cpu_time(1)  # The first inference allocates.
        end = time.monotonic() + _SECONDS
        for turn in range(1, _MOST_TURNS + 1):
            for session, own_times in zip(sessions, times, strict=True):
                own_times.append(session.cpu_time(1))
            if is_settled(times[0], times[-1]) or (turn >= _FEWEST_TURNS and time.monotonic() > end):
                break
    return [round(1000 * statistics.median(each), 4) for each in times]


def is_settled(before: list[float], after: list[float]) -> bool:
    """Returns whether any two of these times would give the same answer to "is it slower?"."""
    is_clear = max(after) <= SLOWER * min(before) or min(after) > SLOWER * max(before)
    return is_clear and len(before) > 1 and sum(before) >= _LEAST_SECONDS
