"""Run a model under many edits, each time only from the edit onwards.

The graph is cut into slices that stay loaded. An edit reloads the slices that hold its nodes, and a later slice
runs only if one of its inputs changed.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy

import numpy as np
from onnx import ModelProto

from onnxray.running.repair.edits import Edit, addresses, apply_edits, forget_shapes
from onnxray.running.runtimes.base import Feed, Item, RuntimeFailure
from onnxray.running.session.client import CrashError, RemoteSession
from onnxray.running.session.slicing import slice_model
from onnxray.running.session.staging import StagedModel

_SLICE_COUNT = 24


class Rerunner:
    def __init__(self, model: StagedModel, proto: ModelProto) -> None:
        self._model = model
        self._slices = slice_model(proto, model.report, model.report.summary.weight_bytes // _SLICE_COUNT)
        self._addresses = [addresses(each) for each in self._slices]
        self._sessions: dict[int, RemoteSession] = {}
        self._feed: Feed | None = None
        self._unedited: Feed = {}  # What passes between the slices, for `_feed`.

    def close(self) -> None:
        for session in self._sessions.values():
            session.close()

    def remember(self, feed: Feed) -> None:
        """Runs the model as it is, so that edits on this feed need not start from the beginning."""
        self._unedited, self._feed = self._values(feed, ()), feed

    def outputs(self, feed: Feed, edits: Sequence[Edit] = ()) -> Feed | None:
        """Returns None if the edited model does not load or run. Raises RuntimeFailure if a limit is met."""
        crashes = self._model.process.interruptions.crashes
        known = len(crashes)
        try:
            values = self._values(feed, edits)
        except CrashError:
            del crashes[known:]  # That was our edit, and no fact about the user's model.
            return None
        except RuntimeFailure as failure:
            if failure.cause != "model":
                self._model.process.check_time()
                if not edits or self._model.process.interruptions.machine_faults:
                    raise
            return None
        return {
            port.name: values[port.name] for port in self._model.report.summary.outputs if port.name in values
        }

    def _values(self, feed: Feed, edits: Sequence[Edit]) -> Feed:
        is_known = feed is self._feed
        values = dict(self._unedited if is_known else feed)
        changed: set[str] = set()
        edited = {site.address for edit in edits for site in edit.sites}
        for index, proto in enumerate(self._slices):
            own = {port.name: values[port.name] for port in proto.graph.input if port.name in values}
            if not edited.isdisjoint(self._addresses[index]):
                copy = deepcopy(proto)
                apply_edits(copy, edits)
                with self._model.load_edited(copy) as session:
                    results = session.run(own)
            elif not is_known or changed.intersection(own):
                results = self._session(index).run(own)
            else:
                continue
            changed.update(name for name, item in results.items() if not _is_same(item, values.get(name)))
            values.update(results)
        return values

    def _session(self, index: int) -> RemoteSession:
        if index not in self._sessions or not self._sessions[index].is_open:
            self._sessions[index] = self._model.load_edited(self._slices[index])
        return self._sessions[index]


@contextmanager
def rerunning(model: StagedModel) -> Iterator[Rerunner]:
    proto = model.editable()
    forget_shapes(proto, of_outputs=True)
    with closing(Rerunner(model, proto)) as rerunner:
        yield rerunner


def _is_same(first: Item, second: Item) -> bool:
    return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.array_equal(first, second)
