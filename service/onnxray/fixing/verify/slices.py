"""Runs a large model a slice of its graph at a time, so that only that slice's weights are in memory."""

from collections.abc import Iterator

from onnxray.running.float16 import round_float16
from onnxray.running.runtimes.base import Feed, LoadOptions
from onnxray.running.session.client import RemoteSession
from onnxray.running.session.slicing import slice_model
from onnxray.running.session.staging import StagedModel

_SLICE_BYTES = 256 << 20
_UNOPTIMISED = LoadOptions(optimise=False)


class SlicedModel:
    is_open = True  # Each run loads its slices anew.

    def __init__(self, model: StagedModel, rounded: bool = False) -> None:
        """Raises RuntimeFailure unless the whole model loads. That maps its data file and reads little of it."""
        model.load(_UNOPTIMISED).close()
        self._model = model
        self.slices = slice_model(model.editable(), model.report, _SLICE_BYTES)
        for proto in self.slices if rounded else ():
            round_float16(proto, model.report)

    def run(self, feed: Feed) -> Feed:
        values = dict(feed)
        for _ in self.sessions(values):
            pass
        return {port.name: values[port.name] for port in self._model.report.summary.outputs}

    def sessions(self, values: Feed) -> Iterator[tuple[RemoteSession, Feed]]:
        """Runs each slice in turn, adds its outputs to `values`, and yields it, still loaded, with its feed."""
        for proto in self.slices:
            feed = {port.name: values[port.name] for port in proto.graph.input if port.name in values}
            with self._model.load_edited(proto, _UNOPTIMISED) as session:
                values.update(session.run(feed))
                yield session, feed
